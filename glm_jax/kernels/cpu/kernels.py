"""Which form of each operation a CPU runs, by its sizes."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.batch import Batch
from glm_jax.forward import QUERY_TILE
from glm_jax.kernels import dense_mla, experts, indexer, linear
from glm_jax.kernels.cpu import mla, packed, streamed
from glm_jax.kernels.experts import Routes
from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.quantized import Quantized, Rows
from glm_jax.kernels.xla import Kernels
from kvstore.paged import PagedCache
from sharding.arithmetic import ceil_div

FEW_ROWS = 4  # Up to this many, `streamed` is faster than a matmul.
MANY_ROWS = 32  # From this many, converting a matrix to float32 pays: see `_widen`.
CACHED_VALUES = 1 << 19  # About what a core's own cache holds.
# Up to this many times `index_topk` of context, a full tile reads all rows faster than it gathers.
MASKED_CONTEXT = 3
DENSE_TRIP = dense_mla.Trip(blocks=1, block_rows=512)  # Its scores stay in a core's own cache.
CPUINFO = Path("/proc/cpuinfo")


def has_bf16() -> bool:
    """Whether the processor multiplies bfloat16 itself, as far as Linux says."""
    return CPUINFO.exists() and "bf16" in CPUINFO.read_text()


@dataclass(frozen=True)
class CpuKernels(Kernels):
    name: ClassVar[str] = "cpu"
    compiler_options: ClassVar[Mapping[str, Any]] = streamed.OPTIONS

    native_bf16: bool

    def select(
        self, queries: jax.Array, weights: jax.Array, keys: PagedCache, batch: Batch, k: int
    ) -> jax.Array:
        if batch.positions.shape[1] == 1:
            return indexer.select(queries, weights, keys, batch, k, streamed.score, block=k)
        if not self.native_bf16:
            queries = queries.astype(jnp.float32)
        return indexer.select(queries, weights, keys, batch, k)

    def attend(
        self,
        queries: jax.Array,
        latent: PagedCache,
        chosen: jax.Array,
        batch: Batch,
        latent_dim: int,
    ) -> jax.Array:
        k = chosen.shape[1]
        gathered_values = QUERY_TILE * k * queries.shape[2]
        if gathered_values <= CACHED_VALUES:
            return super().attend(queries, latent, chosen, batch, latent_dim)

        num_tiles, tile_queries = batch.positions.shape
        masked_limit = MASKED_CONTEXT * k
        if self.native_bf16 and queries.dtype == jnp.bfloat16:
            gather_and_attend = mla.batched
            # Decode's tiles are too small to share among cores, so neighbours are joined.
            joined = math.gcd(num_tiles, max(mla.GROUP // tile_queries, 1))
        else:
            gather_and_attend = mla.one_by_one
            joined = 1

        def joined_tiles(i: jax.Array, queries: jax.Array, chosen: jax.Array) -> jax.Array:
            tables = batch.tables[i * joined + jnp.arange(len(queries)) // tile_queries]
            gathered = functools.partial(
                gather_and_attend, queries, latent, tables, chosen, latent_dim
            )
            if tile_queries < QUERY_TILE:
                return gathered()
            table = batch.tables[i]
            masked = functools.partial(
                mla.masked, queries, latent, table, chosen, latent_dim, masked_limit
            )
            return lax.cond(chosen.max() < masked_limit, masked, gathered)

        joined_batch = batch._replace(positions=batch.positions.reshape(num_tiles // joined, -1))
        live = ceil_div(batch.live_tiles, joined)
        return joined_batch.map_tiles(joined_tiles, queries, chosen, live=live)

    def attend_densely(
        self, queries: jax.Array, latent: PagedCache, batch: Batch, latent_dim: int
    ) -> jax.Array:
        widened = queries if self.native_bf16 else queries.astype(jnp.float32)
        mixed = dense_mla.attend(widened, latent, batch, latent_dim, DENSE_TRIP)
        return mixed.astype(queries.dtype)

    def experts(
        self,
        x: Rows,
        routes: Routes,
        matrices: Sequence[Matrices],
        layer: Index,
        tokens_per_expert: int,
    ) -> jax.Array:
        assert not isinstance(x, Quantized)
        if tokens_per_expert <= FEW_ROWS:
            return streamed.experts(x, routes, matrices, layer)
        x = self._widen(x, tokens_per_expert, matrices[0])
        return experts.tiled(x, routes, matrices, layer, tokens_per_expert, packed.take)

    def project(self, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
        if len(x) <= FEW_ROWS:
            return streamed.project(x, matrices, layer)
        return packed.take(matrices, layer).multiply(self._widen(x, len(x), matrices))

    def to_latent(self, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
        matrices = packed.one_layer(matrices, layer)
        if len(x) == 1:
            return streamed.to_latent(x, matrices, 0)
        return linear.to_latent(self._widen(x, len(x), matrices), matrices, 0).astype(x.dtype)

    def from_latent(self, x: jax.Array, matrices: Matrices, layer: Index, width: int) -> jax.Array:
        matrices = packed.one_layer(matrices, layer)
        if len(x) <= FEW_ROWS:
            return streamed.from_latent(x, matrices, 0, width)
        widened = self._widen(x, len(x), matrices)
        return linear.from_latent(widened, matrices, 0, width).astype(x.dtype)

    def _widen(self, x: jax.Array, rows: int, matrices: Matrices) -> jax.Array:
        """`x` in float32 where that is faster: for many rows, without bfloat16 instructions.

        The matrix is converted to the type of `x`. FP8 by block would then be rounded differently
        for many rows than for a few, so with it `x` stays as it is.
        """
        if self.native_bf16 or rows < MANY_ROWS or matrices.is_block_fp8:
            return x
        return x.astype(jnp.float32)
