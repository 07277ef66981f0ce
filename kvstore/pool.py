"""The pages on a mesh, and the programs that copy them out and in."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from kvstore.layout import PageLayout, Part
from kvstore.paged import PagedCache
from sharding.layer_split import LayerSplit
from sharding.mesh import BY_RANK, DATA, EVERYWHERE, program, put, zeros

type Arrays = dict[str, jax.Array]  # By the name of a part.
type LayerArrays = dict[str, list[jax.Array]]  # For each part, an array for each layer.


def pool_shape(
    layout: PageLayout, part: Part, split: LayerSplit, ranks: int, pages: int
) -> tuple[int, ...]:
    return ranks * split.local_layers(part.layers), *layout.block(part, pages)


class DevicePool:
    """An array for each part, of which each rank has [local layers, *layout.block].

    The pool is replicated over tp. Every write donates `arrays` and replaces them, so only one
    thread may use a pool.
    """

    def __init__(self, layout: PageLayout, split: LayerSplit, mesh: Mesh, pages: int) -> None:
        self.layout = layout
        self.split = split
        self.mesh = mesh
        self.ranks = mesh.shape[DATA]
        self.arrays: Arrays = {}
        for part in layout.parts:
            shape = pool_shape(layout, part, split, self.ranks, pages)
            self.arrays[part.name] = zeros(shape, layout.stored_dtype(part), mesh, BY_RANK)
        self._read = read_program(mesh)
        load_inputs = (BY_RANK, EVERYWHERE, EVERYWHERE, BY_RANK)
        self._load = program(_load, mesh, load_inputs, BY_RANK, donate=[0])

    @property
    def bytes_per_device(self) -> int:
        return sum(
            max(shard.data.nbytes for shard in array.addressable_shards)
            for array in self.arrays.values()
        )

    def read(self, pages: Sequence[int]) -> LayerArrays:
        """A copy of whole pages. Of each local layer's array, each rank has a `layout.block`."""
        return self._read(self.arrays, put(np.array(pages, np.int32), self.mesh, EVERYWHERE))

    def load(self, part: Part, local_layer: int, pages: np.ndarray, contents: jax.Array) -> None:
        """Writes one local layer of some pages. `contents` is laid out as `read` gives it."""
        where = put((np.array(local_layer, np.int32), pages), self.mesh, EVERYWHERE)
        self.arrays[part.name] = self._load(self.arrays[part.name], *where, contents)


def read_program(mesh: Mesh | AbstractMesh) -> jax.stages.Wrapped:
    """(a pool's arrays, pages [n]) -> a copy of those pages, as `DevicePool.read` gives it."""
    return program(_read, mesh, (BY_RANK, EVERYWHERE), BY_RANK)  # type: ignore[arg-type]


def _read(pool: Arrays, pages: jax.Array) -> LayerArrays:
    return {name: list(array.at[:, pages].get(mode="clip")) for name, array in pool.items()}


def _load(
    array: jax.Array, local_layer: jax.Array, pages: jax.Array, contents: jax.Array
) -> jax.Array:
    return PagedCache(array, local_layer).with_pages(pages, contents).pool
