"""Reads a request's JSON into a pydantic model, or refuses it with a 400 that names the field."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from serving.errors import invalid
from serving.text.json_text import quote_deep_arguments, replace_half_pairs

MAX_PROBLEMS = 3  # That one error message describes.

# Maps an option that is not supported to its neutral values: those that would change nothing, and
# are accepted. Null and empty values are always neutral.
type Unsupported = dict[str, tuple[Any, ...]]

# The options of SGLang's engine that this engine lacks.
ENGINE_UNSUPPORTED: Unsupported = {
    "stop_regex": (),
    "ebnf": (),
    "structural_tag": (),
    "lora_path": (),
    "image_data": (),
    "custom_logit_processor": (),
    "token_ids_logprob": (),
}


# Clients that fill in every field they know send these empty.
UNSET_IF_EMPTY = {
    *("n", "best_of", "min_p", "min_tokens", "min_new_tokens", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("regex", "structured_outputs", "guided_regex", "guided_choice"),
}


def is_neutral(value: Any, neutral_values: tuple[Any, ...]) -> bool:
    return value in (None, "", [], {}, *neutral_values)


# For an optional field that some clients send empty.
EmptyAsNone = BeforeValidator(lambda value: None if is_neutral(value, ()) else value)


def refuse(field: str, advice: str) -> PydanticCustomError:
    """An error for a model's validator to raise. The advice says what to send instead."""
    context = {"field": field, "advice": advice}
    return PydanticCustomError("unsupported", "is not supported; {advice}", context)


class Body(BaseModel):
    """A JSON object in a request. Unknown fields are ignored, and `unsupported` ones refused.

    Null means the default, because routers send null for what their client left out.
    """

    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[Unsupported] = {}
    # For an unsupported option, what the caller can do instead.
    alternatives: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported_and_drop_nulls(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, neutral_values in cls.unsupported.items():
            if not is_neutral(body.get(name), neutral_values):
                raise refuse(name, cls._advice(name))
        return {name: value for name, value in body.items() if not _is_unset(name, value)}

    @classmethod
    def _advice(cls, name: str) -> str:
        advice = "leave it out"
        if neutral_values := cls.unsupported[name]:
            advice += " or send " + " or ".join(json.dumps(value) for value in neutral_values)
        if name in cls.alternatives:
            advice += f", and {cls.alternatives[name]}"
        return advice


def _is_unset(name: str, value: Any) -> bool:
    return value is None or (name in UNSET_IF_EMPTY and is_neutral(value, ()))


def validate_json[T: BaseModel](body: bytes | bytearray, kind: type[T]) -> T:
    try:
        return _validate_with_deep_arguments(replace_half_pairs(body), kind)
    except ValidationError as error:
        field = _field_path(_problems(error)[0])
        raise invalid(describe(error), field or None) from error


def validate_dict[T: BaseModel](body: Mapping[str, Any], kind: type[T]) -> T:
    """For a caller in Python. It goes through JSON, so the rules and messages are those of HTTP.

    Tuples, ranges and NumPy's arrays and numbers are read as lists and numbers.
    """
    try:
        text = json.dumps(dict(body), default=_array_as_list)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"the request cannot be written as JSON: {error}") from error
    return validate_json(text.encode(), kind)


def _array_as_list(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return value.tolist()


def _validate_with_deep_arguments[T: BaseModel](body: bytes, kind: type[T]) -> T:
    """A past tool call's arguments may nest deeper than the parser goes. They are read as text."""
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problem = _problems(error)[0]
        is_too_deep = problem["type"] == "json_invalid" and "recursion limit" in problem["msg"]
        if not is_too_deep:
            raise
    return kind.model_validate_json(quote_deep_arguments(body))


def describe(error: ValidationError) -> str:
    return "; ".join(_sentence(problem) for problem in _problems(error))


def _problems(error: ValidationError) -> list[ErrorDetails]:
    return error.errors(include_url=False, include_input=False)[:MAX_PROBLEMS]


def _field_path(problem: ErrorDetails) -> str:
    path = list(problem["loc"])
    if problem["type"] == "unsupported":
        path.append(problem["ctx"]["field"])
    return ".".join(map(str, path))


def _sentence(problem: ErrorDetails) -> str:
    field = _field_path(problem) or "the body"
    message = problem["msg"]
    match problem["type"]:
        case "unsupported":
            return f"{field} {message}"
        case "missing":
            return f"{field} is required"
        case "literal_error":
            return f"this {field} is not supported; send {problem['ctx']['expected']}"
        case "value_error":
            return f"{field}: {problem['ctx']['error']}"
        case "greater_than" | "greater_than_equal" | "less_than" | "less_than_equal":
            return message.replace("Input should", f"{field} must")
    return f"{field}: {message.replace(' after validation', '')}"
