"""The types of a call's arguments. GLM writes a string as it is and any other value as JSON, so the schema decides."""

import json
from collections.abc import Iterator
from typing import Any

import pydantic_core

from serving.text.conversation import Json
from serving.text.json_text import MAX_ARGUMENT_DEPTH, nesting_depth

TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


def parameter_names(parameters: Json) -> set[str]:
    return {
        name
        for schema in _branches([parameters], parameters)
        for name in _object(schema.get("properties"))
    }


def required_names(parameters: Json) -> set[str]:
    """Those that any branch of the schema requires."""
    listed = (
        name
        for schema in _branches([parameters], parameters)
        for name in _list(schema.get("required"))
    )
    return {name for name in listed if isinstance(name, str)}


def read_json_value(text: str) -> Any:
    """A ValueError unless it is JSON that every client can read, and can send back inside a request."""
    value = pydantic_core.from_json(text)
    json.dumps(value, allow_nan=False)
    if nesting_depth(text.encode()) > MAX_ARGUMENT_DEPTH:
        raise ValueError("nested too deeply")
    return value


def read_argument(parameters: Json, name: str, text: str) -> Any:
    """The value that `text` stands for. What is no JSON of a fitting type stays text, byte for byte."""
    try:
        value = read_json_value(text)
    except ValueError:
        return text
    if isinstance(value, str):
        return text
    owners = list(_branches([parameters], parameters))
    own = [
        properties[name]
        for owner in owners
        if name in (properties := _object(owner.get("properties")))
    ]
    schemas = list(
        _branches(own or [owner.get("additionalProperties") for owner in owners], parameters)
    )
    listed = [option for schema in schemas for option in _options(schema)]
    types = [
        *map(_type_of, listed),
        *(kind for schema in schemas for kind in _list(schema.get("type"))),
    ]
    if "string" not in types:
        return value
    fits = _type_of(value) in types or (_type_of(value) == "integer" and "number" in types)
    return value if fits and text not in listed and text == text.strip() else text


def _branches(schemas: list[Any], root: Json) -> Iterator[Json]:
    """The schemas and all that they combine or refer to, each once: references may form a cycle."""
    waiting = list(schemas)
    seen = set()
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting += [
                branch for word in ("anyOf", "oneOf", "allOf") for branch in _list(schema.get(word))
            ]
            waiting.append(_resolve(schema.get("$ref"), root))


def _resolve(reference: Any, root: Json) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        children = (
            {str(index): item for index, item in enumerate(found)}
            if isinstance(found, list)
            else _object(found)
        )
        found = children.get(step.replace("~1", "/").replace("~0", "~"))
    return found


def _options(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else _list(schema.get("enum"))


def _type_of(value: Any) -> str:
    return TYPES.get(type(value), "null")


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
