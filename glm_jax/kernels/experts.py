"""This device's experts, each run on only the tokens that chose it.

No token is dropped, however uneven the routing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.kernels.linear import Index, Matrices
from glm_jax.kernels.numerics import dequantize, einsum, swiglu
from sharding.arithmetic import ceil_div


class Routes(NamedTuple):
    """Every (token, expert) pair, sorted by expert. Other devices' experts come last."""

    tokens: jax.Array  # [pairs]
    gates: jax.Array  # [pairs]
    bounds: jax.Array  # [experts + 1]: expert e has the pairs from bounds[e] to bounds[e + 1]


class Tiles(NamedTuple):
    """The pairs in tiles of one size, each of which belongs to one expert."""

    size: int
    bounds: jax.Array  # `Routes.bounds`
    counts: jax.Array  # [experts]: how many tiles each has
    ends: jax.Array  # [experts]: the running sum of `counts`

    @classmethod
    def cut(cls, routes: Routes, size: int) -> "Tiles":
        counts = ceil_div(jnp.diff(routes.bounds), size)
        return cls(size, routes.bounds, counts, jnp.cumsum(counts))

    @property
    def total(self) -> jax.Array:
        return self.ends[-1]

    def at(self, tile: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A tile's expert, its pairs [size], and which of those are not padding.

        A tile past the last is all padding.
        """
        expert = jnp.sum(self.ends[:-1] <= tile)
        first_pair = self.bounds[expert]
        tile_of_expert = tile - self.ends[expert] + self.counts[expert]
        pairs = first_pair + tile_of_expert * self.size + jnp.arange(self.size)
        return expert, pairs, pairs < self.bounds[expert + 1]


@functools.partial(jax.jit, static_argnums=2)  # So that `experiments.cost` finds it by name.
def sort_routes(experts: jax.Array, gates: jax.Array, num_experts: int) -> Routes:
    """`experts` and `gates` are [tokens, k]. This device has experts 0 to `num_experts` - 1."""
    is_local = (experts >= 0) & (experts < num_experts)
    flat = jnp.where(is_local, experts, num_experts).ravel()
    order = jnp.argsort(flat)
    return Routes(
        tokens=order // experts.shape[1],
        gates=gates.ravel()[order],
        bounds=jnp.sum(flat < jnp.arange(num_experts + 1)[:, None], 1),
    )


def gates_by_expert(routes: Routes, num_tokens: int) -> jax.Array:
    """[tokens, experts], with 0 where a token did not choose an expert."""
    experts = jnp.sum(routes.bounds[1:, None] <= jnp.arange(len(routes.tokens)), 0)
    gates = jnp.zeros((num_tokens, len(routes.bounds) - 1))
    return gates.at[routes.tokens, experts].add(routes.gates, mode="drop")


def tiled(
    x: jax.Array, routes: Routes, matrices: Sequence[Matrices], layer: Index, tokens_per_expert: int
) -> jax.Array:
    """A loop over tiles, each of one expert's tokens: [tokens, hidden] -> the same in float32.

    `tokens_per_expert` is what even routing would give, and only sizes the tiles.
    `lax.ragged_dot` would be shorter, but off a TPU it multiplies every token by every expert.
    """
    tiles = Tiles.cut(routes, min(with_headroom(tokens_per_expert), len(x), 256))

    def one_tile(tile: jax.Array, total: jax.Array) -> jax.Array:
        expert, pairs, is_pair = tiles.at(tile)

        def multiply(rows: jax.Array, matrix: Matrices) -> jax.Array:
            value, scale = jax.tree.map(lambda array: array[layer, expert], matrix)
            return einsum("ti,oi->to", rows, dequantize(value, scale, x.dtype))

        return add_pairs(total, x, routes, pairs, is_pair, multiply, matrices)

    return lax.fori_loop(0, tiles.total, one_tile, jnp.zeros(x.shape, jnp.float32))


def with_headroom(tokens_per_expert: int) -> int:
    """A tile size that holds all of an expert's tokens even if it gets a quarter more."""
    return tokens_per_expert + tokens_per_expert // 4 + 1


def add_pairs(
    total: jax.Array,
    x: jax.Array,
    routes: Routes,
    pairs: jax.Array,
    is_pair: jax.Array,
    multiply: Callable[[jax.Array, Matrices], jax.Array],
    matrices: Sequence[Matrices],
) -> jax.Array:
    """Runs the experts' MLP on `pairs`, and adds the gated results to their tokens in `total`.

    `is_pair` is false for padding. `multiply` applies each pair's expert's matrix to its row.
    """
    gate, up, down = matrices
    tokens = routes.tokens.at[pairs].get(mode="clip")
    gates = routes.gates.at[pairs].get(mode="clip")
    rows = x.at[tokens].get(mode="clip")
    hidden = swiglu(multiply(rows, gate), multiply(rows, up))
    results = multiply(hidden.astype(x.dtype), down)
    return total.at[jnp.where(is_pair, tokens, len(x))].add(results * gates[:, None], mode="drop")
