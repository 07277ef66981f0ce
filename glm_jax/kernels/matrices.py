"""A stack of matrices on a device, in one of the weights' formats.

| Format       | values              | block_scales                       | row_scales       |
|--------------|---------------------|------------------------------------|------------------|
| plain        | [out, in]           |                                    |                  |
| FP8 by block | FP8 [out, in]       | float32 [out / rows, in / columns] |                  |
| FP8 by row   | FP8 [out, in]       |                                    | float32 [1, out] |
| NVFP4        | uint8 [in / 2, out] | FP8 [in / 16, out]                 | float32 [1, out] |

A weight is its value times its block's scale times its row's scale. Kernels multiply by the first
two, and apply the third to the float32 product. NVFP4's scale for a whole matrix is repeated for
each row, so it needs no case of its own. A code times its block's scale is exact in bfloat16.

NVFP4 is transposed, because a TPU spreads a scale over sublanes for free, but not over lanes. As
in a checkpoint, a byte has an even column's code in its low half, and the next one's in its high.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from glm_jax.kernels.numerics import block_of, dequantize, einsum
from glm_jax.quantization import NVFP4_GROUP, Format
from kvstore.packed_rows import FP8

type Index = jax.Array | int  # It may be traced.

GROUP_BYTES = NVFP4_GROUP // 2


class Matrices(NamedTuple):
    """Each array starts with the same axes, [layers] or [layers, experts], until it is indexed.

    Shapes, specs, NumPy arrays or a kernel's refs may stand in for the arrays, hence `Any`.
    """

    values: Any
    block_scales: Any = None
    row_scales: Any = None

    @property
    def is_plain(self) -> bool:
        return self.block_scales is None and self.row_scales is None

    @property
    def is_nvfp4(self) -> bool:
        return self.block_scales is not None and self.row_scales is not None

    @property
    def is_block_fp8(self) -> bool:
        return self.block_scales is not None and self.row_scales is None

    @property
    def block(self) -> tuple[int, int] | None:
        """The rows and columns that share a scale, if the format is FP8 by block."""
        return block_of(self.values, self.block_scales) if self.is_block_fp8 else None

    @property
    def shape(self) -> tuple[int, ...]:
        """[..., out, in], whatever the format."""
        if not self.is_nvfp4:
            return self.values.shape
        *stack, byte_rows, out_width = self.values.shape
        return (*stack, out_width, 2 * byte_rows)

    @property
    def nbytes(self) -> int:
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(self))

    def at(self, *index: Index) -> "Matrices":
        return jax.tree.map(lambda array: array[index], self)

    def expand(self, dtype: DTypeLike) -> jax.Array:
        """[..., out, in], without the rows' scales."""
        if self.is_nvfp4:
            return _expand_nvfp4(self.values, self.block_scales).astype(dtype).swapaxes(-1, -2)
        return dequantize(self.values, self.block_scales, jnp.dtype(dtype))

    def dequantized(self, dtype: DTypeLike) -> jax.Array:
        """[..., out, in]: the weights themselves."""
        if self.row_scales is None:
            return self.expand(dtype)
        return (self.expand(jnp.float32) * self.row_scales.swapaxes(-1, -2)).astype(dtype)

    def scale_rows(self, products: jax.Array) -> jax.Array:
        """Completes `products` [..., out] with the expanded matrices."""
        return products if self.row_scales is None else products * self.row_scales[..., 0, :]

    def multiply(self, x: jax.Array) -> jax.Array:
        """By a single matrix: [tokens, in] -> [tokens, out], in float32."""
        return self.scale_rows(einsum("ti,oi->to", x, self.expand(x.dtype)))


def matrices_like(format: Format, shape: tuple[int, ...], dtype: DTypeLike) -> Matrices:
    """The shapes and types of the arrays that hold `shape` [..., out, in] on one device.

    `dtype` is that of plain values, whose shape may be any.
    """
    if format.kind == "plain":
        return Matrices(jax.ShapeDtypeStruct(shape, dtype))
    *stack, rows, columns = shape

    def array(rows: int, columns: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*stack, rows, columns), dtype)

    if format.block:
        # A device's share or a matrix may end inside one of the checkpoint's blocks. So blocks are
        # cut smaller, with their scale repeated, until they divide it evenly.
        block_rows = math.gcd(format.block[0], rows)
        block_columns = math.gcd(format.block[1], columns)
        scales = array(rows // block_rows, columns // block_columns, jnp.float32)
        return Matrices(array(rows, columns, FP8), scales)
    row_scales = array(1, rows, jnp.float32)
    if format.kind == "fp8_row":
        return Matrices(array(rows, columns, FP8), None, row_scales)
    codes = array(columns // 2, rows, jnp.uint8)
    return Matrices(codes, array(columns // NVFP4_GROUP, rows, FP8), row_scales)


def _expand_nvfp4(packed: jax.Array, scales: jax.Array) -> jax.Array:
    """[..., in, out], in float32."""
    *stack, _, out_width = packed.shape
    groups = packed.reshape(*stack, -1, GROUP_BYTES, 1, out_width).astype(jnp.uint32)
    shifts = jnp.array([0, 4], jnp.uint32)[:, None]
    values = _e2m1(groups >> shifts) * scales.astype(jnp.float32)[..., None, None, :]
    return values.reshape(*stack, -1, out_width)


def _e2m1(codes: jax.Array) -> jax.Array:
    """The value of the low 4 bits: a sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    one_half = np.float32(0.5).view(np.uint32)
    magnitude = codes & 7
    # From 1 on, the code's exponent and mantissa continue those of a float32.
    bits = jnp.where(magnitude < 2, magnitude * one_half, (magnitude << 22) + one_half)
    return lax.bitcast_convert_type(bits | (codes & 8) << 28, jnp.float32)
