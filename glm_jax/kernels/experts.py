"""This device's experts, each on only the tokens that chose it. No token is dropped, however uneven the routing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.kernels.numerics import dequantize, einsum

type Matrices = tuple[jax.Array, jax.Array | None]  # [layers, experts, out, in], and the scales if that is FP8


class Routes(NamedTuple):
    """Every (token, expert) pair, sorted by expert. The pairs of other devices' experts come last."""

    tokens: jax.Array  # [pairs]
    gates: jax.Array  # [pairs]
    bounds: jax.Array  # [experts + 1]: expert e has the pairs from bounds[e] to bounds[e + 1]


def sort_routes(experts: jax.Array, gates: jax.Array, count: int) -> Routes:
    """`experts` and `gates` are [tokens, k]. An expert outside 0..count - 1 is not this device's."""
    flat = jnp.where((experts >= 0) & (experts < count), experts, count).ravel()
    order = jnp.argsort(flat)
    return Routes(order // experts.shape[1], gates.ravel()[order], jnp.sum(flat < jnp.arange(count + 1)[:, None], 1))


def reference(x: jax.Array, experts: jax.Array, gates: jax.Array, matrices: Sequence[jax.Array]) -> jax.Array:
    """Every expert on every token. `matrices` are one layer's gate, up and down, [experts, out, in]."""
    gate, up, down = matrices
    hidden = jax.nn.silu(einsum("ti,eoi->teo", x, gate)) * einsum("ti,eoi->teo", x, up)
    shares = jnp.sum(gates[..., None] * (experts[..., None] == jnp.arange(len(gate))), 1)
    return jnp.sum(shares[..., None] * einsum("tei,eoi->teo", hidden.astype(x.dtype), down), 1)


def tiled(x: jax.Array, routes: Routes, matrices: Sequence[Matrices], layer: jax.Array, load: int) -> jax.Array:
    """A loop over tiles of one expert's tokens. `load` is how many tokens an expert can expect.

    `lax.ragged_dot` would say this in one line, but off TPU it multiplies every token by every expert.
    """
    size = min(load + load // 4 + 1, len(x), 256)
    tiles = -(-jnp.diff(routes.bounds) // size)
    ends = jnp.cumsum(tiles)

    def one_tile(i: jax.Array, total: jax.Array) -> jax.Array:
        expert = jnp.sum(ends <= i)

        def multiply(rows: jax.Array, matrix: Matrices) -> jax.Array:
            value, scale = (None if array is None else array[layer, expert] for array in matrix)
            return einsum("ti,oi->to", rows, dequantize(value, scale, x.dtype))  # type: ignore[arg-type]

        pairs = routes.bounds[expert] + (i - ends[expert] + tiles[expert]) * size + jnp.arange(size)
        return _add_pairs(total, x, routes, pairs, routes.bounds[expert + 1], multiply, matrices)

    return lax.fori_loop(0, ends[-1], one_tile, jnp.zeros(x.shape, jnp.float32))


def grouped(x: jax.Array, routes: Routes, matrices: Sequence[Matrices], layer: jax.Array, load: int) -> jax.Array:
    """For TPUs: JAX's grouped-matmul kernel, on slabs of pairs that hold twice the expected load."""
    from jax.experimental.pallas.ops.tpu.megablox import gmm  # Only a TPU should pay for importing Pallas.

    count = len(routes.bounds) - 1
    size = -(-2 * load * count // 128) * 128
    # The kernel takes no FP8, so such a layer is expanded first. Others are read where they lie in their stack.
    expanded = [(v, None) if s is None else (dequantize(v[layer], s[layer], x.dtype)[None], None) for v, s in matrices]

    def one_slab(i: jax.Array, total: jax.Array) -> jax.Array:
        sizes = jnp.diff(jnp.clip(routes.bounds - i * size, 0, size))

        def multiply(rows: jax.Array, matrix: Matrices) -> jax.Array:
            layers, _, out, width = matrix[0].shape
            groups = jnp.zeros((layers, count), jnp.int32).at[layer % layers].set(sizes).ravel()
            tiling = (128, min(width, 1024), min(out, 1024))
            with jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default"):
                return gmm(rows, matrix[0].reshape(-1, out, width), groups, jnp.float32, tiling, transpose_rhs=True)

        return _add_pairs(total, x, routes, i * size + jnp.arange(size), routes.bounds[-1], multiply, expanded)

    return lax.fori_loop(0, -(-routes.bounds[-1] // size), one_slab, jnp.zeros(x.shape, jnp.float32))


def _add_pairs(
    total: jax.Array,
    x: jax.Array,
    routes: Routes,
    pairs: jax.Array,
    end: jax.Array,
    multiply: Callable[[jax.Array, Matrices], jax.Array],
    matrices: Sequence[Matrices],
) -> jax.Array:
    """Adds the gated results of those `pairs` that lie before `end` to their tokens' rows of `total`."""
    gate, up, down = matrices
    tokens, gates = (array.at[pairs].get(mode="clip") for array in (routes.tokens, routes.gates))
    rows = x.at[tokens].get(mode="clip")
    results = multiply((jax.nn.silu(multiply(rows, gate)) * multiply(rows, up)).astype(x.dtype), down)
    return total.at[jnp.where(pairs < end, tokens, len(x))].add(results * gates[:, None], mode="drop")


type ExpertKernel = Callable[[jax.Array, Routes, Sequence[Matrices], jax.Array, int], jax.Array]


def for_platform(platform: str) -> ExpertKernel:
    return grouped if platform == "tpu" else tiled
