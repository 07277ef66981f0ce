"""Experts whose weights are not FP8, on JAX's own grouped matmul.

That kernel takes no block scales, so FP8 experts are in `matmul`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas.ops.tpu.megablox import gmm

from glm_jax.kernels.experts import Routes, add_pairs
from glm_jax.kernels.linear import Index, Matrices
from glm_jax.kernels.tpu.core import Core
from sharding.arithmetic import ceil_div, round_up

ROWS = 128  # Of a tile.
WIDTH = 1024  # Of a tile. Double-buffered and in float32, the tiles take 11 MiB of VMEM.


def experts(
    core: Core,
    x: jax.Array,
    routes: Routes,
    matrices: Sequence[Matrices],
    layer: Index,
    tokens_per_expert: int,
) -> jax.Array:
    """`experts.tiled`, on slabs of pairs that hold twice the expected load."""
    num_experts = len(routes.bounds) - 1
    slab_size = round_up(2 * tokens_per_expert * num_experts, ROWS)
    precision = "highest" if x.dtype == jnp.float32 else "default"

    def one_slab(i: jax.Array, total: jax.Array) -> jax.Array:
        expert_sizes = jnp.diff(jnp.clip(routes.bounds - i * slab_size, 0, slab_size))
        pairs = i * slab_size + jnp.arange(slab_size)

        def multiply(rows: jax.Array, matrix: Matrices) -> jax.Array:
            # Slicing this layer out of the stack would copy it. So every layer's experts are
            # passed as groups, and the other layers' groups are empty.
            value = matrix[0]
            num_layers, _, out_width, in_width = value.shape
            all_experts = value.reshape(-1, out_width, in_width)
            sizes = jnp.zeros((num_layers, num_experts), jnp.int32).at[layer].set(expert_sizes)
            tiling = (ROWS, min(in_width, WIDTH), min(out_width, WIDTH))
            with jax.default_matmul_precision(precision):
                return gmm(
                    rows,
                    all_experts,
                    sizes.ravel(),
                    jnp.float32,
                    tiling,
                    transpose_rhs=True,
                    interpret=core.interpreter,
                )

        return add_pairs(total, x, routes, pairs, pairs < routes.bounds[-1], multiply, matrices)

    num_slabs = ceil_div(routes.bounds[-1], slab_size)
    return lax.fori_loop(0, num_slabs, one_slab, jnp.zeros(x.shape, jnp.float32))
