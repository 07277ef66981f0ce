"""Parses a JSON schema's `pattern`.

The standard's dialect is JavaScript's, but clients validate with Python's or Rust's too. These
disagree on `\\d`, `\\w`, `\\s`, `.` and `$`. A "narrow" reading matches a text only if all three
do, and a "wide" one if any does. A negation swaps the two.
"""

import re
from dataclasses import dataclass

from serving.grammar.budget import Unsupported

MAX_GROUP_DEPTH = 40
MAX_REPEAT = 100_000

# Each class's narrow and wide members, in Rust's syntax.
_CLASSES = {
    "d": ("0-9", r"\d"),
    "w": ("0-9A-Za-z_", r"\w\pN"),
    "s": (r"\s&&[^\x85]", r"\s\x1c-\x1f\x{feff}"),
}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_SURROGATES = range(0xD800, 0xE000)
ANY_CHARACTER = r"[\x00-\x{10ffff}]"
_NO_CHARACTER = r"[^\x00-\x{10ffff}]"

_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]{1,9})\}|\{([0-9]{0,9}),([0-9]{0,9})\})\??")
_GROUP = re.compile(r"\((?:\?(?:([=!])|([isu]*):|P?<\w+>)|(?!\?))")
_FLAGS = re.compile(r"\(\?([isu]+)\)")
_ANCHOR = re.compile(r"(\^|\\A)|\$|\\[zZ]")
_PROPERTY = re.compile(r"\\[pP](?:\{[\w= -]+\}|[A-Z])")
_SURROGATE_PAIR = re.compile(r"\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_CODE = re.compile(
    r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|[ux]\{(10[0-9a-fA-F]{4}|[0-9a-fA-F]{1,5})\})"
)
_CLASS_ESCAPE = re.compile(r"\\([dwsDWS])")
_RANGE_DASH = re.compile(r"-(?!\]|\\[dwsDWSpP])")


@dataclass(frozen=True)
class Characters:
    """One character of a class."""

    members: str  # In Rust's syntax, with its brackets.
    ignores_case: bool = False


@dataclass(frozen=True)
class Choice:
    options: tuple[tuple["Piece", ...], ...]


@dataclass(frozen=True)
class Repeat:
    piece: "Piece"
    least: int
    most: int | None


@dataclass(frozen=True)
class Lookahead:
    choice: Choice
    is_negative: bool


@dataclass(frozen=True)
class Anchor:
    is_start: bool


type Piece = Characters | Choice | Repeat | Lookahead | Anchor


def parse_pattern(pattern: str, is_wide: bool) -> Choice:
    return _Parser(pattern, is_wide).parse()


def escape(code: int) -> str:
    character = chr(code)
    return character if character.isascii() and character.isalnum() else f"\\x{{{code:x}}}"


class _Parser:
    def __init__(self, pattern: str, is_wide: bool) -> None:
        self._pattern = pattern
        self._position = 0
        self._is_wide = is_wide
        flags = self._match(_FLAGS)
        self._flags = flags[1] if flags else ""

    def parse(self) -> Choice:
        choice = self._choice(depth=0)
        if self._position < len(self._pattern):
            raise Unsupported("has a ) that closes nothing")
        return choice

    def _choice(self, depth: int) -> Choice:
        if depth > MAX_GROUP_DEPTH:
            raise Unsupported("nests too deeply")
        options: list[list[Piece]] = [[]]
        while self._peek() not in ("", ")"):
            if self._take("|"):
                options.append([])
            else:
                options[-1].append(self._quantified(self._atom(depth)))
        return Choice(tuple(map(tuple, options)))

    def _quantified(self, piece: Piece) -> Piece:
        quantifier = self._match(_QUANTIFIER)
        if quantifier is None:
            return piece
        symbol, exactly, least, most = quantifier.groups()
        if symbol:
            return Repeat(piece, 1 if symbol == "+" else 0, 1 if symbol == "?" else None)
        most = exactly or most
        repeat = Repeat(piece, int(exactly or least or 0), int(most) if most else None)
        if max(repeat.least, repeat.most or 0) > MAX_REPEAT:
            raise Unsupported(f"repeats more than {MAX_REPEAT:,} times")
        if repeat.most is not None and repeat.most < repeat.least:
            raise Unsupported("has a count whose bounds are out of order")
        return repeat

    def _atom(self, depth: int) -> Piece:
        if anchor := self._match(_ANCHOR):
            if anchor[0] == "$" and self._is_wide:  # Python's also matches before a last newline.
                return Choice(((Repeat(Characters(r"[\n]"), 0, 1), Anchor(is_start=False)),))
            return Anchor(is_start=bool(anchor[1]))
        if self._peek() == "(":
            return self._group(depth)
        if self._match(_QUANTIFIER):
            raise Unsupported("has a quantifier with nothing to repeat")
        if self._take(r"\b"):
            raise Unsupported(r"has \b, which is not supported")
        return Characters(self._members(), ignores_case="i" in self._flags)

    def _group(self, depth: int) -> Piece:
        opening = self._match(_GROUP)
        if opening is None:
            raise Unsupported("has a lookbehind or a flag, which is not supported")
        lookahead, flags = opening.groups()
        outer = (self._flags, self._is_wide)
        self._flags += flags or ""
        self._is_wide ^= lookahead == "!"
        choice = self._choice(depth + 1)
        self._flags, self._is_wide = outer
        if not self._take(")"):
            raise Unsupported("has a ( that is never closed")
        return Lookahead(choice, is_negative=lookahead == "!") if lookahead else choice

    def _members(self) -> str:
        if self._take("."):
            if "s" in self._flags:
                return ANY_CHARACTER
            return r"[^\n]" if self._is_wide else r"[^\n\r\x{2028}\x{2029}]"
        if self._take("["):
            return self._bracketed_class()
        if named := self._named_class(self._is_wide):
            return named
        code = self._code()
        return f"[{_range(code, code)}]"

    def _bracketed_class(self) -> str:
        is_negated = self._take("^")
        members = []
        letters = set()
        while not self._take("]"):
            if self._take("[:"):
                raise Unsupported("has a POSIX class, which is not supported")
            if letter := _CLASS_ESCAPE.match(self._pattern, self._position):
                letters.add(letter[1])
            if named := self._named_class(self._is_wide != is_negated):
                members.append(named)
            else:
                first = self._code()
                members.append(_range(first, self._code() if self._match(_RANGE_DASH) else first))
        if any(letter.swapcase() in letters for letter in letters):  # As in [\s\S].
            members = [ANY_CHARACTER]
        return f"[{'^' if is_negated else ''}{''.join(members) or _NO_CHARACTER}]"

    def _named_class(self, is_wide: bool) -> str | None:
        if unicode_property := self._match(_PROPERTY):
            return f"[{unicode_property[0]}]"
        letter = self._match(_CLASS_ESCAPE)
        if letter is None:
            return None
        narrow, wide = _CLASSES[letter[1].lower()]
        if letter[1].isupper():
            return f"[^{narrow if is_wide else wide}]"
        return f"[{wide if is_wide else narrow}]"

    def _code(self) -> int:
        """Reads one character, which may be escaped."""
        if pair := self._match(_SURROGATE_PAIR):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if code := self._match(_CODE):
            return int("".join(code.groups(default="")), 16)
        is_escaped = self._take("\\")
        character = self._peek()
        self._position += 1
        if not character:
            raise Unsupported("ends in the middle of a class or an escape")
        if is_escaped and character.isascii() and character.isalnum():
            if character not in _CONTROLS or (character == "0" and self._peek().isdigit()):
                raise Unsupported(f"has \\{character}, which is not supported")
            return ord(_CONTROLS[character])
        return ord(character)

    def _peek(self) -> str:
        return self._pattern[self._position : self._position + 1]

    def _take(self, text: str) -> bool:
        is_next = self._pattern.startswith(text, self._position)
        if is_next:
            self._position += len(text)
        return is_next

    def _match(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        match = syntax.match(self._pattern, self._position)
        if match:
            self._position = match.end()
        return match


def _range(first: int, last: int) -> str:
    """Without the surrogates, which no reply holds."""
    if first > last:
        raise Unsupported("has a range whose ends are out of order")
    if first in _SURROGATES:
        first = _SURROGATES.stop
    if last in _SURROGATES:
        last = _SURROGATES.start - 1
    if first > last:
        return _NO_CHARACTER
    return escape(first) if first == last else f"{escape(first)}-{escape(last)}"
