"""This device's experts, each on only the tokens that chose it. No token is dropped, however uneven the routing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.kernels.linear import Index, Matrices
from glm_jax.kernels.numerics import dequantize, einsum


class Routes(NamedTuple):
    """Every (token, expert) pair, sorted by expert. The pairs of other devices' experts come last."""

    tokens: jax.Array  # [pairs]
    gates: jax.Array  # [pairs]
    bounds: jax.Array  # [experts + 1]: expert e has the pairs from bounds[e] to bounds[e + 1]


class Tiles(NamedTuple):
    """The pairs in tiles of one size, each of which belongs to one expert."""

    size: int
    bounds: jax.Array  # of the routes
    counts: jax.Array  # [experts]
    ends: jax.Array  # [experts]

    @classmethod
    def cut(cls, routes: Routes, size: int) -> "Tiles":
        counts = -(-jnp.diff(routes.bounds) // size)
        return cls(size, routes.bounds, counts, jnp.cumsum(counts))

    @property
    def total(self) -> jax.Array:
        return self.ends[-1]

    def at(self, i: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A tile's expert, its pairs [size], and which of them are real. A tile past the last has none."""
        expert = jnp.sum(self.ends[:-1] <= i)
        pairs = (
            self.bounds[expert]
            + (i - self.ends[expert] + self.counts[expert]) * self.size
            + jnp.arange(self.size)
        )
        return expert, pairs, pairs < self.bounds[expert + 1]


def sort_routes(experts: jax.Array, gates: jax.Array, count: int) -> Routes:
    """`experts` and `gates` are [tokens, k]. An expert outside 0..count - 1 is not this device's."""
    flat = jnp.where((experts >= 0) & (experts < count), experts, count).ravel()
    order = jnp.argsort(flat)
    return Routes(
        order // experts.shape[1],
        gates.ravel()[order],
        jnp.sum(flat < jnp.arange(count + 1)[:, None], 1),
    )


def reference(x: jax.Array, routes: Routes, matrices: Sequence[jax.Array]) -> jax.Array:
    """Every expert on every token. `matrices` are one layer's gate, up and down, [experts, out, in]."""
    gate, up, down = matrices
    hidden = jax.nn.silu(einsum("ti,eoi->teo", x, gate)) * einsum("ti,eoi->teo", x, up)
    experts = jnp.sum(routes.bounds[1:, None] <= jnp.arange(len(routes.tokens)), 0)
    shares = (
        jnp.zeros((len(x), len(gate))).at[routes.tokens, experts].add(routes.gates, mode="drop")
    )
    return jnp.sum(shares[..., None] * einsum("tei,eoi->teo", hidden.astype(x.dtype), down), 1)


def tiled(
    x: jax.Array, routes: Routes, matrices: Sequence[Matrices], layer: Index, load: int
) -> jax.Array:
    """A loop over tiles of one expert's tokens. `load` is how many tokens an expert can expect.

    `lax.ragged_dot` would say this in one line, but off TPU it multiplies every token by every expert.
    """
    tiles = Tiles.cut(routes, min(load + load // 4 + 1, len(x), 256))

    def one_tile(i: jax.Array, total: jax.Array) -> jax.Array:
        expert, pairs, real = tiles.at(i)

        def multiply(rows: jax.Array, matrix: Matrices) -> jax.Array:
            value, scale = (None if array is None else array[layer, expert] for array in matrix)
            return einsum("ti,oi->to", rows, dequantize(value, scale, x.dtype))  # type: ignore[arg-type]

        return add_pairs(total, x, routes, pairs, real, multiply, matrices)

    return lax.fori_loop(0, tiles.total, one_tile, jnp.zeros(x.shape, jnp.float32))


def add_pairs(
    total: jax.Array,
    x: jax.Array,
    routes: Routes,
    pairs: jax.Array,
    real: jax.Array,
    multiply: Callable[[jax.Array, Matrices], jax.Array],
    matrices: Sequence[Matrices],
) -> jax.Array:
    """Adds the gated results of the `real` ones of `pairs` to their tokens' rows of `total`."""
    gate, up, down = matrices
    tokens, gates = (array.at[pairs].get(mode="clip") for array in (routes.tokens, routes.gates))
    rows = x.at[tokens].get(mode="clip")
    results = multiply(
        (jax.nn.silu(multiply(rows, gate)) * multiply(rows, up)).astype(x.dtype), down
    )
    return total.at[jnp.where(real, tokens, len(x))].add(results * gates[:, None], mode="drop")
