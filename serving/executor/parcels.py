"""Runs those of decode's commands that stage parcels, and commit or compare them."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import assert_never

import jax
import numpy as np

from kvstore.commit import target_pages
from kvstore.labels import LabelledPages
from kvstore.paged import NOWHERE
from kvstore.pool import Arrays, DevicePool
from kvstore.pool_checks import page_rows
from serving.executor.transport import Importer
from serving.scheduler.commands import Commit, Compare, Discard, ParcelCommand, Pull, RowErrors
from sharding.mesh import BY_RANK, EVERYWHERE, put


class ParcelExecutor:
    """It shares a thread with decode's steps, so every running request waits while it works."""

    def __init__(self, pool: DevicePool, importer: Importer, reader: Executor) -> None:
        """`reader` waits for results from the devices."""
        self._pool = pool
        self._importer = importer
        self._reader = reader

    def warm_up(self, compares: bool) -> None:
        for pages in self._importer.parcel_sizes:
            placeholder = self._importer.placeholder(pages)
            self._commit(0, [NOWHERE] * pages, placeholder)
            if compares:
                anything = (0,) * pages
                self._compare(Compare(0, 0, anything, anything, 0), placeholder).result()

    def run(self, command: ParcelCommand) -> object:
        """Gives the command's result, or a `Future` of it."""
        match command:
            case Pull():
                return self._importer.pull(command)
            case Discard(parcel):
                self._importer.drop(parcel)
            case Commit(parcel, rank, slots):
                self._commit(rank, slots, self._importer.take(parcel, rank, len(slots)))
            case Compare(parcel, rank, slots):
                return self._compare(command, self._importer.take(parcel, rank, len(slots)))
            case _:
                assert_never(command)
        return None

    def _commit(self, rank: int, slots: Sequence[int], staged: Arrays) -> None:
        targets = self._targets(rank, slots)
        self._pool.arrays = self._importer.programs.commit(self._pool.arrays, targets, staged)

    def _compare(self, command: Compare, staged: Arrays) -> Future[RowErrors | None]:
        pool = self._pool
        targets = self._targets(command.rank, command.slots)
        in_parcel = LabelledPages(
            tuple(range(len(command.slots))), command.labels, command.num_rows
        )
        table = put(page_rows(in_parcel, pool.layout.page_size), pool.mesh, EVERYWHERE)
        is_damaged, errors = self._importer.programs.compare(pool.arrays, targets, staged, table)
        return self._reader.submit(_read_errors, is_damaged, errors)

    def _targets(self, rank: int, slots: Sequence[int]) -> jax.Array:
        return put(target_pages(self._pool.ranks, rank, slots), self._pool.mesh, BY_RANK)


def _read_errors(is_damaged: jax.Array, errors: Arrays) -> RowErrors | None:
    """`errors` has [layers, rows] for each part. A part's last layer is the MTP layer."""
    if is_damaged:
        return None
    parts = [np.asarray(part) for part in errors.values()]
    model = np.concatenate([part[:-1] for part in parts])
    drafts = np.stack([part[-1] for part in parts])
    return RowErrors(model.max(0).tolist(), drafts.max(0).tolist())
