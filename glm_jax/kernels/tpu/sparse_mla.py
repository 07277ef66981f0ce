"""MLA for long contexts: look up the chosen rows' pages, gather the rows, and attend to them."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from glm_jax.kernels.numerics import MASKED
from glm_jax.kernels.tpu.core import Core, Ref, dot, one_at_a_time, pad_to
from glm_jax.kernels.tpu.gather import Gather
from glm_jax.kernels.work import Work, matmul_flops, size_in_bytes
from kvstore.packed_rows import LANES, PackedRows
from kvstore.paged import PagedCache
from sharding.arithmetic import ceil_div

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
    """`sparse_mla.attend` for the tokens that have chosen something.

    The other tokens cost no work, and keep their rows of `into` [tokens, heads, latent_dim].
    """
    packing = latent.packing
    assert packing is not None
    num_tokens = len(queries)
    tile_queries = num_tokens // len(tables)
    _, num_pages, page_lines, lanes = latent.pool.shape
    group_size = min(GROUP, num_tokens)
    padded_chosen = pad_to(chosen, 1, LANES, -1)
    active_so_far = jnp.cumsum(chosen.max(1) >= 0)

    def one_group(i: jax.Array, into: jax.Array) -> jax.Array:
        # The group's active tokens. Past the last one this gives `num_tokens`, which is dropped.
        members = jnp.sum(active_so_far <= i * group_size + jnp.arange(group_size)[:, None], 1)
        tokens = jnp.minimum(members, num_tokens - 1)
        positions = padded_chosen[tokens]
        # An unused entry reads position 0, which is always written. Any other row may hold NaN,
        # and 0 * NaN is NaN.
        table_entries, offsets = jnp.divmod(jnp.maximum(positions, 0), latent.page_size)
        layer_start = latent.local_layer * num_pages
        pages = _look_up(core, tables[tokens // tile_queries], table_entries)
        first_lines = (layer_start + pages) * page_lines
        lines_in_page, cells = packing.locate(offsets)

        # A page is whole tiles of lines, so this reshape moves nothing.
        all_lines = latent.pool.reshape(-1, lanes)
        wanted = first_lines[:, None] + jnp.stack(lines_in_page, 1)
        lines = gather(all_lines, wanted.ravel())
        lines = lines.reshape(group_size, len(lines_in_page), -1, lanes)
        cells = jnp.where(positions < 0, -1, cells)
        mixed = _attend(core, queries[tokens], lines, cells, packing, into.shape[2])
        return into.at[members].set(mixed, mode="drop")

    return lax.fori_loop(0, ceil_div(active_so_far[-1], group_size), one_group, into)


def _look_up(core: Core, tables: jax.Array, entries: jax.Array) -> jax.Array:
    """`tables[i, entries[i]]` for each i.

    XLA would fetch one entry at a time, where a TPU can permute 128 lanes at once.
    """

    def in_lines(x: jax.Array) -> jax.Array:
        return pad_to(x, 1, LANES).reshape(len(x), -1, LANES)

    def kernel(num_lines: Ref, table: Ref, entries: Ref, out: Ref) -> None:
        line = entries[...] >> (LANES.bit_length() - 1)
        lane = entries[...] & (LANES - 1)

        def search_line(i: jax.Array, pages: jax.Array) -> jax.Array:
            table_line = jnp.broadcast_to(table[pl.ds(i, 1)], lane.shape)
            is_in_line = line == i
            permuted = jnp.take_along_axis(table_line, lane, 1, mode="promise_in_bounds")
            return jnp.where(is_in_line, permuted, pages)

        out[...] = lax.fori_loop(0, num_lines[pl.program_id(0)], search_line, jnp.zeros_like(lane))

    table_lines = in_lines(tables)
    entry_lines = in_lines(entries)
    pages = core.call(
        "sparse_mla_pages",
        kernel,
        grid=(len(entries),),
        scalars=[entries.max(1) // LANES + 1],
        inputs=[one_at_a_time(table_lines), one_at_a_time(entry_lines)],
        output=one_at_a_time(jax.ShapeDtypeStruct(entry_lines.shape, jnp.int32)),
        work=Work(hbm_bytes=size_in_bytes(table_lines, entry_lines, entry_lines)),
        work_per_scalar={0: Work(vector_values=entries.shape[1])},
    )
    return pages.reshape(entries.shape)


def _attend(
    core: Core,
    queries: jax.Array,
    lines: jax.Array,
    cells: jax.Array,
    packing: PackedRows,
    latent_dim: int,
) -> jax.Array:
    """`lines` is [tokens, lines of a row, k, lanes]. `cells` [tokens, k] is -1 where unused."""
    tokens, heads, width = queries.shape
    k = cells.shape[1]

    def kernel(queries: Ref, lines: Ref, cells: Ref, out: Ref) -> None:
        cell_of_row = jnp.broadcast_to(cells[...], (LANES, k)).T[:, : packing.tail_words]
        rows = packing.rows_of_lines([lines[i] for i in range(lines.shape[0])], cell_of_row)
        scores = jnp.where(cells[...] >= 0, dot(queries[...], rows, transposed=True), MASKED)
        weights = jnp.exp(scores - scores.max(1, keepdims=True))
        mixed = dot(weights.astype(rows.dtype), rows[:, :latent_dim])
        out[...] = (mixed / weights.sum(1, keepdims=True)).astype(out.dtype)

    result = jax.ShapeDtypeStruct((tokens, heads, latent_dim), queries.dtype)
    work = Work(
        hbm_bytes=size_in_bytes(queries, lines, cells, result),
        matmul_flops=tokens * matmul_flops(heads, width + latent_dim, k, queries.dtype),
        vector_values=tokens * k * (width + 2 * heads),
    )
    return core.call(
        "sparse_mla",
        kernel,
        grid=(tokens,),
        scalars=[],
        inputs=[one_at_a_time(x) for x in (queries, lines, cells[:, None])],
        output=one_at_a_time(result),
        temporary_bytes=4 * k * 2 * (width + heads + LANES),
        work=work,
    )
