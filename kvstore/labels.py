"""What the schedulers know of checksums: each page's label, and what a check can find.

A *label* is a 32-bit number that is part of a page's checksums, so that right bytes in the wrong
place fail their check. It comes from the page's key. A page that has no key, such as a request's
last, is labelled with its number and the ticket of the request's attempt.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

LABEL_BYTES = 4
NUM_LABELS = 1 << (8 * LABEL_BYTES)

# Where a copy came from. "transfer" is a parcel from prefill.
type Tier = Literal["device", "host", "storage", "transfer"]


class Damage(enum.IntEnum):
    """Which layers of a page fail their checksums."""

    NONE = 0
    DRAFTS = 1  # Only the MTP layer, which cannot change the output.
    MODEL = 2


type DamagedSlots = dict[int, Damage]  # It has no slot whose damage is NONE.


@dataclass(frozen=True)
class LabelledPages:
    """Consecutive pages of one request, which hold `num_rows` final rows together."""

    slots: tuple[int, ...]
    labels: tuple[int, ...]
    num_rows: int


class Relabel(NamedTuple):
    """A full page has been given a key."""

    slot: int
    old_label: int
    new_label: int


def key_label(key: bytes) -> int:
    return int.from_bytes(key[:LABEL_BYTES])


def ticket_label(ticket: int, page: int) -> int:
    return (ticket + page) % NUM_LABELS


def page_labels(keys: Sequence[bytes], ticket: int, pages: range) -> tuple[int, ...]:
    """The labels of some pages of a request, whose first pages have `keys`."""
    keyless_pages = range(max(pages.start, len(keys)), pages.stop)
    labels = [key_label(key) for key in keys[pages.start : pages.stop]]
    labels += [ticket_label(ticket, page) for page in keyless_pages]
    return tuple(labels)
