"""Tools and past calls, as far as the APIs agree on them."""

import contextlib
import json
from typing import Any

import pydantic_core
from pydantic import AliasChoices, Field

from serving.text.conversation import Call, Json, Passage, Tool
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

    def tool(self) -> Tool:
        return Tool(self.name, self.describe(self.description), self.parameters, self.defer_loading)

    def custom_tool(self) -> Tool:
        """OpenAI's custom tool takes free text. The model knows that as its one argument."""
        parameters = object_schema(["input"], input=STRING)
        return Tool(
            self.name,
            self.describe(self.description),
            parameters,
            self.defer_loading,
            kind="custom",
        )

    def describe(self, description: str) -> str:
        """With what a declaration has no field for. A grammar is only shown, since decoding cannot enforce it."""
        grammar = self.format.get("grammar", self.format)
        if isinstance(grammar, dict) and grammar.get("definition"):
            description += f"\n\nThe input's grammar:\n{grammar['definition']}"
        if self.input_examples:
            description += (
                f"\n\nExamples of input:\n{json.dumps(self.input_examples, ensure_ascii=False)}"
            )
        if self.output_schema:
            description += (
                f"\n\nThe output's schema:\n{json.dumps(self.output_schema, ensure_ascii=False)}"
            )
        return description


class TypedFunction(Function):
    """A tool in an API that also has tools of its own, which need no name."""

    name: str = ""
    type: str

    def check_is_function(self, *function_types: str) -> None:
        """For a tool that is neither hosted nor known by its type. The client runs it, so it must not be dropped."""
        if self.type not in function_types and not (self.name and self.parameters):
            advice = f"this server cannot offer the model a {self.type:.64} tool, so declare it as a function with a schema"
            raise refuse("type", advice)
        if not self.name:
            raise ValueError("a tool needs a name")


def tools_withdrawn(names: list[str]) -> Passage:
    return Passage(f"These tools are withdrawn, so do not call them: {', '.join(names)}")


def read_arguments(arguments: Any) -> Json:
    """Of a past call. What is no JSON object is shown as the one argument, so that the model sees what it wrote."""
    value = arguments
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            value = pydantic_core.from_json(replace_half_pairs(arguments.encode()).strip() or b"{}")
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"arguments": arguments}


def arguments_json(call: Call) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def custom_input(call: Call) -> str:
    """Any other arguments go as JSON, so that the client's complaint shows the model its mistake."""
    text = call.arguments.get("input")
    return text if isinstance(text, str) and len(call.arguments) == 1 else arguments_json(call)
