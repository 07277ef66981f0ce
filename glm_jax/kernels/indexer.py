"""The indexer's scores and their exact top-k, on the paged pool."""

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.batch import Batch
from glm_jax.kernels.numerics import einsum
from kvstore.paged import Paged


def score(queries: jax.Array, weights: jax.Array, keys: jax.Array) -> jax.Array:
    """queries [q, heads, width], weights [q, heads], keys [k, width] -> [q, k]."""
    scores = einsum("qh,qhk->qk", weights, jax.nn.relu(einsum("qhd,kd->qhk", queries, keys)))
    return jnp.where(scores == 0, 0, scores)  # top_k would rank 0.0 above -0.0, and they are a tie.


def reference(queries: jax.Array, weights: jax.Array, keys: jax.Array, positions: jax.Array, k: int) -> jax.Array:
    """`select` for one request whose `keys` [context, width] are in order."""
    scores = jnp.where(jnp.arange(len(keys)) <= positions[:, None], score(queries, weights, keys), -jnp.inf)
    best = jnp.argsort(-scores, stable=True)[:, :k]
    return jnp.where(best <= positions[:, None], best, -1)


def select(queries: jax.Array, weights: jax.Array, keys: Paged, batch: Batch, k: int) -> jax.Array:
    """For each token, the `k` positions up to its own with the highest scores, [tokens, k]. Unused places hold -1.

    Ties go to the lower position. The context is read a block at a time, so work follows its live length.
    """
    block_pages = -(-max(4 * k, 256) // keys.page_size)
    block = block_pages * keys.page_size

    def one_tile(tile: jax.Array, queries: jax.Array, weights: jax.Array) -> jax.Array:
        positions = batch.positions[tile][:, None]

        def merge(i: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            pages = batch.tables.at[tile, i * block_pages + jnp.arange(block_pages)].get(mode="clip")
            scores = score(queries, weights, keys.pages(pages).reshape(block, -1))
            scores = jnp.where(i * block + jnp.arange(block) <= positions, scores, -jnp.inf)
            # top_k is stable and the best so far come first, so the lower position wins a tie.
            scores, at = lax.top_k(jnp.concatenate([best[0], scores], 1), k)
            kept = jnp.take_along_axis(best[1], jnp.minimum(at, k - 1), 1)
            return scores, jnp.where(at < k, kept, i * block + at - k)

        short = positions.max() < k  # Every token is chosen, so there is nothing to score.
        everything = jnp.where(short & (jnp.arange(k) <= positions), jnp.arange(k), -1)
        blocks = jnp.where(short, 0, positions.max() // block + 1)
        return lax.fori_loop(0, blocks, merge, (jnp.full(everything.shape, -jnp.inf), everything))[1]

    return batch.map_tiles(one_tile, queries, weights)
