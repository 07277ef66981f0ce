"""One layer's or one expert's tensor in a checkpoint, and any part of it in a device's format."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from glm_jax.checkpoint.tensor import StoredTensor, check_finite
from glm_jax.kernels.matrices import Matrices
from glm_jax.quantization import NVFP4, NVFP4_GROUP, PLAIN, Format
from sharding.arithmetic import ceil_div

type Shard = tuple[slice, ...]


@dataclass(frozen=True)
class StoredMatrix:
    """It starts at `first_row` of its tensors, because a fused tensor holds both gate and up."""

    format: Format
    values: StoredTensor
    block_scales: StoredTensor | None = None
    row_scales: StoredTensor | None = None  # [rows, 1], or [1, 1] if all rows have the same.
    first_row: int = 0

    @property
    def tensors(self) -> list[StoredTensor]:
        return [tensor for tensor in (self.values, self.block_scales, self.row_scales) if tensor]

    def expert(self, number: int, first_row: int) -> "StoredMatrix":
        """One matrix of fused tensors [experts, out, in]."""
        block_scales = self.block_scales and self.block_scales[number]
        row_scales = self.row_scales and self.row_scales[number]
        return StoredMatrix(self.format, self.values[number], block_scales, row_scales, first_row)

    def read_into(self, target: Matrices, shard: Shard) -> None:
        """Fills NumPy arrays for one matrix, which are either plain or in this one's format."""
        rows = slice(self.first_row + shard[0].start, self.first_row + shard[0].stop)
        if target.is_plain:
            # NumPy need not warn of an overflow: `check_finite` reports it by name.
            with np.errstate(over="ignore", invalid="ignore"):
                target.values[...] = self._dequantized(rows, *shard[1:])
        elif self.format == NVFP4:
            codes, scales = self._nvfp4_groups(rows, shard[1])
            target.values[...] = codes.T
            target.block_scales[...] = scales.T
        else:
            target.values[...] = self.values.read((rows, shard[1]))
            if target.block:
                target.block_scales[...] = self._fp8_scales(rows, shard[1], target.block)
        if target.row_scales is not None:
            target.row_scales[...] = self._row_scales(rows).T
        check_finite(target.values, self.values.name)

    def _dequantized(self, rows: slice, *other_axes: slice) -> np.ndarray:
        if self.format == PLAIN:
            return self.values.read((rows, *other_axes))
        (columns,) = other_axes
        if self.format == NVFP4:
            values = self._expanded_nvfp4(rows, columns)
        else:
            values = self.values.read((rows, columns)).astype(np.float32)
        if self.format.block:
            return values * self._fp8_scales(rows, columns, (1, 1))
        return values * self._row_scales(rows)

    def _fp8_scales(self, rows: slice, columns: slice, block: tuple[int, int]) -> np.ndarray:
        """One scale for each `block`, which divides the checkpoint's."""
        assert self.block_scales and self.format.block
        block_rows = np.arange(rows.start, rows.stop, block[0]) // self.format.block[0]
        block_columns = np.arange(columns.start, columns.stop, block[1]) // self.format.block[1]
        return _read_finite(self.block_scales)[np.ix_(block_rows, block_columns)]

    def _row_scales(self, rows: slice) -> np.ndarray:
        """[rows, 1], or [1, 1] for all of them."""
        assert self.row_scales
        scales = _read_finite(self.row_scales).astype(np.float32)
        return scales if len(scales) == 1 else scales[rows]

    def _nvfp4_groups(self, rows: slice, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        """The bytes and the scales of the groups that `columns` touch."""
        assert self.block_scales
        groups = slice(columns.start // NVFP4_GROUP, ceil_div(columns.stop, NVFP4_GROUP))
        pairs = slice(groups.start * NVFP4_GROUP // 2, groups.stop * NVFP4_GROUP // 2)
        return self.values.read((rows, pairs)), _read_finite(self.block_scales, rows, groups)

    def _expanded_nvfp4(self, rows: slice, columns: slice) -> np.ndarray:
        pairs, scales = self._nvfp4_groups(rows, columns)
        codes = np.stack([pairs & 0x0F, pairs >> 4], -1).reshape(len(pairs), -1)
        values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        values *= scales.astype(np.float32).repeat(NVFP4_GROUP, 1)
        first = columns.start % NVFP4_GROUP
        return values[:, first : first + columns.stop - columns.start]


def _read_finite(tensor: StoredTensor, *index: slice) -> np.ndarray:
    values = tensor.read(index)
    check_finite(values, tensor.name)
    return values
