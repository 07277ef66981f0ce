"""From what a request asks of its output to the `Constraint` that a worker gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic_core
from pydantic import BeforeValidator

from serving.errors import invalid
from serving.grammar.build import GrammarBuilder, ToolRules
from serving.protocol.sampling import Constraint
from serving.text.conversation import Json
from serving.text.parser import opens_reasoning
from serving.text.vocabulary import Vocabulary
from serving.validation import Body, EmptyAsNone

ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class OutputFormat:
    """The form of an answer's text. It has a schema or a regex."""

    field: str  # Where the request has it, for error messages.
    schema: Json | None = None
    # Enforced in place of `schema`, unless it cannot be honoured.
    tighter_schema: Json | None = None
    regex: str = ""
    instruction: str = ""  # What a conversation's prompt says about it.

    def grammar(self, grammars: GrammarBuilder, tools: ToolRules | None = None) -> str:
        """It compiles, so call it off the event loop."""
        if self.schema is None:
            return grammars.for_regex(self.regex, self.field, tools)
        return grammars.for_answer(self.schema, self.field, tools, self.tighter_schema)


def _parse_text(schema: Any) -> Any:
    if not isinstance(schema, str):
        return schema
    try:
        return pydantic_core.from_json(schema, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"is not JSON: {error}") from None


# SGLang and vLLM take a schema as an object, or as that object's text.
OptionalSchema = Annotated[Json | None, BeforeValidator(_parse_text), EmptyAsNone]


class FormatOptions(Body):
    """SGLang's fields for an answer's format. A subclass adds those of its API."""

    json_schema: OptionalSchema = None
    regex: str = ""

    def formats(self) -> list[OutputFormat | None]:
        """One for each field that can ask for a format."""
        return [schema_format("json_schema", self.json_schema), regex_format("regex", self.regex)]

    def output_format(self) -> OutputFormat | None:
        formats = [output_format for output_format in self.formats() if output_format]
        if len(formats) > 1:
            first, second, *_ = formats
            message = f"{first.field} and {second.field} both set the answer's format; send one"
            raise invalid(message, second.field)
        return formats[0] if formats else None


def schema_format(field: str, schema: Json | None) -> OutputFormat | None:
    return None if schema is None else OutputFormat(field, schema=schema)


def regex_format(field: str, regex: str) -> OutputFormat | None:
    return OutputFormat(field, regex=regex) if regex else None


def make_constraint(
    vocabulary: Vocabulary, prompt: Sequence[int], grammar: str, thinking_budget: int | None = None
) -> Constraint | None:
    """Returns None if there is nothing to enforce, which keeps the request on the fast path."""
    if not grammar and thinking_budget is None:
        return None
    if opens_reasoning(vocabulary, prompt):
        return Constraint(grammar, starts_in_reasoning=True, thinking_budget=thinking_budget)
    return Constraint(grammar) if grammar else None
