"""The grouped product: each tile of rows times one expert's matrix, read in place from its stack.

The grid is (cores, tiles of rows, each core's tiles of weights), so the cores take turns at every
matrix's tiles. One of the classes in `products` multiplies a tile of each.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.quantized import Rows, compute_dtype, shape_of
from glm_jax.kernels.tpu.core import PANEL, Core, Operand, Ref
from glm_jax.kernels.tpu.expansion import expansion_of
from glm_jax.kernels.tpu.loops import for_slices
from glm_jax.kernels.tpu.products import ExpandedProduct, Fp8Product, TileShape
from glm_jax.kernels.work import MATMUL_ROWS, Work, matmul_flops, size_in_bytes
from kvstore.packed_rows import LANES, SUBLANES
from sharding.arithmetic import round_up

# Bytes of activations in a tile: enough rows that their product hides the reading of the weights.
ROW_BYTES = 8 << 20
MOST_ROWS = 512
WEIGHT_TILE = 2 << 20  # Values in a tile of weights: enough to hide the fixed cost of a step.


class Groups(NamedTuple):
    """What each tile of rows holds."""

    experts: jax.Array  # [tiles]
    chunks: jax.Array  # [tiles]: how many of its chunks of `MATMUL_ROWS` rows have a live one
    live_tiles: Index  # They come first, and the others have no chunks.


class _GridPoint(NamedTuple):
    x_tile: jax.Array
    weight_tile: jax.Array
    layer: jax.Array
    expert: jax.Array


def tile_rows(x: Rows, wanted: int, widest: int) -> int:
    """How many rows of `x` go in a tile: `wanted`, rounded up, unless that is too many.

    `widest` is the longest row among the products that will use the tiles.
    """
    if wanted <= MATMUL_ROWS:
        values, *_ = jax.tree.leaves(x)
        return round_up(wanted, SUBLANES * 4 // values.itemsize)  # Whole tiles of memory.
    chunks_that_fit = ROW_BYTES // (MATMUL_ROWS * widest * compute_dtype(x).itemsize)
    most = min(max(chunks_that_fit, 1) * MATMUL_ROWS, MOST_ROWS)
    return min(round_up(wanted, MATMUL_ROWS), most)


@functools.partial(jax.jit, static_argnames=("core", "name", "in_fp8", "out_dtype"))
def multiply(
    core: Core,
    name: str,
    x: Rows,
    matrices: Sequence[Matrices],
    layer: Index,
    groups: Groups,
    *,
    in_fp8: bool,
    out_dtype: jnp.dtype,
    gates: jax.Array | None = None,
) -> jax.Array:
    """Tile i of `x` times the matrix of expert `groups.experts[i]`, times `gates` [rows, 1].

    Two `matrices` are an MLP's gate and up, and give the SwiGLU of their products. Only the live
    chunks of the result are written. With `in_fp8`, `x` is quantized unless it already is.
    """
    *_, out_width, in_width = matrices[0].shape
    num_rows, _ = shape_of(x)
    blocks = [matrix.block for matrix in matrices]
    shape = TileShape(
        rows=num_rows // len(groups.experts),
        in_width=in_width,
        out_width=_weight_tile_rows(out_width, in_width, blocks),
        blocks=blocks,
    )
    product: Fp8Product | ExpandedProduct
    if in_fp8:
        product = Fp8Product(shape, x)
    else:
        expansions = [expansion_of(core, matrix) for matrix in matrices]
        product = ExpandedProduct(shape, compute_dtype(x), expansions)
    num_weight_tiles = out_width // shape.out_width
    num_cores = math.gcd(core.info.num_cores, num_weight_tiles)

    def spec(
        block_shape: tuple[int | None, ...],
        index_of: Callable[[_GridPoint], tuple[Index, ...]],
        memory_space: pltpu.MemorySpace | None = None,
    ) -> pl.BlockSpec:
        def index_map(
            core_index: jax.Array, x_tile: jax.Array, turn: jax.Array, *scalars: Ref
        ) -> tuple[Index, ...]:
            layer, experts, *_ = scalars
            weight_tile = turn * num_cores + core_index
            return index_of(_GridPoint(x_tile, weight_tile, layer[0], experts[x_tile]))

        return pl.BlockSpec(block_shape, index_map, memory_space=memory_space)

    def rows_operand(rows: jax.Array) -> Operand:
        return rows, spec((shape.rows, rows.shape[1]), lambda point: (point.x_tile, 0))

    def weights_operand(stack: jax.Array, is_transposed: bool) -> Operand:
        num_layers, *_, rows, columns = stack.shape
        tile = (rows, shape.out_width) if is_transposed else (shape.out_width, columns)

        def index_of(point: _GridPoint) -> tuple[Index, ...]:
            # A layer with no indexer asks for layer NOWHERE, and drops the result.
            clamped_layer = jnp.minimum(point.layer, num_layers - 1)
            place = (0, point.weight_tile) if is_transposed else (point.weight_tile, 0)
            return clamped_layer, point.expert, *place

        return stack.reshape(num_layers, -1, rows, columns), spec((None, None, *tile), index_of)

    def block_scales_operand(stack: jax.Array) -> Operand:
        flat_scales = stack[layer].reshape(-1, 1, math.prod(stack.shape[-2:]))
        block_shape = (None, *flat_scales.shape[1:])
        return flat_scales, spec(block_shape, lambda point: (point.expert, 0, 0), pltpu.SMEM)

    def matrix_operands(matrix: Matrices) -> list[Operand]:
        values, *scales = jax.tree.leaves(matrix)
        operands = [weights_operand(values, matrix.is_nvfp4)]
        if matrix.is_block_fp8:
            return [*operands, block_scales_operand(matrix.block_scales)]
        return operands + [weights_operand(array, is_transposed=True) for array in scales]

    row_arrays = jax.tree.leaves((x, gates))
    inputs = [rows_operand(array) for array in row_arrays]
    for matrix in matrices:
        inputs += matrix_operands(matrix)
    input_structure = jax.tree.structure((x, gates, matrices))

    def kernel(_layer: Ref, _experts: Ref, chunks: Ref, _live_tiles: Ref, *refs: Ref) -> None:
        x, gates, weights = jax.tree.unflatten(input_structure, refs[: len(inputs)])
        out, *scratch = refs[len(inputs) :]
        turn = pl.program_id(2)
        first_row = (turn * num_cores + pl.program_id(0)) * shape.out_width
        live_chunks = chunks[pl.program_id(1)]
        prepared = product.prepare(x, weights, scratch, first_row, live_chunks, turn == 0)

        @for_slices(shape.rows, shape.chunk, live_chunks)
        def _(rows: pl.Slice) -> None:
            @for_slices(shape.out_width, shape.panel)
            def _(columns: pl.Slice) -> None:
                products = [
                    each if tile.row_scales is None else each * tile.row_scales[:, columns]
                    for each, tile in zip(prepared(rows, columns), weights, strict=True)
                ]
                result = _swiglu(*products) if len(products) == 2 else products[0]
                if gates is not None:
                    result *= gates[rows, :]
                out[rows, columns] = result.astype(out.dtype)

    output = jax.ShapeDtypeStruct((num_rows, out_width), out_dtype)
    out_spec = spec((shape.rows, shape.out_width), lambda point: (point.x_tile, point.weight_tile))
    weight_bytes = sum(map(_bytes_of_one, matrices))
    tile_work = Work(
        hbm_bytes=weight_bytes + size_in_bytes(*row_arrays, output) / len(groups.experts)
    )
    # FP8 counts as bfloat16: it is twice as fast, but a block fills half of the unit's depth.
    chunk_flops = matmul_flops(shape.chunk, in_width, out_width, compute_dtype(x))
    chunk_work = Work(
        matmul_flops=len(matrices) * chunk_flops, vector_values=shape.chunk * out_width
    )
    return core.call(
        name,
        kernel,
        grid=(num_cores, groups.live_tiles, num_weight_tiles // num_cores),
        scalars=[layer, groups.experts, groups.chunks, groups.live_tiles],
        inputs=inputs,
        output=(output, out_spec),
        scratch=product.scratch(),
        temporary_bytes=shape.chunk * (in_width * compute_dtype(x).itemsize + 16 * shape.panel),
        work=Work(),
        work_per_scalar={
            2: chunk_work + product.work_per_chunk(out_width),
            3: tile_work + product.work_per_tile(out_width),
        },
    )


def _bytes_of_one(matrices: Matrices) -> int:
    return matrices.nbytes // math.prod(matrices.shape[:-2])


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """`numerics.swiglu` without `logistic`, which the Mosaic that checks our layouts lacks."""
    return gate / (1 + jnp.exp(-gate)) * up


def _weight_tile_rows(
    out_width: int, in_width: int, blocks: Sequence[tuple[int, int] | None]
) -> int:
    """The most rows that divide the matrix, are whole blocks, and fit in a tile.

    They are whole panels if they can be, or else whole lanes, or else the whole matrix.
    """
    block_rows = [block[0] for block in blocks if block]
    most = min(max(WEIGHT_TILE // in_width, PANEL), out_width)
    for width in (PANEL, LANES):
        unit = math.lcm(width, *block_rows)
        divisors = [rows for rows in range(unit, most + 1, unit) if out_width % rows == 0]
        if divisors:
            return max(divisors)
    return out_width
