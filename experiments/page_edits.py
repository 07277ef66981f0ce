"""Changes the bytes of a page wherever it is kept, behind the schedulers' backs."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from kvstore.host_pool import HostPool
from kvstore.layout import PageArray, PageLayout
from kvstore.paged import NOWHERE
from kvstore.pool import Arrays, DevicePool, write_pages
from serving.executor.storage import StorageExecutor
from sharding.layer_split import LayerSplit
from sharding.mesh import BY_RANK, EVERYWHERE, TP, program, put

type Page = dict[str, np.ndarray]  # [layers, *page shape] for each `PageArray`, by its name.
type Edit = Callable[[Page], None]  # It changes the page in place.

EVERY_REPLICA = -1


class PoolEditor:
    """Like the pool, it is for one thread at a time.

    A pool without LayerSplit has a copy of a slot on each rank, and `rank` chooses one.
    """

    def __init__(self, pool: DevicePool) -> None:
        self._pool = pool
        self._write = _write_program(pool.mesh)

    def read(self, slot: int) -> Page:
        pool = self._pool
        return _take_page(_to_host(pool.read([slot])), pool.layout, pool.split, 0, index=0)

    def edit(self, slot: int, edit: Edit, rank: int = 0, replica: int = EVERY_REPLICA) -> None:
        """`replica` is a position on the tp axis."""
        pool = self._pool
        contents = _to_host(pool.read([slot]))
        _edit_page(contents, pool.layout, pool.split, rank, index=0, edit=edit)
        is_changed = (np.arange(pool.ranks) == rank) | (pool.split.ways > 1)
        slots = put(np.where(is_changed, slot, NOWHERE).astype(np.int32), pool.mesh, BY_RANK)
        chosen = put(np.array(replica, np.int32), pool.mesh, EVERYWHERE)
        pool.arrays = self._write(pool.arrays, slots, chosen, put(contents, pool.mesh, BY_RANK))


def edit_host_page(host_pool: HostPool, slot: int, edit: Edit) -> None:
    layout = host_pool.pool.layout
    split = host_pool.pool.split
    shards = range(split.ways)
    contents = {}
    for array in layout.arrays:
        pieces = [host_pool._arrays[shard, array.name][:, [slot]] for shard in shards]
        contents[array.name] = np.concatenate(pieces)
    _edit_page(contents, layout, split, 0, index=0, edit=edit)
    for name, stacked in contents.items():
        for shard, piece in enumerate(np.split(stacked, split.ways)):
            host_pool._arrays[shard, name][:, [slot]] = piece


def edited_parcel(
    parcel: Arrays, layout: PageLayout, split: LayerSplit, copy: int, index: int, edit: Edit
) -> Arrays:
    """A staged parcel with its page `index` changed.

    Unless `split` deals out the layers, its arrays are several copies laid end to end.
    """
    contents = _to_host(parcel)
    _edit_page(contents, layout, split, copy, index, edit)
    return {name: jax.device_put(contents[name], array.sharding) for name, array in parcel.items()}


def edit_file(file: Path, storage: StorageExecutor, edit: Edit) -> None:
    """For a page in a storage folder. Its trailer stays sound, so only checksums can tell."""
    contents = bytearray(file.read_bytes())
    edit(storage._arrays_in(memoryview(contents)))
    file.write_bytes(contents)


def _to_host(arrays: Arrays) -> dict[str, np.ndarray]:
    return {name: np.array(array) for name, array in arrays.items()}


def _layer_positions(array: PageArray, split: LayerSplit, copy: int) -> np.ndarray:
    """Where each layer is, once the ranks' shares of an array are laid end to end."""
    layers = np.arange(array.layers)
    owners = layers % split.ways if split.ways > 1 else copy
    return owners * split.local_layers(array.layers) + split.local_layer(layers)


def _take_page(
    contents: Mapping[str, np.ndarray], layout: PageLayout, split: LayerSplit, copy: int, index: int
) -> Page:
    return {
        array.name: contents[array.name][_layer_positions(array, split, copy), index]
        for array in layout.arrays
    }


def _edit_page(
    contents: Mapping[str, np.ndarray],
    layout: PageLayout,
    split: LayerSplit,
    copy: int,
    index: int,
    edit: Edit,
) -> None:
    page = _take_page(contents, layout, split, copy, index)
    edit(page)
    for array in layout.arrays:
        contents[array.name][_layer_positions(array, split, copy), index] = page[array.name]


@functools.cache
def _write_program(mesh: Mesh) -> jax.stages.Wrapped:
    inputs = (BY_RANK, BY_RANK, EVERYWHERE, BY_RANK)
    return program(_write_page, mesh, inputs, BY_RANK, donate=[0])


def _write_page(pool: Arrays, slots: jax.Array, replica: jax.Array, contents: Arrays) -> Arrays:
    is_chosen = (replica == EVERY_REPLICA) | (replica == lax.axis_index(TP))
    slots = jnp.where(is_chosen, slots, NOWHERE)
    return {name: write_pages(array, slots, contents[name]) for name, array in pool.items()}
