"""Inside a kernel, NVFP4 codes times their block scales. The result is exact in bfloat16.

A vector register holds 16 rows of bfloat16, two to a 32-bit word. That is one group of codes, two
to a byte, so no code moves between sublanes and a whole register has one row of scales.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from kvstore.packed_rows import SUBLANES

BOTH_HALVES = 0x0001_0001  # Times a 16-bit constant, it gives the word with that in each half.


def converts_float4(info: pltpu.TpuInfo) -> bool:
    """Mosaic's layout passes accept the conversion for older chips too, but its back end fails."""
    return info.generation >= 7


def decode(codes: jax.Array, scales: jax.Array, has_float4: bool) -> jax.Array:
    """`codes` [in / 2, out] and `scales` [in / 16, out] -> [in, out], in bfloat16."""
    scales = scales.astype(jnp.float32)
    if has_float4:
        values = pltpu.bitcast(codes, jnp.float4_e2m1fn).astype(jnp.bfloat16)
        return values * _for_each_row(scales)
    return _quadrupled(codes) * _for_each_row(scales / 4)


def _quadrupled(codes: jax.Array) -> jax.Array:
    """Four times each code's value, by integer operations on two codes at once.

    The factor leaves one bit of bfloat16's exponent to be set beside the code's own two. No
    subnormal arises, which a TPU would flush to zero.

        code  s e e m      bfloat16  s 1 00000 e e m 000000
              s 0 0 1                s 1 00000 0 0 0 000000
              s 0 0 0                s 0 00000 0 0 0 000000
    """
    pairs = codes.astype(jnp.uint32)
    pairs |= pairs << 12  # Each half of a word now ends in a code.
    magnitudes = pairs & _twice(0x7)
    # These sums carry into the mantissa's bit from 2 up, and into the exponent's top from 1 up.
    kept_bits = magnitudes + _twice(0x1C0 - 2)
    top_bits = (magnitudes + _twice(0x4000 - 1)) & _twice(0x4000)
    signs = (pairs << 12) & _twice(0x8000)
    return pltpu.bitcast(signs | top_bits | ((magnitudes << 6) & kept_bits), jnp.bfloat16)


def _twice(half: int) -> jax.Array:
    return jnp.uint32(half * BOTH_HALVES)


def _for_each_row(scales: jax.Array) -> jax.Array:
    """[groups, out] in float32 -> [16 * groups, out] in bfloat16, which must hold them exactly.

    Whole words are broadcast a row at a time: `jnp.repeat` takes several shuffles for each.
    """
    bits = pltpu.bitcast(scales, jnp.uint32)
    words = bits | (bits >> 16)
    rows = lax.split(words, [1] * len(words))
    registers = [lax.broadcast_in_dim(row, (SUBLANES, row.shape[1]), (0, 1)) for row in rows]
    return pltpu.bitcast(lax.concatenate(registers, 0), jnp.bfloat16)
