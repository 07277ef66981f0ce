"""The operations that a model runs, in their Pallas versions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import jax
from jax.experimental.pallas import tpu as pltpu

from glm_jax.batch import Batch
from glm_jax.kernels import page_writes
from glm_jax.kernels.experts import Routes
from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.quantized import Rows
from glm_jax.kernels.tpu import (
    attention,
    dense_mla,
    experts,
    gather,
    indexer,
    matmul,
    page_copy,
    page_sums,
    per_head,
)
from glm_jax.kernels.tpu.core import Core
from glm_jax.kernels.xla import Kernels
from kvstore.checksums import PageRows, WordTables
from kvstore.packed_rows import FP8
from kvstore.paged import PagedCache, PageMapping


@dataclass(frozen=True)
class PallasKernels(Kernels):
    """Plain dense weights stay with XLA, whose matmul reads them in place."""

    name: ClassVar[str] = "pallas"
    needs_packed_rows: ClassVar[bool] = True
    streams_rows: ClassVar[bool] = True

    core: Core
    gather: gather.Gather
    masked_limit: int | None = None  # The longest context for masked MLA. By default, from `cost`.

    @classmethod
    def for_this_chip(cls, sparse_core: bool = True, fp8_activations: bool = False) -> Self:
        """On a TPU, or under an abstract mesh that names one. It gets what it has the units for."""
        info = pltpu.get_tpu_info()
        use_sparse_core = sparse_core and info.sparse_core
        # v6e states a rate for FP8 too, but its matrix unit does not take the checkpoints' e4m3.
        multiplies_fp8 = info.is_matmul_supported(FP8, FP8)
        return cls(
            Core(info),
            gather.with_sparse_core if use_sparse_core else gather.with_xla,
            fp8_activations=fp8_activations and multiplies_fp8,
        )

    @classmethod
    def interpreted(cls, chip: str = "7x", cores: int = 1) -> Self:
        """For a CPU. The interpreter cannot run the SparseCore's gather."""
        info = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(chip), cores)
        return cls(Core(info, interpret=True), gather.with_xla)

    def select(
        self, queries: jax.Array, weights: jax.Array, keys: PagedCache, batch: Batch, k: int
    ) -> jax.Array:
        return indexer.select(self.core, queries, weights, keys, batch, k)

    def attend(
        self,
        queries: jax.Array,
        latent: PagedCache,
        chosen: jax.Array,
        batch: Batch,
        latent_dim: int,
    ) -> jax.Array:
        return attention.attend(
            self.core, self.gather, self.masked_limit, queries, latent, chosen, batch, latent_dim
        )

    def attend_densely(
        self, queries: jax.Array, latent: PagedCache, batch: Batch, latent_dim: int
    ) -> jax.Array:
        return dense_mla.attend(self.core, queries, latent, batch, latent_dim)

    def write_rows(self, cache: PagedCache, mapping: PageMapping, rows: jax.Array) -> PagedCache:
        return page_writes.write_whole_pages(cache, mapping, rows, self.copy_pages)

    def copy_pages(
        self,
        source: PagedCache,
        source_pages: jax.Array,
        target: PagedCache,
        target_pages: jax.Array,
        count: jax.Array,
    ) -> PagedCache:
        return page_copy.copy_pages(self.core, source, source_pages, target, target_pages, count)

    def sum_pages(
        self, array: jax.Array, first: Index, count: int, pages: PageRows, tables: WordTables
    ) -> jax.Array:
        return page_sums.sum_pages(self.core, array, first, count, pages, tables)

    def experts(
        self,
        x: Rows,
        routes: Routes,
        matrices: Sequence[Matrices],
        layer: Index,
        tokens_per_expert: int,
    ) -> jax.Array:
        gate, up, down = matrices
        in_fp8 = (self.quantizes(x, gate, up), self.quantizes(x, down))
        return experts.experts(self.core, x, routes, matrices, layer, tokens_per_expert, in_fp8)

    def project(self, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
        if matrices.is_plain:
            return super().project(x, matrices, layer)
        return matmul.project(self.core, x, matrices, layer, self.quantizes(x, matrices))

    def swiglu(self, x: jax.Array, gate: Matrices, up: Matrices, layer: Index) -> jax.Array:
        if gate.is_plain and up.is_plain:
            return super().swiglu(x, gate, up, layer)
        return matmul.swiglu(self.core, x, gate, up, layer, self.quantizes(x, gate, up))

    def to_latent(self, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
        if matrices.is_plain:
            return super().to_latent(x, matrices, layer)
        return per_head.multiply(self.core, x, matrices, layer, slice(x.shape[2]), transposed=False)

    def from_latent(self, x: jax.Array, matrices: Matrices, layer: Index, width: int) -> jax.Array:
        if matrices.is_plain:
            return super().from_latent(x, matrices, layer, width)
        return per_head.multiply(
            self.core, x, matrices, layer, slice(-width, None), transposed=True
        )
