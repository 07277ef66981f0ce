"""A worker's page keys. It bars pages by changing their keys, which reaches even those that are locked or in flight."""

import hashlib
from collections.abc import Sequence

from kvstore.prefix_tree import PrefixTree, extend_keys
from serving.scheduler.handoff import Bar

MOST_BARS = 4096  # Then it flushes, and starts again with none.


class Keys:
    def __init__(self, page_size: int, trees: Sequence[PrefixTree]) -> None:
        self._page_size, self._trees, self._epoch = page_size, trees, 0
        self._renamed: dict[bytes, bytes] = {}
        self._bars: dict[bytes, Bar] = {}  # By the page's new key.

    def salt(self, salt: str) -> str:
        """A request keeps the one that it came with."""
        return f"{self._epoch} {salt}"

    def extend(self, keys: list[bytes], salt: str, tokens: Sequence[int]) -> list[bytes]:
        return extend_keys(keys, salt, tokens, self._page_size, self._renamed)

    def flush(self) -> None:
        self._epoch, self._renamed, self._bars = self._epoch + 1, {}, {}
        for tree in self._trees:
            tree.flush()

    def bar(self, key: bytes, bar: Bar) -> None:
        """Drops a page and all that follow it. Whoever still has their keys shares nothing with later requests."""
        if len(self._bars) >= MOST_BARS:
            self.flush()
        self._renamed[key] = new = hashlib.sha256(key + b"%d" % bar.id).digest()
        self._bars[new] = bar
        for tree in self._trees:
            tree.drop(key)

    def __contains__(self, bar: Bar) -> bool:
        return bar in self._bars.values()

    def bars_on(self, keys: Sequence[bytes]) -> tuple[Bar, ...]:
        return tuple(self._bars[key] for key in keys if key in self._bars)
