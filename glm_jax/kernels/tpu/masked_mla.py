"""MLA for short contexts. All live rows stream past a tile's queries, under a mask."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from glm_jax.kernels.numerics import MASKED, einsum
from glm_jax.kernels.tpu import pages
from glm_jax.kernels.tpu.core import Core, Ref, one_at_a_time
from glm_jax.kernels.tpu.streamed_mla import StreamedMla
from glm_jax.kernels.work import Work, size_in_bytes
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
    mla = StreamedMla(latent, tile_heads, latent_dim, BLOCK)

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
        def keep_chosen(block: jax.Array, scores: jax.Array) -> jax.Array:
            scores = scores.reshape(tile_queries, heads, BLOCK)
            return jnp.where(mask[block] > 0, scores, MASKED).reshape(-1, BLOCK)

        length = lengths[pl.program_id(0)]
        mixed = mla.attend(queries, pool, table, scratch, local_layer[0], length, keep_chosen)
        out[...] = mixed.astype(out.dtype)

    # [tiles, blocks, queries, 1, BLOCK]
    mask = _mask(chosen, limit).reshape(num_tiles, tile_queries, -1, 1, BLOCK).swapaxes(1, 2)
    inputs = [
        one_at_a_time(queries.reshape(num_tiles, -1, width)),
        one_at_a_time(mask),
        *pages.operands(latent, tables),
    ]
    result = jax.ShapeDtypeStruct((num_tiles, tile_heads, latent_dim), queries.dtype)
    mixed = core.call(
        "sparse_mla_masked",
        kernel,
        grid=(num_tiles,),
        scalars=[latent.local_layer, lengths],
        inputs=inputs,
        output=one_at_a_time(result),
        scratch=mla.scratch,
        temporary_bytes=mla.temporary_bytes,
        work=Work(hbm_bytes=size_in_bytes(queries, mask, tables, result)),
        work_per_scalar={1: mla.work_per_row},
    )
    return mixed.reshape(tokens, heads, latent_dim)


def _mask(chosen: jax.Array, limit: int) -> jax.Array:
    """[tokens, limit / LANES, LANES], with 1 at the chosen positions.

    A TPU scatters one value at a time, so this multiplies one-hot lines by one-hot lanes instead.
    """
    line = chosen[:, None] // LANES == jnp.arange(limit // LANES)[:, None]
    lane = chosen[:, None] % LANES == jnp.arange(LANES)[:, None]
    return einsum("tak,tbk->tab", line.astype(jnp.bfloat16), lane.astype(jnp.bfloat16))
