"""Experts whose weights are not FP8, on JAX's own grouped matmul. It takes no block scales, so `matmul` has those."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas.ops.tpu.megablox import gmm

from glm_jax.kernels.experts import Routes, add_pairs
from glm_jax.kernels.linear import Index, Matrices
from glm_jax.kernels.tpu.core import Core, round_up

ROWS = 128
WIDTH = 1024  # Of a tile. Twice over and in float32, the tiles take 11 MiB of VMEM.


def experts(
    core: Core, x: jax.Array, routes: Routes, matrices: Sequence[Matrices], layer: Index, load: int
) -> jax.Array:
    """`experts.tiled`, on slabs of pairs that hold twice the expected load."""
    count = len(routes.bounds) - 1
    size = round_up(2 * load * count, ROWS)

    def one_slab(i: jax.Array, total: jax.Array) -> jax.Array:
        sizes = jnp.diff(jnp.clip(routes.bounds - i * size, 0, size))
        pairs = i * size + jnp.arange(size)

        def multiply(rows: jax.Array, matrix: Matrices) -> jax.Array:
            # Every layer's experts are groups, and the other layers' are empty: slicing this one out would copy it.
            layers, _, out, width = matrix[0].shape
            stack = matrix[0].reshape(-1, out, width)
            groups = jnp.zeros((layers, count), jnp.int32).at[layer].set(sizes)
            tiling = ROWS, min(width, WIDTH), min(out, WIDTH)
            with jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default"):
                return gmm(
                    rows,
                    stack,
                    groups.ravel(),
                    jnp.float32,
                    tiling,
                    transpose_rhs=True,
                    interpret=core.interpreter,
                )

        return add_pairs(total, x, routes, pairs, pairs < routes.bounds[-1], multiply, matrices)

    return lax.fori_loop(
        0, -(-routes.bounds[-1] // size), one_slab, jnp.zeros(x.shape, jnp.float32)
    )
