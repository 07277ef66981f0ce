"""Products with only a few rows.

XLA's matmul first copies a matrix out of its stack and packs it, which only pays for many rows.
Under `OPTIONS`, a sum of products is instead one loop that reads the matrix in place, at the speed
of memory.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.kernels.cpu import packed
from glm_jax.kernels.experts import Routes, add_pairs
from glm_jax.kernels.linear import by_head
from glm_jax.kernels.matrices import Index, Matrices
from sharding.arithmetic import ceil_div

# By default XLA gives a sum to a library or cuts it into a tree. Either way it first writes all the
# products to memory.
OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_prefer_vector_width": 512,
}
PAIRS = 4  # (Token, expert) pairs in each iteration of the loop in `experts`.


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
    matrix = packed.take(matrices, layer)
    if matrix.is_nvfp4:
        return matrix.scale_rows(packed.nvfp4_product(x, matrix))
    # With the tokens innermost, a row of the matrix is read from memory once.
    return matrix.scale_rows(dot(x, matrix.expand(x.dtype)[:, None]).T)


def to_latent(x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
    # The sum is unrolled because XLA vectorizes a sum only over the last axis.
    rows = by_head(x, matrices, layer)
    first, *rest = (x[:, :, i, None].astype(jnp.float32) * rows[:, i] for i in range(x.shape[2]))
    return sum(rest, first).astype(x.dtype)


def from_latent(x: jax.Array, matrices: Matrices, layer: Index, width: int) -> jax.Array:
    return dot(x[:, :, None], by_head(x, matrices, layer)[:, -width:]).astype(x.dtype)


def experts(x: jax.Array, routes: Routes, matrices: Sequence[Matrices], layer: Index) -> jax.Array:
    """Multiplies each (token, expert) pair on its own.

    An expert's pairs are neighbours, so all but the first find its matrices in the CPU's cache.
    """
    num_local_pairs = routes.bounds[-1]
    zeros = jnp.zeros(x.shape, jnp.float32)

    def add(pairs: jax.Array, total: jax.Array) -> jax.Array:
        pair_experts = jnp.sum(routes.bounds[1:-1, None] <= pairs, 0)

        def multiply(rows: jax.Array, matrix: Matrices) -> jax.Array:
            matrix = packed.take(matrix, layer, pair_experts)
            if matrix.is_nvfp4:
                return matrix.scale_rows(packed.nvfp4_product(rows, matrix))
            return matrix.scale_rows(dot(rows[:, None], matrix.expand(x.dtype)))

        return add_pairs(total, x, routes, pairs, pairs < num_local_pairs, multiply, matrices)

    def all_at_once() -> jax.Array:
        return add(jnp.arange(len(routes.tokens)), zeros)

    def in_a_loop() -> jax.Array:
        def add_some(i: jax.Array, total: jax.Array) -> jax.Array:
            return add(i * PAIRS + jnp.arange(PAIRS), total)

        return lax.fori_loop(0, ceil_div(num_local_pairs, PAIRS), add_some, zeros)

    # XLA runs a loop on one core. So if most pairs are this device's, it is faster to compute all
    # of them at once, and to drop the other devices'.
    return lax.cond(2 * num_local_pairs > len(routes.tokens), all_at_once, in_a_loop)
