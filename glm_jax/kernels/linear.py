"""Products with one layer of a stack of matrices. These are also the references of the TPU's kernels."""

import jax

from glm_jax.kernels.numerics import dequantize, einsum

type Matrices = tuple[
    jax.Array, jax.Array | None
]  # [layers, (experts,) out, in], and the scales if that is FP8
type Index = jax.Array | int


def layer_of(matrices: Matrices, layer: Index, dtype: jax.numpy.dtype) -> jax.Array:
    value, scale = matrices
    return dequantize(value[layer], None if scale is None else scale[layer], dtype)


def project(x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
    """[tokens, in] -> [tokens, out], in float32."""
    return einsum("ti,oi->to", x, layer_of(matrices, layer, x.dtype))


def to_latent(x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
    """[tokens, heads, width] -> [tokens, heads, in], in float32, through the first `width` rows of each head."""
    return einsum("thd,hdr->thr", x, by_head(x, matrices, layer)[:, : x.shape[2]])


def from_latent(x: jax.Array, matrices: Matrices, layer: Index, width: int) -> jax.Array:
    """[tokens, heads, in] -> [tokens, heads, width], in float32, through the last `width` rows of each head."""
    return einsum("thr,hdr->thd", x, by_head(x, matrices, layer)[:, -width:])


def by_head(x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
    """The layer's matrix as [heads, rows, in], for the heads of `x`."""
    return layer_of(matrices, layer, x.dtype).reshape(x.shape[1], -1, matrices[0].shape[-1])
