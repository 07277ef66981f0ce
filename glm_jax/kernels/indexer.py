"""The indexer's scores and their exact top-k, on the paged pool."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.batch import Batch
from glm_jax.kernels import top_k
from glm_jax.kernels.numerics import einsum
from kvstore.paged import PagedCache
from sharding.arithmetic import ceil_div, round_up

SPAN_BLOCKS = 4  # Blocks that are scored before each top-k.


class _Best(NamedTuple):
    """Each query's best keys so far, in the order of their positions."""

    scores: jax.Array  # [queries, k], as `top_k.ranked` gives them
    positions: jax.Array  # [queries, k]


def score(queries: jax.Array, weights: jax.Array, keys: jax.Array) -> jax.Array:
    """queries [q, heads, width], weights [q, heads], keys [k, width] -> [q, k]."""
    products = einsum("qhd,kd->qhk", queries, keys)
    # This loop fuses into one elementwise pass. A second einsum would be a batch of one-row
    # matmuls, which is slower.
    heads = range(weights.shape[1])
    first, *rest = (weights[:, head, None] * jax.nn.relu(products[:, head]) for head in heads)
    return sum(rest, first)


def reference(
    queries: jax.Array, weights: jax.Array, keys: jax.Array, positions: jax.Array, k: int
) -> jax.Array:
    """`select` for one request whose `keys` [context, width] are in order."""
    is_visible = jnp.arange(len(keys)) <= positions[:, None]
    scores = jnp.where(is_visible, score(queries, weights, keys), -jnp.inf)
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
    """For each token, the `k` best-scoring positions up to its own: [tokens, k].

    Unused entries hold -1. Ties go to the lower position. The context is scored one `block` of keys
    at a time, by default 2 `k`, and ranked one span of blocks at a time. So work follows the live
    context, and memory does not grow with it.
    """
    block_pages = ceil_div(max(block or 2 * k, 256), keys.page_size)
    block = block_pages * keys.page_size
    span = SPAN_BLOCKS * block
    num_candidates = round_up(k + span, top_k.WORD)

    def one_tile(tile: jax.Array, queries: jax.Array, weights: jax.Array) -> jax.Array:
        positions = batch.positions[tile][:, None]
        is_short = positions.max() < k  # Every token is chosen, so there is nothing to score.
        num_blocks = jnp.where(is_short, 0, positions.max() // block + 1)

        def score_block(i: jax.Array, candidates: jax.Array) -> jax.Array:
            table_entries = i * block_pages + jnp.arange(block_pages)
            pages = batch.tables.at[tile, table_entries].get(mode="clip")
            scores = score(queries, weights, keys.pages(pages).reshape(block, -1))
            is_visible = i * block + jnp.arange(block) <= positions
            scores = jnp.where(is_visible, top_k.ranked(scores), top_k.LOWEST)
            first_column = k + i % SPAN_BLOCKS * block
            return lax.dynamic_update_slice_in_dim(candidates, scores, first_column, 1)

        def merge_span(i: jax.Array, best: _Best) -> _Best:
            # The best so far come first and in order, so the lower position wins a tie.
            padding = ((0, 0), (0, num_candidates - k))
            candidates = jnp.pad(best.scores, padding, constant_values=top_k.LOWEST)
            end_block = jnp.minimum((i + 1) * SPAN_BLOCKS, num_blocks)
            candidates = lax.fori_loop(i * SPAN_BLOCKS, end_block, score_block, candidates)
            columns = top_k.top_k(candidates, k)
            old_positions = jnp.take_along_axis(best.positions, jnp.minimum(columns, k - 1), 1)
            return _Best(
                scores=jnp.take_along_axis(candidates, columns, 1),
                positions=jnp.where(columns < k, old_positions, i * span + columns - k),
            )

        # A short tile runs no span, so its answer is the initial value.
        initial = jnp.where(is_short & (jnp.arange(k) <= positions), jnp.arange(k), -1)
        best = _Best(jnp.full(initial.shape, top_k.LOWEST), initial)
        best = lax.fori_loop(0, ceil_div(num_blocks, SPAN_BLOCKS), merge_span, best)
        return best.positions

    return batch.map_tiles(one_tile, queries, weights)
