"""Dense products with packed weights, which are read in place from their stack."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.tpu import grouped
from glm_jax.kernels.tpu.core import Core, pad_to
from glm_jax.kernels.work import MATMUL_ROWS
from kvstore.packed_rows import LANES
from sharding.arithmetic import ceil_div


def project(core: Core, x: jax.Array, matrices: Matrices, layer: Index, in_fp8: bool) -> jax.Array:
    """`linear.project`."""
    return _one_expert(core, "packed_matmul", x, (matrices,), layer, in_fp8, jnp.dtype("float32"))


def swiglu(
    core: Core, x: jax.Array, gate: Matrices, up: Matrices, layer: Index, in_fp8: bool
) -> jax.Array:
    """`Kernels.swiglu`, in one kernel."""
    return _one_expert(core, "packed_swiglu", x, (gate, up), layer, in_fp8, x.dtype)


def readable_in_place(
    matrices: Sequence[Matrices], layer: Index
) -> tuple[Sequence[Matrices], Index]:
    """The stacks, or else just their `layer` as stacks of one, and its index in what is returned.

    XLA may store an array with its axes in another order if that saves padding the lanes. It would
    then copy the whole stack for a kernel, at every call. NVFP4's kv_a_proj has 576 lanes.
    """
    if all(matrix.values.shape[-1] % LANES == 0 for matrix in matrices):
        return matrices, layer
    return jax.tree.map(lambda array: array[layer][None], matrices), 0


def _one_expert(
    core: Core,
    name: str,
    x: jax.Array,
    matrices: Sequence[Matrices],
    layer: Index,
    in_fp8: bool,
    out_dtype: jnp.dtype,
) -> jax.Array:
    """A grouped product in which every tile has the same matrices."""
    matrices, layer = readable_in_place(matrices, layer)
    tile_rows = grouped.tile_rows(x, len(x), x.shape[1])
    live_rows = np.minimum(len(x) - np.arange(0, len(x), tile_rows), tile_rows)
    groups = grouped.Groups(
        experts=jnp.asarray(np.zeros_like(live_rows, np.int32)),
        chunks=jnp.asarray(ceil_div(live_rows, MATMUL_ROWS).astype(np.int32)),
        live_tiles=jnp.asarray(np.int32(len(live_rows))),
    )
    rows = pad_to(x, 0, tile_rows) if len(x) % tile_rows else x
    products = grouped.multiply(
        core, name, rows, matrices, layer, groups, in_fp8=in_fp8, out_dtype=out_dtype
    )
    return products[: len(x)]
