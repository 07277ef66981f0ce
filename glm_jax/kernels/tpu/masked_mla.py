"""MLA for short contexts. All live rows stream past a tile's queries, under a mask."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.numerics import MASKED, einsum
from glm_jax.kernels.tpu import pages
from glm_jax.kernels.tpu.core import Core, Ref, dot, iota, one_at_a_time
from glm_jax.kernels.work import Work, matmul_flops, size_in_bytes
from kvstore.packed_rows import LANES
from kvstore.paged import PagedCache

BLOCK = 512  # Rows attended to at once.


def attend(
    core: Core,
    queries: jax.Array,
    latent: PagedCache,
    chosen: jax.Array,
    tables: jax.Array,
    lengths: jax.Array,
    latent_dim: int,
    limit: int,
) -> jax.Array:
    """`sparse_mla.attend` for tiles that have chosen only among their first `lengths` rows.

    No length is above `limit`, a multiple of BLOCK. A tile of length 0 gives zeros.
    """
    tokens, heads, width = queries.shape
    num_tiles = len(tables)
    tile_queries = tokens // num_tiles
    tile_heads = tile_queries * heads
    packing = latent.packing
    assert packing is not None

    def kernel(
        local_layer: Ref,
        lengths: Ref,
        queries: Ref,
        mask: Ref,
        pool: Ref,
        table: Ref,
        out: Ref,
        *scratch: Ref,
    ) -> None:
        # An online softmax keeps the largest score, the sum of weights and the weighted values.
        buffers, arrived, max_score, total, mixed = scratch
        length = lengths[pl.program_id(0)]
        max_score[...] = jnp.full(max_score.shape, MASKED)
        total[...] = jnp.zeros(total.shape)
        mixed[...] = jnp.zeros(mixed.shape)

        def visit(block: jax.Array, contents: Ref) -> None:
            # Rows past the end may hold NaN, and 0 * NaN is NaN.
            is_live = block * BLOCK + iota((BLOCK, width), 0) < length
            rows = jnp.where(is_live, packing.rows_of_pages(contents), 0)
            scores = dot(queries[...], rows, transposed=True).reshape(tile_queries, heads, BLOCK)
            scores = jnp.where(mask[block] > 0, scores, MASKED).reshape(-1, BLOCK)
            old_max = max_score[...]
            new_max = jnp.maximum(old_max, scores.max(1, keepdims=True))
            max_score[...] = new_max
            weights = jnp.exp(scores - new_max)
            rescale = jnp.exp(old_max - new_max)
            total[...] = rescale * total[...] + weights.sum(1, keepdims=True)
            mixed[...] = rescale * mixed[...] + dot(
                weights.astype(rows.dtype), rows[:, :latent_dim]
            )

        layer = local_layer[0]
        pages.stream(pool, table, buffers, arrived, layer, pl.cdiv(length, latent.page_size), visit)
        # The largest score has weight 1, so the total is below 1 only if no block was visited.
        out[...] = (mixed[...] / jnp.maximum(total[...], 1)).astype(out.dtype)

    # [tiles, blocks, queries, 1, BLOCK]
    mask = _mask(chosen, limit).reshape(num_tiles, tile_queries, -1, 1, BLOCK).swapaxes(1, 2)
    inputs = [
        one_at_a_time(queries.reshape(num_tiles, -1, width)),
        one_at_a_time(mask),
        *pages.operands(latent, tables),
    ]
    softmax_scratch = [pltpu.VMEM((tile_heads, size), jnp.float32) for size in (1, 1, latent_dim)]
    result = jax.ShapeDtypeStruct((num_tiles, tile_heads, latent_dim), queries.dtype)
    work_per_row = Work(
        hbm_bytes=pages.page_bytes(latent) / latent.page_size,
        matmul_flops=matmul_flops(tile_heads, width + latent_dim, 1, queries.dtype),
        vector_values=width + 2 * tile_heads,
    )
    mixed = core.call(
        "sparse_mla_masked",
        kernel,
        grid=(num_tiles,),
        scalars=[latent.local_layer, lengths],
        inputs=inputs,
        output=one_at_a_time(result),
        scratch=pages.scratch(latent, BLOCK) + softmax_scratch,
        temporary_bytes=4 * (2 * BLOCK * width + tile_heads * (2 * BLOCK + latent_dim)),
        work=Work(hbm_bytes=size_in_bytes(queries, mask, tables, result)),
        work_per_scalar={1: work_per_row},
    )
    return mixed.reshape(tokens, heads, latent_dim)


def _mask(chosen: jax.Array, limit: int) -> jax.Array:
    """[tokens, limit / LANES, LANES], with 1 at the chosen positions.

    A TPU scatters one value at a time, so this multiplies one-hot lines by one-hot lanes instead.
    """
    line = chosen[:, None] // LANES == jnp.arange(limit // LANES)[:, None]
    lane = chosen[:, None] % LANES == jnp.arange(LANES)[:, None]
    return einsum("tak,tbk->tab", line.astype(jnp.bfloat16), lane.astype(jnp.bfloat16))
