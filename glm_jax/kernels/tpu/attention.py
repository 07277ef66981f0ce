"""Chooses between masked and gathered MLA."""

import jax
import jax.numpy as jnp
from jax import lax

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

    is_token = batch.positions >= 0
    chosen = jnp.where(is_token.reshape(-1, 1), chosen, -1)
    lengths = chosen.reshape(num_tiles, -1).max(1) + 1
    is_long = lengths > limit
    short_lengths = jnp.where(is_long, 0, lengths)

    tables = batch.tables
    longest_masked = min(limit, tables.shape[1] * latent.page_size)
    mask_length = round_up(max(longest_masked, 1), masked_mla.BLOCK)

    def masked() -> jax.Array:
        return masked_mla.attend(
            core, queries, latent, chosen, tables, short_lengths, latent_dim, mask_length
        )

    def zeros() -> jax.Array:
        return jnp.zeros((*queries.shape[:2], latent_dim), queries.dtype)

    # Building the masks costs the same whether or not any tile uses them.
    mixed = lax.cond(short_lengths.any(), masked, zeros)
    is_gathered = (is_token & is_long[:, None]).ravel()
    mixed = sparse_mla.attend(core, gather, queries, latent, chosen, tables, is_gathered, mixed)
    return mixed[:, :heads]
