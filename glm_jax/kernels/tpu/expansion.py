"""Inside a kernel, a tile of packed weights becomes one of the compute dtype, in VMEM.

Row scales are no part of that. They multiply the products, or the inputs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.tpu import nvfp4
from glm_jax.kernels.tpu.core import PANEL, Core, Ref
from glm_jax.kernels.tpu.loops import fold_blocks, for_slices, slice_at
from glm_jax.kernels.work import Work
from glm_jax.quantization import NVFP4_GROUP
from kvstore.packed_rows import SUBLANES

BYTE_ROWS = 4 * SUBLANES  # Of a tile of memory whose values take a byte each.


class Expansion(ABC):
    is_transposed: ClassVar[bool] = False  # Whether tiles are [in, out], packed and expanded.

    @abstractmethod
    def expand(self, tile: Matrices, first_row: Index, out: Ref) -> None:
        """`tile` holds references, and starts at row `first_row` of its matrix."""

    def scratch(self, out_width: int, in_width: int, dtype: jnp.dtype) -> pl.MemoryRef:
        shape = (in_width, out_width) if self.is_transposed else (out_width, in_width)
        return pltpu.VMEM(shape, dtype)

    def work(self, num_weights: int) -> Work:
        return Work(expanded_weights=num_weights)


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


@dataclass(frozen=True)
class Fp8ByRow(Expansion):
    def expand(self, tile: Matrices, first_row: Index, out: Ref) -> None:
        num_rows = out.shape[0]

        @for_slices(num_rows, _step(num_rows, BYTE_ROWS))
        def _(rows: pl.Slice) -> None:
            out[rows, :] = tile.values[rows, :].astype(out.dtype)


@dataclass(frozen=True)
class Nvfp4(Expansion):
    is_transposed: ClassVar[bool] = True

    has_float4: bool

    def expand(self, tile: Matrices, first_row: Index, out: Ref) -> None:
        out_width = out.shape[1]

        @for_slices(out_width, _step(out_width, PANEL))
        def _(lanes: pl.Slice) -> None:
            self.expand_lanes(tile, lanes, out, lanes)

    def expand_lanes(self, tile: Matrices, lanes: pl.Slice, out: Ref, out_lanes: pl.Slice) -> None:
        """Some of the matrix's rows, which here lie across the lanes."""
        in_width = out.shape[0]
        num_groups = in_width // NVFP4_GROUP
        step = _step(num_groups, BYTE_ROWS)

        @pl.loop(0, num_groups // step)
        def _(i: jax.Array) -> None:
            def rows(rows_per_group: int) -> pl.Slice:
                return slice_at(i, step * rows_per_group, num_groups * rows_per_group)

            codes = tile.values[rows(NVFP4_GROUP // 2), lanes]
            values = nvfp4.decode(codes, tile.block_scales[rows(1), lanes], self.has_float4)
            out[rows(NVFP4_GROUP), out_lanes] = values.astype(out.dtype)

    def work(self, num_weights: int) -> Work:
        """A register of bfloat16 takes 5 vector operations, as in FP8, or 16 without float4."""
        return super().work(num_weights) * (1 if self.has_float4 else 16 / 5)


def expansion_of(core: Core, matrices: Matrices) -> Expansion | None:
    """None if they are plain."""
    if matrices.is_nvfp4:
        return Nvfp4(nvfp4.converts_float4(core.info))
    if matrices.block:
        return Fp8ByBlock(matrices.block)
    return None if matrices.is_plain else Fp8ByRow()


def _step(length: int, wanted: int) -> int:
    """Mosaic must know that every slice starts on a tile, so an odd length is taken at once."""
    return length if length % wanted else wanted
