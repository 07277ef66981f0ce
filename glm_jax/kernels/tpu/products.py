"""Inside a kernel, the two ways to multiply a tile of rows by tiles of weights.

Each has the scratch that it needs, `prepare`, and the work that it adds to the products' own.
`prepare` returns a function that gives one chunk of rows times one panel of every matrix. Its
`weights` hold references to tiles, as `Expansion.expand` takes them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.matrices import Matrices
from glm_jax.kernels.quantized import Quantized, Rows, quantize_blocks
from glm_jax.kernels.tpu.core import PANEL, Ref, dot, iota
from glm_jax.kernels.tpu.expansion import Expansion, Piecewise, num_pieces
from glm_jax.kernels.tpu.loops import fold_blocks, for_slices, slice_at
from glm_jax.kernels.work import MATMUL_ROWS, Work
from kvstore.packed_rows import FP8, LANES
from sharding.arithmetic import ceil_div

type PanelProduct = Callable[[pl.Slice, pl.Slice], jax.Array]
type PanelProducts = Callable[[pl.Slice, pl.Slice], list[jax.Array]]


@dataclass(frozen=True)
class TileShape:
    rows: int
    in_width: int
    out_width: int
    blocks: Sequence[tuple[int, int] | None]  # Of each matrix's scales, if it is FP8 by block.

    @property
    def chunk(self) -> int:
        return min(self.rows, MATMUL_ROWS)

    @property
    def panel(self) -> int:
        block_rows = [block[0] for block in self.blocks if block]
        width = math.lcm(PANEL, *block_rows)
        return width if self.out_width % width == 0 else self.out_width


class ExpandedProduct:
    """In the compute dtype, to which packed weights are expanded.

    A tile that several chunks of rows may use is expanded once, into VMEM. With only one chunk, a
    format that allows it is streamed: expanded on its way to the matrix unit.
    """

    def __init__(
        self, shape: TileShape, dtype: jnp.dtype, expansions: Sequence[Expansion | None]
    ) -> None:
        self._shape = shape
        self._dtype = dtype
        self._expansions = expansions
        packed = [expansion for expansion in expansions if expansion]
        self._streamed = [expansion for expansion in packed if self._is_streamed(expansion)]
        self._stored = [expansion for expansion in packed if not self._is_streamed(expansion)]

    def _is_streamed(self, expansion: Expansion) -> TypeGuard[Piecewise]:
        return isinstance(expansion, Piecewise) and self._shape.rows == self._shape.chunk

    def scratch(self) -> list[pl.MemoryRef]:
        shape = self._shape
        return [each.scratch(shape.out_width, shape.in_width, self._dtype) for each in self._stored]

    def work_per_tile(self, out_width: int) -> Work:
        cost = sum(expansion.cost for expansion in self._stored)
        return Work(expanded_weights=cost * out_width * self._shape.in_width)

    def work_per_chunk(self, out_width: int) -> Work:
        shape = self._shape
        sums = shape.chunk * num_pieces(shape.in_width)
        per_column = sum(expansion.cost * shape.in_width + sums for expansion in self._streamed)
        return Work(vector_values=per_column * out_width)

    def prepare(
        self,
        x: Ref,
        weights: Sequence[Matrices],
        scratch: Sequence[Ref],
        first_row: jax.Array,
        live_chunks: jax.Array,
        is_new_x: jax.Array,
    ) -> PanelProducts:
        buffers = iter(scratch)

        def product_with(tile: Matrices, expansion: Expansion | None) -> PanelProduct:
            if expansion is None:
                return functools.partial(_panel_product, x, tile.values, False)
            if self._is_streamed(expansion):
                return functools.partial(expansion.multiply, x, tile)
            buffer = next(buffers)
            expansion.expand(tile, first_row, buffer)
            return functools.partial(_panel_product, x, buffer, expansion.is_transposed)

        products = list(map(product_with, weights, self._expansions))
        return lambda rows, columns: [product(rows, columns) for product in products]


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
        weights: Sequence[Matrices],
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

                fold_blocks(self._num_blocks, load_block, None)

        def products(rows: pl.Slice, columns: pl.Slice) -> list[jax.Array]:
            def add_block(block: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
                inputs = self._inputs_of(block)
                values = x_values[rows, inputs]
                row_scales = _widen(x_scales[block, rows, :], shape.panel)
                new_totals = []
                for total, tile in zip(totals, weights, strict=True):
                    product = dot(values, tile.values[columns, inputs], transposed=True)
                    first_column = first_row + columns.start
                    column_scales = self._column_scales(tile.block_scales, first_column, block)
                    new_totals.append(total + product * row_scales * column_scales)
                return new_totals

            zeros = jnp.zeros((shape.chunk, shape.panel), jnp.float32)
            return fold_blocks(self._num_blocks, add_block, [zeros] * len(weights))

        return products

    def _inputs_of(self, block: jax.Array) -> pl.Slice:
        return slice_at(block, self._block_columns, self._shape.in_width)

    def _column_scales(self, scales: Ref, first_row: jax.Array, block: jax.Array) -> jax.Array:
        """[1, panel]: the scales of one block of the matrix's rows from `first_row` on."""
        first_scale = lax.div(first_row, self._block_rows) * self._num_blocks + block
        columns = iota((1, self._shape.panel), 1)
        result = jnp.full(columns.shape, scales[0, first_scale])
        for i in range(1, self._shape.panel // self._block_rows):
            scale = scales[0, first_scale + i * self._num_blocks]
            result = jnp.where(columns >= i * self._block_rows, scale, result)
        return result


def _panel_product(
    x: Ref, tile: Ref, is_transposed: bool, rows: pl.Slice, columns: pl.Slice
) -> jax.Array:
    inputs = x[rows, :]
    return dot(inputs, tile[:, columns] if is_transposed else tile[columns, :], not is_transposed)


def _column(matrix: jax.Array, i: jax.Array) -> jax.Array:
    """`matrix[:, i : i + 1]`, for which Mosaic has no slice."""
    return jnp.sum(jnp.where(iota(matrix.shape, 1) == i, matrix, 0), 1, keepdims=True)


def _widen(columns: jax.Array, width: int) -> jax.Array:
    """[rows, LANES] whose columns are all equal -> [rows, width]."""
    return jnp.concatenate([columns] * ceil_div(width, LANES), 1)[:, :width]
