"""The indexer's scores. Keys stream in from the pool, and only the sum over heads leaves VMEM."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.batch import Batch
from glm_jax.kernels.tpu import pages, top_k
from glm_jax.kernels.tpu.core import IN_HBM, Core, Ref, dot, one_at_a_time
from glm_jax.kernels.work import Work, matmul_flops, size_in_bytes
from kvstore.packed_rows import LANES
from kvstore.paged import PagedCache
from sharding.arithmetic import ceil_div, round_up

BLOCK = 2048  # Keys scored at once.


def select(
    core: Core, queries: jax.Array, weights: jax.Array, keys: PagedCache, batch: Batch, k: int
) -> jax.Array:
    """`indexer.select`."""
    lengths = batch.positions + 1
    longest = lengths.max(1)
    # A tile whose context is at most k chooses every position, and needs no scores.
    lengths_to_score = jnp.where(longest > k, longest, 0)
    all_scores = scores(core, queries, weights, keys, batch.tables, lengths_to_score)
    return top_k.top_k(core, all_scores, lengths.ravel(), k)


def scores(
    core: Core,
    queries: jax.Array,
    weights: jax.Array,
    keys: PagedCache,
    tables: jax.Array,
    lengths: jax.Array,
) -> jax.Array:
    """The scores as `top_k` takes them: [tokens, context / LANES, LANES].

    Past its tile's entry in `lengths`, a row holds arbitrary values.
    """
    tokens, heads, width = queries.shape
    num_tiles = len(tables)
    tile_queries = tokens // num_tiles
    block_lines = BLOCK // LANES

    def kernel(
        local_layer: Ref,
        live_pages: Ref,
        queries: Ref,
        weights: Ref,
        pool: Ref,
        table: Ref,
        out: Ref,
        *scratch: Ref,
    ) -> None:
        buffers, arrived, staged, sent = scratch
        tile = pl.program_id(0)
        num_blocks = pl.cdiv(live_pages[tile], BLOCK // keys.page_size)

        def copy_out(block: jax.Array) -> Any:
            """The DMA of a block's scores to HBM. Blocks take turns in two staging buffers."""
            rows = pl.ds(tile * tile_queries, tile_queries)
            lines = pl.ds(pl.multiple_of(block * block_lines, block_lines), block_lines)
            target = out.at[rows, lines]
            return pltpu.make_async_copy(staged.at[block % 2], target, sent.at[block % 2])

        def visit(block: jax.Array, contents: Ref) -> None:
            products = dot(queries[...], contents[...].reshape(BLOCK, width), transposed=True)
            weighted = jnp.maximum(products, 0) * weights[...]
            summed = weighted.reshape(tile_queries, heads, BLOCK).sum(1)
            pl.when(block >= 2)(lambda: copy_out(block - 2).wait())
            staged[block % 2] = summed.reshape(tile_queries, block_lines, LANES)
            copy_out(block).start()

        pages.stream(pool, table, buffers, arrived, local_layer[0], live_pages[tile], visit)
        pl.loop(jnp.maximum(num_blocks - 2, 0), num_blocks)(lambda block: copy_out(block).wait())

    inputs = [
        one_at_a_time(queries.reshape(num_tiles, -1, width)),
        one_at_a_time(weights.reshape(num_tiles, -1, 1)),
        *pages.operands(keys, tables),
    ]
    context = round_up(tables.shape[1] * keys.page_size, top_k.CHUNK)
    output_shape = jax.ShapeDtypeStruct((tokens, context // LANES, LANES), jnp.float32)
    staging = [
        pltpu.VMEM((2, tile_queries, block_lines, LANES), jnp.float32),
        pltpu.SemaphoreType.DMA((2,)),
    ]
    page_scores = tile_queries * keys.page_size
    work_per_page = Work(
        hbm_bytes=pages.page_bytes(keys) + 4 * page_scores,
        matmul_flops=matmul_flops(tile_queries * heads, width, keys.page_size, queries.dtype),
        vector_values=page_scores * heads,
    )
    return core.call(
        "indexer",
        kernel,
        grid=(num_tiles,),
        scalars=[keys.local_layer, ceil_div(lengths, keys.page_size)],
        inputs=inputs,
        output=(output_shape, IN_HBM),
        scratch=pages.scratch(keys, BLOCK) + staging,
        temporary_bytes=2 * 4 * tile_queries * heads * BLOCK,
        work=Work(hbm_bytes=size_in_bytes(queries, weights, tables)),
        work_per_scalar={1: work_per_page},
    )
