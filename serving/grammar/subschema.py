"""A place in a client's JSON schema. Whatever is read from it is checked first."""

import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from serving.grammar.budget import Unsupported

_MAX_PATH_LENGTH = 200  # In error messages.


class Subschema:
    """Two are equal if they are the same object in the schema, however they were reached."""

    def __init__(self, value: Any, path: str = "#", base: "Subschema | None" = None) -> None:
        self.value = value
        self.path = path
        identifier = value.get("$id") if isinstance(value, dict) else None
        is_resource = isinstance(identifier, str) and not identifier.startswith("#")
        self._base: Subschema = self if base is None or is_resource else base

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Subschema) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)

    def fault(self, keyword: str, problem: str) -> str:
        return f"{keyword} at {self.path} {problem}"

    def refuse(self, keyword: str, problem: str) -> Unsupported:
        return Unsupported(self.fault(keyword, problem))

    def get(self, keyword: str, kind: Any = object, described: str = "") -> Any:
        """None if it is absent. Some clients write an absent keyword as null."""
        value = self.value.get(keyword)
        if value is not None and not isinstance(value, kind):
            raise self.refuse(keyword, f"must be {described}")
        return value

    def number(self, keyword: str) -> float | None:
        value: float | None = self.get(keyword, int | float, "a number")
        if isinstance(value, bool) or (isinstance(value, float) and not math.isfinite(value)):
            raise self.refuse(keyword, "must be a finite number")
        return value

    def count(self, keyword: str) -> int | None:
        value = self.number(keyword)
        if value is not None and (value < 0 or value % 1):
            raise self.refuse(keyword, "must be a whole number, and not negative")
        return None if value is None else int(value)

    def names(self, keyword: str) -> list[str]:
        names: list[str] = self.get(keyword, list, "an array of strings") or []
        if not all(isinstance(name, str) for name in names):
            raise self.refuse(keyword, "must be an array of strings")
        return names

    def child(self, keyword: str) -> "Subschema | None":
        return None if self.get(keyword) is None else self._step(keyword)

    def entry(self, keyword: str, name: str) -> "Subschema | None":
        has_it = name in (self.get(keyword, dict, "an object") or {})
        return self._step(keyword)._step(name) if has_it else None

    def length(self, keyword: str) -> int:
        return len(self.get(keyword, list, "an array") or [])

    def elements(self, keyword: str) -> Iterator["Subschema"]:
        for index in range(self.length(keyword)):
            yield self._step(keyword)._step(index)

    def target(self) -> "Subschema | None":
        """What its `$ref` points to."""
        reference = self.get("$ref", str, "a string")
        if reference is None:
            return None
        if reference != "#" and not reference.startswith("#/"):
            problem = "must point into this schema, as #/$defs/name does; nothing is fetched"
            raise self.refuse("$ref", problem)
        place = self._base
        for segment in unquote(reference).split("/")[1:]:
            key = segment.replace("~1", "/").replace("~0", "~")
            try:
                place = place._step(int(key) if isinstance(place.value, list) else key)
            except (LookupError, TypeError, ValueError):
                raise self.refuse("$ref", f"points to nothing: {reference:.100}") from None
        return place

    def _step(self, key: str | int) -> "Subschema":
        path = f"{self.path}/{key!s:.64}"
        if len(path) > _MAX_PATH_LENGTH:
            path = "..." + path[-_MAX_PATH_LENGTH:]
        return Subschema(self.value[key], path, self._base)


type Node = tuple[Subschema, ...]  # The schemas that one value must all fit. With none, any does.
