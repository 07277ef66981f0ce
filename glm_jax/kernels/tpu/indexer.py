"""The indexer's scores. Keys stream from the pool, and the heads are summed before anything leaves VMEM."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.batch import Batch
from glm_jax.kernels.tpu import pages, top_k
from glm_jax.kernels.tpu.core import IN_HBM, Core, dot, one_at_a_time, round_up
from kvstore.packed_rows import LANES
from kvstore.paged import PagedCache

BLOCK = 2048  # Keys scored at once.


def select(
    core: Core, queries: jax.Array, weights: jax.Array, keys: PagedCache, batch: Batch, k: int
) -> jax.Array:
    """`indexer.select`."""
    lengths = batch.positions + 1
    longest = lengths.max(1)
    scored = scores(core, queries, weights, keys, batch.tables, jnp.where(longest > k, longest, 0))
    return top_k.top_k(core, scored, lengths.ravel(), k)


def scores(
    core: Core,
    queries: jax.Array,
    weights: jax.Array,
    keys: PagedCache,
    tables: jax.Array,
    lengths: jax.Array,
) -> jax.Array:
    """[tokens, context / LANES, LANES], the form that `top_k` takes. Past its tile's length a row holds anything."""
    (tokens, heads, width) = queries.shape
    tiles = len(tables)
    lines = BLOCK // LANES
    each = tokens // tiles

    def kernel(
        local_layer: Any,
        live: Any,
        queries: Any,
        weights: Any,
        pool: Any,
        table: Any,
        out: Any,
        *scratch: Any,
    ) -> None:
        buffers, arrived, staged, sent = scratch
        tile = pl.program_id(0)
        blocks = pl.cdiv(live[tile], BLOCK // keys.page_size)

        def send(block: Any) -> Any:
            to = out.at[
                pl.ds(tile * each, each), pl.ds(pl.multiple_of(block * lines, lines), lines)
            ]
            return pltpu.make_async_copy(staged.at[block % 2], to, sent.at[block % 2])

        def visit(block: jax.Array, contents: jax.Array) -> None:
            products = dot(queries[...], contents.reshape(BLOCK, width), transposed=True)
            summed = (jnp.maximum(products, 0) * weights[...]).reshape(each, heads, BLOCK).sum(1)
            pl.when(block >= 2)(lambda: send(block - 2).wait())
            staged[block % 2] = summed.reshape(each, lines, LANES)
            send(block).start()

        pages.stream(pool, table, buffers, arrived, local_layer[0], live[tile], visit)
        pl.loop(jnp.maximum(blocks - 2, 0), blocks)(lambda block: send(block).wait())

    inputs = [
        one_at_a_time(queries.reshape(tiles, -1, width)),
        one_at_a_time(weights.reshape(tiles, -1, 1)),
        *pages.operands(keys, tables),
    ]
    context = round_up(tables.shape[1] * keys.page_size, top_k.CHUNK)
    output = jax.ShapeDtypeStruct((tokens, context // LANES, LANES), jnp.float32), IN_HBM
    staging = [pltpu.VMEM((2, each, lines, LANES), jnp.float32), pltpu.SemaphoreType.DMA((2,))]
    scalars = [keys.local_layer, -(-lengths // keys.page_size)]
    scratch = pages.scratch(keys, BLOCK) + staging
    return core.call(
        "indexer", kernel, (tiles,), scalars, inputs, output, scratch, 2 * 4 * each * heads * BLOCK
    )
