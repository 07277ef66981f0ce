"""This device's experts, each run on only the tokens that chose it.

No token is dropped, however uneven the routing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.numerics import swiglu
from sharding.arithmetic import ceil_div


class Routes(NamedTuple):
    """Every (token, expert) pair, sorted by expert. Other devices' experts come last."""

    tokens: jax.Array  # [pairs]
    gates: jax.Array  # [pairs]
    bounds: jax.Array  # [experts + 1]: expert e has the pairs from bounds[e] to bounds[e + 1]


class Tiles(NamedTuple):
    """The pairs in tiles of one size, each of which belongs to one expert."""

    size: int
    most: int  # No routing makes more tiles.
    bounds: jax.Array  # `Routes.bounds`
    counts: jax.Array  # [experts]: how many tiles each has
    ends: jax.Array  # [experts]: the running sum of `counts`

    @classmethod
    def cut(cls, routes: Routes, size: int) -> "Tiles":
        counts = ceil_div(jnp.diff(routes.bounds), size)
        num_pairs = len(routes.tokens)
        most = min(num_pairs, len(counts) + num_pairs // size)
        return cls(size, most, routes.bounds, counts, jnp.cumsum(counts))

    @property
    def total(self) -> jax.Array:
        return self.ends[-1]

    def expert_of(self, tile: jax.Array) -> jax.Array:
        return jnp.sum(self.ends[:-1] <= tile[..., None], -1)

    def first_pair(self, tile: jax.Array) -> jax.Array:
        """A tile's pairs end at the next tile's first. Tiles past the last have none."""
        earlier_tiles = tile[..., None] - (self.ends - self.counts)  # Of each expert.
        return jnp.sum(jnp.clip(earlier_tiles * self.size, 0, jnp.diff(self.bounds)), -1)


@functools.partial(jax.jit, static_argnums=2)  # So that `experiments.cost` finds it by name.
def sort_routes(experts: jax.Array, gates: jax.Array, num_experts: int) -> Routes:
    """`experts` and `gates` are [tokens, k]. This device has experts 0 to `num_experts` - 1."""
    is_local = (experts >= 0) & (experts < num_experts)
    num_tokens = len(experts)
    # With its token in the key and its gate beside it, a pair needs no gather after the sort.
    keys = jnp.where(is_local, experts, num_experts) * num_tokens + jnp.arange(num_tokens)[:, None]
    keys, gates = lax.sort_key_val(keys.ravel(), gates.ravel(), is_stable=False)
    first_keys = jnp.arange(num_experts + 1) * num_tokens
    return Routes(keys % num_tokens, gates, bounds=jnp.sum(keys < first_keys[:, None], 1))


def gates_by_expert(routes: Routes, num_tokens: int) -> jax.Array:
    """[tokens, experts], with 0 where a token did not choose an expert."""
    experts = jnp.sum(routes.bounds[1:, None] <= jnp.arange(len(routes.tokens)), 0)
    gates = jnp.zeros((num_tokens, len(routes.bounds) - 1))
    return gates.at[routes.tokens, experts].add(routes.gates, mode="drop")


def tiled(
    x: jax.Array,
    routes: Routes,
    matrices: Sequence[Matrices],
    layer: Index,
    tokens_per_expert: int,
    take: Callable[[Matrices, Index, Index], Matrices] = Matrices.at,
) -> jax.Array:
    """A loop over tiles, each of one expert's tokens: [tokens, hidden] -> the same in float32.

    `tokens_per_expert` is what even routing would give, and only sizes the tiles.
    `lax.ragged_dot` would be shorter, but off a TPU it multiplies every token by every expert.
    """
    tiles = Tiles.cut(routes, min(with_headroom(tokens_per_expert), len(x), 256))
    tile_experts = tiles.expert_of(jnp.arange(tiles.most))
    first_pairs = tiles.first_pair(jnp.arange(tiles.most + 1))

    def one_tile(tile: jax.Array, total: jax.Array) -> jax.Array:
        expert = tile_experts[tile]
        pairs = first_pairs[tile] + jnp.arange(tiles.size)
        is_pair = pairs < first_pairs[tile + 1]

        def multiply(rows: jax.Array, matrix: Matrices) -> jax.Array:
            return take(matrix, layer, expert).multiply(rows)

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
