"""A device's experts: gather each one's tokens into tiles, multiply them, and sum by token."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.kernels.experts import Routes, Tiles, with_headroom
from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.quantized import Rows, compute_dtype, shape_of
from glm_jax.kernels.tpu import grouped
from glm_jax.kernels.tpu.combine import combine
from glm_jax.kernels.tpu.core import Core
from glm_jax.kernels.work import MATMUL_ROWS
from kvstore.paged import NOWHERE
from sharding.arithmetic import ceil_div

EXPERTS_PER_SPARE_TILE = 8  # A round has spare tiles, for the experts that overflow their first.


@functools.partial(jax.jit, static_argnames=("core", "tokens_per_expert", "in_fp8"))
def experts(
    core: Core,
    x: Rows,
    routes: Routes,
    matrices: Sequence[Matrices],
    layer: Index,
    tokens_per_expert: int,
    in_fp8: tuple[bool, bool],
) -> jax.Array:
    """`experts.tiled` in the compute dtype, in rounds of tiles. Fairly even routing takes one.

    `in_fp8` says whether to quantize the input of gate and up, and that of down.
    """
    gate, up, down = matrices
    _, num_experts, *widths = gate.shape
    num_tokens, _ = shape_of(x)
    wanted_rows = min(with_headroom(tokens_per_expert), num_tokens)
    tiles = Tiles.cut(routes, grouped.tile_rows(x, wanted_rows, max(widths)))
    round_tiles = min(num_experts + num_experts // EXPERTS_PER_SPARE_TILE, tiles.most)

    def one_round(i: Index) -> jax.Array:
        numbers = i * round_tiles + jnp.arange(round_tiles + 1)
        bounds = tiles.first_pair(numbers)
        pairs = bounds[:-1, None] + jnp.arange(tiles.size)
        is_pair = pairs < bounds[1:, None]
        groups = grouped.Groups(
            experts=tiles.expert_of(numbers[:-1]),
            chunks=ceil_div(jnp.diff(bounds), MATMUL_ROWS),
            live_tiles=jnp.minimum(tiles.total - i * round_tiles, round_tiles),
        )
        multiply = functools.partial(
            grouped.multiply, core, layer=layer, groups=groups, out_dtype=compute_dtype(x)
        )

        tokens = routes.tokens.at[pairs.ravel()].get(mode="clip")
        gates = routes.gates.at[pairs.ravel()].get(mode="clip")
        rows = jax.tree.map(lambda array: array.at[tokens].get(mode="promise_in_bounds"), x)
        hidden = multiply("experts_swiglu", rows, (gate, up), in_fp8=in_fp8[0])
        results = multiply("experts", hidden, (down,), in_fp8=in_fp8[1], gates=gates[:, None])
        return combine(core, results, jnp.where(is_pair.ravel(), tokens, NOWHERE), num_tokens)

    if round_tiles == tiles.most:
        return one_round(0)
    # The first round is outside the loop, so that it need not be added to an array of zeros.
    num_rounds = ceil_div(tiles.total, round_tiles)
    return lax.fori_loop(1, num_rounds, lambda i, total: total + one_round(i), one_round(0))
