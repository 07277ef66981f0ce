"""The model's views of the KV cache. The model sees only `Cache`; each role supplies its own.

| View           | Used by                  | New rows go to                                      |
|----------------|--------------------------|-----------------------------------------------------|
| `DirectCache`  | decode, `forward.logits` | this rank's pool, which holds every layer           |
| `ScratchCache` | prefill's layers         | every rank's scratch copy of the one current layer  |
| `OwnerCache`   | prefill's MTP rows       | the pool of the rank that owns the layer            |

The cache's parts are latent rows and, with an indexer, index keys. Each numbers its own layers.
"""

import abc

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.kernels.matrices import Index
from glm_jax.kernels.xla import Kernels
from kvstore.layout import PageLayout
from kvstore.paged import NOWHERE, PagedCache, PageMapping, RowMapping
from sharding.collectives import all_tokens
from sharding.layer_split import LayerSplit
from sharding.mesh import DATA

type Pools = dict[str, jax.Array]  # For each part: [local layers, pages, *page shape].


class Cache(abc.ABC):
    """`pools` has every write so far. Without a `layout`, rows are stored as they are."""

    def __init__(self, pools: Pools, layout: PageLayout | None) -> None:
        self.pools = dict(pools)
        self._packing = {part.name: layout.packing(part) for part in layout.parts} if layout else {}

    def write(self, part: str, layer: Index, rows: jax.Array) -> PagedCache:
        """Stores the batch's new `rows` [tokens, width], and returns the layer with them in it."""
        packing = self._packing.get(part)
        encoded = packing.encode(rows) if packing else rows
        written = self._put(PagedCache(self.pools[part], layer, packing), encoded)
        self.pools[part] = written.pool
        return written

    @abc.abstractmethod
    def _put(self, layer: PagedCache, encoded: jax.Array) -> PagedCache:
        """`layer` comes with its number in the part, and leaves with its place in the pool."""


class DirectCache(Cache):
    """Reads and writes the pool itself."""

    def __init__(self, pools: Pools, mapping: RowMapping, layout: PageLayout | None = None) -> None:
        super().__init__(pools, layout)
        self._mapping = mapping

    def _put(self, layer: PagedCache, encoded: jax.Array) -> PagedCache:
        return layer.with_rows(self._mapping, encoded)


class _GatheringCache(Cache):
    """Each rank writes the new rows of all ranks, which `mapping` covers."""

    def __init__(
        self, pools: Pools, mapping: PageMapping, layout: PageLayout, kernels: Kernels
    ) -> None:
        super().__init__(pools, layout)
        self._mapping = mapping
        self._kernels = kernels

    def _put(self, layer: PagedCache, encoded: jax.Array) -> PagedCache:
        layer = layer._replace(local_layer=self._local_layer(layer.local_layer))
        return self._kernels.write_rows(layer, self._mapping, all_tokens(encoded))

    @abc.abstractmethod
    def _local_layer(self, layer: Index) -> Index:
        """Where this rank keeps the layer, or NOWHERE."""


class ScratchCache(_GatheringCache):
    """Writes to every rank's scratch, which holds one layer."""

    def _local_layer(self, layer: Index) -> Index:
        return 0


class OwnerCache(_GatheringCache):
    """Writes to the pool of the rank that owns the layer."""

    def __init__(
        self,
        pools: Pools,
        mapping: PageMapping,
        layout: PageLayout,
        kernels: Kernels,
        split: LayerSplit,
    ) -> None:
        super().__init__(pools, mapping, layout, kernels)
        self._split = split

    def _local_layer(self, layer: Index) -> Index:
        return jnp.where(is_owner(self._split, layer), self._split.local_layer(layer), NOWHERE)


def is_owner(split: LayerSplit, layer: Index) -> jax.Array:
    """Whether this rank's pool has the layer. No rank's has layer NOWHERE."""
    return split.owns(lax.axis_index(DATA), layer) & (layer != NOWHERE)
