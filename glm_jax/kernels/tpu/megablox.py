"""Experts whose weights are not FP8, on JAX's own grouped matmul.

That kernel takes no block scales, so FP8 experts are in `experts`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox import gmm
from jax.typing import DTypeLike

from glm_jax.kernels.experts import Routes
from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.numerics import swiglu
from glm_jax.kernels.tpu.core import Core
from glm_jax.kernels.tpu.experts import sum_pairs, sum_rounds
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
    """`experts.tiled` in the compute dtype, on slabs of pairs that hold twice the expected load."""
    gate, up, down = matrices
    num_experts = len(routes.bounds) - 1
    slab_size = round_up(2 * tokens_per_expert * num_experts, ROWS)
    precision = "highest" if x.dtype == jnp.float32 else "default"

    def one_slab(i: Index) -> jax.Array:
        expert_sizes = jnp.diff(jnp.clip(routes.bounds - i * slab_size, 0, slab_size))
        pairs = i * slab_size + jnp.arange(slab_size)

        def multiply(rows: jax.Array, matrix: Matrices, out_dtype: DTypeLike) -> jax.Array:
            # Slicing this layer out of the stack would copy it. So every layer's experts are
            # passed as groups, and the other layers' groups are empty.
            value = matrix.values
            num_layers, _, out_width, in_width = value.shape
            all_experts = value.reshape(-1, out_width, in_width)
            sizes = jnp.zeros((num_layers, num_experts), jnp.int32).at[layer].set(expert_sizes)
            tiling = (ROWS, min(in_width, WIDTH), min(out_width, WIDTH))
            with jax.default_matmul_precision(precision):
                return gmm(
                    rows,
                    all_experts,
                    sizes.ravel(),
                    jnp.dtype(out_dtype),
                    tiling,
                    transpose_rhs=True,
                    interpret=core.interpreter,
                )

        def mlp(rows: jax.Array, gates: jax.Array) -> jax.Array:
            hidden = swiglu(multiply(rows, gate, jnp.float32), multiply(rows, up, jnp.float32))
            # The gates go in before the last product, so that it can write the compute dtype.
            return multiply((hidden * gates).astype(x.dtype), down, x.dtype)

        return sum_pairs(core, x, routes, pairs, pairs < routes.bounds[-1], mlp)

    return sum_rounds(one_slab, ceil_div(routes.bounds[-1], slab_size))
