"""The types of a tool call's arguments.

GLM writes a string without quotes and any other value as JSON. So `5` may be a number or a string,
and the tool's JSON schema has to decide. Schemas come from clients, and may be malformed.
"""

import json
from collections.abc import Iterator
from typing import Any

import pydantic_core

from serving.text.conversation import Json
from serving.text.json_text import MAX_ARGUMENT_DEPTH, nesting_depth

SCHEMA_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


def parameter_names(parameters: Json) -> set[str]:
    """The names that any branch of the schema declares."""
    names: set[str] = set()
    for schema in _branches([parameters], parameters):
        names.update(_as_object(schema.get("properties")))
    return names


def required_names(parameters: Json) -> set[str]:
    """The names that any branch of the schema requires."""
    names: set[str] = set()
    for schema in _branches([parameters], parameters):
        names.update(name for name in _as_list(schema.get("required")) if isinstance(name, str))
    return names


def read_json_value(text: str) -> Any:
    """Raises ValueError unless every client can read the value, and send it back in a request."""
    value = pydantic_core.from_json(text)
    json.dumps(value, allow_nan=False)  # Refuses NaN and the infinities.
    if nesting_depth(text.encode()) > MAX_ARGUMENT_DEPTH:
        raise ValueError("nested too deeply")
    return value


def read_argument(parameters: Json, name: str, text: str) -> Any:
    return ArgumentReader(parameters, name).read(text)


class ArgumentReader:
    """Reads one argument. With no `name`, it reads any that the schema does not declare."""

    def __init__(self, parameters: Json, name: str | None) -> None:
        enum_values = []
        types = []
        for schema in _argument_schemas(parameters, name):
            enum_values += _enum_values(schema)
            types += _as_list(schema.get("type"))
        self._types = {kind for kind in types if isinstance(kind, str)}
        self._types.update(map(_schema_type, enum_values))
        if "number" in self._types:
            self._types.add("integer")
        self.enum_texts = {value for value in enum_values if isinstance(value, str)}
        self.expects_string = "string" in self._types

    def reads_as_json(self, schema_type: str) -> bool:
        """Whether the JSON of a value of this type stands for that value, and not for a string."""
        return not self.expects_string or schema_type in self._types

    def is_too_deep(self, text: str) -> bool:
        """Whether `read` gives up on an array or an object, and takes it for a string."""
        schema_type = {"[": "array", "{": "object"}.get(text[:1])
        if schema_type is None or not self.reads_as_json(schema_type):
            return False
        return nesting_depth(text.encode()) > MAX_ARGUMENT_DEPTH

    def read(self, text: str) -> Any:
        """The value that `text` stands for. Unless it is JSON of a fitting type, that is `text`."""
        try:
            value = read_json_value(text)
        except ValueError:
            return text
        # If the schema allows a string, the text stays one unless it is clearly something else.
        if self.expects_string and (text in self.enum_texts or text != text.strip()):
            return text
        is_json = not isinstance(value, str) and self.reads_as_json(_schema_type(value))
        return value if is_json else text


def _argument_schemas(parameters: Json, name: str | None) -> Iterator[Json]:
    """Every schema for the argument: its own, or if it has none, those for additional ones."""
    declared = []
    additional = []
    for branch in _branches([parameters], parameters):
        properties = _as_object(branch.get("properties"))
        if name is not None and name in properties:
            declared.append(properties[name])
        additional.append(branch.get("additionalProperties"))
    return _branches(declared or additional, parameters)


def _branches(schemas: list[Any], root: Json) -> Iterator[Json]:
    """The schemas and all that they combine or refer to, each once: references may form a cycle."""
    pending = list(schemas)
    seen = set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _as_list(schema.get(keyword))
        pending.append(_resolve(schema.get("$ref"), root))


def _resolve(reference: Any, root: Json) -> Any:
    """What a JSON pointer such as `#/$defs/name` points to in `root`, or None."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    node: Any = root
    for segment in reference.split("/")[1:]:
        key = segment.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(key)] if isinstance(node, list) else _as_object(node)[key]
        except (LookupError, ValueError):
            return None
    return node


def _enum_values(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))


def _schema_type(value: Any) -> str:
    return SCHEMA_TYPES.get(type(value), "null")


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
