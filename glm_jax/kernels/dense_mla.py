"""Absorbed MLA over all of a request's rows, for a model that has no indexer.

The work is a list of (tile, block of its context), with only the live blocks in it. Each trip of
one loop takes the next few, so a long request among short ones costs only its own rows:

    tile     0  0  0  1  3  3  3  3        tile 2 is padding
    block    0  1  2  0  0  1  2  3
    trip     0  0  0  1  1  1  2  2
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.batch import Batch
from glm_jax.kernels.numerics import MASKED, einsum
from glm_jax.kernels.online_softmax import OnlineSoftmax
from glm_jax.rows import read_rows, write_rows
from kvstore.paged import PagedCache
from sharding.arithmetic import ceil_div

# On a GPU each trip waits for the host and launches a dozen kernels, so trips are large.
BLOCK = 2048
TRIP_SCORES = 1 << 25
TRIP_ROWS = 1 << 17
# A trip costs the same however few of its blocks are live, so a step of few tiles has smaller ones.
TRIP_ROWS_PER_TILE = 1 << 14


class Trip(NamedTuple):
    """How much of the list is computed at once."""

    blocks: int
    block_rows: int


def reference(
    queries: jax.Array, rows: jax.Array, positions: jax.Array, latent_dim: int
) -> jax.Array:
    """`attend` for one request whose `rows` [context, width] are in order."""
    is_visible = jnp.arange(len(rows)) <= positions[:, None, None]
    weights = jax.nn.softmax(einsum("qhw,kw->qhk", queries, rows), where=is_visible)
    return einsum("qhk,kr->qhr", weights.astype(rows.dtype), rows[:, :latent_dim])


def large_trip(num_tiles: int, tile_heads: int) -> Trip:
    """An accelerator's trip. `tile_heads` counts the heads of all of a tile's queries."""
    rows = min(TRIP_SCORES // tile_heads, TRIP_ROWS, num_tiles * TRIP_ROWS_PER_TILE)
    return Trip(max(rows // BLOCK, 1), BLOCK)


def trip_bytes(num_tiles: int, tile_heads: int, width: int) -> int:
    """What a large trip keeps on the device: rows, scores, weights and sums, all as float32."""
    trip = large_trip(num_tiles, tile_heads)
    values_per_block = trip.block_rows * (width + 2 * tile_heads) + 3 * tile_heads * width
    return 4 * trip.blocks * values_per_block


def attend(
    queries: jax.Array, latent: PagedCache, batch: Batch, latent_dim: int, trip: Trip | None = None
) -> jax.Array:
    """Scaled queries [tokens, heads, width] -> [tokens, heads, latent_dim].

    Each token reads the rows up to its own position. A whole row is its token's key, and its first
    `latent_dim` values are its value. Memory does not grow with the context.
    """
    tokens, heads, width = queries.shape
    num_tiles, table_pages = batch.tables.shape
    queries = queries.reshape(num_tiles, -1, width)
    tile_heads = queries.shape[1]
    trip = trip or large_trip(num_tiles, tile_heads)
    block_pages = min(ceil_div(trip.block_rows, latent.page_size), table_pages)
    block_rows = block_pages * latent.page_size
    trip_blocks = min(trip.blocks, num_tiles * ceil_div(table_pages, block_pages))

    head_positions = batch.positions.repeat(heads, 1)
    lengths = batch.positions.max(1) + 1
    num_blocks = ceil_div(lengths, block_rows)
    list_ends = jnp.cumsum(num_blocks)
    list_starts = list_ends - num_blocks

    def one_trip(i: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
        entries = i * trip_blocks + jnp.arange(trip_blocks)
        # Past the list's end this is `num_tiles`, and what is written there is dropped.
        tiles = jnp.sum(list_ends <= entries[:, None], 1)
        blocks = entries - read_rows(list_starts, tiles)
        table_entries = blocks[:, None] * block_pages + jnp.arange(block_pages)
        pages = batch.tables.at[tiles[:, None], table_entries].get(mode="clip")
        rows = _rows_of(latent, pages.ravel()).reshape(trip_blocks, block_rows, width)
        positions = blocks[:, None] * block_rows + jnp.arange(block_rows)
        # Rows past the end may hold NaN, and 0 * NaN is NaN.
        is_live = positions < read_rows(lengths, tiles)[:, None]
        rows = jnp.where(is_live[..., None], rows, 0).astype(queries.dtype)

        def mix(weights: jax.Array) -> jax.Array:
            # Slicing the rows instead would copy them.
            return einsum("bhk,bkw->bhw", weights.astype(rows.dtype), rows)[..., :latent_dim]

        scores = einsum("bhw,bkw->bhk", read_rows(queries, tiles), rows)
        is_visible = positions[:, None] <= read_rows(head_positions, tiles)[..., None]
        scores = jnp.where(is_visible, scores, MASKED)
        if trip_blocks == 1:
            return write_rows(softmax, tiles, read_rows(softmax, tiles).add(scores, mix))
        by_block = OnlineSoftmax.empty((trip_blocks, tile_heads), latent_dim).add(scores, mix)
        return write_rows(softmax, tiles, _merge(read_rows(softmax, tiles), by_block, tiles))

    empty = OnlineSoftmax.empty((num_tiles, tile_heads), latent_dim)
    softmax = lax.fori_loop(0, ceil_div(list_ends[-1], trip_blocks), one_trip, empty)
    return softmax.result().astype(queries.dtype).reshape(tokens, heads, latent_dim)


def _rows_of(latent: PagedCache, pages: jax.Array) -> jax.Array:
    contents = latent.pages(pages)
    return latent.packing.rows_of_pages(contents) if latent.packing else contents


def _merge(old: OnlineSoftmax, by_block: OnlineSoftmax, tiles: jax.Array) -> OnlineSoftmax:
    """For each block of a trip: its tile's `old` sums, plus those of all that tile's blocks.

    A scatter could add them up too, but a GPU's would do so in another order on every run.
    """
    same_tile = tiles[:, None] == tiles
    is_included = same_tile[..., None, None]
    trip_max = jnp.where(is_included, by_block.max_score, MASKED).max(1)
    old = old.rescaled(jnp.maximum(old.max_score, trip_max))
    new = by_block.rescaled(old.max_score)
    total = jnp.where(is_included, new.total, 0).sum(1)
    # The product would spread one request's NaN to all. Its own tile still gets it, in `total`.
    finite = jnp.where(jnp.isfinite(new.mixed), new.mixed, 0)
    mixed = einsum("ab,bhr->ahr", same_tile.astype(jnp.float32), finite)
    return OnlineSoftmax(old.max_score, old.total + total, old.mixed + mixed)
