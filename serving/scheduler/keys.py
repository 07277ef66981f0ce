"""A worker's page keys. A flush changes them, which reaches even the pages that are locked or in flight."""

from collections import Counter
from collections.abc import Sequence

from kvstore.prefix_tree import PrefixTree, extend_keys


class Keys:
    """A salt's *namespace* is what precedes its first slash. The gateway gives each API key one."""

    def __init__(self, page_size: int, trees: Sequence[PrefixTree]) -> None:
        self._page_size = page_size
        self._trees = trees
        self._full_flushes = 0
        self._flushes = Counter[str]()  # Of each namespace, since the last full one.

    def salt(self, salt: str) -> str:
        """A request keeps the one that it came with."""
        namespace = salt.partition("/")[0]
        return f"{self._full_flushes}.{self._flushes[namespace]} {salt}"

    def extend(self, keys: list[bytes], salt: str, tokens: Sequence[int]) -> list[bytes]:
        return extend_keys(keys, salt, tokens, self._page_size)

    def flush(self, namespace: str | None = None) -> None:
        """One namespace's pages are left to be evicted in their turn, so that its flush holds up no other."""
        if namespace is not None:
            self._flushes[namespace] += 1
            return
        self._full_flushes += 1
        self._flushes.clear()
        for tree in self._trees:
            tree.flush()
