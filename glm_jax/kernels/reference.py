"""The operations that a model runs, as their references: slow, but short enough to check by eye."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from glm_jax.batch import Batch
from glm_jax.kernels import experts, indexer, sparse_mla
from glm_jax.kernels.experts import Routes
from glm_jax.kernels.linear import Index, Matrices, layer_of
from glm_jax.kernels.xla import Kernels
from kvstore.paged import PagedCache


@dataclass(frozen=True)
class ReferenceKernels(Kernels):
    name: ClassVar[str] = "reference"

    def select(
        self, queries: jax.Array, weights: jax.Array, keys: PagedCache, batch: Batch, k: int
    ) -> jax.Array:
        def one_tile(tile: jax.Array, queries: jax.Array, weights: jax.Array) -> jax.Array:
            all_keys = _in_order(keys, batch, tile, at_least=k)
            return indexer.reference(queries, weights, all_keys, batch.positions[tile], k)

        return batch.map_tiles(one_tile, queries, weights)

    def attend(
        self,
        queries: jax.Array,
        latent: PagedCache,
        chosen: jax.Array,
        batch: Batch,
        latent_dim: int,
    ) -> jax.Array:
        def one_tile(tile: jax.Array, queries: jax.Array, chosen: jax.Array) -> jax.Array:
            rows = _in_order(latent, batch, tile)
            return sparse_mla.reference(queries, rows, chosen, latent_dim).astype(queries.dtype)

        return batch.map_tiles(one_tile, queries, chosen)

    def experts(
        self,
        x: jax.Array,
        routes: Routes,
        matrices: Sequence[Matrices],
        layer: Index,
        tokens_per_expert: int,
    ) -> jax.Array:
        layer_matrices = [layer_of(matrix, layer, x.dtype) for matrix in matrices]
        return experts.reference(x, routes, layer_matrices)


def _in_order(paged: PagedCache, batch: Batch, tile: jax.Array, at_least: int = 0) -> jax.Array:
    """The rows of a tile's request, and zeros after them."""
    positions = jnp.arange(max(batch.tables.shape[1] * paged.page_size, at_least))
    is_live = positions[:, None] <= batch.positions[tile].max()
    return jnp.where(is_live, paged.rows(batch.tables[tile], positions), 0)


REFERENCE = ReferenceKernels()
