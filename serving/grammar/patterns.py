"""Turns a JSON schema's `pattern` into a Lark terminal for the texts in which it is found."""

import enum
import functools
import json
import re
from collections.abc import Sequence

import pydantic_core
from pydantic_core import core_schema

from serving.grammar.budget import Unsupported
from serving.grammar.pattern_syntax import (
    ANY_CHARACTER,
    Anchor,
    Characters,
    Choice,
    Lookahead,
    Piece,
    Repeat,
    parse_pattern,
)
from serving.grammar.regex_size import check_intersection, check_regex_size
from serving.grammar.rules import one_of

MAX_PATTERN_LENGTH = 10_000
MAX_TERMINAL_LENGTH = 200_000

_EMPTY = '""'
_ESCAPED_IN_JSON = [*map(chr, range(0x20)), '"', "\\"]
_ONE_LETTER = re.compile(r"\[[0-9A-Za-z]\]")


class Spelling(enum.Enum):
    """How a string is written. Each character has one form, which `&` and `~` rely on."""

    RAW = enum.auto()  # As a call's argument.
    JSON = enum.auto()  # Between quotes.

    def of_text(self, text: str) -> str:
        """Without the quotes."""
        return text if self is Spelling.RAW else json.dumps(text, ensure_ascii=False)[1:-1]

    def any_text(self, least: int = 0, most: int | None = None) -> str:
        return f"/{_regex(Repeat(Characters(ANY_CHARACTER), least, most), self)}/"


class _Place(enum.Enum):
    """Where in the text a piece begins to match."""

    START = enum.auto()
    LATER = enum.auto()
    UNKNOWN = enum.auto()


def pattern_terminal(pattern: str, spelling: Spelling, is_wide: bool = False) -> str:
    try:
        if len(pattern) > MAX_PATTERN_LENGTH:
            raise Unsupported(f"has more than {MAX_PATTERN_LENGTH:,} characters")
        check_regex_size(pattern)
        check_intersection([pattern])
        return _Translator(spelling).search(parse_pattern(pattern, is_wide))
    except Unsupported as error:
        raise Unsupported(f"pattern {pattern!r:.100} {error}") from None


class _Translator:
    """llguidance has no anchors or lookaheads, but it can intersect and negate.

    So each piece is translated together with `rest`, which is all that may follow it. None stands
    for a terminal that no text matches.
    """

    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self._anything = spelling.any_text()
        self._length = 0  # Of all that it has written, since a choice copies `rest`.

    def search(self, choice: Choice) -> str:
        at_start = self._piece(choice, _Place.START, self._anything)
        later = self._piece(choice, _Place.LATER, self._anything)
        if at_start is None:
            raise Unsupported("matches nothing")
        if later is None:
            return at_start
        if later == at_start:
            return f"({self._anything} {later})"
        return one_of([at_start, f"{self._spelling.any_text(least=1)} {later}"])

    def _sequence(self, pieces: Sequence[Piece], place: _Place, rest: str | None) -> str | None:
        num_leading = 0  # These take no text, so the piece after them begins at `place` too.
        while num_leading < len(pieces) and isinstance(pieces[num_leading], Anchor | Lookahead):
            num_leading += 1
        plain: list[Piece] = []  # A run with no assertion, last piece first.
        for index in reversed(range(len(pieces))):
            if _is_plain(pieces[index]):
                plain.append(pieces[index])
                continue
            rest = self._plain(plain[::-1], rest)
            plain = []
            if rest is not None:
                piece_place = place if index <= num_leading else _Place.UNKNOWN
                rest = self._piece(pieces[index], piece_place, rest)
        return self._plain(plain[::-1], rest)

    def _plain(self, pieces: Sequence[Piece], rest: str | None) -> str | None:
        if rest is None or not pieces:
            return rest
        regex = "".join(_regex(piece, self._spelling) for piece in pieces)
        return self._counted(f"/{regex}/" if rest == _EMPTY else f"/{regex}/ {rest}")

    def _piece(self, piece: Piece, place: _Place, rest: str) -> str | None:
        match piece:
            case _ if _is_plain(piece):
                return self._plain([piece], rest)
            case Anchor(is_start=False):
                return _EMPTY if rest in (self._anything, _EMPTY) else f"({rest} & {_EMPTY})"
            case Anchor() if place is not _Place.UNKNOWN:
                return rest if place is _Place.START else None
            case Lookahead():
                ahead = self._piece(piece.choice, place, self._anything)
                if ahead is None:
                    return rest if piece.is_negative else None
                return self._counted(f"({rest} & {'~' if piece.is_negative else ''}({ahead}))")
            case Choice():
                options = [self._sequence(option, place, rest) for option in piece.options]
                return self._counted(one_of(filter(None, options))) if any(options) else None
            case Repeat(least=0, most=1):
                return self._piece(Choice(((piece.piece,), ())), place, rest)
        raise Unsupported("has an anchor or a lookahead where it is not supported")

    def _counted(self, terminal: str) -> str:
        self._length += len(terminal)
        if self._length > MAX_TERMINAL_LENGTH:
            raise Unsupported("is too complex")
        return terminal


def _is_plain(piece: Piece) -> bool:
    match piece:
        case Choice():
            return all(_is_plain(inner) for option in piece.options for inner in option)
        case Repeat():
            return _is_plain(piece.piece)
    return isinstance(piece, Characters)


def _regex(piece: Piece, spelling: Spelling) -> str:
    """Of a plain piece, in Rust's syntax."""
    match piece:
        case Choice():
            options = (
                "".join(_regex(each, spelling) for each in option) for option in piece.options
            )
            return f"(?:{'|'.join(options)})"
        case Repeat():
            most = "" if piece.most is None else piece.most
            return f"{_regex(piece.piece, spelling)}{{{piece.least},{most}}}"
    assert isinstance(piece, Characters)
    regex = piece.members
    if _ONE_LETTER.fullmatch(regex):
        regex = regex[1]
    elif spelling is Spelling.JSON:
        regex = _in_json(regex)
    return f"(?i:{regex})" if piece.ignores_case else regex


@functools.lru_cache(maxsize=1024)
def _in_json(members: str) -> str:
    """The class, with JSON's escapes in place of the characters that need them."""
    try:
        # Pydantic's engine is Rust's, so it reads a class as llguidance will.
        validator = pydantic_core.SchemaValidator(core_schema.str_schema(pattern=members))
    except pydantic_core.SchemaError:
        raise Unsupported("has a class that is not supported") from None
    escapes = [Spelling.JSON.of_text(c) for c in _ESCAPED_IN_JSON if validator.isinstance_python(c)]
    if not escapes:
        return members
    endings: dict[str, str] = {}  # By an escape's other characters.
    for escape in escapes:
        endings[escape[:-1]] = endings.get(escape[:-1], "") + escape[-1]
    forms = "|".join(f"{re.escape(start)}[{re.escape(last)}]" for start, last in endings.items())
    return rf'(?:[{members}&&[^"\\\x00-\x1f]]|(?-i:{forms}))'
