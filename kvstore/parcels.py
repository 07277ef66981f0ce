"""Pages move in *parcels*: runs of consecutive pages, of a few fixed sizes.

With so few sizes, every program that moves pages is compiled before the worker reports ready.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

SIZES = (16, 4, 1)  # In pages. Every worker can move these.
# A parcel holds up decode's steps for about the same time whatever its size. So separate meshes
# also use this size, if both have the memory for it.
LARGE = 64
# By how many of the largest parcels prefill's exports may run ahead of its devices. Until an export
# has run, every device has memory set aside for the whole parcel, and not only the one that sends.
EXPORTS_AHEAD = 2


def sizes_within(budget: int) -> tuple[int, ...]:
    """The sizes that one peer's share of a `PageBudget` of so many pages can hold."""
    if budget / 2 >= LARGE:
        return LARGE, *SIZES
    return SIZES


def cut(start: int, end: int, sizes: Sequence[int] = SIZES) -> Iterator[range]:
    """Parcels that cover the pages from `start` to `end` exactly. `sizes` descend to 1."""
    for size in sizes:
        while end - start >= size:
            yield range(start, start + size)
            start += size


class PageBudget:
    """Bounds the pages in transfers. No peer gets over half, so a frozen one cannot block all."""

    def __init__(self, pages: int) -> None:
        self._limit = pages
        self._used = Counter[str]()

    @property
    def used(self) -> int:
        return self._used.total()

    def is_within_share(self, peer: str, pages: int) -> bool:
        """Whether the peer may take so many more, once the other peers leave space."""
        return self._used[peer] + pages <= self._limit / 2

    def take(self, peer: str, pages: int) -> bool:
        """Returns False, and takes nothing, if there is no space."""
        if self.used + pages > self._limit or not self.is_within_share(peer, pages):
            return False
        self._used[peer] += pages
        return True

    def give_back(self, peer: str, pages: int) -> None:
        self._used -= Counter({peer: pages})  # This also forgets a peer that reaches zero.
