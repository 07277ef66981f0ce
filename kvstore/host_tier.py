"""HiCache: which pages the host's memory holds, and which are on their way there. The bytes are in `host_pool`."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvstore import parcels
from kvstore.prefix_tree import PageTable, PrefixTree
from kvstore.slots import Slots

COPIES_AT_ONCE = 2  # Each has a parcel's worth of device memory until it ends.


@dataclass(frozen=True)
class PageCopy:
    """The same pages in both tiers."""

    device: tuple[int, ...] = ()
    host: tuple[int, ...] = ()


class HostTier:
    """A second prefix tree. Every page that the device tier shares is written back to it.

    A page enters this tree before its bytes arrive. Until they have, the write-back keeps the device's page locked, so
    every request finds it there, and none loads it.
    """

    def __init__(self, device: PrefixTree, pages: int) -> None:
        self.device = device
        self.tree = PrefixTree(Slots(pages), device.invalidations)
        self._waiting: deque[PageCopy] = deque()
        self._copying = 0

    def begin_load(self, page_table: PageTable, keys: Sequence[bytes]) -> PageCopy:
        """What this tier adds to the prefix that `page_table` found on the device. Locked until `end_load`."""
        host = self.tree.match(keys)[page_table.shared :]
        self.tree.lock(host)
        if host:
            page_table.add_lineage(self.tree.lineage(host[-1]))
        return PageCopy(
            tuple(page_table.pages[page_table.shared : page_table.shared + len(host)]), tuple(host)
        )

    def end_load(self, copy: PageCopy) -> None:
        self.tree.unlock(copy.host)

    def save(self, page_table: PageTable, keys: Sequence[bytes]) -> None:
        """Queues the write-back of those of the chain's shared pages that this tier lacks, as far as it has room."""
        if page_table.shared and self.device.is_dropped(page_table.pages[page_table.shared - 1]):
            return  # No request would find it on the device, so one could load it before its bytes had arrived.
        here = PageTable.reserve(
            self.tree, found := self.tree.match(keys[: page_table.shared]), len(found)
        )
        here.pages += [
            self.tree.allocate()
            for _ in range(min(page_table.shared - len(found), self.tree.available))
        ]
        here.add_lineage(page_table.lineage)
        here.publish(keys, len(here.pages))
        for part in parcels.cut(len(found), len(here.pages)):
            copy = PageCopy(
                tuple(page_table.pages[i] for i in part), tuple(here.pages[i] for i in part)
            )
            self.device.lock(copy.device)
            self.tree.lock(copy.host)
            self._waiting.append(copy)
        here.release()

    def begin_saves(self) -> Iterator[PageCopy]:
        while self._waiting and self._copying < COPIES_AT_ONCE:
            self._copying += 1
            yield self._waiting.popleft()

    def end_save(self, copy: PageCopy) -> None:
        self._copying -= 1
        self.device.unlock(copy.device)
        self.tree.unlock(copy.host)
