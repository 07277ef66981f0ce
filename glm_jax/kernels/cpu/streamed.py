"""Products with only a few rows.

XLA's matmul first copies a matrix out of its stack and packs it, which only many rows repay. Under `OPTIONS` a sum of
products is instead one loop that reads the matrix where it lies, at the speed of memory.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.kernels.experts import Routes, add_pairs
from glm_jax.kernels.linear import Index, Matrices, by_head, layer_of
from glm_jax.kernels.numerics import dequantize

# By default XLA gives a sum to a library or cuts it into a tree, and either way writes the products out first.
OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_prefer_vector_width": 512,
}
PAIRS = 4  # Of a token and an expert, in each turn of the loop.


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """Over the last axis, in float32. The other axes broadcast."""
    return jnp.sum(a.astype(jnp.float32) * b.astype(jnp.float32), -1)


def score(queries: jax.Array, weights: jax.Array, keys: jax.Array) -> jax.Array:
    heads = range(weights.shape[1])
    first, *rest = (
        weights[:, head, None] * jax.nn.relu(dot(keys, queries[:, head, None])) for head in heads
    )
    return sum(rest, first)


def project(x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
    # With the tokens innermost, a row of the matrix is read from memory once.
    return dot(x, layer_of(matrices, layer, x.dtype)[:, None]).T


def to_latent(x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
    # Written out, because XLA vectorizes no sum over an axis but the last.
    rows = by_head(x, matrices, layer)
    first, *rest = (x[:, :, i, None].astype(jnp.float32) * rows[:, i] for i in range(x.shape[2]))
    return sum(rest, first)


def from_latent(x: jax.Array, matrices: Matrices, layer: Index, width: int) -> jax.Array:
    return dot(x[:, :, None], by_head(x, matrices, layer)[:, -width:])


def experts(x: jax.Array, routes: Routes, matrices: Sequence[Matrices], layer: Index) -> jax.Array:
    """Each pair on its own. An expert's pairs are neighbours, so all but the first find its matrices in the cache."""
    here = routes.bounds[-1]
    nothing = jnp.zeros(x.shape, jnp.float32)

    def add(pairs: jax.Array, total: jax.Array) -> jax.Array:
        own = jnp.sum(routes.bounds[1:-1, None] <= pairs, 0)

        def multiply(rows: jax.Array, matrix: Matrices) -> jax.Array:
            value, scale = (
                None if array is None else array.at[layer, own].get(mode="clip") for array in matrix
            )
            return dot(rows[:, None], dequantize(value, scale, x.dtype))  # type: ignore[arg-type]

        return add_pairs(total, x, routes, pairs, pairs < here, multiply, matrices)

    def in_turns() -> jax.Array:
        return lax.fori_loop(
            0,
            -(-here // PAIRS),
            lambda i, total: add(i * PAIRS + jnp.arange(PAIRS), total),
            nothing,
        )

    # XLA runs a loop on one core. So if most pairs are this device's, it is faster to take all, and drop the others.
    return lax.cond(
        2 * here > len(routes.tokens),
        lambda: add(jnp.arange(len(routes.tokens)), nothing),
        in_turns,
    )
