"""Three ways to attend: queries [q, heads, width] and `chosen` [q, k] -> [q, heads, rank]."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.kernels.numerics import MASKED, einsum
from kvstore.paged import PagedCache

GROUP = 8  # Queries that `together` takes at once.
BLOCK = 256  # Rows that `masked` takes at once.


def together(
    queries: jax.Array, latent: PagedCache, tables: jax.Array, chosen: jax.Array, rank: int
) -> jax.Array:
    """A few queries at once, each with its own of `tables`, so that the cores can share the work."""

    def one_query(query: jax.Array, table: jax.Array, chosen: jax.Array) -> jax.Array:
        rows = latent.rows(table, jnp.maximum(chosen, 0))
        weights = jax.nn.softmax(jnp.where(chosen >= 0, einsum("hw,kw->hk", query, rows), MASKED))
        return einsum("hk,kw->hw", weights.astype(rows.dtype), rows)[:, :rank].astype(queries.dtype)

    return lax.map(lambda each: one_query(*each), (queries, tables, chosen), batch_size=GROUP)


def in_turn(
    queries: jax.Array, latent: PagedCache, tables: jax.Array, chosen: jax.Array, rank: int
) -> jax.Array:
    """In float32, where only one query's rows fit the core's own cache."""

    def one_query(query: jax.Array, table: jax.Array, chosen: jax.Array) -> jax.Array:
        rows = latent.rows(table, jnp.maximum(chosen, 0)).astype(jnp.float32)
        # The barrier keeps the rows on the left, where they are not transposed first.
        scores = lax.optimization_barrier(einsum("kw,wh->kh", rows, query)).T
        weights = jax.nn.softmax(jnp.where(chosen >= 0, scores, MASKED))
        return einsum("hk,kw->hw", weights, rows)[:, :rank].astype(queries.dtype)

    return lax.map(lambda each: one_query(*each), (queries.astype(jnp.float32).mT, tables, chosen))


def masked(
    queries: jax.Array,
    latent: PagedCache,
    table: jax.Array,
    chosen: jax.Array,
    rank: int,
    limit: int,
) -> jax.Array:
    """One request's queries on all rows, under a mask: more work, in far larger matmuls. `chosen` is below `limit`."""
    (each, heads, _) = queries.shape
    last = chosen.max()
    # An unused place, -1, marks the last column, which no block reaches.
    allowed = jnp.zeros((each, limit + BLOCK), bool).at[jnp.arange(each)[:, None], chosen].set(True)

    def one_block(i: jax.Array, carry: Any) -> Any:
        top, total, mixed = carry
        # A row past the last may hold NaN, and 0 * NaN is NaN.
        rows = latent.rows(table, jnp.minimum(i * BLOCK + jnp.arange(BLOCK), last))
        mask = lax.dynamic_slice_in_dim(allowed, i * BLOCK, BLOCK, 1)[:, None]
        scores = jnp.where(mask, einsum("qhw,kw->qhk", queries, rows), MASKED)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_top)
        fade = jnp.exp(top - new_top)
        added = einsum("qhk,kr->qhr", weights.astype(rows.dtype), rows[:, :rank])
        return new_top, total * fade + weights.sum(-1, keepdims=True), mixed * fade + added

    nothing_yet = (
        jnp.full((each, heads, 1), MASKED),
        jnp.zeros((each, heads, 1)),
        jnp.zeros((each, heads, rank)),
    )
    _, total, mixed = lax.fori_loop(0, last // BLOCK + 1, one_block, nothing_yet)
    return (mixed / jnp.maximum(total, 1)).astype(
        queries.dtype
    )  # The total is less only in a tile of padding.
