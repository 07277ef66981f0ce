"""Products with weights that are read where they lie in their stack. FP8 is expanded a tile at a time, in VMEM."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.experts import Routes, Tiles, add_pairs
from glm_jax.kernels.linear import Index, Matrices
from glm_jax.kernels.numerics import block_of
from glm_jax.kernels.tpu.core import Core, Operand, dot, one_at_a_time, pad_to, round_up
from kvstore.packed_rows import LANES

ROW_STEP = 16  # A whole tile of bfloat16.
ROW_BYTES = (
    6 << 20
)  # Of activations in a tile: enough rows that reading the weights is hidden behind their product.
WEIGHT_TILE = 2 << 20  # Values in a tile of weights: enough to hide the fixed cost of a step.


def experts(
    core: Core, x: jax.Array, routes: Routes, matrices: Sequence[Matrices], layer: Index, load: int
) -> jax.Array:
    """`experts.tiled`, with as many tiles in a call as there are experts. Even routing takes one round."""
    count = len(routes.bounds) - 1
    tiles = Tiles.cut(routes, _tile_rows(x, min(load + load // 4 + 1, len(x))))

    def one_round(i: jax.Array, total: jax.Array) -> jax.Array:
        owners, pairs, real = jax.vmap(tiles.at)(i * count + jnp.arange(count))
        live = jnp.minimum(tiles.total - i * count, count)

        def multiply(rows: jax.Array, matrix: Matrices) -> jax.Array:
            return _grouped(core, "experts", rows, matrix, layer, owners, live)

        return add_pairs(total, x, routes, pairs.ravel(), real.ravel(), multiply, matrices)

    return lax.fori_loop(0, -(-tiles.total // count), one_round, jnp.zeros(x.shape, jnp.float32))


def project(core: Core, x: jax.Array, matrices: Matrices, layer: Index) -> jax.Array:
    """`linear.project`."""
    tiles = -(-len(x) // _tile_rows(x, len(x)))
    rows = pad_to(x, 0, tiles * ROW_STEP)
    one_expert = jax.tree.map(lambda array: array[:, None], matrices)
    return _grouped(
        core, "fp8_matmul", rows, one_expert, layer, jnp.zeros(tiles, jnp.int32), tiles
    )[: len(x)]


def per_head(
    core: Core, x: jax.Array, matrices: Matrices, layer: Index, rows: slice, transposed: bool
) -> jax.Array:
    """Each head of `x` [tokens, heads, width] times those `rows` of its own share of an FP8 matrix."""
    (value, scale) = matrices
    (tokens, heads, _) = x.shape
    assert scale is not None
    height = value.shape[1] // heads
    width = value.shape[2]
    (start, stop, _) = rows.indices(height)
    block = block_of(value, scale)
    step = math.gcd(block[0], height, start, stop)  # Blocks straddle heads.

    def kernel(_: Any, x: Any, tile: Any, scales: Any, out: Any, expanded: Any) -> None:
        _expand(
            tile.at[start:stop], scales, pl.program_id(0) * height + start, block, step, expanded
        )
        out[...] = dot(x[...], expanded[...], transposed)

    inputs: list[Operand] = [
        one_at_a_time(x.swapaxes(0, 1)),
        (value, pl.BlockSpec((None, height, width), lambda head, layer: (layer[0], head, 0))),
        (
            scale[layer].reshape(1, -1),
            pl.BlockSpec((1, scale[0].size), lambda *_: (0, 0), memory_space=pltpu.SMEM),
        ),
    ]
    output = one_at_a_time(
        jax.ShapeDtypeStruct((heads, tokens, stop - start if transposed else width), jnp.float32)
    )
    scratch = [pltpu.VMEM((stop - start, width), x.dtype)]
    by_head = core.call(
        "fp8_per_head", kernel, (heads,), [layer], inputs, output, scratch, 4 * tokens * width
    )
    return by_head.swapaxes(0, 1)


def _grouped(
    core: Core,
    name: str,
    x: jax.Array,
    matrices: Matrices,
    layer: Index,
    owners: jax.Array,
    live: Index,
) -> jax.Array:
    """Tile i of `x` times the matrix of expert `owners[i]`. Only the first `live` tiles of the result are written."""
    (value, scale) = matrices
    rows = len(x) // len(owners)
    layers, count, out, width = value.shape
    # As XLA does. A layer with no indexer asks for NOWHERE, and drops the result.
    layer = jnp.minimum(layer, layers - 1)
    block = (1, 1) if scale is None else block_of(value, scale)
    unit = math.lcm(LANES, block[0])
    fitting = [
        n
        for n in range(unit, out + 1, unit)
        if out % n == 0 and n <= max(WEIGHT_TILE // width, 2 * LANES)
    ]
    height = max(fitting, default=out)
    cores = math.gcd(core.info.num_cores, out // height)  # Each takes its share of every matrix.

    def plain(_layer: Any, _owners: Any, x: Any, tile: Any, out: Any) -> None:
        out[...] = dot(x[...], tile[...], transposed=True)

    def scaled(
        _layer: Any, _owners: Any, x: Any, tile: Any, scales: Any, out: Any, expanded: Any
    ) -> None:
        _expand(
            tile,
            scales,
            (pl.program_id(2) * cores + pl.program_id(0)) * height,
            block,
            block[0],
            expanded,
        )
        out[...] = dot(x[...], expanded[...], transposed=True)

    def spec(shape: tuple[int | None, ...], at: Callable[..., Any], **options: Any) -> pl.BlockSpec:
        """`at` takes the tile of `x`, the tile of weights, the layer and the expert."""
        return pl.BlockSpec(
            shape,
            lambda c, i, j, layer, owners: at(i, j * cores + c, layer[0], owners[i]),
            **options,
        )

    inputs: list[Operand] = [
        (x, spec((rows, width), lambda i, *_: (i, 0))),
        (
            value,
            spec((None, None, height, width), lambda _, j, layer, expert: (layer, expert, j, 0)),
        ),
    ]
    if scale is not None:
        flat = scale[layer].reshape(count, 1, -1)
        inputs.append(
            (
                flat,
                spec((None, *flat.shape[1:]), lambda *at: (at[-1], 0, 0), memory_space=pltpu.SMEM),
            )
        )
    output = (
        jax.ShapeDtypeStruct((len(x), out), jnp.float32),
        spec((rows, height), lambda i, j, *_: (i, j)),
    )
    body, scratch = (
        (plain, []) if scale is None else (scaled, [pltpu.VMEM((height, width), x.dtype)])
    )
    grid = cores, live, out // height // cores
    return core.call(name, body, grid, [layer, owners], inputs, output, scratch, 4 * rows * height)


def _expand(
    tile: Any, scales: Any, first_row: Any, block: tuple[int, int], step: int, expanded: Any
) -> None:
    """Rounds as `numerics.dequantize` does. `tile` starts at `first_row` of the matrix whose `scales` these are."""
    across = tile.shape[1] // block[1]

    @pl.loop(0, tile.shape[0] // step)
    def _(i: jax.Array) -> None:
        rows = pl.ds(pl.multiple_of(i * step, step), step)
        first = (first_row + i * step) // block[0] * across
        for j in range(across):
            columns = pl.ds(j * block[1], block[1])
            values = tile[rows, columns].astype(jnp.float32) * scales[0, first + j]
            expanded[rows, columns] = values.astype(expanded.dtype)


def _tile_rows(x: jax.Array, wanted: int) -> int:
    most = ROW_BYTES // (x.shape[1] * x.dtype.itemsize) // ROW_STEP * ROW_STEP
    return min(round_up(wanted, ROW_STEP), max(most, ROW_STEP), 512)
