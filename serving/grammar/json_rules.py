"""The rules for the JSON values that fit a schema."""

import json
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from serving.grammar.budget import Budget, Unsupported
from serving.grammar.members import Members, Notation
from serving.grammar.numbers import EXACT_INTEGERS, inclusive_bounds, number_regex
from serving.grammar.one_of import exclusive_shapes
from serving.grammar.patterns import Spelling
from serving.grammar.rules import HEADER, Rules, literal, one_of
from serving.grammar.schema import SchemaReader
from serving.grammar.shapes import Array, Constants, Number, Object, Shape, String
from serving.grammar.strings import Strings
from serving.grammar.subschema import Node
from serving.grammar.trials import Trials

MAX_INDENT = 64
# Of one value's options and optional properties. Each mask goes through all that may come next.
MAX_WIDTH = 500
MAX_PARALLEL_OPTIONS = 12  # Arrays, or strings with patterns. They cost far more, all the way.
MAX_LISTED_MULTIPLES = 1_000
MAX_DIVISOR = 1_024  # The lexer has a state for each remainder.
MAX_UNIQUE_ITEMS = 64  # The bits of a parameter in llguidance's rules.

# Whitespace is part of the punctuation beside it, so it cannot repeat.
_SPACE = rf"(?: |\n[ \t]{{0,{MAX_INDENT}}})?"
_COMMA = f"/,{_SPACE}/"


class JsonRules:
    """For one schema. `value` only names a rule, so call `finish` before the rules are used."""

    def __init__(self, rules: Rules, strings: Strings, trials: Trials, budget: Budget) -> None:
        self._rules = rules
        self._strings = strings
        self._trials = trials
        self._budget = budget
        self._reader = SchemaReader(budget, strings.search)
        self.members = Members(rules, self._reader, strings)
        self._comma = rules.terminal(_COMMA)
        self._notation = Notation(Spelling.JSON, (self._comma,), self._member)
        self._names: dict[Node, str] = {}
        self._pending: list[Node] = []

    def value(self, node: Node) -> str:
        if node not in self._names:
            self._names[node] = self._rules.reserve()
            self._pending.append(node)
        return self._names[node]

    def finish(self) -> None:
        while self._pending:
            node = self._pending.pop()
            symbols = [self.symbol(shape) for shape in self.shapes(node)] or [self.nothing(node)]
            self._rules.define(self._names[node], [(symbol,) for symbol in dict.fromkeys(symbols)])

    def shapes(self, node: Node) -> list[Shape]:
        """All of the node's constants come as one shape."""
        shapes: list[Shape] = []
        constants: list[Any] = []
        width = 0
        for shape in exclusive_shapes(self._reader, node):
            if isinstance(shape, Constants):
                constants += shape.values
                continue
            shapes.append(shape)
            width += 1 + (len(shape.keys) - len(shape.required) if isinstance(shape, Object) else 0)
            if width > MAX_WIDTH:
                problem = f"has more than {MAX_WIDTH:,} options and optional properties"
                raise node[0].refuse("anyOf, oneOf or properties", problem)
        if sum(map(_runs_in_parallel, shapes)) > MAX_PARALLEL_OPTIONS:
            problem = f"has more than {MAX_PARALLEL_OPTIONS} arrays and patterns as options"
            raise node[0].refuse("anyOf or oneOf", problem)
        if constants:
            shapes.append(Constants(tuple(self._reader.distinct(constants).values())))
        return shapes

    def accepts(self, node: Node, value: Any) -> bool:
        return self._reader.accepts(node, value)

    def nothing(self, node: Node) -> str:
        return self._rules.nothing(node[0].fault("type, enum or const", "allows no value"))

    def symbol(self, shape: Shape) -> str:
        match shape:
            case Constants():
                return self._rules.terminal(_constants(shape.values))
            case Number(multiple_of=Fraction() as step):
                return self._multiples(shape, step)
            case Number():
                return self._number(shape)
            case String():
                return self._strings.symbol(shape, Spelling.JSON)
            case Array():
                return self._bracketed("[", self._items(shape), "]")
            case Object():
                return self._bracketed("{", self.members.write(shape, self._notation), "}")

    def _bracketed(self, opening: str, content: str, closing: str) -> str:
        first = self._rules.terminal(rf"/\{opening}{_SPACE}/")
        last = self._rules.terminal(rf"/{_SPACE}\{closing}/")
        return self._rules.sequence(first, content, last)

    def _member(self, key_symbol: str, key: str | None, node: Node) -> str:
        return self._rules.sequence(key_symbol, self._rules.terminal("/: ?/"), self.value(node))

    def _number(self, shape: Number) -> str:
        regex = number_regex(shape)
        if regex is None:
            return self._rules.nothing("no number lies between minimum and maximum")
        return self._rules.terminal(f"/{regex}/")

    def _multiples(self, shape: Number, step: Fraction) -> str:
        low, high = inclusive_bounds(shape)
        is_whole = step.denominator == 1
        largest = Fraction(EXACT_INTEGERS - 1 if is_whole else 10**14 // step.denominator)
        first = math.ceil(max(low, -largest) / step)
        last = math.floor(min(high, largest) / step)
        if first > last:
            return self._rules.nothing("no multipleOf lies between minimum and maximum")
        if is_whole and last - first < MAX_LISTED_MULTIPLES:
            return self.symbol(Constants(tuple(int(step) * n for n in range(first, last + 1))))
        if _significand(step) > MAX_DIVISOR:
            raise Unsupported(
                f"multipleOf may be at most {MAX_DIVISOR}, not counting its decimal point, unless "
                f"it is an integer with at most {MAX_LISTED_MULTIPLES} multiples in range"
            )

        # Only llguidance's own JSON compiler can divide. With these bounds it is exact.
        schema = {
            "type": "integer" if shape.is_integer else "number",
            "minimum": float(first * step),
            "maximum": float(last * step),
            "multipleOf": float(step),
            "x-guidance": {"whitespace_flexible": False},
        }
        grammar = f"%json {json.dumps(schema)}"
        try:
            if not self._trials.has_texts(grammar, self._budget):
                raise Unsupported("is not supported in this range")
        except Unsupported as error:
            raise Unsupported(f"multipleOf {float(step):g}: {error}") from None
        return self._rules.embedded(grammar)

    def _items(self, shape: Array) -> str:
        rules = self._rules
        least, most = shape.length.least, shape.length.most
        if shape.length.is_empty:
            return rules.nothing("minItems is above maxItems")
        if shape.is_unique and (most is None or most > 1):
            return self._unique_items(shape)

        # From the end: `rest` is the items from an index on, of which there is at least one.
        prefix = shape.prefix[:most]
        rest = rules.nothing("maxItems is reached")
        if most is None or most > len(prefix):
            most_others = None if most is None else most - len(prefix)
            item = self.value(shape.items)
            rest = rules.separated(item, (self._comma,), least - len(prefix), most_others)
        for index in reversed(range(len(prefix))):
            item = self.value(prefix[index])
            may_end = index + 1 >= least
            rest = rules.choice([(item, self._comma, rest), *([(item,)] if may_end else [])])
        return rest if least else rules.optional(rest)

    def _unique_items(self, shape: Array) -> str:
        """The rules' parameter has a bit for each constant that has come."""
        match self.shapes(shape.items):
            case [Constants(values)] if len(values) <= MAX_UNIQUE_ITEMS and not shape.prefix:
                pass
            case _:
                raise Unsupported(
                    f"uniqueItems needs items from an enum of at most {MAX_UNIQUE_ITEMS} values"
                )
        least = shape.length.least
        most = min(len(values), shape.length.most or len(values))
        if least > most:
            return self._rules.nothing("minItems is above the number of uniqueItems")
        items = (
            f"{_constants([value])} rest::set_bit({bit}) %if bit_clear({bit})"
            for bit, value in enumerate(values)
        )
        lines = [
            HEADER,
            "start: items::0",
            f"items::_: {' | '.join(items)}",
            f'rest::_: "" %if bit_count_ge(_, {least})',
            f"  | {_COMMA} items::_ %if bit_count_lt(_, {most})",
        ]
        symbol = self._rules.embedded("\n".join(["%lark {", *lines, "}"]))
        return symbol if least else self._rules.optional(symbol)


def _runs_in_parallel(shape: Shape) -> bool:
    """Whether, as an option, it stays possible long after its first characters."""
    return isinstance(shape, Array) or (isinstance(shape, String) and bool(shape.patterns))


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _constants(values: Iterable[Any]) -> str:
    return one_of(literal(json_text(value)) for value in values)


def _significand(decimal: Fraction) -> int:
    """Its digits without the point: 25 for 0.025."""
    while decimal.denominator > 1:
        decimal *= 10
    return int(decimal)
