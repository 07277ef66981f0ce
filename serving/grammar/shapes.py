"""What a schema asks of the values of one type, once allOf, anyOf, oneOf and $ref are resolved."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from serving.grammar.subschema import Node, Subschema

# No reply is this long. A larger upper bound is lowered to it, and a larger lower bound is refused.
MAX_COUNT = 4_000_000
MAX_PREFIX_ITEMS = 200
MAX_MULTIPLE = 1e15
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


@dataclass(frozen=True)
class Constants:
    values: tuple[Any, ...]


@dataclass(frozen=True)
class Count:
    """Of characters, items or properties."""

    least: int = 0
    most: int | None = None

    def __contains__(self, count: int) -> bool:
        return self.least <= count and (self.most is None or count <= self.most)

    @property
    def is_empty(self) -> bool:
        return self.least not in self

    def overlaps(self, other: "Count") -> bool:
        return self.least in other or other.least in self


@dataclass(frozen=True)
class Number:
    is_integer: bool
    minimum: float = -math.inf
    excludes_minimum: bool = False
    maximum: float = math.inf
    excludes_maximum: bool = False
    multiple_of: Fraction | None = None

    def __contains__(self, value: float) -> bool:
        if abs(value) == math.inf or (self.is_integer and value % 1):
            return False
        is_above = value > self.minimum if self.excludes_minimum else value >= self.minimum
        is_below = value < self.maximum if self.excludes_maximum else value <= self.maximum
        if not (is_above and is_below):
            return False
        return self.multiple_of is None or Fraction(repr(value)) % self.multiple_of == 0

    def is_below(self, other: "Number") -> bool:
        if self.maximum == other.minimum:
            return self.excludes_maximum or other.excludes_minimum
        return self.maximum < other.minimum


@dataclass(frozen=True)
class String:
    length: Count = Count()
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Array:
    prefix: tuple[Node, ...]
    items: Node  # After the prefix.
    length: Count
    is_unique: bool


@dataclass(frozen=True)
class Object:
    parts: Node  # `SchemaReader.member` finds a key's schemas in them.
    keys: tuple[str, ...]  # Those that it declares or requires, in order.
    required: frozenset[str]
    size: Count
    names: Node  # What every key must fit.
    patterns: tuple[str, ...]
    # Whether a reply may have keys that it does not declare and that match no pattern. JSON Schema
    # allows them unless told not to, but a client that lists properties expects only those.
    is_open: bool


type Shape = Constants | Number | String | Array | Object


def read_shapes(parts: Node) -> Iterator[Shape]:
    """One for each type that all the parts allow. It reads only their own keywords."""
    types = set(TYPES)
    for part in parts:
        types &= _types(part)
    if "object" in types:
        yield _object(parts)
    if "array" in types:
        yield _array(parts)
    if "string" in types:
        length = _count(parts, "minLength", "maxLength")
        yield String(length, _texts(parts, "pattern"), _texts(parts, "format"))
    if "integer" in types:
        yield _number(parts, is_integer="number" not in types)
    if "boolean" in types:
        yield Constants((True, False))
    if "null" in types:
        yield Constants((None,))


def children(parts: Node, keyword: str) -> Node:
    return tuple(child for part in parts if (child := part.child(keyword)))


def _types(part: Subschema) -> set[str]:
    declared = part.get("type")
    if declared is None:
        return set(TYPES)
    types = [declared] if isinstance(declared, str) else part.names("type")
    if not set(types) <= set(TYPES):
        raise part.refuse("type", f"must be one of {', '.join(TYPES)}")
    return {*types, "integer"} if "number" in types else set(types)


def _texts(parts: Node, keyword: str) -> tuple[str, ...]:
    return tuple(text for part in parts if (text := part.get(keyword, str, "a string")))


def _count(parts: Node, lower_keyword: str, upper_keyword: str) -> Count:
    least = 0
    upper_bounds = []
    for part in parts:
        least = max(least, part.count(lower_keyword) or 0)
        if least > MAX_COUNT:
            raise part.refuse(lower_keyword, f"may be at most {MAX_COUNT:,}")
        if (most := part.count(upper_keyword)) is not None:
            upper_bounds.append(min(most, MAX_COUNT))
    return Count(least, min(upper_bounds, default=None))


def _number(parts: Node, is_integer: bool) -> Number:
    minimum, excludes_minimum = _bound(parts, "minimum", "exclusiveMinimum", sign=1)
    maximum, excludes_maximum = _bound(parts, "maximum", "exclusiveMaximum", sign=-1)
    steps = []
    for part in parts:
        if (step := part.number("multipleOf")) is not None:
            if not 1 / MAX_MULTIPLE <= step <= MAX_MULTIPLE:
                raise part.refuse(
                    "multipleOf", f"must be from 1/{MAX_MULTIPLE:g} to {MAX_MULTIPLE:g}"
                )
            steps.append(Fraction(repr(step)))
    multiple_of = None
    if steps:
        numerator = math.lcm(*(step.numerator for step in steps))
        denominator = 1 if is_integer else math.gcd(*(step.denominator for step in steps))
        multiple_of = Fraction(numerator, denominator)
    return Number(is_integer, minimum, excludes_minimum, maximum, excludes_maximum, multiple_of)


def _bound(parts: Node, keyword: str, exclusive_keyword: str, sign: int) -> tuple[float, bool]:
    """The tightest bound, and whether it is exclusive. `sign` makes it a lower bound."""
    bounds = [(-math.inf, False)]
    for part in parts:
        exclusive = part.get(exclusive_keyword)
        if (bound := part.number(keyword)) is not None:
            bounds.append((sign * bound, exclusive is True))  # Draft 4 has a boolean there.
        if not isinstance(exclusive, bool) and part.number(exclusive_keyword) is not None:
            bounds.append((sign * exclusive, True))
    tightest, is_exclusive = max(bounds)
    return sign * tightest, is_exclusive


def _array(parts: Node) -> Array:
    layouts = []
    for part in parts:
        is_old_tuple = isinstance(part.get("items"), list)  # From before draft 2020-12.
        first, rest = ("items", "additionalItems") if is_old_tuple else ("prefixItems", "items")
        if part.length(first) > MAX_PREFIX_ITEMS:
            raise part.refuse(first, f"may have at most {MAX_PREFIX_ITEMS} schemas")
        layouts.append((list(part.elements(first)), part.child(rest)))

    def item_at(index: int) -> Node:
        schemas = (first[index] if index < len(first) else rest for first, rest in layouts)
        return tuple(schema for schema in schemas if schema)

    prefix_length = max((len(first) for first, _ in layouts), default=0)
    return Array(
        prefix=tuple(map(item_at, range(prefix_length))),
        items=item_at(prefix_length),
        length=_count(parts, "minItems", "maxItems"),
        is_unique=any(part.get("uniqueItems", bool, "a boolean") for part in parts),
    )


def _object(parts: Node) -> Object:
    declared = _keys(parts, "properties")
    patterns = _keys(parts, "patternProperties")
    required = [key for part in parts for key in part.names("required")]
    for part in parts:
        # Pydantic reads a tagged union only with its tag, even if the tag has a default.
        match part.get("discriminator"):
            case {"propertyName": str(tag)} if tag in declared:
                required.append(tag)
    return Object(
        parts=parts,
        keys=tuple(dict.fromkeys([*declared, *required])),
        required=frozenset(required),
        size=_count(parts, "minProperties", "maxProperties"),
        names=children(parts, "propertyNames"),
        patterns=patterns,
        is_open=bool(children(parts, "additionalProperties")) or not (declared or patterns),
    )


def _keys(parts: Node, keyword: str) -> tuple[str, ...]:
    keys = (key for part in parts for key in part.get(keyword, dict, "an object") or {})
    return tuple(dict.fromkeys(keys))
