"""The checksums' part in one prefill step."""

import numpy as np

from kvstore.labels import DamagedSlots, LabelledPages
from kvstore.layout import Part
from kvstore.pool import DevicePool
from kvstore.pool_checks import NO_PAGES, Findings, PoolChecks, pages_to_check, rows_to_add
from serving.scheduler.commands import PrefillStep


class StepChecks:
    """No call but `damaged_slots` waits for the devices. Each rank works on its own layers."""

    def __init__(self, pool: DevicePool, checks: PoolChecks, step: PrefillStep) -> None:
        self._pool = pool
        self._checks = checks
        self._chunks = step.chunks
        contexts = [LabelledPages(chunk.slots, chunk.labels, chunk.start) for chunk in step.chunks]
        self._context = pages_to_check(contexts, pool.layout.page_size)
        self._loaded = self._context[np.isin(self._context[:, 0], step.load.device)]
        self._checked_layers: set[tuple[Part, int]] = set()
        self._findings = Findings(pool.ranks)

    def check_load(self, part: Part, layer: int) -> None:
        """Call it just before the layer is first read. A later check would pass a late load."""
        local_layer = self._pool.split.local_layer(layer)
        if len(self._loaded) and (part, local_layer) not in self._checked_layers:
            self._checked_layers.add((part, local_layer))
            tables = [self._loaded] * self._pool.ranks
            self._checks.check_layer(part, local_layer, tables, self._findings)

    def check_context(self) -> None:
        """Call it after the last read. It then finds damage that came at any time before."""
        self._checks.check([self._context] * self._pool.ranks, self._findings)

    def add_new_rows(self) -> None:
        tables = [NO_PAGES]
        for chunk in self._chunks:
            pages = LabelledPages(chunk.slots, chunk.labels, chunk.start + len(chunk.tokens))
            tables.append(rows_to_add(pages, chunk.start, self._pool.layout.page_size))
        self._checks.add([np.concatenate(tables)] * self._pool.ranks)

    def damaged_slots(self) -> DamagedSlots:
        damaged: DamagedSlots = {}
        for of_rank in self._findings.by_rank():
            for slot, damage in of_rank.items():
                damaged[slot] = max(damage, damaged.get(slot, damage))
        return damaged
