"""HiCache: which pages the host's memory holds, and which are on their way there.

The bytes themselves are in `host_pool`.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvstore import parcels
from kvstore.prefix_tree import PageTable, PrefixTree
from kvstore.slots import Slots

COPIES_AT_ONCE = 2  # Each write-back takes a parcel's worth of device memory until it ends.


@dataclass(frozen=True)
class PageCopy:
    """The slots of the same pages in both tiers."""

    device: tuple[int, ...] = ()
    host: tuple[int, ...] = ()

    @classmethod
    def concatenate(cls, copies: Iterable["PageCopy"]) -> "PageCopy":
        device: list[int] = []
        host: list[int] = []
        for copy in copies:
            device += copy.device
            host += copy.host
        return cls(tuple(device), tuple(host))


class HostTier:
    """A second prefix tree. Every page that the device's tree shares is written back to it.

    A page enters this tree before its bytes arrive, and no request loads it until they have.
    """

    def __init__(self, device: PrefixTree, pages: int) -> None:
        self.device = device
        self.tree = PrefixTree(Slots(pages), device.invalidations)
        self._queued_saves = deque[PageCopy]()
        self._saves_in_flight = 0
        self._unwritten: set[int] = set()  # The slots whose bytes have not arrived.

    def count_cached(self, keys: Sequence[bytes]) -> int:
        """How many of the first pages are on the device, or can be loaded from here."""
        first_page = len(self.device.match(keys))
        return first_page + len(self._loadable(keys, first_page))

    def begin_load(self, page_table: PageTable, keys: Sequence[bytes]) -> PageCopy:
        """The pages that this tier adds to the prefix that `page_table` found on the device.

        They stay locked here until `end_load`.
        """
        first_page = page_table.shared
        host_slots = self._loadable(keys, first_page)
        self.tree.lock(host_slots)
        if host_slots:
            page_table.add_lineage(self.tree.lineage(host_slots[-1]))
        device_slots = page_table.slots[first_page : first_page + len(host_slots)]
        return PageCopy(tuple(device_slots), tuple(host_slots))

    def end_load(self, copy: PageCopy) -> None:
        self.tree.unlock(copy.host)

    def save(self, page_table: PageTable, keys: Sequence[bytes]) -> None:
        """Queues the write-back of the shared pages that this tier lacks, as far as they fit."""
        num_shared = page_table.shared
        if num_shared and self.device.is_dropped(page_table.slots[num_shared - 1]):
            return
        cached = self.tree.match(keys[:num_shared])
        host_table = PageTable.reserve(self.tree, cached, len(cached))
        num_new = min(num_shared - len(cached), self.tree.available)
        new_slots = [self.tree.allocate() for _ in range(num_new)]
        host_table.slots += new_slots
        host_table.add_lineage(page_table.lineage)
        host_table.publish(keys, len(host_table.slots))
        # The pages after a damaged one may still be here, and the table then has those copies.
        lacking = [
            page
            for page, slot in enumerate(new_slots, len(cached))
            if host_table.slots[page] == slot
        ]
        for span in parcels.cut(0, len(lacking)):
            pages = lacking[span.start : span.stop]
            copy = PageCopy(
                device=tuple(page_table.slots[page] for page in pages),
                host=tuple(host_table.slots[page] for page in pages),
            )
            self.device.lock(copy.device)
            self.tree.lock(copy.host)
            self._unwritten.update(copy.host)
            self._queued_saves.append(copy)
        host_table.release()

    def begin_saves(self) -> list[PageCopy]:
        """The queued write-backs that may start now. Call `end_save` as each one ends."""
        copies = []
        while self._queued_saves and self._saves_in_flight < COPIES_AT_ONCE:
            self._saves_in_flight += 1
            copies.append(self._queued_saves.popleft())
        return copies

    def end_save(self, copy: PageCopy) -> None:
        self._saves_in_flight -= 1
        self._unwritten.difference_update(copy.host)
        self.device.unlock(copy.device)
        self.tree.unlock(copy.host)

    def _loadable(self, keys: Sequence[bytes], first_page: int) -> list[int]:
        slots = self.tree.match(keys)[first_page:]
        return list(itertools.takewhile(lambda slot: slot not in self._unwritten, slots))
