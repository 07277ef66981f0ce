"""Activations in FP8, with a scale for each token and each block of a matrix's columns.

This is what a checkpoint means by `activation_scheme: dynamic`. A token is quantized alone, so its
result does not depend on its batch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.kernels.matrices import Matrices
from glm_jax.kernels.numerics import dequantize
from kvstore.packed_rows import FP8

COMPUTE_DTYPE = jnp.dtype("bfloat16")  # The only one whose activations are quantized.
LARGEST_VALUE = float(jnp.finfo(FP8).max)
SMALLEST_RANGE = 1e-20  # So that a block of zeros has a scale to divide by.


class Quantized(NamedTuple):
    values: jax.Array  # [tokens, width], in FP8
    scales: jax.Array  # [tokens, blocks], in float32

    def in_float32(self) -> jax.Array:
        # XLA may drop a conversion to a narrow type and back, and the rounding with it.
        return dequantize(lax.optimization_barrier(self.values), self.scales, jnp.dtype("float32"))


type Rows = jax.Array | Quantized  # [tokens, width]


def shape_of(x: Rows) -> tuple[int, ...]:
    return x.values.shape if isinstance(x, Quantized) else x.shape


def compute_dtype(x: Rows) -> jnp.dtype:
    return COMPUTE_DTYPE if isinstance(x, Quantized) else x.dtype


def quantize(x: jax.Array, matrices: Matrices) -> Quantized:
    """`x` [tokens, in], in the blocks of the FP8 `matrices` that it will be multiplied by."""
    assert matrices.block
    _, block_columns = matrices.block
    values, scales = quantize_blocks(x.reshape(len(x), -1, block_columns))
    return Quantized(values.reshape(x.shape), scales[..., 0])


def quantize_blocks(blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[..., block] -> FP8 values [..., block] and scales [..., 1]. Kernels call it too."""
    blocks = blocks.astype(jnp.float32)
    largest = jnp.maximum(jnp.max(jnp.abs(blocks), -1, keepdims=True), SMALLEST_RANGE)
    values = blocks * (LARGEST_VALUE / largest)
    return values.astype(FP8), largest * (1 / LARGEST_VALUE)
