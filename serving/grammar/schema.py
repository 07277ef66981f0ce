"""Reads a JSON schema as a choice between shapes."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from serving.grammar.budget import Budget, Unsupported
from serving.grammar.shapes import Array, Constants, Number, Object, Shape, String, read_shapes
from serving.grammar.subschema import Node, Subschema

MAX_COMBINATOR_DEPTH = 64  # Of allOf, anyOf, oneOf and $ref, with no property or item between.
# The keywords that constrain a value in a way that we cannot. Any other unknown one is a note.
REFUSED_KEYWORDS = (
    "not",
    "if",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
)
_NO_VALUE = (Subschema(False),)


@dataclass(frozen=True)
class _Conjunction:
    """One way through every anyOf and oneOf."""

    parts: Node = ()
    rivals: Node = ()  # The other options of each oneOf, which a value must not fit.


@dataclass(frozen=True)
class Branch:
    shapes: list[Shape]
    constants: dict[Hashable, Any] | None  # By `_identity`. None if it has no enum or const.
    rivals: Node


class SchemaReader:
    def __init__(self, budget: Budget, search: Callable[[str, str], bool]) -> None:
        """`search` says whether a pattern is found in a text."""
        self._budget = budget
        self._search = search
        self._branches: dict[Node, list[Branch]] = {}
        self._conjunctions: dict[Subschema, list[_Conjunction]] = {}

    def branches(self, node: Node) -> list[Branch]:
        self._budget.spend()
        if node not in self._branches:
            options = self._product(self._expand(schema, ancestors=()) for schema in node)
            self._branches[node] = [self._branch(option) for option in options]
        return self._branches[node]

    def shapes(self, branch: Branch) -> Iterator[Shape]:
        """Constants that come out fit the whole branch. Other shapes may also fit its rivals."""
        shapes = branch.shapes
        if branch.constants is not None:
            shapes = [Constants(tuple(branch.constants.values()))]
        for shape in shapes:
            if not isinstance(shape, Constants):
                yield shape
            elif values := [value for value in shape.values if self._is_in(branch, value)]:
                yield Constants(tuple(values))

    def member(self, shape: Object, key: str) -> Node:
        """What the key's value must fit."""
        if shape.names and not self.accepts(shape.names, key):
            return _NO_VALUE
        patterns = [pattern for pattern in shape.patterns if self._search(pattern, key)]
        return self.member_matching(shape, patterns, key)

    def member_matching(self, shape: Object, patterns: list[str], key: str | None = None) -> Node:
        """The same, for a key that matches these patterns. With no `key`, for undeclared ones."""
        node: list[Subschema] = []
        for part in shape.parts:
            self._budget.spend(1 + len(shape.patterns))
            found = [part.entry("patternProperties", pattern) for pattern in patterns]
            if key is not None:
                found.insert(0, part.entry("properties", key))
            node += filter(None, found if any(found) else [part.child("additionalProperties")])
        return tuple(dict.fromkeys(node))

    def accepts(self, node: Node, value: Any) -> bool:
        return any(self._is_in(branch, value) for branch in self.branches(node))

    def fits(self, shape: Shape, value: Any) -> bool:
        """Formats do not count: a constant that a schema lists is taken to have its format."""
        self._budget.spend()
        match shape, value:
            case Constants(), _:
                return any(value is constant for constant in shape.values)
            case Number(), int() | float() if not isinstance(value, bool):
                return value in shape
            case String(), str():
                has_length = len(value) in shape.length
                return has_length and all(self._search(each, value) for each in shape.patterns)
            case Array(), list():
                return self._fits_array(shape, value)
            case Object(), dict():
                has_keys = len(value) in shape.size and shape.required <= value.keys()
                members = ((self.member(shape, key), item) for key, item in value.items())
                return has_keys and all(self.accepts(node, item) for node, item in members)
        return False

    def distinct(self, values: Iterable[Any]) -> dict[Hashable, Any]:
        return {self._identity(value): value for value in values}

    def _fits_array(self, shape: Array, items: list[Any]) -> bool:
        if shape.is_unique and len(self.distinct(items)) < len(items):
            return False
        nodes = [*shape.prefix, *[shape.items] * len(items)]
        return len(items) in shape.length and all(map(self.accepts, nodes, items))

    def _is_in(self, branch: Branch, value: Any) -> bool:
        if branch.constants is not None and self._identity(value) not in branch.constants:
            return False
        if not any(self.fits(shape, value) for shape in branch.shapes):
            return False
        return not any(self.accepts((rival,), value) for rival in branch.rivals)

    def _identity(self, value: Any) -> Hashable:
        """Equal for equal JSON values: 1 is 1.0, but it is not true."""
        self._budget.spend()
        if isinstance(value, list):
            return tuple(map(self._identity, value))
        if isinstance(value, dict):
            return frozenset((key, self._identity(item)) for key, item in value.items())
        return (bool, value) if isinstance(value, bool) else value

    def _branch(self, conjunction: _Conjunction) -> Branch:
        constants: dict[Hashable, Any] | None = None
        for part in conjunction.parts:
            self._budget.spend(10 + _num_entries(part))
            lists = [part.get("enum", list, "an array")]
            if "const" in part.value:
                lists.append([part.value["const"]])
            for listed in (self.distinct(values) for values in lists if values is not None):
                earlier = listed if constants is None else constants
                constants = {key: value for key, value in listed.items() if key in earlier}
        return Branch(list(read_shapes(conjunction.parts)), constants, conjunction.rivals)

    def _expand(self, schema: Subschema, ancestors: Node) -> list[_Conjunction]:
        if isinstance(schema.value, bool):
            return [_Conjunction()] if schema.value else []
        if not isinstance(schema.value, dict):
            raise Unsupported(f"the schema at {schema.path} must be an object or a boolean")
        if schema in ancestors:
            raise ancestors[-1].refuse("$ref", "is a cycle with no property or item in it")
        if len(ancestors) > MAX_COMBINATOR_DEPTH:
            raise schema.refuse("allOf, anyOf, oneOf or $ref", "nests too deeply")
        if schema not in self._conjunctions:
            self._conjunctions[schema] = self._product(self._factors(schema, (*ancestors, schema)))
        return self._conjunctions[schema]

    def _factors(self, schema: Subschema, ancestors: Node) -> Iterator[list[_Conjunction]]:
        """A value fits the schema if it fits one conjunction of each factor."""
        if schema.get("not") in ({}, True):  # Zod writes `never` and `undefined` so.
            yield []
            return
        for keyword in REFUSED_KEYWORDS:
            if schema.get(keyword) is not None:
                raise schema.refuse(keyword, "is not supported")
        yield [_Conjunction((schema,))]
        if target := schema.target():
            yield self._expand(target, ancestors)
        for element in schema.elements("allOf"):
            yield self._expand(element, ancestors)
        for keyword in ("anyOf", "oneOf"):
            if schema.get(keyword) is not None:
                yield list(self._options(schema, keyword, ancestors))

    def _options(self, schema: Subschema, keyword: str, ancestors: Node) -> Iterator[_Conjunction]:
        self._budget.spend(3 * schema.length(keyword))
        options = tuple(schema.elements(keyword))
        for index, option in enumerate(options):
            rivals = options[:index] + options[index + 1 :] if keyword == "oneOf" else ()
            inners = self._expand(option, ancestors)
            self._budget.spend((1 + len(inners)) * (1 + len(rivals) // 10))
            for inner in inners:
                yield _Conjunction(inner.parts, inner.rivals + rivals)

    def _product(self, factors: Iterable[list[_Conjunction]]) -> list[_Conjunction]:
        product = [_Conjunction()]
        for factor in factors:
            self._budget.spend()
            product = [self._both(left, right) for left in product for right in factor]
        return product

    def _both(self, left: _Conjunction, right: _Conjunction) -> _Conjunction:
        parts = left.parts + right.parts
        rivals = left.rivals + right.rivals
        self._budget.spend(1 + len(parts) + len(rivals) // 10)
        return _Conjunction(tuple(dict.fromkeys(parts)), rivals)


def _num_entries(part: Subschema) -> int:
    """How many entries `read_shapes` goes through."""
    keywords = ("properties", "patternProperties", "required", "prefixItems", "items", "type")
    values = map(part.get, keywords)
    return sum(len(value) for value in values if isinstance(value, list | dict))
