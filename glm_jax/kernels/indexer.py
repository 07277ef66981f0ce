"""The indexer's scores and their exact top-k, on the paged pool."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.batch import Batch
from glm_jax.kernels import top_k
from glm_jax.kernels.numerics import einsum
from kvstore.paged import PagedCache

SPAN_BLOCKS = 4


def score(queries: jax.Array, weights: jax.Array, keys: jax.Array) -> jax.Array:
    """queries [q, heads, width], weights [q, heads], keys [k, width] -> [q, k]."""
    products = einsum("qhd,kd->qhk", queries, keys)
    # One elementwise pass. As a second einsum it is a batch of one-row matmuls, which is slower.
    first, *rest = (
        weights[:, head, None] * jax.nn.relu(products[:, head]) for head in range(weights.shape[1])
    )
    return sum(rest, first)


def reference(
    queries: jax.Array, weights: jax.Array, keys: jax.Array, positions: jax.Array, k: int
) -> jax.Array:
    """`select` for one request whose `keys` [context, width] are in order."""
    scores = jnp.where(
        jnp.arange(len(keys)) <= positions[:, None], score(queries, weights, keys), -jnp.inf
    )
    best = top_k.reference(scores, k)
    return jnp.where(best <= positions[:, None], best, -1)


def select(
    queries: jax.Array,
    weights: jax.Array,
    keys: PagedCache,
    batch: Batch,
    k: int,
    score: Callable[..., jax.Array] = score,
    block: int = 0,
) -> jax.Array:
    """For each token, the `k` positions up to its own with the highest scores, [tokens, k]. Unused places hold -1.

    Ties go to the lower position. The context is scored a `block` at a time, by default 2 `k`, and ranked a span at a
    time, so work and memory follow its live length.
    """
    block_pages = -(-max(block or 2 * k, 256) // keys.page_size)
    block = block_pages * keys.page_size
    span = SPAN_BLOCKS * block

    def one_tile(tile: jax.Array, queries: jax.Array, weights: jax.Array) -> jax.Array:
        positions = batch.positions[tile][:, None]
        short = positions.max() < k  # Every token is chosen, so there is nothing to score.
        blocks = jnp.where(short, 0, positions.max() // block + 1)

        def score_block(i: jax.Array, candidates: jax.Array) -> jax.Array:
            pages = batch.tables.at[tile, i * block_pages + jnp.arange(block_pages)].get(
                mode="clip"
            )
            scores = score(queries, weights, keys.pages(pages).reshape(block, -1))
            scores = jnp.where(
                i * block + jnp.arange(block) <= positions, top_k.ranked(scores), top_k.LOWEST
            )
            return lax.dynamic_update_slice_in_dim(
                candidates, scores, k + i % SPAN_BLOCKS * block, 1
            )

        def merge_span(
            i: jax.Array, best: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            # The best so far come first and in order, so the lower position wins a tie.
            candidates = jnp.pad(
                best[0],
                ((0, 0), (0, span + -(k + span) % top_k.WORD)),
                constant_values=top_k.LOWEST,
            )
            end = jnp.minimum((i + 1) * SPAN_BLOCKS, blocks)
            candidates = lax.fori_loop(i * SPAN_BLOCKS, end, score_block, candidates)
            at = top_k.top_k(candidates, k)
            kept = jnp.take_along_axis(best[1], jnp.minimum(at, k - 1), 1)
            return jnp.take_along_axis(candidates, at, 1), jnp.where(
                at < k, kept, i * span + at - k
            )

        everything = jnp.where(short & (jnp.arange(k) <= positions), jnp.arange(k), -1)
        nothing_yet = jnp.full(everything.shape, top_k.LOWEST), everything
        return lax.fori_loop(0, -(-blocks // SPAN_BLOCKS), merge_span, nothing_yet)[1]

    return batch.map_tiles(one_tile, queries, weights)
