"""Chooses the dp rank for a request."""

from collections.abc import Sequence
from typing import NamedTuple

from kvstore.prefix_tree import PrefixTree


class Placement(NamedTuple):
    """A rank that has space for a request."""

    rank: int
    cached: list[int]  # The slots of the prefix that the rank has.


def place(
    keys: Sequence[bytes],
    num_pages: int,
    trees: Sequence[PrefixTree],
    num_running: Sequence[int],
    most_running: int,
) -> Placement | None:
    """The best rank that has space for all of a request's pages, if any has.

    `num_running` has each rank's number of requests, of which it may have `most_running`.
    """

    def preference(placement: Placement) -> tuple[int, int, int]:
        """Prefers the rank with this conversation's cache, then the least busy, then more hits."""
        rank, cached = placement
        # A prefix that running requests hold is a common one, such as a system prompt. It must not
        # draw every request to one rank.
        conversation_pages = 0
        if cached and trees[rank].is_idle(cached[-1]):
            conversation_pages = len(cached)
        return conversation_pages, -num_running[rank], len(cached)

    placements = []
    for rank, tree in enumerate(trees):
        if num_running[rank] >= most_running:
            continue
        cached = tree.match(keys)
        # Each request that is already there must be left a page to grow into.
        if tree.fits(cached, fresh=num_pages - len(cached) + num_running[rank]):
            placements.append(Placement(rank, cached))
    return max(placements, key=preference, default=None)
