"""A pool's slots, each of which holds one page.

A slot's *generation* rises each time it is released. A write names the generations that it was
planned for, so a late one can be recognized and dropped.
"""

from collections.abc import Iterable
from typing import NamedTuple


class Handle(NamedTuple):
    """The right to write a slot until it is next released. It never leaves its process."""

    slot: int
    generation: int


class Slots:
    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(reversed(range(count)))
        self._generations = [0] * count

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        return self._free.pop()

    def release(self, slot: int) -> None:
        self._generations[slot] += 1
        self._free.append(slot)

    def handle(self, slot: int) -> Handle:
        return Handle(slot, self._generations[slot])

    def are_current(self, handles: Iterable[Handle]) -> bool:
        return all(self._generations[slot] == generation for slot, generation in handles)
