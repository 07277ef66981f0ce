"""MLA for long contexts: look up the chosen rows' pages, gather the rows, and attend to them.

A loop takes the queries a group at a time. A group is written out as several pieces that do not
depend on each other, so the SparseCore can gather one piece while the TensorCore attends to the
piece before it:

    SparseCore    gather 0    gather 1    gather 2    gather 3
    TensorCore                attend 0    attend 1    attend 2    attend 3
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from glm_jax.kernels.numerics import MASKED
from glm_jax.kernels.tpu.core import Core, Ref, dot, one_at_a_time, pad_to
from glm_jax.kernels.tpu.gather import Gather, Runs
from glm_jax.kernels.work import Work, matmul_flops, size_in_bytes
from kvstore.packed_rows import LANES, PackedRows
from kvstore.paged import PagedCache
from sharding.arithmetic import ceil_div

GROUP = 32  # The most queries whose rows are in HBM at once: 100 MB at GLM-5's widths.
PIECES = 4  # The most in a group.
SMALLEST_PIECE = 4  # In queries. Fewer would not repay starting the SparseCore.


def attend(
    core: Core,
    gather: Gather,
    queries: jax.Array,
    latent: PagedCache,
    chosen: jax.Array,
    tables: jax.Array,
    is_active: jax.Array,
    into: jax.Array,
) -> jax.Array:
    """`sparse_mla.attend` for the tokens where `is_active` holds.

    The other tokens cost no work, and keep their rows of `into` [tokens, heads, latent_dim].
    """
    packing = latent.packing
    assert packing is not None
    num_tokens = len(queries)
    tile_queries = num_tokens // len(tables)
    _, num_pages, page_lines, lanes = latent.pool.shape
    num_pieces, piece_size = _cut_group(num_tokens)
    group_size = num_pieces * piece_size
    padded_chosen = pad_to(chosen, 1, LANES, -1)
    table_lines = _in_lines(tables)

    @jax.jit  # So that the pieces share one trace.
    def one_piece(queries: jax.Array, positions: jax.Array, pages: jax.Array) -> jax.Array:
        offsets = jnp.maximum(positions, 0) % latent.page_size
        first_lines = (latent.local_layer * num_pages + pages) * page_lines
        lines_in_page, cells = packing.locate(offsets)
        wanted = [(first_lines + line).ravel() for line in lines_in_page]
        # A page is whole tiles of lines, so this reshape moves nothing.
        lines = gather(latent.pool.reshape(-1, lanes), _as_runs(wanted, page_lines))
        lines = [run.reshape(piece_size, -1, lanes) for run in lines]
        cells = jnp.where(positions < 0, -1, cells)
        return _attend(core, queries, lines, cells, packing, into.shape[2])

    def one_group(i: jax.Array, into: jax.Array) -> jax.Array:
        # The group's active tokens. Past the last one this gives `num_tokens`, which is dropped.
        ranks = i * group_size + jnp.arange(group_size)
        members = jnp.sum(jnp.cumsum(is_active) <= ranks[:, None], 1)
        tokens = jnp.minimum(members, num_tokens - 1)
        positions = padded_chosen[tokens]
        # An unused entry reads position 0, which is always written. Any other row may hold NaN,
        # and 0 * NaN is NaN.
        table_entries = jnp.maximum(positions, 0) // latent.page_size
        pages = _look_up(core, table_lines, tokens // tile_queries, table_entries)

        for start in range(0, group_size, piece_size):
            piece = slice(start, start + piece_size)
            mixed = one_piece(queries[tokens[piece]], positions[piece], pages[piece])
            into = into.at[members[piece]].set(mixed, mode="drop")
        return into

    return lax.fori_loop(0, ceil_div(is_active.sum(), group_size), one_group, into)


def _cut_group(num_tokens: int) -> tuple[int, int]:
    """The pieces in a group, and the queries in a piece. Together they pad as little as may be."""
    group_size = ceil_div(num_tokens, ceil_div(num_tokens, GROUP))
    num_pieces = min(max(group_size // SMALLEST_PIECE, 1), PIECES)
    return num_pieces, ceil_div(group_size, num_pieces)


def _as_runs(wanted: Sequence[jax.Array], page_lines: int) -> list[Runs]:
    """The rows' lines, as `PackedRows.locate` orders them, in as few runs as keep aligned."""
    *full_lines, tail_line = wanted
    length = math.gcd(len(full_lines), page_lines)
    full_runs = [Runs(first_line // length, length) for first_line in full_lines[::length]]
    return [*full_runs, Runs(tail_line, 1)]


def _in_lines(x: jax.Array) -> jax.Array:
    return pad_to(x, 1, LANES).reshape(len(x), -1, LANES)


def _look_up(core: Core, table_lines: jax.Array, tiles: jax.Array, entries: jax.Array) -> jax.Array:
    """`tables[tiles[i], entries[i]]` for each i, given `_in_lines(tables)`.

    XLA would fetch one entry at a time, where a TPU can permute 128 lanes at once.
    """

    def kernel(num_lines: Ref, _tiles: Ref, table: Ref, entries: Ref, out: Ref) -> None:
        line = entries[...] >> (LANES.bit_length() - 1)
        lane = entries[...] & (LANES - 1)

        def search_line(i: jax.Array, pages: jax.Array) -> jax.Array:
            table_line = jnp.broadcast_to(table[pl.ds(i, 1)], lane.shape)
            is_in_line = line == i
            permuted = jnp.take_along_axis(table_line, lane, 1, mode="promise_in_bounds")
            return jnp.where(is_in_line, permuted, pages)

        out[...] = lax.fori_loop(0, num_lines[pl.program_id(0)], search_line, jnp.zeros_like(lane))

    table_shape = (None, *table_lines.shape[1:])
    table_spec = pl.BlockSpec(table_shape, lambda i, _, tiles: (tiles[i], 0, 0))
    table_bytes = size_in_bytes(table_lines) / len(table_lines)
    entry_lines = _in_lines(entries)
    pages = core.call(
        "sparse_mla_pages",
        kernel,
        grid=(len(entries),),
        scalars=[entries.max(1) // LANES + 1, tiles],
        inputs=[(table_lines, table_spec), one_at_a_time(entry_lines)],
        output=one_at_a_time(jax.ShapeDtypeStruct(entry_lines.shape, jnp.int32)),
        work=Work(hbm_bytes=len(entries) * table_bytes + 2 * size_in_bytes(entry_lines)),
        work_per_scalar={0: Work(vector_values=entries.shape[1])},
    )
    return pages.reshape(entries.shape)


def _attend(
    core: Core,
    queries: jax.Array,
    runs: Sequence[jax.Array],
    cells: jax.Array,
    packing: PackedRows,
    latent_dim: int,
) -> jax.Array:
    """Each of `runs` is [tokens, k * length, lanes]. `cells` [tokens, k] is -1 where unused."""
    tokens, heads, width = queries.shape
    k = cells.shape[1]

    def kernel(queries: Ref, cells: Ref, *runs_and_out: Ref) -> None:
        *runs, out = runs_and_out
        lines = []
        for run in runs:
            length = run.shape[0] // k
            lines += [run[line::length] for line in range(length)]
        cell_of_row = jnp.broadcast_to(cells[...], (LANES, k)).T[:, : packing.tail_words]
        rows = packing.rows_of_lines(lines, cell_of_row)
        scores = jnp.where(cells[...] >= 0, dot(queries[...], rows, transposed=True), MASKED)
        weights = jnp.exp(scores - scores.max(1, keepdims=True))
        mixed = dot(weights.astype(rows.dtype), rows[:, :latent_dim])
        out[...] = (mixed / weights.sum(1, keepdims=True)).astype(out.dtype)

    result = jax.ShapeDtypeStruct((tokens, heads, latent_dim), queries.dtype)
    work = Work(
        hbm_bytes=size_in_bytes(queries, *runs, cells, result),
        matmul_flops=tokens * matmul_flops(heads, width + latent_dim, k, queries.dtype),
        vector_values=tokens * k * (width + 2 * heads),
    )
    return core.call(
        "sparse_mla",
        kernel,
        grid=(tokens,),
        scalars=[],
        inputs=[one_at_a_time(x) for x in (queries, cells[:, None], *runs)],
        output=one_at_a_time(result),
        temporary_bytes=4 * k * 2 * (width + heads + LANES),
        work=work,
    )
