"""Inside a kernel, the two ways to multiply a tile of rows by tiles of weights.

Each has the scratch that it needs, `prepare`, and the work that it adds to the products' own.
`prepare` returns a function that gives one chunk of rows times one panel of every matrix.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.matrices import Index
from glm_jax.kernels.quantized import Quantized, Rows, quantize_blocks
from glm_jax.kernels.tpu.core import Ref, dot, iota
from glm_jax.kernels.work import MATMUL_ROWS, Work
from kvstore.packed_rows import FP8, LANES
from sharding.arithmetic import ceil_div

PANEL = 256  # Columns of a result that are computed at once: the width of the matrix unit.
# Blocks in each trip of the loop over a row. Within a trip, one block's scaling can overlap the
# next one's product. Unrolling all of them would only lengthen the lowering.
UNROLL = 8

type WeightRefs = tuple[
    Ref, Ref | None, Ref | None
]  # A tile, and its whole matrix's scales, flattened.
type PanelProducts = Callable[[pl.Slice, pl.Slice], list[jax.Array]]


@dataclass(frozen=True)
class TileShape:
    rows: int
    in_width: int
    out_width: int
    blocks: Sequence[tuple[int, int] | None]  # Of each matrix's scales, if it is FP8.

    @property
    def chunk(self) -> int:
        return min(self.rows, MATMUL_ROWS)

    @property
    def panel(self) -> int:
        block_rows = [block[0] for block in self.blocks if block]
        width = math.lcm(PANEL, *block_rows)
        return width if self.out_width % width == 0 else self.out_width


class ExpandedProduct:
    """In the compute dtype. An FP8 tile is first expanded to it, in VMEM."""

    def __init__(self, shape: TileShape, dtype: jnp.dtype) -> None:
        self._shape = shape
        self._dtype = dtype
        self._num_fp8 = sum(block is not None for block in shape.blocks)

    def scratch(self) -> list[pl.MemoryRef]:
        tile = pltpu.VMEM((self._shape.out_width, self._shape.in_width), self._dtype)
        return [tile] * self._num_fp8

    def work_per_tile(self, out_width: int) -> Work:
        return Work(expanded_weights=self._num_fp8 * out_width * self._shape.in_width)

    def work_per_chunk(self, out_width: int) -> Work:
        return Work()

    def prepare(
        self,
        x: Ref,
        weights: Sequence[WeightRefs],
        scratch: Sequence[Ref],
        first_row: jax.Array,
        live_chunks: jax.Array,
        is_new_x: jax.Array,
    ) -> PanelProducts:
        buffers = iter(scratch)
        tiles = []
        for (tile, scales, _), block in zip(weights, self._shape.blocks, strict=True):
            if block is None:
                tiles.append(tile)
            else:
                tiles.append(next(buffers))
                expand(tile, scales, first_row, block, block[0], tiles[-1])

        def products(rows: pl.Slice, columns: pl.Slice) -> list[jax.Array]:
            return [dot(x[rows, :], tile[columns, :], transposed=True) for tile in tiles]

        return products


class Fp8Product:
    """FP8 times FP8, a block at a time. Both scales are applied to the float32 result."""

    def __init__(self, shape: TileShape, x: Rows) -> None:
        (block,) = set(shape.blocks)
        assert block is not None
        self._shape = shape
        self._block_rows, self._block_columns = block
        self._num_blocks = shape.in_width // self._block_columns
        self._quantizes = not isinstance(x, Quantized)

    def scratch(self) -> list[pl.MemoryRef]:
        # A row's scale is kept in every lane, because moving it across lanes for each product
        # would take longer than the product.
        scales = pltpu.VMEM((self._num_blocks, self._shape.rows, LANES), jnp.float32)
        values = pltpu.VMEM((self._shape.rows, self._shape.in_width), FP8)
        return [scales, values] if self._quantizes else [scales]

    def work_per_tile(self, out_width: int) -> Work:
        return Work()

    def work_per_chunk(self, out_width: int) -> Work:
        shape = self._shape
        scaled_per_row = len(shape.blocks) * out_width * self._num_blocks
        return Work(vector_values=shape.chunk * (shape.in_width + scaled_per_row))

    def prepare(
        self,
        x: Ref,
        weights: Sequence[WeightRefs],
        scratch: Sequence[Ref],
        first_row: jax.Array,
        live_chunks: jax.Array,
        is_new_x: jax.Array,
    ) -> PanelProducts:
        shape = self._shape
        x_scales = scratch[0]
        x_values = scratch[1] if self._quantizes else x.values

        @pl.when(is_new_x)
        def _() -> None:
            @for_slices(shape.rows, shape.chunk, live_chunks)
            def _(rows: pl.Slice) -> None:
                def load_block(block: jax.Array, _: None) -> None:
                    if self._quantizes:
                        inputs = self._inputs_of(block)
                        x_values[rows, inputs], scales = quantize_blocks(x[rows, inputs])
                    else:
                        scales = _column(x.scales[rows, :], block)
                    x_scales[block, rows, :] = jnp.broadcast_to(scales, (shape.chunk, LANES))

                _fold_blocks(self._num_blocks, load_block, None)

        def products(rows: pl.Slice, columns: pl.Slice) -> list[jax.Array]:
            def add_block(block: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
                inputs = self._inputs_of(block)
                values = x_values[rows, inputs]
                row_scales = _widen(x_scales[block, rows, :], shape.panel)
                new_totals = []
                for total, (tile, scales, _) in zip(totals, weights, strict=True):
                    product = dot(values, tile[columns, inputs], transposed=True)
                    column_scales = self._column_scales(scales, first_row + columns.start, block)
                    new_totals.append(total + product * row_scales * column_scales)
                return new_totals

            zeros = jnp.zeros((shape.chunk, shape.panel), jnp.float32)
            return _fold_blocks(self._num_blocks, add_block, [zeros] * len(weights))

        return products

    def _inputs_of(self, block: jax.Array) -> pl.Slice:
        return _slice_at(block, self._block_columns, self._shape.in_width)

    def _column_scales(self, scales: Ref, first_row: jax.Array, block: jax.Array) -> jax.Array:
        """[1, panel]: the scales of one block of the matrix's rows from `first_row` on."""
        first_scale = lax.div(first_row, self._block_rows) * self._num_blocks + block
        columns = iota((1, self._shape.panel), 1)
        result = jnp.full(columns.shape, scales[0, first_scale])
        for i in range(1, self._shape.panel // self._block_rows):
            scale = scales[0, first_scale + i * self._num_blocks]
            result = jnp.where(columns >= i * self._block_rows, scale, result)
        return result


def expand(
    tile: Ref, scales: Ref, first_row: Index, block: tuple[int, int], step: int, out: Ref
) -> None:
    """Writes `tile` times its scales to `out`, rounding as `numerics.dequantize` does.

    `scales` are those of a whole matrix, flattened, and `tile` starts at its row `first_row`. Each
    run of `step` rows must lie within one block.
    """
    block_rows, block_columns = block
    num_rows, width = tile.shape
    blocks_across = width // block_columns

    @for_slices(num_rows, step)
    def _(rows: pl.Slice) -> None:
        first_scale = (first_row + rows.start) // block_rows * blocks_across

        def expand_block(i: jax.Array, _: None) -> None:
            columns = _slice_at(i, block_columns, width)
            values = tile[rows, columns].astype(jnp.float32) * scales[0, first_scale + i]
            out[rows, columns] = values.astype(out.dtype)

        _fold_blocks(blocks_across, expand_block, None)


def for_slices(
    length: int, size: int, count: jax.Array | None = None
) -> Callable[[Callable[[pl.Slice], None]], None]:
    """Runs the decorated function on the first `count` slices of an axis, or on all of them.

    There is always at least one.
    """

    def run(body: Callable[[pl.Slice], None]) -> None:
        if size == length:
            body(pl.Slice(0, size))
            return

        @pl.loop(0, length // size if count is None else count)
        def _(i: jax.Array) -> None:
            body(_slice_at(i, size, length))

    return run


def _fold_blocks[T](num_blocks: int, step: Callable[[jax.Array, T], T], initial: T) -> T:
    """`lax.fori_loop`, partly unrolled."""
    unroll = math.gcd(num_blocks, UNROLL)

    def one_trip(trip: jax.Array, carry: T) -> T:
        def one_block(i: jax.Array, carry: T) -> T:
            return step(trip * unroll + i, carry)

        return lax.fori_loop(0, unroll, one_block, carry, unroll=True)

    return lax.fori_loop(0, num_blocks // unroll, one_trip, initial)


def _slice_at(i: jax.Array, size: int, length: int) -> pl.Slice:
    """Slice i of an axis. Mosaic must know its alignment, so an only slice has a static start."""
    return pl.Slice(0 if size == length else pl.multiple_of(i * size, size), size)


def _column(matrix: jax.Array, i: jax.Array) -> jax.Array:
    """`matrix[:, i : i + 1]`, for which Mosaic has no slice."""
    return jnp.sum(jnp.where(iota(matrix.shape, 1) == i, matrix, 0), 1, keepdims=True)


def _widen(columns: jax.Array, width: int) -> jax.Array:
    """[rows, LANES] whose columns are all equal -> [rows, width]."""
    return jnp.concatenate([columns] * ceil_div(width, LANES), 1)[:, :width]
