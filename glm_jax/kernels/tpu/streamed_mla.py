"""What masked and dense MLA share: all of a request's live rows stream past a block of queries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.online_softmax import OnlineSoftmax
from glm_jax.kernels.tpu import pages
from glm_jax.kernels.tpu.core import Ref, dot, iota
from glm_jax.kernels.work import Work, matmul_flops
from kvstore.packed_rows import PackedRows
from kvstore.paged import PagedCache

# (a block's number, its scores [heads, block]) -> the scores, with MASKED where a row is not read.
type Mask = Callable[[jax.Array, jax.Array], jax.Array]


@dataclass(frozen=True)
class StreamedMla:
    latent: PagedCache
    heads: int  # Of all the queries that the rows stream past.
    latent_dim: int
    block: int  # Rows attended to at once.

    @property
    def packing(self) -> PackedRows:
        assert self.latent.packing is not None
        return self.latent.packing

    @property
    def scratch(self) -> list[pl.MemoryRef]:
        widths = (1, 1, self.latent_dim)
        softmax = [pltpu.VMEM((self.heads, width), jnp.float32) for width in widths]
        return pages.scratch(self.latent, self.block) + softmax

    @property
    def temporary_bytes(self) -> int:
        rows = 2 * self.block * self.packing.width
        return 4 * (rows + self.heads * (2 * self.block + self.latent_dim))

    @property
    def work_per_row(self) -> Work:
        width = self.packing.width
        return Work(
            hbm_bytes=pages.page_bytes(self.latent) / self.latent.page_size,
            matmul_flops=matmul_flops(self.heads, width + self.latent_dim, 1, self.packing.dtype),
            vector_values=width + 2 * self.heads,
        )

    def attend(
        self,
        queries: Ref,
        pool: Ref,
        table: Ref,
        scratch: Sequence[Ref],
        local_layer: jax.Array,
        length: jax.Array,
        mask: Mask,
    ) -> jax.Array:
        """Inside a kernel: [heads, width] -> float32 [heads, latent_dim]. Length 0 gives zeros."""
        buffers, arrived, *softmax_refs = scratch

        def load() -> OnlineSoftmax:
            return OnlineSoftmax(*(ref[...] for ref in softmax_refs))

        def store(softmax: OnlineSoftmax) -> None:
            for ref, value in zip(softmax_refs, softmax, strict=True):
                ref[...] = value

        def visit(block: jax.Array, contents: Ref) -> None:
            # Rows past the end may hold NaN, and 0 * NaN is NaN.
            is_live = block * self.block + iota((self.block, self.packing.width), 0) < length
            rows = jnp.where(is_live, self.packing.rows_of_pages(contents), 0)

            def mix(weights: jax.Array) -> jax.Array:
                return dot(weights.astype(rows.dtype), rows[:, : self.latent_dim])

            scores = mask(block, dot(queries[...], rows, transposed=True))
            store(load().add(scores, mix))

        store(OnlineSoftmax.empty((self.heads,), self.latent_dim))
        live_pages = pl.cdiv(length, self.latent.page_size)
        pages.stream(pool, table, buffers, arrived, local_layer, live_pages, visit)
        return load().result()
