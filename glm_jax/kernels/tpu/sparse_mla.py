"""MLA for long contexts: look the chosen rows' pages up, gather their lines, and attend to those."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from glm_jax.kernels.numerics import MASKED
from glm_jax.kernels.tpu.core import Core, dot, one_at_a_time, pad_to
from glm_jax.kernels.tpu.gather import Gather
from kvstore.packed_rows import LANES, PackedRows
from kvstore.paged import PagedCache

GROUP = 16  # Queries whose rows are in HBM at once: 50 MB at GLM-5's widths.


def attend(
    core: Core,
    gather: Gather,
    queries: jax.Array,
    latent: PagedCache,
    chosen: jax.Array,
    tables: jax.Array,
    into: jax.Array,
) -> jax.Array:
    """`sparse_mla.attend` for the tokens that have chosen something. The others are free, and keep `into`'s rows."""
    packing = latent.packing
    tokens = len(queries)
    (_, pages, page_lines, lanes) = latent.pool.shape
    assert packing is not None
    size, chosen, wanted = min(GROUP, tokens), pad_to(chosen, 1, LANES, -1), chosen.max(1) >= 0
    counts = jnp.cumsum(wanted)

    def one_group(i: jax.Array, into: jax.Array) -> jax.Array:
        members = jnp.sum(
            counts <= i * size + jnp.arange(size)[:, None], 1
        )  # Past the last one, this is `tokens`.
        at = jnp.minimum(members, tokens - 1)
        own = chosen[at]
        # An unused place reads position 0, which is always written: any other row may hold NaN, and 0 * NaN is NaN.
        page, offset = jnp.divmod(jnp.maximum(own, 0), latent.page_size)
        first = (
            latent.local_layer * pages + _look_up(core, tables[at // (tokens // len(tables))], page)
        ) * page_lines
        lines, slots = packing.locate(offset)
        # A page is whole tiles of lines, so this reshape moves nothing.
        found = gather(
            latent.pool.reshape(-1, lanes), (first[:, None] + jnp.stack(lines, 1)).ravel()
        )
        found = found.reshape(size, len(lines), -1, lanes)
        slots = jnp.where(own < 0, -1, slots)
        return into.at[members].set(
            _attend(core, queries[at], found, slots, packing, into.shape[2]), mode="drop"
        )

    return lax.fori_loop(0, -(-counts[-1] // size), one_group, into)


def _look_up(core: Core, tables: jax.Array, places: jax.Array) -> jax.Array:
    """`tables[i, places[i]]`. XLA would fetch one entry at a time, where a TPU can permute 128 lanes at once."""
    tables, folded = (pad_to(x, 1, LANES).reshape(len(x), -1, LANES) for x in (tables, places))

    def kernel(lines: Any, table: Any, places: Any, out: Any) -> None:
        line = places[...] >> (LANES.bit_length() - 1)
        lane = places[...] & (LANES - 1)

        def one_line(i: jax.Array, found: jax.Array) -> jax.Array:
            entries = jnp.broadcast_to(table[pl.ds(i, 1)], lane.shape)
            return jnp.where(
                line == i, jnp.take_along_axis(entries, lane, 1, mode="promise_in_bounds"), found
            )

        out[...] = lax.fori_loop(0, lines[pl.program_id(0)], one_line, jnp.zeros_like(lane))

    inputs = map(one_at_a_time, (tables, folded))
    output = one_at_a_time(jax.ShapeDtypeStruct(folded.shape, jnp.int32))
    found = core.call(
        "sparse_mla_pages", kernel, (len(places),), [places.max(1) // LANES + 1], [*inputs], output
    )
    return found.reshape(places.shape)


def _attend(
    core: Core,
    queries: jax.Array,
    lines: jax.Array,
    slots: jax.Array,
    packing: PackedRows,
    rank: int,
) -> jax.Array:
    """`lines` is [tokens, lines of a row, k, lanes]. `slots` [tokens, k] is -1 at an unused place."""
    (tokens, heads, width) = queries.shape
    k = slots.shape[1]

    def kernel(queries: Any, lines: Any, slots: Any, out: Any) -> None:
        slot_of_row = jnp.broadcast_to(slots[...], (LANES, k)).T[:, : packing.tail]
        rows = packing.rows_of_lines([lines[i] for i in range(lines.shape[0])], slot_of_row)
        scores = jnp.where(slots[...] >= 0, dot(queries[...], rows, transposed=True), MASKED)
        weights = jnp.exp(scores - scores.max(1, keepdims=True))
        out[...] = (
            dot(weights.astype(rows.dtype), rows[:, :rank]) / weights.sum(1, keepdims=True)
        ).astype(out.dtype)

    inputs = [one_at_a_time(x) for x in (queries, lines, slots[:, None])]
    output = one_at_a_time(jax.ShapeDtypeStruct((tokens, heads, rank), queries.dtype))
    return core.call(
        "sparse_mla",
        kernel,
        (tokens,),
        [],
        inputs,
        output,
        values=4 * k * 2 * (width + heads + LANES),
    )
