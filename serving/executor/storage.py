"""Runs the storage tier's commands, each on a thread of its own and within its time limit.

Every host reads pages, and keeps the layers of its own ranks. The leader does everything else.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import assert_never

import jax
import numpy as np

from glm_jax.errors import SetupError, one_line
from kvstore import parcels
from kvstore.collective import gather_program
from kvstore.host_pool import HostPool
from kvstore.pool import Arrays
from kvstore.storage.errors import ErrorLog
from kvstore.storage.format import PageName
from kvstore.storage.pages import PageReader, PageStore, pages_within
from serving.scheduler.base import Stats
from serving.scheduler.commands import (
    DeletePages,
    FlushPages,
    InvalidatePages,
    LookUpPages,
    LookUpResult,
    ReadPages,
    StorageCommand,
    WritePages,
)
from serving.scheduler.storage.base import StorageLimits


class StorageExecutor:
    """Close it to end its threads."""

    def __init__(
        self, location: str, capacity: int, fingerprint: str, host_pool: HostPool, is_leader: bool
    ) -> None:
        """`capacity` is in bytes."""
        self._host_pool = host_pool
        self._pool = host_pool.pool
        layout = self._pool.layout
        self._gather = gather_program(layout, self._pool.split, self._pool.mesh)
        body_bytes = layout.page_bytes()
        self.limits = StorageLimits(pages_within(capacity, body_bytes))
        self.errors = ErrorLog()
        self.store: PageStore | None = None
        try:
            self._reader = PageReader(location, body_bytes, self.errors)
            if is_leader:
                self.store = PageStore(location, capacity, fingerprint, body_bytes, self.errors)
        except ValueError as error:
            raise SetupError(f"--hicache_storage_dir is not valid: {one_line(error)}") from error

    def warm_up(self) -> None:
        for pages in parcels.SIZES:
            jax.block_until_ready(self._whole_parcel((0,) * pages))
        if self.store:
            self.store.journal.wait_until_synced(self.limits.patience)

    def close(self) -> None:
        if self.store:
            self.store.close()

    def stats(self) -> Stats:
        """Only the leader's are served."""
        assert self.store
        return {
            "storage_bytes": self.store.sweeper.stored_bytes,
            "storage_unrecorded_removals": self.store.journal.num_unrecorded,
            "storage_errors_total": {(name,): count for name, count in self.errors.counts.items()},
        }

    def run(self, command: StorageCommand) -> object:
        """Gives the command's result, or a `Future` of it."""
        if isinstance(command, ReadPages):
            return _in_background(self._read, command)
        # Every host takes part in the gather.
        parcel = self._whole_parcel(command.slots) if isinstance(command, WritePages) else {}
        store = self.store
        if store is None:
            return None
        # Names are taken on this thread, so a flush falls between the commands around it.
        match command:
            case LookUpPages(run):
                return _in_background(_look_up, store, store.names(run), command)
            case WritePages(run):
                return _in_background(self._write, store, store.names(run), parcel, command)
            case DeletePages(pages, seconds):
                return _in_background(store.delete, pages, seconds)
            case FlushPages(namespace):
                store.flush(namespace)
            case InvalidatePages(invalidations):
                store.invalidate(invalidations)
            case _:
                assert_never(command)
        return _in_background(store.await_journal, command.seconds)

    def _whole_parcel(self, slots: tuple[int, ...]) -> Arrays:
        """Every device has every layer of the result."""
        parcel = self._pool.read(slots)
        return self._gather(parcel) if self._pool.split.ways > 1 else parcel

    def _write(
        self, store: PageStore, names: list[PageName] | None, parcel: Arrays, command: WritePages
    ) -> int | None:
        if names is None:
            return 0
        arrays = [
            np.asarray(parcel[array.name].addressable_data(0)) for array in self._pool.layout.arrays
        ]
        bodies = [
            b"".join(array[:, page].tobytes() for array in arrays) for page in range(len(names))
        ]
        return len(names) if store.write(names, bodies, command.lineage, command.seconds) else None

    def _read(self, command: ReadPages) -> bool:
        """Only this thread writes the slots, so nothing can land in them once it has returned."""
        num_read = 0
        for index, body in self._reader.read(command.pages, command.seconds, command.patience):
            self._host_pool.write_page(command.host_slots[index], self._arrays_in(body))
            num_read += 1
        return num_read == len(command.pages)

    def _arrays_in(self, body: memoryview) -> dict[str, np.ndarray]:
        arrays = {}
        offset = 0
        for array in self._pool.layout.arrays:
            end = offset + array.layers * array.layer_bytes
            values = np.frombuffer(body[offset:end], array.dtype)
            arrays[array.name] = values.reshape(array.layers, *array.page_shape)
            offset = end
        return arrays


def _look_up(store: PageStore, names: list[PageName] | None, command: LookUpPages) -> LookUpResult:
    if names is None:
        return [None] * len(command.run.keys)
    if command.is_use:
        store.sweeper.note_use(names[-1])
    return store.look_up(names, command.seconds)


def _in_background[Result, *Args](
    work: Callable[[*Args], Result], *arguments: *Args
) -> Future[Result]:
    """The scheduler bounds how many run at once. A process that exits waits for none of them."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="storage", daemon=True).start()
    return future
