"""Tools and past calls, as far as the APIs agree on them."""

import contextlib
import json
from typing import Any

import pydantic_core
from pydantic import AliasChoices, Field

from serving.text.conversation import Call, Json, Tool, Withdrawal
from serving.text.json_text import replace_half_pairs
from serving.validation import Body, refuse

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
STRINGS = {"type": "array", "items": STRING}


def object_schema(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required}


class Function(Body):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    input_examples: Any = None
    output_schema: Any = None
    format: Json = {}  # Of a custom tool.
    defer_loading: bool = False
    strict: bool = False

    def tool(self) -> Tool:
        description = self.describe(self.description)
        return Tool(self.name, description, self.parameters, self.defer_loading, strict=self.strict)

    def custom_tool(self) -> Tool:
        """OpenAI's custom tool takes free text, which the model sees as its only argument."""
        parameters = object_schema(["input"], input=STRING)
        return Tool(
            self.name,
            self.describe(self.description),
            parameters,
            self.defer_loading,
            kind="custom",
            input_regex=self._input_regex(),
        )

    def _input_regex(self) -> str:
        """A Lark grammar is only shown to the model: an ambiguous one would slow every stream."""
        match self.format.get("grammar", self.format):
            case {"syntax": "regex", "definition": str(definition)}:
                return definition
        return ""

    def describe(self, description: str) -> str:
        """Appends to the description whatever a tool's declaration has no field for."""
        grammar = self.format.get("grammar", self.format)
        if isinstance(grammar, dict) and grammar.get("definition"):
            description += f"\n\nThe input's grammar:\n{grammar['definition']}"
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description += f"\n\nExamples of input:\n{examples}"
        if self.output_schema:
            schema = json.dumps(self.output_schema, ensure_ascii=False)
            description += f"\n\nThe output's schema:\n{schema}"
        return description


class TypedFunction(Function):
    """A tool in an API that also has tools of its own, which need no name."""

    name: str = ""
    type: str

    def check_is_function(self, *function_types: str) -> None:
        """Checks a tool that is neither hosted nor predefined.

        The client expects to run it, so a tool that cannot be declared is refused, not dropped.
        """
        has_schema = self.name and self.parameters
        if self.type not in function_types and not has_schema:
            advice = (
                f"this server cannot offer the model a {self.type:.64} tool, "
                "so declare it as a function with a schema"
            )
            raise refuse("type", advice)
        if not self.name:
            raise ValueError("a tool needs a name")


def tools_withdrawn(names: list[str]) -> Withdrawal:
    return Withdrawal(f"These tools are withdrawn, so do not call them: {', '.join(names)}", names)


def read_arguments(arguments: Any) -> Json:
    """Reads the arguments of a past call.

    Anything but a JSON object becomes a single argument, so that the model sees what it wrote.
    """
    value = arguments
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            text = replace_half_pairs(arguments.encode()).strip()
            value = pydantic_core.from_json(text or b"{}")
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"arguments": arguments}


def arguments_json(call: Call) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def custom_input(call: Call) -> str:
    """The free text of a call to a custom tool.

    If the model wrote any other arguments, all are sent as JSON. The client's complaint then shows
    the model its mistake.
    """
    text = call.arguments.get("input")
    if isinstance(text, str) and len(call.arguments) == 1:
        return text
    return arguments_json(call)
