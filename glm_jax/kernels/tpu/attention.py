"""Chooses between masked and gathered MLA."""

import jax
import jax.numpy as jnp

from glm_jax.batch import Batch
from glm_jax.kernels.tpu import cost, masked_mla, sparse_mla
from glm_jax.kernels.tpu.core import Core, pad_to
from glm_jax.kernels.tpu.gather import Gather
from kvstore.packed_rows import SUBLANES
from kvstore.paged import PagedCache
from sharding.arithmetic import round_up


def attend(
    core: Core,
    gather: Gather,
    limit: int | None,
    queries: jax.Array,
    latent: PagedCache,
    chosen: jax.Array,
    batch: Batch,
    latent_dim: int,
) -> jax.Array:
    """Each tile takes masked or gathered attention, whichever is cheaper for its context."""
    num_tiles, tile_queries = batch.positions.shape
    heads = queries.shape[1]
    k = chosen.shape[1]
    assert latent.packing is not None
    if limit is None:
        limit = cost.masked_limit(core.info, latent.packing, latent_dim, heads, tile_queries, k)
    queries = pad_to(queries, 1, SUBLANES)

    # Each kernel sees the other's tiles as having chosen nothing, and skips them.
    chosen = jnp.where(batch.positions.reshape(-1, 1) < 0, -1, chosen)
    tile_is_long = chosen.reshape(num_tiles, -1).max(1) >= limit
    is_long = jnp.repeat(tile_is_long, tile_queries)[:, None]
    short = jnp.where(is_long, -1, chosen)
    long = jnp.where(is_long, chosen, -1)

    tables = batch.tables
    longest_masked = min(limit, tables.shape[1] * latent.page_size)
    mask_length = round_up(max(longest_masked, 1), masked_mla.BLOCK)
    mixed = masked_mla.attend(core, queries, latent, short, tables, latent_dim, mask_length)
    mixed = sparse_mla.attend(core, gather, queries, latent, long, tables, mixed)
    return mixed[:, :heads]
