"""Packed weights on a CPU, where XLA emulates FP8 and has no 4-bit type at all.

Both decode in a few vector instructions through float16, which has the same fields, only wider.
Its conversion keeps subnormals, which float32 arithmetic would flush to zero.

    e4m3  s eeee mmm      float16  s 0eeee mmm0000000      2^-8 of the value
    e2m1  s ee m                   s 000ee m000000000      2^-14 of it
"""

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.kernels.matrices import GROUP_BYTES, Index, Matrices
from glm_jax.quantization import NVFP4_GROUP
from kvstore.packed_rows import FP8


def take(matrices: Matrices, *index: Index) -> Matrices:
    """`matrices.at`, with FP8 as float32. An index may be an array of them.

    XLA fuses the conversion into whatever reads the result.
    """

    def take_one(array: jax.Array) -> jax.Array:
        if array.dtype != FP8:
            return array.at[index].get(mode="clip")
        # XLA would convert FP8 and convert it back even to slice it, so bytes are sliced. Without
        # the barrier it would move the cast out of a loop, and there copy the whole stack for it.
        array, place = lax.optimization_barrier((array, index))
        codes = lax.bitcast_convert_type(array, jnp.int8).at[place].get(mode="clip")
        return _from_float16(codes.astype(jnp.int16) << 7, 0xBF80) * 2**8

    return jax.tree.map(take_one, matrices)


def one_layer(matrices: Matrices, layer: Index) -> Matrices:
    """`take`, as a stack of one layer."""
    return jax.tree.map(lambda array: array[None], take(matrices, layer))


def nvfp4_product(x: jax.Array, matrices: Matrices) -> jax.Array:
    """[..., in] -> [..., out], without the rows' scales. The leading axes broadcast.

    XLA vectorizes a sum only over the last axis, which here is `out`. So a group's sum is unrolled.
    """
    *stack, _, out_width = matrices.values.shape
    groups = matrices.values.reshape(*stack, -1, GROUP_BYTES, out_width)
    inputs = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, NVFP4_GROUP, 1)
    terms = []
    for byte in range(GROUP_BYTES):
        codes = groups[..., byte, :].astype(jnp.int16)
        terms.append(_e2m1(codes << 12) * inputs[..., 2 * byte, :])
        terms.append(_e2m1(codes << 8) * inputs[..., 2 * byte + 1, :])
    by_group = sum(terms[1:], terms[0]) * (matrices.block_scales * 2**14)
    # Fused into the sum over the groups, none of the above would be vectorized.
    return lax.optimization_barrier(by_group).sum(-2)


def _e2m1(codes: jax.Array) -> jax.Array:
    """2^-14 of the value of an int16's top 4 bits."""
    return _from_float16(codes >> 3, 0x8E00)


def _from_float16(bits: jax.Array, mask: int) -> jax.Array:
    """`mask` clears the copies of the sign that a shift has left in the exponent."""
    kept = lax.bitcast_convert_type(bits, jnp.uint16) & jnp.uint16(mask)
    return lax.bitcast_convert_type(kept, jnp.float16).astype(jnp.float32)
