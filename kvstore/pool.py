"""The pages on a mesh, and the programs that copy them in and out."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kvstore.layout import PageLayout, Part
from kvstore.paged import NOWHERE, PagedCache
from sharding.collectives import broadcast, sum_over_tp
from sharding.layer_split import LayerSplit
from sharding.mesh import BY_RANK, DATA, EVERYWHERE, TP, local_ranks, program, put, zeros

type Arrays = dict[str, jax.Array]
type Staged = dict[str, list[jax.Array]]  # For each part, its layers.


def pool_shape(
    layout: PageLayout, part: Part, split: LayerSplit, ranks: int, pages: int
) -> tuple[int, ...]:
    return ranks * split.local_layers(part.layers), *layout.block(part, pages)


class DevicePool:
    """An array for each part, of which each rank has [shelves, *layout.block], replicated over tp.

    Every write donates `arrays` and replaces them, so only one thread may use a pool.
    """

    def __init__(self, layout: PageLayout, split: LayerSplit, mesh: Mesh, pages: int) -> None:
        self.layout = layout
        self.split = split
        self.mesh = mesh
        self.ranks = mesh.shape[DATA]
        self.arrays: Arrays = {
            part.name: zeros(
                pool_shape(layout, part, split, self.ranks, pages),
                layout.stored_dtype(part),
                mesh,
                BY_RANK,
            )
            for part in layout.parts
        }
        self._read = program(_read, mesh, (BY_RANK, EVERYWHERE), BY_RANK)
        self._load = program(
            _load, mesh, (BY_RANK, EVERYWHERE, EVERYWHERE, BY_RANK), BY_RANK, donate=[0]
        )
        self._by_device = NamedSharding(mesh, PartitionSpec((DATA, TP)))
        self._commit = program(
            _commit, mesh, (BY_RANK, BY_RANK, self._by_device.spec), BY_RANK, donate=[0]
        )
        self._compare = program(
            functools.partial(_compare, layout),
            mesh,
            (BY_RANK, BY_RANK, self._by_device.spec),
            EVERYWHERE,
        )
        self._blanks: dict[tuple[Part, int], dict[Any, jax.Array]] = {}

    @property
    def bytes_per_device(self) -> int:
        return sum(
            max(shard.data.nbytes for shard in array.addressable_shards)
            for array in self.arrays.values()
        )

    def read(self, pages: Sequence[int]) -> dict[str, list[jax.Array]]:
        """A copy of whole pages: for each part and shelf, an array of which each rank has a `layout.block`."""
        return self._read(self.arrays, put(np.array(pages, np.int32), self.mesh, EVERYWHERE))

    def load(self, part: Part, local_layer: int, pages: np.ndarray, contents: jax.Array) -> None:
        """Writes one shelf of some pages. `contents` is laid out as `read` gives it."""
        where = put((np.array(local_layer, np.int32), pages), self.mesh, EVERYWHERE)
        self.arrays[part.name] = self._load(self.arrays[part.name], *where, contents)

    def staging_device(self, rank: int) -> Any:
        """Where a rank's parcels arrive. The commit passes them on to its other devices."""
        return self.mesh.devices[rank, 0]

    def commit(self, rank: int, pages: Sequence[int], layers: Sequence[jax.Array] | None) -> None:
        """Writes whole pages on one rank. `layers` follow `layout.layers`; only the staging device's host has them."""
        self.arrays = self._commit(self.arrays, *self._staged(rank, pages, layers))

    def compare(
        self, rank: int, pages: Sequence[int], layers: Sequence[jax.Array] | None
    ) -> Arrays:
        """How far `pages` are from what `commit` would write: for each part, [layers, rows] of relative errors."""
        return self._compare(self.arrays, *self._staged(rank, pages, layers))

    def _staged(
        self, rank: int, pages: Sequence[int], layers: Sequence[jax.Array] | None
    ) -> tuple[jax.Array, Staged]:
        targets = np.full((self.ranks, len(pages)), NOWHERE, np.int32)
        targets[rank] = pages
        staged: Staged = {part.name: [] for part in self.layout.parts}
        for i, (part, _) in enumerate(self.layout.layers):
            shape = self.layout.block(part, len(pages))
            shards = self._blank(part, len(pages)) | (
                {self.staging_device(rank): layers[i]} if layers else {}
            )
            whole = (self.mesh.size * shape[0], *shape[1:])
            staged[part.name].append(
                jax.make_array_from_single_device_arrays(whole, self._by_device, [*shards.values()])
            )
        return put(targets.ravel(), self.mesh, BY_RANK), staged

    def _blank(self, part: Part, pages: int) -> dict[Any, jax.Array]:
        if (part, pages) not in self._blanks:
            blank = np.zeros(self.layout.block(part, pages), self.layout.stored_dtype(part))
            self._blanks[part, pages] = {
                device: jax.device_put(blank, device) for device in local_ranks(self.mesh)
            }
        return self._blanks[part, pages]


def shards_by_rank(array: jax.Array, ranks: Mapping[Any, int]) -> dict[int, jax.Array]:
    """This process's part of what `read` gave. `ranks` says which devices to take it from."""
    return {
        ranks[shard.device]: shard.data
        for shard in array.addressable_shards
        if shard.device in ranks
    }


def _read(pool: Arrays, pages: jax.Array) -> dict[str, list[jax.Array]]:
    return {name: list(array.at[:, pages].get(mode="clip")) for name, array in pool.items()}


def _load(
    array: jax.Array, local_layer: jax.Array, pages: jax.Array, contents: jax.Array
) -> jax.Array:
    return PagedCache(array, local_layer).with_pages(pages, contents).pool


def _commit(pool: Arrays, pages: jax.Array, staged: Staged) -> Arrays:
    return {
        name: array.at[:, pages].set(sum_over_tp(jnp.stack(staged[name])), mode="drop")
        for name, array in pool.items()
    }


def _compare(layout: PageLayout, pool: Arrays, pages: jax.Array, staged: Staged) -> Arrays:
    def errors(part: Part) -> jax.Array:
        def rows(blocks: jax.Array) -> jax.Array:
            values = (
                packing.rows_of_pages(jax.lax.collapse(blocks, 0, 2))
                if (packing := layout.packing(part))
                else blocks
            )
            return values.reshape(part.layers, -1, values.shape[-1]).astype(jnp.float32)

        own = rows(pool[part.name].at[:, pages].get(mode="clip"))
        right = rows(sum_over_tp(jnp.stack(staged[part.name])))
        relative = jnp.linalg.norm(own - right, axis=-1) / (jnp.linalg.norm(right, axis=-1) + 1e-20)
        return broadcast(
            jnp.where(jnp.isnan(relative), jnp.inf, relative), pages[0] != NOWHERE, DATA
        )

    return {part.name: errors(part) for part in layout.parts}
