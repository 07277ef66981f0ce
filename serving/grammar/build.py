"""Builds the grammar of a request's answer, in llguidance's Lark syntax."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from serving.errors import RequestError, invalid
from serving.grammar.budget import Budget, Unsupported
from serving.grammar.build_queue import BuildQueue
from serving.grammar.call_rules import CallRules
from serving.grammar.client_regex import client_terminal
from serving.grammar.json_rules import JsonRules
from serving.grammar.patterns import Spelling
from serving.grammar.rules import Rules, Symbols
from serving.grammar.strings import Strings
from serving.grammar.subschema import Subschema
from serving.grammar.trials import Trials
from serving.protocol.limits import MAX_GRAMMAR_LENGTH
from serving.text.conversation import Json, Tool
from serving.text.vocabulary import Vocabulary

OPTIONAL_SHARE = 0.5  # Of a budget, for the attempts that have another to fall back on.

type Answer = Json | str | None  # A schema, a regex, or free text.


@dataclass(frozen=True)
class ToolRules:
    tools: Sequence[Tool]  # Those that may be called.
    is_required: bool = False  # At least one call. A named choice is one tool and this.
    is_single: bool = False  # One call at most.
    field: str = "tools"  # For error messages.


class GrammarBuilder:
    """Any thread but the event loop's may use it. Its methods wait for the build."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._trials = Trials(vocabulary)
        self._queue = BuildQueue()

    def for_regex(self, regex: str, field: str, tools: ToolRules | None = None) -> str:
        """The answer matches the regex, or is calls."""
        return self._grammar([regex], field, tools or ToolRules(()))

    def for_answer(
        self,
        schema: Json | None,
        field: str,
        tools: ToolRules | None = None,
        tighter_schema: Json | None = None,
    ) -> str:
        """With a schema, the answer is JSON that fits it, or calls. With none, its text is free.

        `tighter_schema` takes the schema's place if it can be enforced.
        """
        answers: list[Answer] = [tighter_schema, schema] if tighter_schema else [schema]
        return self._grammar(answers, field, tools or ToolRules(()))

    def _grammar(self, answers: list[Answer], field: str, tools: ToolRules) -> str:
        with _blaming(field):
            key = _cache_key(answers, field, tools)
        return self._queue.grammar(key, lambda: self._write(answers, field, tools))

    def _write(self, answers: list[Answer], field: str, tools: ToolRules) -> str:
        """Tries the answers in turn, within one budget."""
        attempts = [(answer, True) for answer in answers]
        if any(not tool.strict and _is_held(tool, tools) for tool in tools.tools):
            # A tool that is not strict is never the cause of a refusal, not even by its size.
            attempts.append((answers[-1], False))
        budget = Budget()

        def write(answer: Answer, holds_loose_tools: bool) -> str:
            writer = _Writer(self._vocabulary, self._trials, budget, holds_loose_tools)
            return writer.write(answer, field, tools)

        budget.share = OPTIONAL_SHARE
        for attempt in attempts[:-1]:
            with contextlib.suppress(RequestError):
                return write(*attempt)
        budget.share = 1.0
        return write(*attempts[-1])


class _Writer:
    """Writes one grammar. `holds_loose_tools` is whether it reads tools that are not strict."""

    def __init__(
        self, vocabulary: Vocabulary, trials: Trials, budget: Budget, holds_loose_tools: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._trials = trials
        self._budget = budget
        self._holds_loose_tools = holds_loose_tools
        self._rules = Rules(budget)
        self._strings = Strings(self._rules, trials, budget)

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
        if isinstance(answer, str):
            return self._rules.terminal(client_terminal(answer, self._trials, self._budget))
        values = JsonRules(self._rules, self._strings, self._trials, self._budget)
        symbol = values.value((Subschema(answer),))
        values.finish()
        self._rules.check_productive(symbol)
        return symbol

    def _calls(self, tools: ToolRules) -> str:
        # Of two tools with one name, the parser knows the last.
        by_name = {tool.name: tool for tool in tools.tools}
        arguments = {name: self._arguments(tool, tools) for name, tool in by_name.items()}
        call = self._call_rules.call(arguments)
        return call if tools.is_single else self._rules.repeat((call,), 1, None)

    def _arguments(self, tool: Tool, tools: ToolRules) -> str:
        calls = self._call_rules
        is_custom = tool.kind == "custom"
        if _is_held(tool, tools) and (tool.strict or self._holds_loose_tools):
            try:
                return calls.custom_input(tool.input_regex) if is_custom else calls.arguments(tool)
            except Unsupported as error:
                if tool.strict:
                    raise Unsupported(f"strict tool {tool.name!r:.64}: {error}") from None
        return calls.custom_input() if is_custom else calls.free_arguments


def _is_held(tool: Tool, tools: ToolRules) -> bool:
    """Whether its calls follow its schema or its regex, if that can be enforced."""
    return tool.strict or tools.is_required or bool(tool.input_regex)


@contextlib.contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise invalid(f"{field}: {error}", field) from None
    except RecursionError:
        raise invalid(f"{field}: it nests too deeply", field) from None


def _cache_key(answers: list[Answer], field: str, tools: ToolRules) -> bytes:
    """It has the fields, since a refusal names one."""
    request = (answers, field, tools.field, tools.is_required, tools.is_single)
    digest = hashlib.sha256(json.dumps(request).encode())
    for tool in tools.tools:
        parameters = tool.parameters if _is_held(tool, tools) else None
        fields = (tool.name, tool.kind, tool.strict, tool.input_regex, parameters)
        digest.update(json.dumps(fields).encode())
    return digest.digest()
