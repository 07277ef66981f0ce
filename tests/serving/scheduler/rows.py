"""The simulation's stand-in for the model and its cache rows.

A row's value names the salt, every token up to its own, and the token after it. So a row that is
foreign, stale or missing differs from the one that its reader expects.

Damage is another matter. No guard prevents it, so a damaged row keeps its value and says how it is
damaged.
"""

from typing import NamedTuple

PAGE = 2
VOCABULARY = 3

# The kinds of damage, by what reading such a row does.
MODEL = "model"  # The rows that are computed from it are wrong too. Only an audit shows it.
DRAFTS = "drafts"  # Nothing: only its MTP part is wrong.
NAN = "nan"  # Logits are not finite, nor are the rows that are computed from it.
HUGE = "huge"  # Logits are not finite on decode, though prefill's happened to be.


class Violation(AssertionError):
    """A request read a row that is not its own, or such a row was shared."""


class Row(NamedTuple):
    value: object = None
    writer: int = 0  # One bit, for the chunk that computed it. Its copies have the same.
    ancestry: int = 0  # That bit, and those of the writers of every row that it depends on.
    damage: str | None = None


def blank_pool(num_pages):
    return [[Row()] * PAGE for _ in range(num_pages)]


def read_rows(pool, slots, count):
    rows = []
    for slot in slots:
        rows += pool[slot]
    return rows[:count]


def write_row(pool, slots, position, row):
    pool[slots[position // PAGE]][position % PAGE] = row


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
