"""The pages on a mesh, and the programs that copy them out and in."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh

from kvstore.layout import PageLayout, Part
from kvstore.paged import NOWHERE, PagedCache
from sharding.layer_split import LayerSplit
from sharding.mesh import BY_RANK, DATA, EVERYWHERE, abstract_on, program, put, zeros

type Arrays = dict[str, jax.Array]  # By the name of a part.


def pool_shape(
    layout: PageLayout, part: Part, split: LayerSplit, ranks: int, pages: int
) -> tuple[int, ...]:
    return ranks * split.local_layers(part.layers), *layout.block(part, pages)


def abstract_pool(layout: PageLayout, split: LayerSplit, mesh: Mesh, pages: int) -> Arrays:
    """What stands in for `DevicePool.arrays` when a program is traced. Nothing is allocated."""
    shapes = {}
    for part in layout.parts:
        shape = pool_shape(layout, part, split, mesh.shape[DATA], pages)
        shapes[part.name] = jax.ShapeDtypeStruct(shape, layout.stored_dtype(part))
    return abstract_on(shapes, mesh, BY_RANK)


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
        self._load = load_program(mesh)

    @property
    def bytes_per_device(self) -> int:
        return sum(
            max(shard.data.nbytes for shard in array.addressable_shards)
            for array in self.arrays.values()
        )

    def read(self, pages: Sequence[int]) -> Arrays:
        """A copy of whole pages, laid out as a pool that has only those pages."""
        return self._read(self.arrays, put(np.array(pages, np.int32), self.mesh, EVERYWHERE))

    def load(self, part: Part, local_layer: int, pages: np.ndarray, contents: jax.Array) -> None:
        """Writes one local layer of some pages. Each rank has a `layout.block` of `contents`."""
        where = put((np.array(local_layer, np.int32), pages), self.mesh, EVERYWHERE)
        self.arrays[part.name] = self._load(self.arrays[part.name], *where, contents)


def read_program(mesh: Mesh | AbstractMesh) -> jax.stages.Wrapped:
    """(a pool's arrays, pages [n]) -> a copy of those pages, as `DevicePool.read` gives it."""
    return program(_read, mesh, (BY_RANK, EVERYWHERE), BY_RANK)  # type: ignore[arg-type]


def load_program(mesh: Mesh) -> jax.stages.Wrapped:
    """(a part's array, a local layer, pages [n], their contents) -> the part's new array."""
    return program(_load, mesh, (BY_RANK, EVERYWHERE, EVERYWHERE, BY_RANK), BY_RANK, donate=[0])


def read_pages(array: jax.Array, pages: jax.Array) -> jax.Array:
    """Inside a program: `array[:, pages]`, for a device's share of one part."""
    return lax.collapse(array, 0, 2).at[_flat_indices(array, pages)].get(mode="clip")


def write_pages(array: jax.Array, pages: jax.Array, contents: jax.Array) -> jax.Array:
    """Inside a program: sets `array[:, pages]`, and drops the pages that are NOWHERE."""
    flat = lax.collapse(array, 0, 2).at[_flat_indices(array, pages)].set(contents, mode="drop")
    return flat.reshape(array.shape)


def _flat_indices(array: jax.Array, pages: jax.Array) -> jax.Array:
    """[layers, n]: where `pages` are once the array's layers are laid end to end.

    To index the second axis alone, XLA may transpose the whole pool so that it comes first.
    """
    layers, pages_per_layer = array.shape[:2]
    indices = jnp.arange(layers)[:, None] * pages_per_layer + pages
    # A page past the end of its layer would be a page of the next one.
    return jnp.where(pages < pages_per_layer, indices, NOWHERE)


def _read(pool: Arrays, pages: jax.Array) -> Arrays:
    return {name: read_pages(array, pages) for name, array in pool.items()}


def _load(
    array: jax.Array, local_layer: jax.Array, pages: jax.Array, contents: jax.Array
) -> jax.Array:
    return PagedCache(array, local_layer).with_pages(pages, contents).pool
