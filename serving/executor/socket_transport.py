"""Parcels between separate meshes: one single-device array a layer, over the transfer server."""

from collections.abc import Sequence
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kvstore.commit import CommitPrograms
from kvstore.layout import PageLayout, Part
from kvstore.pool import DevicePool, LayerArrays
from kvstore.transfer import ParcelManifest, Transfer
from serving.scheduler.commands import Export, Pull, Source
from sharding.collectives import sum_over_tp
from sharding.mesh import DATA, TP, local_ranks

BY_DEVICE = PartitionSpec((DATA, TP))


class SocketExporter:
    """Each layer is sent by a device of the rank that stores it.

    Without LayerSplit every rank stores every layer, and the ranks share the sending the same way.
    """

    def __init__(self, pool: DevicePool, transfer: Transfer, addresses: Sequence[str]) -> None:
        """`addresses` has the transfer address of each of the worker's processes."""
        self._pool = pool
        self._transfer = transfer
        self._senders = [
            pool.mesh.devices[layer % pool.ranks, 0] for _, layer in pool.layout.layers
        ]
        sources = [
            Source(address, self._labels_sent_by(process))
            for process, address in enumerate(addresses)
        ]
        self.sources = tuple(source for source in sources if source.layers)

    def export(self, command: Export) -> None:
        parts = self._pool.read(command.slots)  # Every host runs this, even one that sends nothing.
        layers = self._pool.layout.layers
        labels = self._labels_sent_by(jax.process_index())
        arrays = []
        for label in labels:
            part, layer = layers[label]
            shards = parts[part.name][self._pool.split.local_layer(layer)].addressable_shards
            sender = self._senders[label]
            arrays.append(next(shard.data for shard in shards if shard.device == sender))
        if arrays:
            self._transfer.offer(command.parcel, labels, arrays, command.seconds)

    def withdraw(self, parcel: int) -> None:
        """The transfer server cannot take an offer back. It frees one itself when it expires."""

    def _labels_sent_by(self, process: int) -> tuple[int, ...]:
        """A layer's label is its place in `PageLayout.layers`."""
        return tuple(
            label for label, device in enumerate(self._senders) if device.process_index == process
        )


class SocketImporter:
    """A parcel arrives on the first device of the rank that it is for.

    Every other device stands in zeros for it, so a sum over tp gives it to the whole rank.
    """

    def __init__(self, layout: PageLayout, mesh: Mesh, transfer: Transfer) -> None:
        self.programs = CommitPrograms(layout, mesh, BY_DEVICE, _spread_over_tp)
        self._layout = layout
        self._mesh = mesh
        self._transfer = transfer
        self._staged: dict[int, list[jax.Array]] = {}  # In the order of `layout.layers`.
        self._zeros: dict[tuple[Part, int], dict[jax.Device, jax.Array]] = {}

    def pull(self, command: Pull) -> Future[bool] | bool:
        labels = [label for source in command.sources for label in source.layers]
        if sorted(labels) != list(range(len(self._layout.layers))):
            return False  # A page is one unit: every layer of every part, once.
        device = self._staging_device(command.rank)
        if device.process_index != jax.process_index():
            return True  # Another host pulls it, and reports whether it came.
        arrived = Future[bool]()

        def stage(pulled: Future[list[jax.Array] | None]) -> None:
            if error := pulled.exception():
                arrived.set_exception(error)
                return
            arrays = pulled.result()
            if arrays:
                self._staged[command.parcel] = [arrays[i] for i in np.argsort(labels)]
            arrived.set_result(bool(arrays))

        manifests = {source.address: self._manifest(command, source) for source in command.sources}
        self._transfer.pull(manifests, device, command.seconds).add_done_callback(stage)
        return arrived

    def take(self, parcel: int, rank: int, pages: int) -> LayerArrays:
        device = self._staging_device(rank)
        if device.process_index != jax.process_index():
            return self.placeholder(pages)
        return self._on_mesh(pages, {device: self._staged.pop(parcel)})

    def drop(self, parcel: int) -> None:
        self._staged.pop(parcel, None)

    def placeholder(self, pages: int) -> LayerArrays:
        return self._on_mesh(pages, {})

    def _staging_device(self, rank: int) -> jax.Device:
        return self._mesh.devices[rank, 0]

    def _manifest(self, command: Pull, source: Source) -> ParcelManifest:
        layers = self._layout.layers
        parts = [layers[label][0] for label in source.layers]
        shapes = tuple(self._layout.block(part, command.num_pages) for part in parts)
        dtypes = tuple(self._layout.stored_dtype(part) for part in parts)
        return ParcelManifest(command.parcel, source.layers, shapes, dtypes)

    def _on_mesh(self, pages: int, arrived: dict[jax.Device, list[jax.Array]]) -> LayerArrays:
        """Arrays over the whole mesh: the layers that have `arrived` on a device, else zeros."""
        sharding = NamedSharding(self._mesh, BY_DEVICE)
        staged: LayerArrays = {part.name: [] for part in self._layout.parts}
        for label, (part, _) in enumerate(self._layout.layers):
            shards = dict(self._zero_shards(part, pages))
            for device, layers in arrived.items():
                shards[device] = layers[label]
            shape = self._layout.block(part, self._mesh.size * pages)
            array = jax.make_array_from_single_device_arrays(shape, sharding, list(shards.values()))
            staged[part.name].append(array)
        return staged

    def _zero_shards(self, part: Part, pages: int) -> dict[jax.Device, jax.Array]:
        if (part, pages) not in self._zeros:
            block = np.zeros(self._layout.block(part, pages), self._layout.stored_dtype(part))
            self._zeros[part, pages] = {
                device: jax.device_put(block, device) for device in local_ranks(self._mesh)
            }
        return self._zeros[part, pages]


def _spread_over_tp(part: Part, layers: list[jax.Array]) -> jax.Array:
    return sum_over_tp(jnp.stack(layers))
