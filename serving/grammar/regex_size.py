"""Refuses a regex on which llguidance would spend too much before it looks at its own limits."""

import re
from collections.abc import Iterable

from serving.grammar.budget import Unsupported

MAX_REGEX_LENGTH = 100_000
# One step of the lexer takes time and memory by the square of the pieces that may be empty.
MAX_OPERATORS = 600
MAX_CLASSES = 2_000
MAX_CASELESS_CLASSES = 60  # Folding the case of a large class takes some 10 ms.
MAX_COMBINATIONS = 100_000

_CLASS = re.compile(r"\[(?:\\.|[^\]\\])*+\]?|\\[pP]\{[\w= -]*|\\[dwsDWS]|\.", re.DOTALL)
_PIECE = re.compile(r"(?P<class>\\[pPwWsSdD]|[\[.])|\\.|(?P<operator>[(?*{])", re.DOTALL)
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]*i")


def check_regex_size(regex: str) -> None:
    if len(regex) > MAX_REGEX_LENGTH:
        raise Unsupported(f"is longer than {MAX_REGEX_LENGTH:,} characters")
    kinds = [piece.lastgroup for piece in _PIECE.finditer(regex)]
    if kinds.count("operator") > MAX_OPERATORS:
        raise Unsupported(f"has more than {MAX_OPERATORS} groups and quantifiers")
    max_classes = MAX_CASELESS_CLASSES if _IGNORES_CASE.search(regex) else MAX_CLASSES
    if kinds.count("class") > max_classes:
        raise Unsupported(f"has more than {max_classes:,} character classes")


def check_intersection(patterns: Iterable[str]) -> None:
    """For patterns that a text must all match. A lookahead is one more.

    The lexer goes through every combination of one class from each that a character may be in.
    """
    combinations = 1
    for pattern in patterns:
        num_ways = 2 + len(set(_CLASS.findall(pattern))) + pattern.count("(?!")
        combinations *= num_ways ** (1 + pattern.count("(?="))
        if combinations > MAX_COMBINATIONS:
            raise Unsupported("combines too many patterns and lookaheads")
