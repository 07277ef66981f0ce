"""MLA for short contexts: every live row streams past a tile's queries, and a mask leaves only the chosen ones."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.numerics import MASKED, einsum
from glm_jax.kernels.tpu import pages
from glm_jax.kernels.tpu.core import Core, dot, iota, one_at_a_time
from kvstore.packed_rows import LANES
from kvstore.paged import PagedCache

BLOCK = 512  # Rows attended to at once.


def attend(
    core: Core,
    queries: jax.Array,
    latent: PagedCache,
    chosen: jax.Array,
    tables: jax.Array,
    rank: int,
    limit: int,
) -> jax.Array:
    """`sparse_mla.attend` where all of `chosen` is below `limit`, a multiple of BLOCK. A tile with none is free."""
    (tokens, heads, width) = queries.shape
    tiles = len(tables)
    packing = latent.packing
    assert packing is not None
    each = tokens // tiles

    def kernel(
        local_layer: Any,
        lengths: Any,
        queries: Any,
        mask: Any,
        pool: Any,
        table: Any,
        out: Any,
        *scratch: Any,
    ) -> None:
        buffers, arrived, peak, total, mixed = scratch
        length = lengths[pl.program_id(0)]
        peak[...] = jnp.full(peak.shape, MASKED)
        total[...] = jnp.zeros(total.shape)
        mixed[...] = jnp.zeros(mixed.shape)

        def visit(block: jax.Array, contents: jax.Array) -> None:
            # Rows past the end may hold NaN, and 0 * NaN is NaN.
            rows = jnp.where(
                block * BLOCK + iota((BLOCK, width), 0) < length, packing.rows_of_pages(contents), 0
            )
            scores = dot(queries[...], rows, transposed=True).reshape(each, heads, BLOCK)
            scores = jnp.where(mask[block] > 0, scores, MASKED).reshape(-1, BLOCK)
            old = peak[...]
            peak[...] = new = jnp.maximum(old, scores.max(1, keepdims=True))
            weights = jnp.exp(scores - new)
            fade = jnp.exp(old - new)
            total[...] = fade * total[...] + weights.sum(1, keepdims=True)
            mixed[...] = fade * mixed[...] + dot(weights.astype(rows.dtype), rows[:, :rank])

        pages.stream(
            pool, table, buffers, arrived, local_layer[0], pl.cdiv(length, latent.page_size), visit
        )
        out[...] = (mixed[...] / jnp.maximum(total[...], 1)).astype(
            out.dtype
        )  # The peak's own weight is 1.

    mask = _mask(chosen, limit).reshape(tiles, each, -1, 1, BLOCK).swapaxes(1, 2)
    inputs = [
        one_at_a_time(queries.reshape(tiles, -1, width)),
        one_at_a_time(mask),
        *pages.operands(latent, tables),
    ]
    output = one_at_a_time(jax.ShapeDtypeStruct((tiles, each * heads, rank), queries.dtype))
    scratch = pages.scratch(latent, BLOCK) + [
        pltpu.VMEM((each * heads, n), jnp.float32) for n in (1, 1, rank)
    ]
    scalars = [latent.local_layer, chosen.reshape(tiles, -1).max(1) + 1]
    values = 4 * (2 * BLOCK * width + each * heads * (2 * BLOCK + rank))
    mixed = core.call(
        "sparse_mla_masked", kernel, (tiles,), scalars, inputs, output, scratch, values
    )
    return mixed.reshape(tokens, heads, rank)


def _mask(chosen: jax.Array, limit: int) -> jax.Array:
    """[tokens, limit / LANES, LANES], 1 where chosen. A TPU scatters one value at a time, so this is a matmul."""
    line = chosen[:, None] // LANES == jnp.arange(limit // LANES)[:, None]
    lane = chosen[:, None] % LANES == jnp.arange(LANES)[:, None]
    return einsum("tak,tbk->tab", line.astype(jnp.bfloat16), lane.astype(jnp.bfloat16))
