"""Parcels between separate meshes: a few single-device arrays each, over the transfer server."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from kvstore import parcels
from kvstore.collective import gather_program
from kvstore.commit import CommitPrograms
from kvstore.layout import PageArray, PageLayout
from kvstore.pool import Arrays, DevicePool
from kvstore.transfer import ParcelManifest, Transfer
from serving.scheduler.commands import Export, Pull, Source
from sharding.collectives import sum_over_tp
from sharding.mesh import DATA, TP, put

BY_DEVICE = PartitionSpec((DATA, TP))


class SocketExporter:
    """A parcel is sent whole, by the first device of the rank that the scheduler has chosen."""

    def __init__(
        self, pool: DevicePool, transfer: Transfer, addresses: Sequence[str], sizes: Sequence[int]
    ) -> None:
        """`addresses` has the transfer address of each of the worker's processes."""
        self._pool = pool
        self._transfer = transfer
        self._sizes = sizes
        self._gather = gather_program(pool.layout, pool.split, pool.mesh)
        # For each export that may not have run yet: its pages, and an array to wait on.
        self._dispatched = deque[tuple[int, jax.Array]]()
        self.sources = tuple(
            Source(address=addresses[device.process_index], worker=addresses[0])
            for device in pool.mesh.devices[:, 0]
        )

    def warm_up(self) -> None:
        for pages in self._sizes:
            self._whole_parcel([0] * pages)

    def export(self, command: Export) -> None:
        parcel = self._whole_parcel(command.slots)  # Every host runs this, not only the sender's.
        sender = self._pool.mesh.devices[command.rank, 0]
        if sender.process_index == jax.process_index():
            arrays = [_shards(parcel[array.name])[sender] for array in self._pool.layout.arrays]
            self._transfer.offer(command.parcel, arrays, command.seconds)

    def withdraw(self, parcel: int) -> None:
        """The transfer server cannot take an offer back. It frees one itself when it expires."""

    def _whole_parcel(self, slots: Sequence[int]) -> Arrays:
        """Every device has every layer of the result."""
        while sum(pages for pages, _ in self._dispatched) > parcels.EXPORTS_AHEAD * max(
            self._sizes
        ):
            _, oldest = self._dispatched.popleft()
            oldest.block_until_ready()
        parcel = self._pool.read(slots)
        if self._pool.split.ways > 1:
            parcel = self._gather(parcel)
        smallest = min(parcel.values(), key=lambda array: array.nbytes)
        self._dispatched.append((len(slots), smallest.addressable_data(0)))
        return parcel


class SocketImporter:
    """A parcel arrives on the first device of the rank that it is for.

    Every other device stands in zeros for it, so a sum over tp gives it to the whole rank.
    """

    def __init__(
        self, layout: PageLayout, mesh: Mesh, transfer: Transfer, sizes: Sequence[int]
    ) -> None:
        self.parcel_sizes = sizes
        self.programs = socket_programs(layout, mesh)
        self._layout = layout
        self._mesh = mesh
        self._transfer = transfer
        self._staged: dict[int, Arrays] = {}
        self._zeros = {pages: self._zero_parcel(pages) for pages in sizes}

    def pull(self, command: Pull) -> Future[bool] | bool:
        device = self._staging_device(command.rank)
        if device.process_index != jax.process_index():
            return True  # Another host pulls it, and reports whether it came.
        arrived = Future[bool]()

        def stage(pulled: Future[list[jax.Array] | None]) -> None:
            """It runs on the transfer's thread, so it must start no program."""
            try:
                arrays = pulled.result()
                if arrays:
                    self._staged[command.parcel] = self._on_mesh(arrays, device, command.num_pages)
            except Exception as error:
                arrived.set_exception(error)
            else:
                arrived.set_result(bool(arrays))

        described = self._layout.arrays
        manifest = ParcelManifest(
            command.parcel,
            shapes=tuple(array.shape(array.layers, command.num_pages) for array in described),
            dtypes=tuple(array.dtype for array in described),
        )
        pulling = self._transfer.pull(command.source.address, manifest, device, command.seconds)
        pulling.add_done_callback(stage)
        return arrived

    def take(self, parcel: int, rank: int, pages: int) -> Arrays:
        if self._staging_device(rank).process_index != jax.process_index():
            return self.placeholder(pages)
        return self._staged.pop(parcel)

    def drop(self, parcel: int) -> None:
        self._staged.pop(parcel, None)

    def placeholder(self, pages: int) -> Arrays:
        return self._zeros[pages]

    def _staging_device(self, rank: int) -> jax.Device:
        return self._mesh.devices[rank, 0]

    def _zero_parcel(self, pages: int) -> Arrays:
        parcel = {}
        for array in self._layout.arrays:
            shape = array.shape(self._mesh.size * array.layers, pages)
            parcel[array.name] = np.zeros(shape, array.dtype)
        return put(parcel, self._mesh, BY_DEVICE)

    def _on_mesh(self, arrays: list[jax.Array], device: jax.Device, pages: int) -> Arrays:
        """Arrays over the whole mesh, which have `arrays` on `device` and zeros elsewhere."""
        staged: Arrays = {}
        for described, array in zip(self._layout.arrays, arrays, strict=True):
            blank = self._zeros[pages][described.name]
            shards = _shards(blank) | {device: array}
            staged[described.name] = jax.make_array_from_single_device_arrays(
                blank.shape, blank.sharding, list(shards.values())
            )
        return staged


def socket_programs(layout: PageLayout, mesh: Mesh) -> CommitPrograms:
    """For parcels that a `SocketImporter` has staged."""

    def spread_over_tp(array: PageArray, staged: jax.Array) -> jax.Array:
        if mesh.shape[TP] == 1:
            return staged  # A sum would copy the parcel, on the ranks that it is not for too.
        return sum_over_tp(staged)

    return CommitPrograms(layout, mesh, BY_DEVICE, spread_over_tp)


def _shards(array: jax.Array) -> dict[jax.Device, jax.Array]:
    return {shard.device: shard.data for shard in array.addressable_shards}
