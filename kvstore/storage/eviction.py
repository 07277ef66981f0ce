"""Chooses which stored pages to evict, from nothing but a listing of the store.

A request leaves a *use* on its last page: an empty object whose name has the page's id and the
time. A use counts for all the pages before that one too. The pages that were used longest ago go
first, and of one prompt the last pages go first, because they are of no use without the others.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from kvstore.storage.format import PageName

_USE_NAME = re.compile(r"([0-9a-f]{32})\.(\d+)", re.ASCII)


class Use(NamedTuple):
    page_id: str
    time: int  # In microseconds since 1970.

    def __str__(self) -> str:
        return f"{self.page_id}.{self.time}"

    @classmethod
    def parse(cls, name: str) -> "Use | None":
        match = _USE_NAME.fullmatch(name)
        return cls(match[1], int(match[2])) if match else None


class Eviction(NamedTuple):
    evicted: list[PageName]  # In the order in which to delete them.
    kept_bytes: int
    uses: set[Use]  # The fewest that give each page that is kept its time.


def plan_eviction(
    pages: Iterable[PageName], uses: Iterable[Use], capacity: int, now: int
) -> Eviction:
    """Keeps at most `capacity` bytes."""
    last_pages_first = sorted(pages, key=lambda page: -page.page)
    last_used: dict[str, int] = {}
    for use in uses:
        # A time in the future, from a host with a wrong clock, would keep its pages for ever.
        last_used[use.page_id] = max(last_used.get(use.page_id, 0), min(use.time, now))
    for page in last_pages_first:
        time = last_used.setdefault(page.id, now)  # With no use, it is still being written.
        last_used[page.parent] = max(last_used.get(page.parent, 0), time)

    in_order = sorted(last_pages_first, key=lambda page: last_used[page.id])
    kept_bytes = sum(page.size for page in in_order)
    num_evicted = 0
    while kept_bytes > capacity:
        kept_bytes -= in_order[num_evicted].size
        num_evicted += 1

    kept = in_order[num_evicted:]
    own_uses = {Use(page.id, last_used[page.id]) for page in kept}
    implied_uses = {Use(page.parent, last_used[page.id]) for page in kept}
    return Eviction(in_order[:num_evicted], kept_bytes, own_uses - implied_uses)
