"""Counts the copies of pages that failed their checksums."""

from kvstore.labels import Tier
from kvstore.prefix_tree import PrefixTree
from kvstore.slots import Handle
from serving.scheduler.base import Stats


class ChecksumFailures:
    def __init__(self, *tiers: Tier) -> None:
        self._counts = dict.fromkeys(tiers, 0)
        self._counted: dict[tuple[PrefixTree, int], Handle] = {}

    def count(self, tier: Tier) -> None:
        self._counts[tier] += 1

    def count_slot(self, tier: Tier, tree: PrefixTree, slot: int) -> None:
        """Several requests may find the same copy, which counts once."""
        handle = tree.slots.handle(slot)
        if self._counted.get((tree, slot)) != handle:
            self._counted[tree, slot] = handle
            self.count(tier)

    def stats(self) -> Stats:
        by_tier: dict[tuple[str, ...], int] = {(tier,): n for tier, n in self._counts.items()}
        return {"kv_checksum_failures_total": by_tier}
