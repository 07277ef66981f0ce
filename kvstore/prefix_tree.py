"""Which slots hold which prefixes, and who has them locked."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kvstore.slots import Slots


def extend_keys(
    keys: list[bytes], salt: str, tokens: Sequence[int], page_size: int, renamed: Mapping[bytes, bytes]
) -> list[bytes]:
    """Appends the key of each further page of `tokens` that is full and has a token after it.

    The key is (salt, parent, tokens, next token). It needs the next token because the page's last MTP row does.
    It follows that the page with a prompt's last position never has a key, and is always computed.
    """
    parent = keys[-1] if keys else hashlib.sha256(salt.encode()).digest()
    for start in range(len(keys) * page_size, len(tokens) - page_size, page_size):
        parent = hashlib.sha256(parent + array("i", tokens[start : start + page_size + 1]).tobytes()).digest()
        while parent in renamed:
            parent = renamed[parent]
        keys.append(parent)
    return keys


class PrefixTree:
    """A slot is free, private to whoever allocated it, or shared: in the tree, under a key, never written again.

    A locked shared page locks its parent. So a page falls idle no later than its ancestors, and the one that has been
    idle longest, which is the next to be evicted, is always a leaf.
    """

    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self._locks: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._shared: dict[int, tuple[bytes, int | None]] = {}  # slot -> its key and its parent's slot
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._dropped: set[int] = set()  # Shared pages that go as soon as they fall idle.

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

    def share(self, slot: int, key: bytes, parent: int | None) -> int:
        """Publishes a private page. If its key is here already, the caller's lock moves to that slot instead."""
        if (earlier := self._by_key.get(key)) is not None:
            self.lock([earlier])
            self.unlock([slot])
            return earlier
        self._by_key[key], self._shared[slot] = slot, (key, parent)
        self.lock([] if parent is None else [parent])
        if parent in self._dropped:
            self._dropped.add(slot)
        return slot

    def lock(self, slots: Iterable[int]) -> None:
        for first in slots:
            slot: int | None = first
            while slot is not None and slot not in self._locks:
                del self._idle[slot]
                self._locks[slot], slot = 1, self._shared[slot][1]
            if slot is not None:
                self._locks[slot] += 1

    def unlock(self, slots: Iterable[int]) -> None:
        for first in slots:
            slot: int | None = first
            while slot is not None and self._locks[slot] == 1:
                del self._locks[slot]
                if slot in self._shared:
                    self._idle[slot], parent = None, self._shared[slot][1]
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

    def drop(self, key: bytes) -> None:
        """Forgets a page and all that follow it, each as soon as nobody has it locked."""
        for slot, (own, parent) in self._shared.items():  # Parents come first.
            if own == key or parent in self._dropped:
                self._dropped.add(slot)
        for slot in self._dropped & self._idle.keys():
            self._evict(slot)

    def check_idle(self) -> None:
        if self._locks or self.available != self.slots.count:
            raise RuntimeError(f"pages leaked: an idle worker can use only {self.available} of {self.slots.count}")

    def _evict(self, slot: int) -> None:
        del self._idle[slot]
        self._dropped.discard(slot)
        del self._by_key[self._shared.pop(slot)[0]]
        self.slots.release(slot)


@dataclass
class Chain:
    """One request's pages in order, each locked once. The first `shared` are in the tree, and the rest are private."""

    tree: PrefixTree
    pages: list[int]
    shared: int

    @classmethod
    def reserve(cls, tree: PrefixTree, cached: list[int], total: int) -> "Chain":
        """`cached`, then fresh pages up to `total`. The tree must fit them."""
        tree.lock(cached)
        return cls(tree, cached + [tree.allocate() for _ in range(total - len(cached))], len(cached))

    def publish(self, keys: Sequence[bytes], final: int) -> None:
        """Shares those of the first `final` pages that have a key. No write may still name them."""
        while (i := self.shared) < min(final, len(keys)):
            self.pages[i] = self.tree.share(self.pages[i], keys[i], self.pages[i - 1] if i else None)
            self.shared += 1

    def release(self) -> None:
        self.tree.unlock(self.pages)
        self.pages, self.shared = [], 0
