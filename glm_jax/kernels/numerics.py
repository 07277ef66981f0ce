"""Small operations whose precision matters."""

import jax
import jax.numpy as jnp
from jax import lax

MASKED = -1e30  # A score. Finite, so that a query with nothing chosen in a block gives no NaN.


def einsum(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Accumulates in float32, and takes float32 inputs at full precision: accelerators do neither by default."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(formula, a, b, precision=precision, preferred_element_type=jnp.float32)


def block_of(value: jax.Array, scale: jax.Array) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    return value.shape[-2] // scale.shape[-2], value.shape[-1] // scale.shape[-1]


def dequantize(value: jax.Array, scale: jax.Array | None, dtype: jnp.dtype) -> jax.Array:
    """`value` [..., out, in] times `scale` [..., out / block, in / block], if it has one."""
    if scale is None:
        return value.astype(dtype)
    *stack, rows, columns = scale.shape
    blocks = value.reshape(*stack, rows, value.shape[-2] // rows, columns, -1).astype(jnp.float32)
    return (blocks * scale[..., :, None, :, None]).astype(dtype).reshape(value.shape)


def rms_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * weight


def rope(x: jax.Array, positions: jax.Array, theta: float, interleaved: bool) -> jax.Array:
    """Rotates `x` [tokens, ..., width]. Pairs come out apart, in queries and keys alike, which keeps their products."""
    width = x.shape[-1]
    frequencies = jnp.array([theta ** (-j / width) for j in range(0, width, 2)], jnp.float32)
    angles = positions.astype(jnp.float32).reshape(-1, *[1] * (x.ndim - 1)) * frequencies
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, -1)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)
