"""The model's views of the KV cache. The model sees only `Cache`; each role supplies its own.

| View           | Used by                  | New rows go to                                      |
|----------------|--------------------------|-----------------------------------------------------|
| `DirectCache`  | decode, `forward.logits` | this rank's pool, which holds every layer           |
| `ScratchCache` | prefill's layers         | every rank's scratch copy of the one current layer  |
| `OwnerCache`   | prefill, after a layer   | the pool of the rank that owns the layer            |

The cache has two parts, latent rows and index keys, and each part numbers its own layers.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.kernels.linear import Index
from kvstore.layout import PageLayout
from kvstore.paged import NOWHERE, PagedCache, RowMapping
from sharding.arithmetic import ceil_div
from sharding.collectives import all_tokens, broadcast
from sharding.layer_split import LayerSplit
from sharding.mesh import DATA

SEND_PAGES = 16  # How many pages one broadcast carries.

type Pools = dict[str, jax.Array]  # For each part: [local layers, pages, *page shape].
type EncodedRows = dict[str, jax.Array]  # For each part: [all tokens, stored width].
type CacheLayers = dict[str, Index]  # For each part: one of its layers, or NOWHERE.


class Cache(Protocol):
    def write(self, part: str, layer: Index, rows: jax.Array) -> PagedCache:
        """Stores the batch's new `rows` [tokens, width], and returns the layer with them in it."""


class PrefillPaging(NamedTuple):
    """Where a prefill step's rows are, in the pool and in the scratch. The same on every rank.

    The scratch numbers its pages from 0, with the prefix pages first: those that already hold
    rows from the cache or from earlier steps.
    """

    pool_mapping: RowMapping  # [all tokens]
    scratch_mapping: RowMapping  # [all tokens]
    prefix_pages: jax.Array  # [scratch pages]: each prefix page's number in the pool, then padding
    num_prefix_pages: jax.Array  # []


class DirectCache:
    """Reads and writes the pool itself. Without a `layout`, rows are stored as they are."""

    def __init__(self, pools: Pools, mapping: RowMapping, layout: PageLayout | None = None) -> None:
        self.pools = dict(pools)
        self._mapping = mapping
        self._packing = {part.name: layout.packing(part) for part in layout.parts} if layout else {}

    def write(self, part: str, layer: Index, rows: jax.Array) -> PagedCache:
        return self._put(part, layer, self._encode(part, rows))

    def _encode(self, part: str, rows: jax.Array) -> jax.Array:
        packing = self._packing.get(part)
        return packing.encode(rows) if packing else rows

    def _put(self, part: str, local_layer: Index, encoded: jax.Array) -> PagedCache:
        layer = PagedCache(self.pools[part], local_layer, self._packing.get(part))
        layer = layer.with_rows(self._mapping, encoded)
        self.pools[part] = layer.pool
        return layer


class ScratchCache(DirectCache):
    """Writes every rank's new rows into every rank's scratch, which holds one layer.

    It also keeps them in `new_rows`, for `OwnerCache.store`. A part that was not written has zeros.
    """

    def __init__(self, scratch: Pools, mapping: RowMapping, layout: PageLayout) -> None:
        super().__init__(scratch, mapping, layout)
        self.new_rows: EncodedRows = {}
        for part in layout.parts:
            zeros = jnp.zeros((len(mapping.pages), part.width), layout.dtype)
            self.new_rows[part.name] = self._encode(part.name, zeros)

    def write(self, part: str, layer: Index, rows: jax.Array) -> PagedCache:
        self.new_rows[part] = all_tokens(self._encode(part, rows))
        return self._put(part, 0, self.new_rows[part])


class OwnerCache(DirectCache):
    """Stores every rank's new rows in the pool of the rank that owns their layer."""

    def __init__(
        self, pools: Pools, mapping: RowMapping, split: LayerSplit, layout: PageLayout
    ) -> None:
        super().__init__(pools, mapping, layout)
        self._split = split

    def write(self, part: str, layer: Index, rows: jax.Array) -> PagedCache:
        return self._put_if_owner(part, layer, all_tokens(self._encode(part, rows)))

    def store(self, layers: CacheLayers, rows: EncodedRows) -> None:
        """Stores rows that a `ScratchCache` has already encoded and gathered."""
        for part, layer in layers.items():
            self._put_if_owner(part, layer, rows[part])

    def _put_if_owner(self, part: str, layer: Index, encoded: jax.Array) -> PagedCache:
        is_owner = self._split.owns(lax.axis_index(DATA), layer) & (layer != NOWHERE)
        local_layer = jnp.where(is_owner, self._split.local_layer(layer), NOWHERE)
        return self._put(part, local_layer, encoded)


def send_pages(
    pools: Pools, scratch: Pools, layers: CacheLayers, paging: PrefillPaging, split: LayerSplit
) -> Pools:
    """Copies the step's prefix pages of `layers` from their owners into every rank's scratch."""

    def send_part(part: str) -> jax.Array:
        layer = layers[part]

        def send_block(block: jax.Array, scratch: jax.Array) -> jax.Array:
            scratch_pages = block * SEND_PAGES + jnp.arange(SEND_PAGES)
            source = PagedCache(pools[part], split.local_layer(layer))
            contents = source.pages(paging.prefix_pages.at[scratch_pages].get(mode="clip"))
            if split.ways > 1:
                contents = broadcast(contents, split.owns(lax.axis_index(DATA), layer), DATA)
            return PagedCache(scratch, 0).with_pages(scratch_pages, contents).pool

        num_blocks = jnp.where(layer == NOWHERE, 0, ceil_div(paging.num_prefix_pages, SEND_PAGES))
        return lax.fori_loop(0, num_blocks, send_block, scratch[part])

    return {part: send_part(part) for part in pools}
