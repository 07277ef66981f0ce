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
from glm_jax.kernels import experts, indexer, linear
from glm_jax.kernels.cpu import mla, streamed
from glm_jax.kernels.experts import Routes
from glm_jax.kernels.linear import Index, Matrices
from glm_jax.kernels.xla import Kernels
from kvstore.paged import PagedCache

FEW_ROWS = 4
MANY_ROWS = 32
CACHED_VALUES = 1 << 19  # About what a core's own cache holds.
MASKED_CONTEXT = (
    3  # Times `index_topk`: up to there, reading every row costs a full tile less than gathering.
)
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
        return indexer.select(
            queries if self.native_bf16 else queries.astype(jnp.float32), weights, keys, batch, k
        )

    def attend(
        self, queries: jax.Array, latent: PagedCache, chosen: jax.Array, batch: Batch, rank: int
    ) -> jax.Array:
        if (
            QUERY_TILE * chosen.shape[1] * queries.shape[2] <= CACHED_VALUES
        ):  # A whole tile's rows can be gathered.
            return super().attend(queries, latent, chosen, batch, rank)
        (tiles, each) = batch.positions.shape
        limit = MASKED_CONTEXT * chosen.shape[1]
        in_bf16 = self.native_bf16 and queries.dtype == jnp.bfloat16
        # Decode's tiles are too small to share among cores, so neighbours are joined.
        joined = math.gcd(tiles, max(mla.GROUP // each, 1)) if in_bf16 else 1

        def some_tiles(i: jax.Array, queries: jax.Array, chosen: jax.Array) -> jax.Array:
            tables = batch.tables[i * joined + jnp.arange(len(queries)) // each]
            gathered = functools.partial(
                mla.together if in_bf16 else mla.in_turn, queries, latent, tables, chosen, rank
            )
            if each < QUERY_TILE:
                return gathered()
            masked = functools.partial(
                mla.masked, queries, latent, batch.tables[i], chosen, rank, limit
            )
            return lax.cond(chosen.max() < limit, masked, gathered)

        larger = batch._replace(positions=batch.positions.reshape(tiles // joined, -1))
        return larger.map_tiles(some_tiles, queries, chosen, live=-(-batch.live_tiles // joined))

    def experts(
        self, x: jax.Array, routes: Routes, matrices: Sequence[Matrices], layer: Index, load: int
    ) -> jax.Array:
        if load <= FEW_ROWS:
            return streamed.experts(x, routes, matrices, layer)
        return experts.tiled(self._widen(x, load, matrices[0]), routes, matrices, layer, load)

    def project(self, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
        return (streamed if len(x) <= FEW_ROWS else linear).project(
            self._widen(x, len(x), matrices), matrices, layer
        )

    def to_latent(self, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
        return (streamed if len(x) == 1 else linear).to_latent(
            self._widen(x, len(x), matrices), matrices, layer
        )

    def from_latent(self, x: jax.Array, matrices: Matrices, layer: Index, width: int) -> jax.Array:
        form = streamed if len(x) <= FEW_ROWS else linear
        return form.from_latent(self._widen(x, len(x), matrices), matrices, layer, width)

    def _widen(self, x: jax.Array, rows: int, matrices: Matrices) -> jax.Array:
        """Without bf16 instructions many rows are multiplied faster in float32, and the matrix follows `x`.

        An FP8 matrix would then be rounded otherwise than for a few rows, so it is left alone.
        """
        return (
            x
            if self.native_bf16 or rows < MANY_ROWS or matrices[1] is not None
            else x.astype(jnp.float32)
        )
