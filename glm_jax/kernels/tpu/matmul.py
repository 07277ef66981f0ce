"""Products with weights that are read in place, from their stack.

FP8 is dequantized one tile at a time, in VMEM.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.experts import Routes, Tiles, add_pairs, with_headroom
from glm_jax.kernels.linear import Index, Matrices
from glm_jax.kernels.numerics import block_of
from glm_jax.kernels.tpu.core import Core, Operand, Ref, dot, one_at_a_time, pad_to
from glm_jax.kernels.work import Work, matmul_flops, size_in_bytes
from kvstore.packed_rows import LANES
from sharding.arithmetic import ceil_div, round_up

ROW_STEP = 16  # The rows in a TPU's tile of bfloat16.
# Bytes of activations in a tile: enough rows that their product hides the reading of the weights.
ROW_BYTES = 6 << 20
WEIGHT_TILE = 2 << 20  # Values in a tile of weights: enough to hide the fixed cost of a step.


class _GridPoint(NamedTuple):
    """What one step of a grouped product works on."""

    x_tile: jax.Array
    weight_tile: jax.Array
    layer: jax.Array
    expert: jax.Array


def experts(
    core: Core,
    x: jax.Array,
    routes: Routes,
    matrices: Sequence[Matrices],
    layer: Index,
    tokens_per_expert: int,
) -> jax.Array:
    """`experts.tiled`, in rounds of as many tiles as there are experts. Even routing takes one."""
    round_tiles = len(routes.bounds) - 1
    tiles = Tiles.cut(routes, _tile_rows(x, min(with_headroom(tokens_per_expert), len(x))))

    def one_round(i: jax.Array, total: jax.Array) -> jax.Array:
        tile_experts, pairs, is_pair = jax.vmap(tiles.at)(i * round_tiles + jnp.arange(round_tiles))
        live_tiles = jnp.minimum(tiles.total - i * round_tiles, round_tiles)

        def multiply(rows: jax.Array, matrix: Matrices) -> jax.Array:
            return _grouped(core, "experts", rows, matrix, layer, tile_experts, live_tiles)

        return add_pairs(total, x, routes, pairs.ravel(), is_pair.ravel(), multiply, matrices)

    num_rounds = ceil_div(tiles.total, round_tiles)
    return lax.fori_loop(0, num_rounds, one_round, jnp.zeros(x.shape, jnp.float32))


def project(core: Core, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
    """`linear.project`, as a grouped product with a single expert."""
    num_tiles = ceil_div(len(x), _tile_rows(x, len(x)))
    rows = pad_to(x, 0, num_tiles * ROW_STEP)
    one_expert = jax.tree.map(lambda array: array[:, None], matrices)
    tile_experts = jnp.zeros(num_tiles, jnp.int32)
    products = _grouped(core, "fp8_matmul", rows, one_expert, layer, tile_experts, num_tiles)
    return products[: len(x)]


def per_head(
    core: Core, x: jax.Array, matrices: Matrices, layer: Index, rows: slice, transposed: bool
) -> jax.Array:
    """Each head of `x` [tokens, heads, width] times the `rows` of its share of an FP8 matrix."""
    value, scale = matrices
    assert scale is not None
    tokens, heads, _ = x.shape
    head_rows = value.shape[1] // heads
    width = value.shape[2]
    start, stop, _ = rows.indices(head_rows)
    block = block_of(value, scale)
    # A block of scales may straddle two heads. This many rows always lie within one block.
    step = math.gcd(block[0], head_rows, start, stop)

    def kernel(_layer: Ref, x: Ref, tile: Ref, scales: Ref, out: Ref, dequantized: Ref) -> None:
        first_row = pl.program_id(0) * head_rows + start
        _dequantize(tile.at[start:stop], scales, first_row, block, step, dequantized)
        out[...] = dot(x[...], dequantized[...], transposed)

    value_spec = pl.BlockSpec((None, head_rows, width), lambda head, layer: (layer[0], head, 0))
    x_by_head = x.swapaxes(0, 1)
    layer_scales = scale[layer].reshape(1, -1)
    scale_spec = pl.BlockSpec(layer_scales.shape, lambda *_: (0, 0), memory_space=pltpu.SMEM)
    out_width = stop - start if transposed else width
    by_head = core.call(
        "fp8_per_head",
        kernel,
        grid=(heads,),
        scalars=[layer],
        inputs=[one_at_a_time(x_by_head), (value, value_spec), (layer_scales, scale_spec)],
        output=one_at_a_time(jax.ShapeDtypeStruct((heads, tokens, out_width), jnp.float32)),
        scratch=[pltpu.VMEM((stop - start, width), x.dtype)],
        temporary_bytes=4 * tokens * width,
        work=Work(
            hbm_bytes=size_in_bytes(x) + heads * (head_rows * width + 4 * tokens * out_width),
            matmul_flops=heads * matmul_flops(tokens, stop - start, width, x.dtype),
            expanded_weights=heads * (stop - start) * width,
        ),
    )
    return by_head.swapaxes(0, 1)


def _grouped(
    core: Core,
    name: str,
    x: jax.Array,
    matrices: Matrices,
    layer: Index,
    tile_experts: jax.Array,
    live_tiles: Index,
) -> jax.Array:
    """Tile i of the rows of `x` times the matrix of expert `tile_experts[i]`.

    Only the first `live_tiles` of the result are written. The grid is (cores, tiles of `x`, each
    core's tiles of weights): the cores take turns at every matrix's tiles.
    """
    value, scale = matrices
    num_layers, num_experts, out_width, in_width = value.shape
    x_rows = len(x) // len(tile_experts)
    # A layer with no indexer asks for layer NOWHERE, and drops the result. XLA clamps it too.
    layer = jnp.minimum(layer, num_layers - 1)
    block = (1, 1) if scale is None else block_of(value, scale)
    weight_rows = _weight_tile_rows(out_width, in_width, block[0])
    num_weight_tiles = out_width // weight_rows
    num_cores = math.gcd(core.info.num_cores, num_weight_tiles)

    def plain_kernel(_layer: Ref, _experts: Ref, _live: Ref, x: Ref, tile: Ref, out: Ref) -> None:
        out[...] = dot(x[...], tile[...], transposed=True)

    def fp8_kernel(
        _layer: Ref,
        _experts: Ref,
        _live: Ref,
        x: Ref,
        tile: Ref,
        scales: Ref,
        out: Ref,
        dequantized: Ref,
    ) -> None:
        weight_tile = pl.program_id(2) * num_cores + pl.program_id(0)
        _dequantize(tile, scales, weight_tile * weight_rows, block, block[0], dequantized)
        out[...] = dot(x[...], dequantized[...], transposed=True)

    def spec(
        shape: tuple[int | None, ...],
        index_of: Callable[[_GridPoint], tuple[Index, ...]],
        memory_space: pltpu.MemorySpace | None = None,
    ) -> pl.BlockSpec:
        def index_map(
            core_index: jax.Array,
            x_tile: jax.Array,
            turn: jax.Array,
            layer: Ref,
            experts: Ref,
            _live: Ref,
        ) -> tuple[Index, ...]:
            weight_tile = turn * num_cores + core_index
            return index_of(_GridPoint(x_tile, weight_tile, layer[0], experts[x_tile]))

        return pl.BlockSpec(shape, index_map, memory_space=memory_space)

    x_spec = spec((x_rows, in_width), lambda point: (point.x_tile, 0))
    value_spec = spec(
        (None, None, weight_rows, in_width),
        lambda point: (point.layer, point.expert, point.weight_tile, 0),
    )
    out_spec = spec((x_rows, weight_rows), lambda point: (point.x_tile, point.weight_tile))
    inputs: list[Operand] = [(x, x_spec), (value, value_spec)]
    scratch = []
    if scale is not None:
        layer_scales = scale[layer].reshape(num_experts, 1, -1)
        scale_shape = (None, *layer_scales.shape[1:])
        scale_spec = spec(scale_shape, lambda point: (point.expert, 0, 0), pltpu.SMEM)
        inputs.append((layer_scales, scale_spec))
        scratch.append(pltpu.VMEM((weight_rows, in_width), x.dtype))
    weights = out_width * in_width
    tile_bytes = x_rows * (in_width * x.dtype.itemsize + 4 * out_width)
    work_per_tile = Work(
        hbm_bytes=weights * value.dtype.itemsize + tile_bytes,
        matmul_flops=matmul_flops(x_rows, in_width, out_width, x.dtype),
        expanded_weights=0 if scale is None else weights,
    )
    return core.call(
        name,
        plain_kernel if scale is None else fp8_kernel,
        grid=(num_cores, live_tiles, num_weight_tiles // num_cores),
        scalars=[layer, tile_experts, live_tiles],
        inputs=inputs,
        output=(jax.ShapeDtypeStruct((len(x), out_width), jnp.float32), out_spec),
        scratch=scratch,
        temporary_bytes=4 * x_rows * weight_rows,
        work=Work(),
        work_per_scalar={2: work_per_tile},
    )


def _dequantize(
    tile: Ref, scales: Ref, first_row: Index, block: tuple[int, int], step: int, out: Ref
) -> None:
    """Writes `tile` times its scales to `out`, rounding as `numerics.dequantize` does.

    `scales` are those of a whole matrix, flattened, and `tile` starts at its row `first_row`. Each
    run of `step` rows must lie within one block.
    """
    block_rows, block_columns = block
    blocks_across = tile.shape[1] // block_columns

    @pl.loop(0, tile.shape[0] // step)
    def _(i: jax.Array) -> None:
        rows = pl.ds(pl.multiple_of(i * step, step), step)
        first_scale = (first_row + i * step) // block_rows * blocks_across
        for j in range(blocks_across):
            columns = pl.ds(j * block_columns, block_columns)
            values = tile[rows, columns].astype(jnp.float32) * scales[0, first_scale + j]
            out[rows, columns] = values.astype(out.dtype)


def _tile_rows(x: jax.Array, wanted: int) -> int:
    """How many rows of `x` go in a tile: `wanted`, rounded up, unless that is too many."""
    rows_that_fit = ROW_BYTES // (x.shape[1] * x.dtype.itemsize)
    most = max(rows_that_fit // ROW_STEP * ROW_STEP, ROW_STEP)
    return min(round_up(wanted, ROW_STEP), most, 512)


def _weight_tile_rows(out_width: int, in_width: int, block_rows: int) -> int:
    """The most rows that divide the matrix, are whole lanes and blocks, and fit in a tile.

    If there is no such number, the whole matrix is one tile.
    """
    unit = math.lcm(LANES, block_rows)
    most = min(max(WEIGHT_TILE // in_width, 2 * LANES), out_width)
    divisors = [rows for rows in range(unit, most + 1, unit) if out_width % rows == 0]
    return max(divisors, default=out_width)
