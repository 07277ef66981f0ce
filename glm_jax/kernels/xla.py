"""The operations that a model runs, in their XLA versions.

`tpu.kernels` and `cpu.kernels` override them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax

from glm_jax.batch import Batch
from glm_jax.kernels import experts, indexer, linear, page_writes, sparse_mla
from glm_jax.kernels.experts import Routes
from glm_jax.kernels.linear import Index, Matrices
from kvstore.paged import PagedCache, PageMapping


@dataclass(frozen=True)
class Kernels:
    """The operations. Each is described at the function that its method calls.

    `select` is the indexer's top-k, and `attend` is MLA over the positions `chosen` by it.
    `latent_dim` is the config's `kv_lora_rank`.
    """

    name: ClassVar[str] = "xla"
    # Whether pages must have a TPU's layout: see `Config.page_layout`.
    needs_packed_rows: ClassVar[bool] = False
    compiler_options: ClassVar[Mapping[str, Any]] = {}  # For the programs that run them.

    def select(
        self, queries: jax.Array, weights: jax.Array, keys: PagedCache, batch: Batch, k: int
    ) -> jax.Array:
        return indexer.select(queries, weights, keys, batch, k)

    def attend(
        self,
        queries: jax.Array,
        latent: PagedCache,
        chosen: jax.Array,
        batch: Batch,
        latent_dim: int,
    ) -> jax.Array:
        return sparse_mla.attend(queries, latent, chosen, batch, latent_dim)

    def write_rows(self, cache: PagedCache, mapping: PageMapping, rows: jax.Array) -> PagedCache:
        """A prefill step's `rows`, encoded if the cache is packed. Layer NOWHERE drops them."""
        return cache.with_rows(mapping.rows, rows)

    def copy_pages(
        self,
        source: PagedCache,
        source_pages: jax.Array,
        target: PagedCache,
        target_pages: jax.Array,
        count: jax.Array,
    ) -> PagedCache:
        return page_writes.copy_pages(source, source_pages, target, target_pages, count)

    def experts(
        self,
        x: jax.Array,
        routes: Routes,
        matrices: Sequence[Matrices],
        layer: Index,
        tokens_per_expert: int,
    ) -> jax.Array:
        return experts.tiled(x, routes, matrices, layer, tokens_per_expert)

    def project(self, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
        return linear.project(x, matrices, layer)

    def to_latent(self, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
        return linear.to_latent(x, matrices, layer)

    def from_latent(self, x: jax.Array, matrices: Matrices, layer: Index, width: int) -> jax.Array:
        return linear.from_latent(x, matrices, layer, width)


@dataclass(frozen=True)
class TpuXlaKernels(Kernels):
    """The same operations on a TPU, where pages must be in whole lanes whatever reads them."""

    needs_packed_rows: ClassVar[bool] = True

    def write_rows(self, cache: PagedCache, mapping: PageMapping, rows: jax.Array) -> PagedCache:
        return page_writes.write_whole_pages(cache, mapping, rows, self.copy_pages)


XLA = Kernels()
XLA_ON_TPU = TpuXlaKernels()
