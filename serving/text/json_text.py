"""Repairs JSON that a strict parser would refuse.

Such JSON stays in a client's history, so refusing it would fail every later request too.
"""

import json
import re

# How deeply a call's arguments may nest. Pydantic's JSON parser takes 200 levels, and a request's
# body adds some around the arguments.
MAX_ARGUMENT_DEPTH = 100

# The first two alternatives match only so that the search skips them.
_HALF_A_PAIR = re.compile(
    rb"\\(?:"
    rb"\\(?:\\\\)*+"  # Escaped backslashes.
    rb"|u[dD][89abAB]\w\w\\u[dD][c-fC-F]"  # A whole surrogate pair.
    rb"|(u[dD][89a-fA-F][0-9a-fA-F]{2})"  # Half of one.
    rb")"
)
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_ARGUMENT_FIELDS = (b'"input"', b'"arguments"')


def replace_half_pairs(text: bytes | bytearray) -> bytes:
    """Replaces each lone surrogate with U+FFFD. JavaScript writes one if it cuts an emoji."""
    return _HALF_A_PAIR.sub(lambda match: rb"\ufffd" if match[1] else match[0], text)


def nesting_depth(text: bytes) -> int:
    depth = 0
    deepest = 0
    for match in _STRING_OR_BRACKET.finditer(text):
        token = match[0]
        if token in b"[{":
            depth += 1
            deepest = max(deepest, depth)
        elif token in b"]}":
            depth -= 1
    return deepest


def quote_deep_arguments(body: bytes) -> bytes:
    """Turns a past call's arguments into a JSON string, wherever they nest too deeply."""
    if not any(field in body for field in _ARGUMENT_FIELDS):
        return body
    pieces = []
    copied = 0
    for start, end in _argument_spans(body):
        if nesting_depth(body[start:end]) > MAX_ARGUMENT_DEPTH:
            quoted = json.dumps(body[start:end].decode(errors="replace"))
            pieces += [body[copied:start], quoted.encode()]
            copied = end
    return b"".join([*pieces, body[copied:]])


def _argument_spans(body: bytes) -> list[tuple[int, int]]:
    """The start and end of each object or array that is a call's arguments."""
    spans = []
    depth = 0
    previous = b""
    start = 0
    start_depth = None  # Set while inside arguments.
    for match in _STRING_OR_BRACKET.finditer(body):
        token = match[0]
        if token in b"[{":
            # At depth 1, `input` is the request's whole conversation, not a call's arguments.
            if start_depth is None and depth > 1 and previous in _ARGUMENT_FIELDS:
                start = match.start()
                start_depth = depth
            depth += 1
        elif token in b"]}":
            depth -= 1
            if depth == start_depth:
                spans.append((start, match.end()))
                start_depth = None
        previous = token
    return spans
