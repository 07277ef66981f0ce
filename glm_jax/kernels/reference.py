"""The operations that a model runs, as their references: slow, but short enough to check by eye."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from glm_jax.batch import Batch
from glm_jax.kernels import dense_mla, experts, indexer, linear, sparse_mla
from glm_jax.kernels.experts import Routes
from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.numerics import swiglu
from glm_jax.kernels.quantized import Quantized, Rows, compute_dtype, quantize, shape_of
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

    def attend_densely(
        self, queries: jax.Array, latent: PagedCache, batch: Batch, latent_dim: int
    ) -> jax.Array:
        def one_tile(tile: jax.Array, queries: jax.Array) -> jax.Array:
            rows = _in_order(latent, batch, tile)
            mixed = dense_mla.reference(queries, rows, batch.positions[tile], latent_dim)
            return mixed.astype(queries.dtype)

        return batch.map_tiles(one_tile, queries)

    def experts(
        self,
        x: Rows,
        routes: Routes,
        matrices: Sequence[Matrices],
        layer: Index,
        tokens_per_expert: int,
    ) -> jax.Array:
        """Every expert on every token."""
        num_tokens, _ = shape_of(x)

        def one_expert(matrices: Sequence[Matrices]) -> jax.Array:
            gate, up, down = matrices
            return self.project(self.swiglu(x, gate, up, 0), down, 0)

        # Each expert's matrices become a stack of one layer.
        by_expert = jax.tree.map(lambda array: array[layer][:, None], matrices)
        results = jax.vmap(one_expert, out_axes=1)(by_expert)
        return jnp.sum(experts.gates_by_expert(routes, num_tokens)[..., None] * results, 1)

    def project(self, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
        return linear.project(self._input(x, matrices), matrices, layer)

    def swiglu(self, x: Rows, gate: Matrices, up: Matrices, layer: Index) -> jax.Array:
        rows = self._input(x, gate, up)
        hidden = swiglu(linear.project(rows, gate, layer), linear.project(rows, up, layer))
        return hidden.astype(compute_dtype(x))

    def _input(self, x: Rows, *matrices: Matrices) -> jax.Array:
        """`x` as its products see it.

        Quantized rows come back in float32, so that neither they nor the weights round again.
        """
        if isinstance(x, Quantized):
            return x.in_float32()
        return quantize(x, matrices[0]).in_float32() if self.quantizes(x, *matrices) else x


def _in_order(paged: PagedCache, batch: Batch, tile: jax.Array, at_least: int = 0) -> jax.Array:
    """The rows of a tile's request, and zeros after them."""
    positions = jnp.arange(max(batch.tables.shape[1] * paged.page_size, at_least))
    is_live = positions[:, None] <= batch.positions[tile].max()
    return jnp.where(is_live, paged.rows(batch.tables[tile], positions), 0)


def reference_for(kernels: Kernels) -> ReferenceKernels:
    """The references that round as `kernels` do."""
    return ReferenceKernels(fp8_activations=kernels.fp8_activations)


REFERENCE = ReferenceKernels()
