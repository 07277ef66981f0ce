"""Inside a kernel, a tile of packed weights becomes one of the compute dtype.

Row scales are no part of that. They multiply the products, or the inputs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.tpu import nvfp4
from glm_jax.kernels.tpu.core import PANEL, Core, Ref, dot
from glm_jax.kernels.tpu.loops import fold_blocks, for_slices, slice_at
from glm_jax.quantization import NVFP4_GROUP
from kvstore.packed_rows import SUBLANES

# The columns that are expanded at once. NVFP4's scales for them are a whole tile of memory.
PIECE = NVFP4_GROUP * 4 * SUBLANES


class Expansion(ABC):
    is_transposed: ClassVar[bool] = False  # Whether tiles are [in, out], packed and expanded.

    @abstractmethod
    def expand(self, tile: Matrices, first_row: Index, out: Ref) -> None:
        """`tile` holds references, and starts at row `first_row` of its matrix."""

    def scratch(self, out_width: int, in_width: int, dtype: jnp.dtype) -> pl.MemoryRef:
        shape = (in_width, out_width) if self.is_transposed else (out_width, in_width)
        return pltpu.VMEM(shape, dtype)

    @property
    def cost(self) -> float:
        """The vector unit's time for a weight, relative to that for one of FP8 by block."""
        return 1


@dataclass(frozen=True)
class Fp8ByBlock(Expansion):
    """A tile's `block_scales` are those of its whole matrix, flattened, in SMEM."""

    block: tuple[int, int]

    def expand(self, tile: Matrices, first_row: Index, out: Ref) -> None:
        """The tile is whole blocks, or lies within one. It rounds as `numerics.dequantize` does."""
        block_rows, block_columns = self.block
        num_rows, width = out.shape
        blocks_across = width // block_columns
        scales = tile.block_scales

        @for_slices(num_rows, min(block_rows, num_rows))
        def _(rows: pl.Slice) -> None:
            first_scale = (first_row + rows.start) // block_rows * blocks_across

            def expand_block(i: jax.Array, _: None) -> None:
                columns = slice_at(i, block_columns, width)
                values = tile.values[rows, columns].astype(jnp.float32) * scales[0, first_scale + i]
                out[rows, columns] = values.astype(out.dtype)

            fold_blocks(blocks_across, expand_block, None)


class Piece(NamedTuple):
    """Some of a matrix's columns."""

    number: jax.Array
    in_width: int

    def columns(self, packing: int = 1) -> pl.Slice:
        """In an array that has one entry for `packing` columns."""
        size = _step(self.in_width, PIECE)
        return slice_at(self.number, size // packing, self.in_width // packing)


class Piecewise(Expansion):
    """It can expand a panel of the matrix's rows in registers, a piece at a time."""

    @abstractmethod
    def load(self, tile: Matrices, panel: pl.Slice, piece: Piece, dtype: jnp.dtype) -> jax.Array:
        """The weights there, without their rows' scales."""

    def expand(self, tile: Matrices, first_row: Index, out: Ref) -> None:
        num_rows = out.shape[1 if self.is_transposed else 0]

        @for_slices(num_rows, _step(num_rows, PANEL))
        def _(panel: pl.Slice) -> None:
            self.expand_panel(tile, panel, out, panel)

    def expand_panel(self, tile: Matrices, panel: pl.Slice, out: Ref, out_panel: pl.Slice) -> None:
        in_width = out.shape[0 if self.is_transposed else 1]

        @pl.loop(0, num_pieces(in_width))
        def _(i: jax.Array) -> None:
            piece = Piece(i, in_width)
            columns = piece.columns()
            place = (columns, out_panel) if self.is_transposed else (out_panel, columns)
            out[place] = self.load(tile, panel, piece, out.dtype)

    def multiply(self, x: Ref, tile: Matrices, rows: pl.Slice, panel: pl.Slice) -> jax.Array:
        """With no copy in VMEM. One piece's product can overlap the next one's expansion."""
        in_width = x.shape[1]

        def add_piece(i: jax.Array, total: jax.Array) -> jax.Array:
            piece = Piece(i, in_width)
            weights = self.load(tile, panel, piece, x.dtype)
            return total + dot(x[rows, piece.columns()], weights, not self.is_transposed)

        zeros = jnp.zeros((rows.size, panel.size), jnp.float32)
        return fold_blocks(num_pieces(in_width), add_piece, zeros)


class Fp8ByRow(Piecewise):
    def load(self, tile: Matrices, panel: pl.Slice, piece: Piece, dtype: jnp.dtype) -> jax.Array:
        return tile.values[panel, piece.columns()].astype(dtype)


@dataclass(frozen=True)
class Nvfp4(Piecewise):
    is_transposed: ClassVar[bool] = True

    has_float4: bool

    def load(self, tile: Matrices, panel: pl.Slice, piece: Piece, dtype: jnp.dtype) -> jax.Array:
        codes = tile.values[piece.columns(packing=2), panel]
        scales = tile.block_scales[piece.columns(packing=NVFP4_GROUP), panel]
        return nvfp4.decode(codes, scales, self.has_float4).astype(dtype)

    @property
    def cost(self) -> float:
        """A register of bfloat16 takes 5 vector operations, as in FP8, or 16 without float4."""
        return 1 if self.has_float4 else 16 / 5


def expansion_of(core: Core, matrices: Matrices) -> Expansion | None:
    """None if they are plain."""
    if matrices.is_nvfp4:
        return Nvfp4(nvfp4.converts_float4(core.info))
    if matrices.block:
        return Fp8ByBlock(matrices.block)
    return None if matrices.is_plain else Fp8ByRow()


def num_pieces(in_width: int) -> int:
    return in_width // _step(in_width, PIECE)


def _step(length: int, wanted: int) -> int:
    """Mosaic must know that every slice starts on a tile, so an odd length is taken at once."""
    return length if length % wanted else wanted
