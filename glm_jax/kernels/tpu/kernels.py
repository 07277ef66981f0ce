"""The operations that a model runs, in their Pallas versions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from glm_jax.batch import Batch
from glm_jax.kernels.experts import Routes
from glm_jax.kernels.linear import Index, Matrices
from glm_jax.kernels.tpu import cost, gather, indexer, masked_mla, matmul, megablox, sparse_mla
from glm_jax.kernels.tpu.core import Core, pad_to, round_up
from glm_jax.kernels.xla import Kernels
from kvstore.packed_rows import SUBLANES
from kvstore.paged import PagedCache


@dataclass(frozen=True)
class PallasKernels(Kernels):
    """Dense weights that are not FP8 stay with XLA, whose matmul reads them in place."""

    name: ClassVar[str] = "pallas"
    needs_packed_rows: ClassVar[bool] = True

    core: Core
    gather: gather.Gather
    masked_limit: int | None = None  # The longest context for masked MLA. By default, from `cost`.

    @classmethod
    def for_this_chip(cls, sparse_core: bool = True) -> Self:
        """On a TPU, or under an abstract mesh that names one."""
        info = pltpu.get_tpu_info()
        return cls(
            Core(info),
            gather.with_sparse_core if sparse_core and info.sparse_core else gather.with_xla,
        )

    @classmethod
    def interpreted(cls, chip: str = "7x", cores: int = 1) -> Self:
        """For a CPU. The interpreter cannot run the SparseCore's gather."""
        return cls(
            Core(pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(chip), cores), interpret=True),
            gather.with_xla,
        )

    def select(
        self, queries: jax.Array, weights: jax.Array, keys: PagedCache, batch: Batch, k: int
    ) -> jax.Array:
        return indexer.select(self.core, queries, weights, keys, batch, k)

    def attend(
        self, queries: jax.Array, latent: PagedCache, chosen: jax.Array, batch: Batch, rank: int
    ) -> jax.Array:
        """Each tile goes the way that is cheaper for its context."""
        (tiles, each) = batch.positions.shape
        heads = queries.shape[1]
        limit = self.masked_limit
        assert latent.packing is not None
        if limit is None:
            limit = cost.masked_limit(
                self.core.info, latent.packing, rank, heads, each, chosen.shape[1]
            )
        queries = pad_to(queries, 1, SUBLANES)
        chosen = jnp.where(batch.positions.reshape(-1, 1) < 0, -1, chosen)
        is_long = jnp.repeat(chosen.reshape(tiles, -1).max(1) >= limit, each)[:, None]
        short = jnp.where(is_long, -1, chosen)
        long = jnp.where(is_long, chosen, -1)
        span = round_up(
            max(min(limit, batch.tables.shape[1] * latent.page_size), 1), masked_mla.BLOCK
        )
        mixed = masked_mla.attend(self.core, queries, latent, short, batch.tables, rank, span)
        return sparse_mla.attend(
            self.core, self.gather, queries, latent, long, batch.tables, mixed
        )[:, :heads]

    def experts(
        self, x: jax.Array, routes: Routes, matrices: Sequence[Matrices], layer: Index, load: int
    ) -> jax.Array:
        plain = all(scale is None for _, scale in matrices)
        return (megablox if plain else matmul).experts(self.core, x, routes, matrices, layer, load)

    def project(self, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
        if matrices[1] is None:
            return super().project(x, matrices, layer)
        return matmul.project(self.core, x, matrices, layer)

    def to_latent(self, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
        if matrices[1] is None:
            return super().to_latent(x, matrices, layer)
        return matmul.per_head(self.core, x, matrices, layer, slice(x.shape[2]), transposed=False)

    def from_latent(self, x: jax.Array, matrices: Matrices, layer: Index, width: int) -> jax.Array:
        if matrices[1] is None:
            return super().from_latent(x, matrices, layer, width)
        return matmul.per_head(self.core, x, matrices, layer, slice(-width, None), transposed=True)
