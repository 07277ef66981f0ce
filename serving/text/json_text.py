"""Repairs of JSON that a strict parser refuses. It stays in a client's history, so a refusal would never end."""

import json
import re

# Of a call's arguments. The parser takes 200 levels, and a request's body adds some of its own.
MAX_ARGUMENT_DEPTH = 100

_HALF_A_PAIR = re.compile(
    rb"\\(?:\\(?:\\\\)*+|u[dD][89abAB]\w\w\\u[dD][c-fC-F]|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_ARGUMENT_FIELDS = (b'"input"', b'"arguments"')


def replace_half_pairs(text: bytes | bytearray) -> bytes:
    """JavaScript writes half a surrogate pair when it cuts a text inside an emoji. It becomes U+FFFD."""
    return _HALF_A_PAIR.sub(lambda found: rb"\ufffd" if found[1] else found[0], text)


def nesting_depth(text: bytes) -> int:
    depth = 0
    deepest = 0
    for found in _STRING_OR_BRACKET.finditer(text):
        token = found[0]
        if token in b"[{":
            depth += 1
            deepest = max(deepest, depth)
        elif token in b"]}":
            depth -= 1
    return deepest


def quote_deep_arguments(body: bytes) -> bytes:
    """A request's body, in which a past call's arguments have become a string wherever they nest too deeply."""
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
    spans = []
    depth = 0
    previous = b""
    start = 0
    start_depth = None  # Set while inside arguments.
    for found in _STRING_OR_BRACKET.finditer(body):
        token = found[0]
        if token in b"[{":
            # The body's own `input` is a whole conversation.
            if start_depth is None and depth > 1 and previous in _ARGUMENT_FIELDS:
                start = found.start()
                start_depth = depth
            depth += 1
        elif token in b"]}":
            depth -= 1
            if depth == start_depth:
                spans.append((start, found.end()))
                start_depth = None
        previous = token
    return spans
