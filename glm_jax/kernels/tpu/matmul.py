"""Dense products with FP8 weights, which are read in place from their stack."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.numerics import block_of
from glm_jax.kernels.tpu import grouped
from glm_jax.kernels.tpu.core import Core, Operand, Ref, dot, pad_to
from glm_jax.kernels.tpu.products import expand
from glm_jax.kernels.work import MATMUL_ROWS, Work, matmul_flops, size_in_bytes
from sharding.arithmetic import ceil_div

# The rows of all heads in one step of `per_head`: enough to hide the fixed cost of a step.
HEAD_ROWS = 2048
MOST_HEADS = 8


def project(core: Core, x: jax.Array, matrices: Matrices, layer: Index, in_fp8: bool) -> jax.Array:
    """`linear.project`."""
    return _one_expert(core, "fp8_matmul", x, (matrices,), layer, in_fp8, jnp.dtype("float32"))


def swiglu(
    core: Core, x: jax.Array, gate: Matrices, up: Matrices, layer: Index, in_fp8: bool
) -> jax.Array:
    """`Kernels.swiglu`, in one kernel."""
    return _one_expert(core, "fp8_swiglu", x, (gate, up), layer, in_fp8, x.dtype)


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


@functools.partial(jax.jit, static_argnames=("core", "rows", "transposed"))
def per_head(
    core: Core, x: jax.Array, matrices: Matrices, layer: Index, rows: slice, transposed: bool
) -> jax.Array:
    """Each head of `x` [tokens, heads, width] times the `rows` of its share of an FP8 matrix.

    Only those rows are fetched, and they are expanded to the dtype of `x`, which the result has.
    """
    value, scale, _ = matrices
    assert scale is not None
    tokens, heads, _ = x.shape
    num_layers, all_rows, width = value.shape
    head_rows = all_rows // heads
    start, stop, _ = rows.indices(head_rows)
    block = block_of(value, scale)
    # A block of scales may straddle two heads. A strip of this many rows lies within one block.
    strip = math.gcd(block[0], head_rows, start, stop)
    strip_starts = range(start, stop, strip)
    step_heads = max(n for n in range(1, MOST_HEADS + 1) if _fits(n, heads, tokens))

    def kernel(_layer: Ref, x: Ref, scales: Ref, *refs: Ref) -> None:
        *strips, out, expanded = refs
        first_head = pl.program_id(0) * step_heads

        @pl.loop(0, step_heads)
        def _(head: jax.Array) -> None:
            for row, tile in zip(strip_starts, strips, strict=True):
                first_row = (first_head + head) * head_rows + row
                target = expanded.at[pl.ds(row - start, strip)]
                expand(tile.at[head], scales, first_row, block, strip, target)
            out[head] = dot(x[head], expanded[...], transposed).astype(out.dtype)

    def heads_operand(array: jax.Array | jax.ShapeDtypeStruct) -> Operand:
        return array, pl.BlockSpec((step_heads, *array.shape[1:]), lambda i, _: (i, 0, 0))

    def strip_operand(row: int) -> Operand:
        shape = (None, step_heads, strip, width)
        return by_head, pl.BlockSpec(shape, lambda i, layer: (layer[0], i, row // strip, 0))

    by_head = value.reshape(num_layers, heads, head_rows, width)
    layer_scales = scale[layer].reshape(1, -1)
    scale_spec = pl.BlockSpec(layer_scales.shape, lambda *_: (0, 0), memory_space=pltpu.SMEM)
    output = jax.ShapeDtypeStruct((heads, tokens, stop - start if transposed else width), x.dtype)
    num_weights = heads * (stop - start) * width
    products = core.call(
        "fp8_per_head",
        kernel,
        grid=(heads // step_heads,),
        scalars=[layer],
        inputs=[
            heads_operand(x.swapaxes(0, 1)),
            (layer_scales, scale_spec),
            *map(strip_operand, strip_starts),
        ],
        output=heads_operand(output),
        scratch=[pltpu.VMEM((stop - start, width), x.dtype)],
        temporary_bytes=4 * tokens * width,
        work=Work(
            hbm_bytes=size_in_bytes(x, output) + num_weights,
            matmul_flops=heads * matmul_flops(tokens, stop - start, width, x.dtype),
            expanded_weights=num_weights,
        ),
    )
    return products.swapaxes(0, 1)


def _fits(step_heads: int, heads: int, tokens: int) -> bool:
    """Whether `per_head` can take this many heads in each step."""
    return step_heads == 1 or (heads % step_heads == 0 and step_heads * tokens <= HEAD_ROWS)
