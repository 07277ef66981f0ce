"""Builds the grammar of a request's answer, in llguidance's Lark syntax."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from llguidance import LLMatcher

from serving.errors import invalid
from serving.grammar.limits import PARSER_LIMITS
from serving.text.conversation import Json, Tool
from serving.text.vocabulary import Vocabulary

_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r"[ ]|\n[ \t]{0,40}"}}


@dataclass(frozen=True)
class ToolRules:
    tools: Sequence[Tool]  # Those that may be called.
    is_required: bool = False  # At least one call. A named choice is one tool and this.
    is_single: bool = False  # One call at most.
    field: str = "tools"  # For error messages.


class GrammarBuilder:
    """Its methods take a while, so call them off the event loop."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tags = {tag: f"<[{token}]>" for tag, token in vocabulary.control.items()}

    def for_regex(self, regex: str, field: str) -> str:
        return _checked(LLMatcher.grammar_from_regex(regex), field)

    def for_answer(self, schema: Json | None, field: str, tools: ToolRules | None = None) -> str:
        """With a schema, the answer is JSON that fits it, or calls. With none, its text is free."""
        answer = "TEXT?" if schema is None else _checked_json(schema, field)
        lines = ["TEXT: /(?s:.+)/", f"answer: {answer}"]
        if tools is None or not tools.tools:
            return "\n".join(["start: answer", *lines])
        calls = "call" if tools.is_single else "call+"
        if tools.is_required:
            lines.append(f"start: {calls}")
        else:
            lines.append(f"start: answer | {'TEXT? ' if schema is None else ''}{calls}")
        bodies = " | ".join(self._call_body(tool, tools.field) for tool in tools.tools)
        lines.append(f"call: {self._tags['<tool_call>']} ({bodies}) {self._tags['</tool_call>']}")
        return "\n".join(lines)

    def _call_body(self, tool: Tool, field: str) -> str:
        parts = [json.dumps(tool.name)]
        for key, schema in tool.parameters.get("properties", {}).items():
            if schema.get("type") != "string":
                value = _checked_json({"$defs": tool.parameters.get("$defs", {})} | schema, field)
            elif "enum" in schema:
                value = f"({' | '.join(map(json.dumps, schema['enum']))})"
            else:
                value = f"/(?s:.{{0,{schema.get('maxLength', '')}}})/"
            parts += [self._tags["<arg_key>"], json.dumps(key), self._tags["</arg_key>"]]
            parts += [self._tags["<arg_value>"], value, self._tags["</arg_value>"]]
        return " ".join(parts)


def _checked_json(schema: Json, field: str) -> str:
    rule = f"%json {json.dumps(schema | _JSON_OPTIONS)}"
    _checked(f"start: {rule}", field)
    return rule


def _checked(grammar: str, field: str) -> str:
    if error := LLMatcher.validate_grammar(grammar, limits=PARSER_LIMITS):
        raise invalid(f"{field}: {error}", field)
    return grammar
