"""MLA over all of a request's rows, at any context.

One tile has too few heads to keep the matrix unit busy while its rows arrive. So prefill's tiles
are joined into groups, and rows stream past a whole group: once for each request that is in it.

    group       0           1
    request     a  a  a  a  a  b  b  b
    streams     a           a  b           at the first tile of each run
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.batch import Batch
from glm_jax.forward import QUERY_TILE
from glm_jax.kernels.numerics import MASKED
from glm_jax.kernels.tpu.core import IN_HBM, Core, Ref, iota, one_at_a_time, pad_to
from glm_jax.kernels.tpu.streamed_mla import StreamedMla
from glm_jax.kernels.work import Work, size_in_bytes
from kvstore.packed_rows import SUBLANES
from kvstore.paged import PagedCache
from sharding.arithmetic import ceil_div

BLOCK = 1024  # Rows attended to at once.
# With this many heads a bfloat16 row gets 1,200 FLOPs a byte. v6e needs the most to be bound by
# compute, and that is 560.
GROUP_HEADS = 640


def attend(
    core: Core, queries: jax.Array, latent: PagedCache, batch: Batch, latent_dim: int
) -> jax.Array:
    """`kernels.dense_mla.attend`. Padding gives zeros."""
    tokens, heads, width = queries.shape
    num_tiles, tile_queries = batch.positions.shape
    tile_heads = tile_queries * heads
    group_tiles = 1  # On decode, each tile is another request.
    if tile_queries >= QUERY_TILE:
        group_tiles = min(ceil_div(GROUP_HEADS, tile_heads), num_tiles)
    num_groups = ceil_div(num_tiles, group_tiles)

    def by_group(array: jax.Array, padding: int) -> jax.Array:
        """[tiles, tile_heads, n] -> [groups, heads, n], in whole tiles of bfloat16."""
        array = pad_to(array, 0, group_tiles, padding).reshape(num_groups, -1, array.shape[2])
        return pad_to(array, 1, 2 * SUBLANES, padding)

    tables = pad_to(batch.tables, 0, group_tiles)
    positions = pad_to(batch.positions, 0, group_tiles, -1)
    run_starts, lengths = _runs(tables, positions, group_tiles)
    # For each head of each query: its position, and the tile at which its rows stream.
    streams_at = jnp.where(positions >= 0, run_starts[:, None], -1)
    places = by_group(jnp.stack([positions, streams_at], 2).repeat(heads, 1), -1)
    queries = by_group(queries.reshape(num_tiles, tile_heads, width), 0)
    group_heads = queries.shape[1]
    mla = StreamedMla(latent, group_heads, latent_dim, BLOCK)

    def kernel(
        local_layer: Ref,
        lengths: Ref,
        queries: Ref,
        places: Ref,
        pool: Ref,
        table: Ref,
        out: Ref,
        *scratch: Ref,
    ) -> None:
        tile = pl.program_id(1)
        length = lengths[pl.program_id(0) * group_tiles + tile]

        def causal(block: jax.Array, scores: jax.Array) -> jax.Array:
            is_visible = iota(scores.shape, 1) <= places[:, :1] - block * BLOCK
            return jnp.where(is_visible, scores, MASKED)

        @pl.when(tile == 0)
        def _() -> None:
            out[...] = jnp.zeros(out.shape, out.dtype)

        @pl.when(length > 0)
        def _() -> None:
            mixed = mla.attend(queries, pool, table, scratch, local_layer[0], length, causal)
            is_in_run = jnp.broadcast_to(places[:, 1:], out.shape) == tile
            out[...] = jnp.where(is_in_run, mixed, out[...].astype(jnp.float32)).astype(out.dtype)

    # One table at a time: at a long context, all of them would overflow SMEM.
    one_table = pl.BlockSpec(
        (None, 1, tables.shape[1]),
        lambda group, tile, *_: (group * group_tiles + tile, 0, 0),
        memory_space=pltpu.SMEM,
    )
    result = jax.ShapeDtypeStruct((num_groups, group_heads, latent_dim), queries.dtype)
    mixed = core.call(
        "dense_mla",
        kernel,
        grid=(num_groups, group_tiles),
        scalars=[latent.local_layer, lengths],
        inputs=[
            one_at_a_time(queries),
            one_at_a_time(places),
            (latent.pool, IN_HBM),
            (tables[:, None], one_table),
        ],
        output=one_at_a_time(result),
        scratch=mla.scratch,
        temporary_bytes=mla.temporary_bytes,
        work=Work(hbm_bytes=size_in_bytes(queries, places, tables, result)),
        work_per_scalar={1: mla.work_per_row},
    )
    return mixed[:, : group_tiles * tile_heads].reshape(-1, heads, latent_dim)[:tokens]


def _runs(tables: jax.Array, positions: jax.Array, group_tiles: int) -> tuple[jax.Array, jax.Array]:
    """A run is neighbours in a group that have the same page table, and so the same rows.

    Gives each tile's run as the place of its first tile in the group, and the rows that stream at
    each tile: none, unless it is such a first tile.
    """
    if group_tiles == 1:
        return jnp.zeros(len(tables), jnp.int32), positions.max(1) + 1
    place = jnp.arange(group_tiles)
    continues = (tables == jnp.roll(tables, 1, 0)).all(1).reshape(-1, group_tiles)
    run_starts = lax.cummax(jnp.where(continues, 0, place), 1)
    tile_lengths = positions.max(1).reshape(-1, 1, group_tiles) + 1
    lengths = jnp.where(run_starts[:, None] == place[:, None], tile_lengths, 0).max(2)
    return run_starts.ravel(), lengths.ravel()
