"""Pages move in parcels of a few fixed sizes, so that the programs that move them are compiled before ready."""

from collections import Counter
from collections.abc import Iterator

SIZES = (16, 4, 1)


def cut(start: int, end: int) -> Iterator[range]:
    """Parcels that cover the pages from `start` to `end` exactly."""
    for size in SIZES:
        while end - start >= size:
            yield range(start, start + size)
            start += size


class PageBudget:
    """A bound on the pages in parcels under way. No peer gets more than half, so a frozen one leaves room."""

    def __init__(self, pages: int) -> None:
        self._limit = pages
        self._used = Counter[str]()

    @property
    def used(self) -> int:
        return self._used.total()

    def take(self, peer: str, pages: int) -> bool:
        if self.used + pages > self._limit or 2 * (self._used[peer] + pages) > self._limit:
            return False
        self._used[peer] += pages
        return True

    def give_back(self, peer: str, pages: int) -> None:
        self._used -= Counter({peer: pages})
