"""The operations that a model runs, in their XLA versions.

`tpu.kernels` and `cpu.kernels` override them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax

from glm_jax.batch import Batch
from glm_jax.kernels import dense_mla, experts, indexer, linear, numerics, page_writes, sparse_mla
from glm_jax.kernels.experts import Routes
from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.quantized import COMPUTE_DTYPE, Quantized, Rows, compute_dtype
from kvstore.checksums import PageRows, WordTables, sum_pages
from kvstore.paged import PagedCache, PageMapping


@dataclass(frozen=True)
class Kernels:
    """The operations. Each is described at the function that its method calls.

    `select` is the indexer's top-k, and `attend` is MLA over the positions `chosen` by it.
    `attend_densely` is MLA over all positions. `latent_dim` is the config's `kv_lora_rank`.
    """

    name: ClassVar[str] = "xla"
    # Whether pages must have a TPU's layout: see `Config.page_layout`.
    needs_packed_rows: ClassVar[bool] = False
    # Whether `attend_densely` keeps its blocks on the chip, and not in the device's memory.
    streams_rows: ClassVar[bool] = False
    compiler_options: ClassVar[Mapping[str, Any]] = {}  # For the programs that run them.

    # See `quantized`. Only the Pallas versions and the references can have it on.
    fp8_activations: bool = field(default=False, kw_only=True)

    def quantizes(self, x: Rows, *matrices: Matrices) -> bool:
        """Whether `x` is quantized for its products with `matrices`, however many rows it has."""
        is_possible = compute_dtype(x) == COMPUTE_DTYPE and all(
            matrix.is_block_fp8 for matrix in matrices
        )
        return self.fp8_activations and is_possible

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

    def attend_densely(
        self, queries: jax.Array, latent: PagedCache, batch: Batch, latent_dim: int
    ) -> jax.Array:
        return dense_mla.attend(queries, latent, batch, latent_dim)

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

    def sum_pages(
        self, array: jax.Array, first: Index, count: int, pages: PageRows, tables: WordTables
    ) -> jax.Array:
        return sum_pages(array, first, count, pages, tables)

    def experts(
        self,
        x: Rows,
        routes: Routes,
        matrices: Sequence[Matrices],
        layer: Index,
        tokens_per_expert: int,
    ) -> jax.Array:
        """In float32 or the compute dtype. Where `quantizes` holds, `x` may come quantized."""
        assert not isinstance(x, Quantized)
        return experts.tiled(x, routes, matrices, layer, tokens_per_expert)

    def project(self, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
        return linear.project(x, matrices, layer)

    def swiglu(self, x: jax.Array, gate: Matrices, up: Matrices, layer: Index) -> jax.Array:
        """The first half of an MLP: [tokens, in] -> [tokens, out], in the dtype of `x`."""
        hidden = numerics.swiglu(self.project(x, gate, layer), self.project(x, up, layer))
        return hidden.astype(x.dtype)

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
