"""Three ways to attend: queries [q, heads, width] and `chosen` [q, k] -> [q, heads, latent_dim]."""

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.kernels.numerics import MASKED, einsum
from glm_jax.kernels.online_softmax import OnlineSoftmax
from kvstore.paged import PagedCache

GROUP = 8  # Queries that `batched` takes at once.
BLOCK = 256  # Rows that `masked` takes at once.


def batched(
    queries: jax.Array, latent: PagedCache, tables: jax.Array, chosen: jax.Array, latent_dim: int
) -> jax.Array:
    """A few queries at once, so that the cores can share the work. Each has a row of `tables`."""

    def one_query(query: jax.Array, table: jax.Array, chosen: jax.Array) -> jax.Array:
        rows = latent.rows(table, jnp.maximum(chosen, 0))
        weights = jax.nn.softmax(jnp.where(chosen >= 0, einsum("hw,kw->hk", query, rows), MASKED))
        return einsum("hk,kw->hw", weights.astype(rows.dtype), rows)[:, :latent_dim].astype(
            queries.dtype
        )

    return lax.map(lambda args: one_query(*args), (queries, tables, chosen), batch_size=GROUP)


def one_by_one(
    queries: jax.Array, latent: PagedCache, tables: jax.Array, chosen: jax.Array, latent_dim: int
) -> jax.Array:
    """One query at a time, in float32: only one query's rows then fit the core's own cache."""

    def one_query(query: jax.Array, table: jax.Array, chosen: jax.Array) -> jax.Array:
        rows = latent.rows(table, jnp.maximum(chosen, 0)).astype(jnp.float32)
        # The barrier keeps the rows on the left, where they are not transposed first.
        scores = lax.optimization_barrier(einsum("kw,wh->kh", rows, query)).T
        weights = jax.nn.softmax(jnp.where(chosen >= 0, scores, MASKED))
        return einsum("hk,kw->hw", weights, rows)[:, :latent_dim].astype(queries.dtype)

    transposed = queries.astype(jnp.float32).mT
    return lax.map(lambda args: one_query(*args), (transposed, tables, chosen))


def masked(
    queries: jax.Array,
    latent: PagedCache,
    table: jax.Array,
    chosen: jax.Array,
    latent_dim: int,
    limit: int,
) -> jax.Array:
    """One request's queries on all its rows, under a mask: more work, but in far larger matmuls.

    Every position in `chosen` is below `limit`.
    """
    num_queries, heads, _ = queries.shape
    last = chosen.max()
    # An unused entry, -1, marks the last column, which no block reaches.
    allowed = jnp.zeros((num_queries, limit + BLOCK), bool)
    allowed = allowed.at[jnp.arange(num_queries)[:, None], chosen].set(True)

    def one_block(i: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
        # A row past the last may hold NaN, and 0 * NaN is NaN.
        rows = latent.rows(table, jnp.minimum(i * BLOCK + jnp.arange(BLOCK), last))
        mask = lax.dynamic_slice_in_dim(allowed, i * BLOCK, BLOCK, 1)[:, None]
        scores = jnp.where(mask, einsum("qhw,kw->qhk", queries, rows), MASKED)

        def mix(weights: jax.Array) -> jax.Array:
            return einsum("qhk,kr->qhr", weights.astype(rows.dtype), rows[:, :latent_dim])

        return softmax.add(scores, mix)

    empty = OnlineSoftmax.empty((num_queries, heads), latent_dim)
    return lax.fori_loop(0, last // BLOCK + 1, one_block, empty).result().astype(queries.dtype)
