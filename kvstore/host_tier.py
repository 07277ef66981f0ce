"""HiCache: which pages the host's memory holds, and which are on their way there. The bytes are in `arena`."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvstore import parcels
from kvstore.prefix_tree import Chain, PrefixTree
from kvstore.slots import Slots

COPIES_AT_ONCE = 2  # Each has a parcel's worth of device memory until it ends.


@dataclass(frozen=True)
class Copy:
    """The same pages in both tiers."""

    device: tuple[int, ...] = ()
    host: tuple[int, ...] = ()


class HostTier:
    """A second prefix tree. Every page that the device tier shares is written back to it.

    A page enters this tree before its bytes arrive. Until they have, the write-back keeps the device's page locked, so
    every request finds it there, and none loads it.
    """

    def __init__(self, device: PrefixTree, pages: int) -> None:
        self.device, self.tree = device, PrefixTree(Slots(pages), device.bars)
        self._waiting: deque[Copy] = deque()
        self._copying = 0

    def begin_load(self, chain: Chain, keys: Sequence[bytes]) -> Copy:
        """What this tier adds to the prefix that `chain` found on the device. Locked until `end_load`."""
        host = self.tree.match(keys)[chain.shared :]
        self.tree.lock(host)
        if host:
            chain.add_lineage(self.tree.lineage(host[-1]))
        return Copy(tuple(chain.pages[chain.shared : chain.shared + len(host)]), tuple(host))

    def end_load(self, copy: Copy) -> None:
        self.tree.unlock(copy.host)

    def save(self, chain: Chain, keys: Sequence[bytes]) -> None:
        """Queues the write-back of those of the chain's shared pages that this tier lacks, as far as it has room."""
        if chain.shared and self.device.is_dropped(chain.pages[chain.shared - 1]):
            return  # No request would find it on the device, so one could load it before its bytes had arrived.
        here = Chain.reserve(self.tree, found := self.tree.match(keys[: chain.shared]), len(found))
        here.pages += [self.tree.allocate() for _ in range(min(chain.shared - len(found), self.tree.available))]
        here.add_lineage(chain.lineage)
        here.publish(keys, len(here.pages))
        for part in parcels.cut(len(found), len(here.pages)):
            copy = Copy(tuple(chain.pages[i] for i in part), tuple(here.pages[i] for i in part))
            self.device.lock(copy.device)
            self.tree.lock(copy.host)
            self._waiting.append(copy)
        here.release()

    def begin_saves(self) -> Iterator[Copy]:
        while self._waiting and self._copying < COPIES_AT_ONCE:
            self._copying += 1
            yield self._waiting.popleft()

    def end_save(self, copy: Copy) -> None:
        self._copying -= 1
        self.device.unlock(copy.device)
        self.tree.unlock(copy.host)
