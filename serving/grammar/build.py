"""Builds the grammar of a request's answer, in llguidance's Lark syntax."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from serving.errors import RequestError, invalid
from serving.grammar.budget import Budget, Unsupported
from serving.grammar.cache import GrammarCache
from serving.grammar.call_rules import CallRules
from serving.grammar.client_grammars import client_grammar
from serving.grammar.json_rules import JsonRules
from serving.grammar.patterns import Spelling
from serving.grammar.rules import Rules, Symbols
from serving.grammar.strings import Strings
from serving.grammar.subschema import Subschema
from serving.grammar.trials import Trials
from serving.protocol.limits import MAX_GRAMMAR_LENGTH
from serving.text.conversation import InputFormat, Json, Tool
from serving.text.vocabulary import Vocabulary

CACHE_BYTES = 64 << 20

type Answer = Json | InputFormat | None  # A schema, a regex, or free text.


@dataclass(frozen=True)
class ToolRules:
    tools: Sequence[Tool]  # Those that may be called.
    is_required: bool = False  # At least one call. A named choice is one tool and this.
    is_single: bool = False  # One call at most.
    field: str = "tools"  # For error messages.


class GrammarBuilder:
    """Any thread may use it. Its methods take a while, so call them off the event loop."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._trials = Trials(vocabulary)
        self._cache = GrammarCache(CACHE_BYTES)

    def for_regex(self, regex: str, field: str, tools: ToolRules | None = None) -> str:
        """The answer matches the regex, or is calls."""
        return self._grammar(InputFormat("regex", regex), field, tools or ToolRules(()))

    def for_answer(self, schema: Json | None, field: str, tools: ToolRules | None = None) -> str:
        """With a schema, the answer is JSON that fits it, or calls. With none, its text is free."""
        return self._grammar(schema, field, tools or ToolRules(()))

    def _grammar(self, answer: Answer, field: str, tools: ToolRules) -> str:
        with _blaming(field):
            key = _cache_key(answer, tools)
        if grammar := self._cache.get(key):
            return grammar
        try:
            grammar = self._write(answer, field, tools, holds_loose_tools=True)
        except RequestError:
            # A tool that is not strict is never the cause of a refusal, not even by its size.
            if all(tool.strict for tool in tools.tools):
                raise
            grammar = self._write(answer, field, tools, holds_loose_tools=False)
        self._cache.put(key, grammar)
        return grammar

    def _write(self, answer: Answer, field: str, tools: ToolRules, holds_loose_tools: bool) -> str:
        return _Writer(self._vocabulary, self._trials, holds_loose_tools).write(
            answer, field, tools
        )


class _Writer:
    """Writes one grammar. `holds_loose_tools` is whether it reads tools that are not strict."""

    def __init__(self, vocabulary: Vocabulary, trials: Trials, holds_loose_tools: bool) -> None:
        self._vocabulary = vocabulary
        self._trials = trials
        self._holds_loose_tools = holds_loose_tools
        self._budget = Budget()
        self._rules = Rules(self._budget)
        self._strings = Strings(self._rules, trials, self._budget)

    @functools.cached_property
    def _call_rules(self) -> CallRules:
        return CallRules(self._vocabulary, self._rules, self._strings, self._trials, self._budget)

    def write(self, answer: Answer, field: str, tools: ToolRules) -> str:
        if tools.is_required and not tools.tools:
            raise invalid(f"{tools.field}: a call is required, but there is no tool", tools.field)
        with _blaming(field):
            text = self._answer(answer)
        alternatives: list[Symbols] = [] if tools.is_required else [(text,)]
        if tools.tools:
            with _blaming(tools.field):
                calls = self._calls(tools)
            may_have_text = answer is None and not tools.is_required
            alternatives.append((text, calls) if may_have_text else (calls,))

        with _blaming(tools.field if tools.tools and answer is None else field):
            grammar = self._rules.render(self._rules.choice(alternatives))
            if len(grammar) > MAX_GRAMMAR_LENGTH:
                raise Unsupported("it is too large to enforce; use fewer properties or enum values")
            self._trials.check_compiles(grammar)
        return grammar

    def _answer(self, answer: Answer) -> str:
        if answer is None:
            return self._rules.terminal(Spelling.RAW.any_text())
        if isinstance(answer, InputFormat):
            return self._rules.embedded(client_grammar(answer, self._trials, self._budget))
        values = JsonRules(self._rules, self._strings, self._trials, self._budget)
        symbol = values.value((Subschema(answer),))
        values.finish()
        self._rules.check_productive(symbol)
        return symbol

    def _calls(self, tools: ToolRules) -> str:
        # Of two tools with one name, the parser knows the last.
        by_name = {tool.name: tool for tool in tools.tools}
        arguments = {
            name: self._arguments(tool, tools.is_required) for name, tool in by_name.items()
        }
        call = self._call_rules.call(arguments)
        return call if tools.is_single else self._rules.repeat((call,), 1, None)

    def _arguments(self, tool: Tool, is_forced: bool) -> str:
        calls = self._call_rules
        is_custom = tool.kind == "custom" or tool.input_format is not None
        if tool.strict or (self._holds_loose_tools and (is_forced or is_custom)):
            try:
                return calls.custom_input(tool.input_format) if is_custom else calls.arguments(tool)
            except Unsupported as error:
                if tool.strict:
                    raise Unsupported(f"strict tool {tool.name!r:.64}: {error}") from None
        return calls.custom_input(None) if is_custom else calls.free_arguments


@contextlib.contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise invalid(f"{field}: {error}", field) from None
    except RecursionError:
        raise invalid(f"{field}: it nests too deeply", field) from None


def _cache_key(answer: Answer, tools: ToolRules) -> bytes:
    digest = hashlib.sha256(repr((type(answer), tools.is_required, tools.is_single)).encode())
    digest.update(json.dumps(answer, default=repr).encode())
    for tool in tools.tools:
        parameters = tool.parameters if tool.strict or tools.is_required else None
        fields = (tool.name, tool.kind, tool.strict, tool.input_format, parameters)
        digest.update(json.dumps(fields, default=repr).encode())
    return digest.digest()
