"""The rules for an object's keys and values, whether in JSON or as a call's arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from serving.grammar.budget import Unsupported
from serving.grammar.one_of import exclusive_shapes
from serving.grammar.patterns import Spelling
from serving.grammar.rules import Rules, Symbols
from serving.grammar.schema import SchemaReader
from serving.grammar.shapes import Constants, Object, String
from serving.grammar.strings import Strings
from serving.grammar.subschema import Node


@dataclass(frozen=True)
class Notation:
    spelling: Spelling  # Of keys.
    separator: Symbols
    # From a key's symbol, its text (None unless it is declared) and its value's schemas.
    member: Callable[[str, str | None, Node], str]
    key_conditions: Sequence[str] = ()  # What an undeclared key must also match.


class Members:
    """Declared keys come in the schema's order, and any others after them."""

    def __init__(self, rules: Rules, reader: SchemaReader, strings: Strings) -> None:
        self._rules = rules
        self._reader = reader
        self._strings = strings

    def write(self, shape: Object, notation: Notation) -> str:
        rules = self._rules
        declared = {key: self._declared(shape, key, notation) for key in shape.keys}
        optional = [symbol for key, symbol in declared.items() if key not in shape.required]
        required = [symbol for key, symbol in declared.items() if key in shape.required]
        # Both count only the keys beyond the required ones.
        least = shape.size.least - len(required)
        most = None if shape.size.most is None else shape.size.most - len(required)
        if most is not None and most < max(least, 0):
            return rules.nothing("maxProperties is below minProperties, or below what is required")

        undeclared = self._undeclared(shape, notation)
        separator = notation.separator
        if least > 1:
            # A grammar cannot keep an undeclared key from coming twice, and counting once.
            if least != len(optional):
                raise Unsupported("minProperties may exceed the required properties by only 1")
            return self._in_order([(symbol, True) for symbol in declared.values()], separator)
        if most == 0:
            return self._in_order([(symbol, True) for symbol in required], separator)

        if most == 1 and len(optional) > 1:
            others = rules.choice((symbol,) for symbol in [*optional, *undeclared])
        else:
            room = None if most is None else most - len(optional)
            if room is not None and room < 0:
                raise Unsupported("maxProperties must leave room for one optional property, or all")
            tail = []
            if undeclared and room != 0:
                member = rules.choice((symbol,) for symbol in undeclared)
                tail.append(rules.separated(member, separator, 1, room))
            if least <= 0:
                members = [(symbol, key in shape.required) for key, symbol in declared.items()]
                return self._in_order(members + [(symbol, False) for symbol in tail], separator)
            if not optional and not tail:
                return rules.nothing("minProperties is above the number of properties")
            others = rules.some_of([*optional, *tail], separator)
        members = [(symbol, True) for symbol in required]
        return self._in_order([*members, (others, least > 0)], separator)

    def _in_order(self, members: list[tuple[str, bool]], separator: Symbols) -> str:
        """Each member comes with whether it is required."""
        rules = self._rules
        first_required = next(
            (i for i, (_, is_required) in enumerate(members) if is_required), None
        )
        if first_required is None:
            return rules.optional(rules.some_of([symbol for symbol, _ in members], separator))
        symbols = [rules.optional(symbol, *separator) for symbol, _ in members[:first_required]]
        symbols.append(members[first_required][0])
        for symbol, is_required in members[first_required + 1 :]:
            symbols += [*separator, symbol] if is_required else [rules.optional(*separator, symbol)]
        return rules.sequence(*symbols)

    def _declared(self, shape: Object, key: str, notation: Notation) -> str:
        node = self._reader.member(shape, key)
        if not self._reader.branches(node):
            return self._rules.nothing(f"required has {key!r:.64}, which is allowed no value")
        return notation.member(self._strings.constant(key, notation.spelling), key, node)

    def _undeclared(self, shape: Object, notation: Notation) -> list[str]:
        """One member for the keys that match each pattern alone, and one for all others."""
        strings = self._strings
        spelling = notation.spelling
        kinds = [[pattern] for pattern in shape.patterns]
        if shape.is_open:
            kinds.append([])
        members = []
        for matched in kinds:
            node = self._reader.member_matching(shape, matched)
            if not self._reader.branches(node):
                continue
            conditions = []
            for pattern in shape.patterns:
                if pattern not in matched:
                    conditions.append(f"~{strings.pattern(pattern, spelling, is_wide=True)}")
            if shape.keys:
                conditions.append(f"~{strings.constants(shape.keys, spelling)}")
            conditions += notation.key_conditions
            keys = self._rules.choice(
                (strings.key(name, matched, spelling, conditions),)
                for name in exclusive_shapes(self._reader, shape.names)
                if isinstance(name, String | Constants)
            )
            members.append(notation.member(keys, None, node))
        return members
