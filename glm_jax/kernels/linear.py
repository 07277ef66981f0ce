"""Products with one layer of a stack of matrices. They are also the TPU kernels' references."""

import jax

from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.numerics import einsum


def project(x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
    """[tokens, in] -> [tokens, out], in float32."""
    return matrices.at(layer).multiply(x)


def to_latent(x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
    """[tokens, heads, width] -> [tokens, heads, in], by each head's first `width` rows."""
    rows = by_head(x, matrices, layer)[:, : x.shape[2]]
    # With `x` first, jax 0.11 makes a product that a CPU cannot run in bfloat16.
    return einsum("hdr,thd->thr", rows, x).astype(x.dtype)


def from_latent(x: jax.Array, matrices: Matrices, layer: Index, width: int) -> jax.Array:
    """[tokens, heads, in] -> [tokens, heads, width], by each head's last `width` rows."""
    return einsum("thr,hdr->thd", x, by_head(x, matrices, layer)[:, -width:]).astype(x.dtype)


def by_head(x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
    """The layer's matrix as [heads, rows, in], for the heads of `x`."""
    matrix = matrices.at(layer).dequantized(x.dtype)
    return matrix.reshape(x.shape[1], -1, matrix.shape[-1])
