"""Absorbed MLA over the rows that the indexer chose."""

import jax
import jax.numpy as jnp

from glm_jax.batch import Batch
from glm_jax.kernels.numerics import einsum
from kvstore.paged import PagedCache


def reference(queries: jax.Array, rows: jax.Array, chosen: jax.Array, rank: int) -> jax.Array:
    """`attend` for one request whose `rows` [context, width] are in order."""
    marked = (
        jnp.zeros((len(chosen), len(rows) + 1), bool)
        .at[jnp.arange(len(chosen))[:, None], chosen]
        .set(True)
    )
    allowed = marked[:, :-1]  # -1 marked the extra column.
    weights = jax.nn.softmax(einsum("qhw,kw->qhk", queries, rows), where=allowed[:, None])
    return einsum("qhk,kr->qhr", weights.astype(rows.dtype), rows[:, :rank])


def attend(
    queries: jax.Array, latent: PagedCache, chosen: jax.Array, batch: Batch, rank: int
) -> jax.Array:
    """Scaled queries [tokens, heads, width] and `chosen` [tokens, k] -> [tokens, heads, rank].

    A row is its token's key, and its first `rank` values are its value.
    """

    def one_tile(tile: jax.Array, queries: jax.Array, chosen: jax.Array) -> jax.Array:
        # An unused place reads position 0, which is always written: any other row may hold NaN, and 0 * NaN is NaN.
        rows = latent.rows(batch.tables[tile], jnp.maximum(chosen, 0))
        scores = jnp.where(
            chosen[:, None] >= 0, einsum("qhw,qkw->qhk", queries, rows), jnp.finfo(jnp.float32).min
        )
        return einsum("qhk,qkw->qhw", jax.nn.softmax(scores).astype(rows.dtype), rows)[
            ..., :rank
        ].astype(rows.dtype)

    return batch.map_tiles(one_tile, queries, chosen)
