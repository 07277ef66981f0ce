"""The simulation's stand-in for the model and its cache rows.

A row's value names the salt, every token up to its own, and the token after it. So a row that is
foreign, stale or missing differs from the one that its reader expects.

No guard prevents two other kinds of bad row, so such a row says what has happened to it:

    it was computed wrongly   its checksum is valid, and every copy of it is bad
    its bytes have changed    in one copy, whose checksum then fails (`pages.py`)

Tokens are always the right ones. One that a real model could have got wrong is marked as such.
"""

from dataclasses import dataclass
from typing import NamedTuple

from serving.protocol.sampling import Token

PAGE = 2
VOCABULARY = 3

# The kinds of bad row, by what reading one does.
MODEL = "model"  # The rows that are computed from it are wrong too.
DRAFTS = "drafts"  # Nothing: only its MTP part is wrong.
NAN = "nan"  # Logits are not finite, nor are the rows that are computed from it.
HUGE = "huge"  # Logits are not finite on decode, though prefill's happened to be.


class Violation(AssertionError):
    """A request read a row that is not its own, or such a row was shared."""


class Change(NamedTuple):
    time: float
    place: str
    kind: str


class Row(NamedTuple):
    value: object = None
    wrong: str | None = None  # How it was computed wrongly, or from a row that was.
    change: Change | None = None  # To its own bytes.
    taint: Change | None = None  # To those of a row that it was computed from.

    def without_drafts(self):
        if self.change and self.change.kind == DRAFTS:
            return self._replace(change=None)
        return self


@dataclass(frozen=True)
class TracedToken(Token):
    taint: Change | None = None  # The earliest change to a row that it was computed from.
    ticket: int | None = None  # Of the attempt whose pages decode read. None if it is prefill's.


def are_expected(rows, expected):
    """A row whose bytes have changed may have any value."""
    if values(rows) == expected:
        return True
    pairs = zip(rows, expected, strict=True)
    return all(row.value == value or row.change for row, value in pairs)


def values(rows):
    return [row.value for row in rows]


def digests(salt, tokens):
    """For each position, a hash of the salt and the tokens up to it."""
    digest = hash(tuple(salt.encode()))
    hashes = []
    for token in tokens:
        digest = hash((digest, token))
        hashes.append(digest)
    return hashes


def expected_values(salt, tokens):
    """Of the row of every token but the last."""
    return list(zip(digests(salt, tokens), tokens[1:], strict=False))


def continuation(salt, prompt, count):
    """The tokens that the model gives after `prompt`."""
    digest = digests(salt, prompt)[-1]
    tokens = []
    for _ in range(count):
        tokens.append(digest % VOCABULARY)
        digest = hash((digest, tokens[-1]))
    return tokens
