"""Absorbed MLA over the rows that the indexer chose."""

import jax
import jax.numpy as jnp

from glm_jax.batch import Batch
from glm_jax.kernels.numerics import einsum
from kvstore.paged import PagedCache


def reference(queries: jax.Array, rows: jax.Array, chosen: jax.Array, latent_dim: int) -> jax.Array:
    """`attend` for one request whose `rows` [context, width] are in order."""
    marked = jnp.zeros((len(chosen), len(rows) + 1), bool)
    marked = marked.at[jnp.arange(len(chosen))[:, None], chosen].set(True)
    allowed = marked[:, :-1]  # The unused entries, -1, marked the extra column.
    weights = jax.nn.softmax(einsum("qhw,kw->qhk", queries, rows), where=allowed[:, None])
    return einsum("qhk,kr->qhr", weights.astype(rows.dtype), rows[:, :latent_dim])


def attend(
    queries: jax.Array, latent: PagedCache, chosen: jax.Array, batch: Batch, latent_dim: int
) -> jax.Array:
    """Scaled queries [tokens, heads, width] -> [tokens, heads, latent_dim].

    `chosen` [tokens, k] has the positions that each token reads, and -1 in unused entries. A whole
    row is its token's key, and its first `latent_dim` values are its value.
    """

    def one_tile(tile: jax.Array, queries: jax.Array, chosen: jax.Array) -> jax.Array:
        # An unused entry reads position 0, which is always written. Any other row may hold NaN,
        # and 0 * NaN is NaN.
        rows = latent.rows(batch.tables[tile], jnp.maximum(chosen, 0))
        is_used = chosen[:, None] >= 0
        scores = einsum("qhw,qkw->qhk", queries, rows)
        scores = jnp.where(is_used, scores, jnp.finfo(jnp.float32).min)
        mixed = einsum("qhk,qkw->qhw", jax.nn.softmax(scores).astype(rows.dtype), rows)
        return mixed[..., :latent_dim].astype(rows.dtype)

    return batch.map_tiles(one_tile, queries, chosen)
