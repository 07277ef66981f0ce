"""The fields in which OpenAI's, Anthropic's and vLLM's APIs ask for an answer's format."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from serving.output_format import (
    ANY_OBJECT,
    FormatOptions,
    OptionalSchema,
    OutputFormat,
    regex_format,
    schema_format,
)
from serving.text.conversation import Json
from serving.validation import Body, EmptyAsNone

Choices = Annotated[list[str], Field(max_length=65_536, fail_fast=True)]


class ResponseFormat(Body):
    """Chat Completions has the schema's fields under `json_schema`; the others, beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    description: str = ""
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None  # A schema is always enforced.

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, fields: Any) -> Any:
        match fields:
            case {"json_schema": dict(inner)}:
                given = {name: value for name, value in inner.items() if value is not None}
                return given | fields
        return fields

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.schema_ is None:
            raise ValueError("the type json_schema needs a schema")
        return self

    def output_format(self, field: str) -> OutputFormat | None:
        if self.type == "text":
            return None
        if self.schema_ is None:
            return OutputFormat(field, ANY_OBJECT)
        # The mask alone would leave the model's reasoning blind to the keys and their descriptions.
        schema = json.dumps(self.schema_, ensure_ascii=False)
        instruction = f"Answer with JSON that fits this schema:\n{schema}\n{self.description}"
        return OutputFormat(field, self.schema_, instruction=instruction.rstrip())

    def echo(self) -> Json:
        """As a reply of the Responses API repeats it."""
        if self.type != "json_schema":
            return {"type": self.type}
        return self.model_dump(by_alias=True, exclude_unset=True) | {"name": self.name}


OptionalFormat = Annotated[ResponseFormat | None, EmptyAsNone]


def read_format(field: str, response_format: ResponseFormat | None) -> OutputFormat | None:
    return response_format.output_format(field) if response_format else None


class StructuredOutputs(Body):
    """vLLM's."""

    unsupported = {
        **dict.fromkeys(["grammar", "structural_tag", "whitespace_pattern"], ()),
        **dict.fromkeys(["disable_any_whitespace", "disable_additional_properties"], (False,)),
    }

    schema_: OptionalSchema = Field(None, alias="json")
    json_object: bool = False
    regex: str = ""
    choice: Choices = []

    def formats(self) -> list[OutputFormat | None]:
        any_object = ANY_OBJECT if self.json_object else None
        return [
            schema_format("structured_outputs.json", self.schema_),
            schema_format("structured_outputs.json_object", any_object),
            regex_format("structured_outputs.regex", self.regex),
            regex_format("structured_outputs.choice", _one_of(self.choice)),
        ]


class ApiFormatOptions(FormatOptions):
    response_format: OptionalFormat = None
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: OptionalSchema = None  # These three are vLLM's older names.
    guided_regex: str = ""
    guided_choice: Choices = []

    def formats(self) -> list[OutputFormat | None]:
        return [
            read_format("response_format", self.response_format),
            *super().formats(),
            *self.structured_outputs.formats(),
            schema_format("guided_json", self.guided_json),
            regex_format("guided_regex", self.guided_regex),
            regex_format("guided_choice", _one_of(self.guided_choice)),
        ]


def _one_of(texts: list[str]) -> str:
    """A regex that matches exactly these texts."""
    return "|".join(f"({''.join(map(_escape, text))})" for text in texts)


def _escape(character: str) -> str:
    """`re.escape` writes Python's syntax, and llguidance reads Rust's."""
    return character if character.isalnum() else f"\\x{{{ord(character):x}}}"
