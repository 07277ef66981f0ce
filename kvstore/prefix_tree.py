"""Which slots hold which prefixes, and who has them locked."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvstore.lineage import Invalidations, Lineage
from kvstore.slots import Slots


def extend_keys(keys: list[bytes], salt: str, tokens: Sequence[int], page_size: int) -> list[bytes]:
    """Appends the key of each further page of `tokens` that is full and has a token after it.

    The key is (salt, parent, tokens, next token). It needs the next token because the page's last MTP row does.
    It follows that the page with a prompt's last position never has a key, and is always computed.
    """
    parent = keys[-1] if keys else hashlib.sha256(salt.encode()).digest()
    for start in range(len(keys) * page_size, len(tokens) - page_size, page_size):
        parent = hashlib.sha256(
            parent + array("i", tokens[start : start + page_size + 1]).tobytes()
        ).digest()
        keys.append(parent)
    return keys


class Shared(NamedTuple):
    key: bytes
    parent: int | None  # Its slot.
    page: int  # Its number in every request that has it.
    lineage: Lineage  # Of the whole request that shared it, so one object serves many pages. It includes the parent's.


class PrefixTree:
    """A slot is free, private to whoever allocated it, or shared: in the tree, under a key, never written again.

    A locked shared page locks its parent. So a page falls idle no later than its ancestors, and the one that has been
    idle longest, which is the next to be evicted, is always a leaf.
    """

    def __init__(self, slots: Slots, invalidations: Invalidations) -> None:
        self.slots = slots
        self.invalidations = invalidations
        self._locks: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._shared: dict[int, Shared] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._dropped: set[int] = (
            set()
        )  # Shared pages that no key finds. They go as soon as they fall idle.

    @property
    def in_use(self) -> int:
        return len(self._locks)

    @property
    def available(self) -> int:
        return self.slots.free + len(self._idle)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The slots of the longest prefix of `keys` that is here."""
        found = []
        for key in keys:
            if key not in self._by_key:
                break
            found.append(self._by_key[key])
        return found

    def is_idle(self, slot: int) -> bool:
        return slot in self._idle

    def is_dropped(self, slot: int) -> bool:
        return slot in self._dropped

    def lineage(self, slot: int) -> Lineage:
        """Of a shared page and those before it."""
        shared = self._shared[slot]
        return shared.lineage.prefix(shared.page + 1)

    def wrote(self, computation: int, slot: int) -> bool:
        shared = self._shared[slot]
        return shared.lineage.wrote(computation, shared.page)

    def fits(self, cached: Sequence[int], fresh: int) -> bool:
        """Whether `fresh` slots can be allocated while `cached` are locked."""
        return fresh + sum(slot in self._idle for slot in cached) <= self.available

    def allocate(self) -> int:
        """A private slot, locked once."""
        if not self.slots.free:
            self._evict(next(iter(self._idle)))
        slot = self.slots.take()
        self._locks[slot] = 1
        return slot

    def share(self, slot: int, shared: Shared, invalidated: bool) -> int:
        """Publishes a private page. If its key is here already, the caller's lock moves to that slot instead."""
        if invalidated or shared.parent in self._dropped:
            self._dropped.add(slot)
        elif (earlier := self._by_key.get(shared.key)) is not None:
            self.lock([earlier])
            self.unlock([slot])
            return earlier
        else:
            self._by_key[shared.key] = slot
        self._shared[slot] = shared
        self.lock([] if shared.parent is None else [shared.parent])
        return slot

    def lock(self, slots: Iterable[int]) -> None:
        for first in slots:
            slot: int | None = first
            while slot is not None and slot not in self._locks:
                del self._idle[slot]
                self._locks[slot] = 1
                slot = self._shared[slot].parent
            if slot is not None:
                self._locks[slot] += 1

    def unlock(self, slots: Iterable[int]) -> None:
        for first in slots:
            slot: int | None = first
            while slot is not None and self._locks[slot] == 1:
                del self._locks[slot]
                if slot in self._shared:
                    self._idle[slot] = None
                    parent = self._shared[slot].parent
                    if slot in self._dropped:
                        self._evict(slot)
                    slot = parent
                else:
                    self.slots.release(slot)
                    slot = None
            if slot is not None:
                self._locks[slot] -= 1

    def flush(self) -> None:
        """Forgets every page that nobody has locked."""
        for slot in list(self._idle):
            self._evict(slot)

    def drop_invalidated(self) -> None:
        """No key finds a barred page from now on, or any that follows it. Whoever has one locked keeps it."""
        first_invalid: dict[int, int | None] = {}  # By the id of a lineage.
        for slot, shared in self._shared.items():  # Parents come first.
            if id(shared.lineage) not in first_invalid:
                first_invalid[id(shared.lineage)] = self.invalidations.first_invalid_page(
                    shared.lineage
                )
            first = first_invalid[id(shared.lineage)]
            invalidated = first is not None and shared.page >= first
            if (invalidated or shared.parent in self._dropped) and slot not in self._dropped:
                self._dropped.add(slot)
                del self._by_key[shared.key]
        for slot in self._dropped & self._idle.keys():
            self._evict(slot)

    def check_idle(self) -> None:
        if self._locks or self.available != self.slots.count:
            raise RuntimeError(
                f"pages leaked: an idle worker can use only {self.available} of {self.slots.count}"
            )

    def _evict(self, slot: int) -> None:
        del self._idle[slot]
        shared = self._shared.pop(slot)
        if slot in self._dropped:
            self._dropped.remove(slot)
        else:
            del self._by_key[shared.key]
        self.slots.release(slot)


@dataclass
class PageTable:
    """One request's pages in order, each locked once. The first `shared` are in the tree, and the rest are private."""

    tree: PrefixTree
    pages: list[int]
    shared: int
    lineage: Lineage = field(default_factory=Lineage)  # Of every page that it holds or has held.

    @classmethod
    def reserve(cls, tree: PrefixTree, cached: list[int], total: int) -> "PageTable":
        """`cached`, then fresh pages up to `total`. The tree must fit them."""
        tree.lock(cached)
        fresh = [tree.allocate() for _ in range(total - len(cached))]
        lineage = tree.lineage(cached[-1]) if cached else Lineage()
        return cls(tree, cached + fresh, len(cached), lineage)

    def add_lineage(self, lineage: Lineage) -> None:
        """Call it before publishing the pages that `lineage` describes."""
        self.lineage = self.lineage.merged(lineage)

    def publish(self, keys: Sequence[bytes], final: int) -> None:
        """Shares those of the first `final` pages that have a key. No write may still name them."""
        pages = range(self.shared, min(final, len(keys)))
        if not pages:
            return
        first_invalid = self.tree.invalidations.first_invalid_page(self.lineage)
        for page in pages:
            own = self.pages[page]
            parent = self.pages[page - 1] if page else None
            invalidated = first_invalid is not None and page >= first_invalid
            self.pages[page] = self.tree.share(
                own, Shared(keys[page], parent, page, self.lineage), invalidated
            )
            if self.pages[page] != own:
                self.add_lineage(self.tree.lineage(self.pages[page]))
        self.shared = pages.stop

    def wrote(self, computation: int, page: int) -> bool:
        """Whether the copy of `page` that it now holds is that computation's."""
        if page < self.shared:
            return self.tree.wrote(computation, self.pages[page])
        return self.lineage.wrote(computation, page)

    def release(self) -> None:
        self.tree.unlock(self.pages)
        self.pages = []
        self.shared = 0
