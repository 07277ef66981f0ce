"""Small operations whose precision matters."""

import jax
import jax.numpy as jnp
from jax import lax

# The attention score of a masked row. It is finite so that a block in which a query has chosen
# nothing gives no NaN.
MASKED = -1e30


def einsum(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Accumulates in float32, and takes float32 inputs at full precision.

    Accelerators do neither by default.
    """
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


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def rms_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * weight


def rope(x: jax.Array, positions: jax.Array, theta: float, interleaved: bool) -> jax.Array:
    """Rotates `x` [tokens, ..., width].

    The result has all pairs' first values and then all their second values, even if `x` is
    `interleaved`. Queries and keys are reordered alike, so their dot products do not change.
    """
    width = x.shape[-1]
    frequencies = jnp.array([theta ** (-j / width) for j in range(0, width, 2)], jnp.float32)
    broadcast_shape = (-1,) + (1,) * (x.ndim - 1)
    angles = positions.astype(jnp.float32).reshape(broadcast_shape) * frequencies
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, -1)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)
