"""Finds a matrix's values and scales, under the names that each tool gives them.

| Layout                    | Values          | Scales             | Scale of the whole matrix |
|---------------------------|-----------------|--------------------|---------------------------|
| FP8, transformers         | `weight`        | `weight_scale_inv` |                           |
| FP8, compressed-tensors   | `weight`        | `weight_scale`     |                           |
| NVFP4, ModelOpt           | `weight`        | `weight_scale`     | `weight_scale_2`          |
| NVFP4, compressed-tensors | `weight_packed` | `weight_scale`     | `weight_global_scale`     |

`weight_global_scale` divides. All the others multiply, even `weight_scale_inv`.
"""

import math
from collections.abc import Collection

from glm_jax.checkpoint.matrix import StoredMatrix
from glm_jax.checkpoint.tensor import DTYPES, EXPONENT_DTYPES, StoredTensor
from glm_jax.errors import SetupError, list_briefly
from glm_jax.quantization import FP8_BY_ROW, NVFP4, NVFP4_GROUP, PLAIN, fp8_by_block
from sharding.arithmetic import ceil_div


class MatrixFinder:
    """It rewrites the scales in `tensors` to the types and shapes that `StoredMatrix` reads."""

    def __init__(
        self, tensors: dict[str, StoredTensor], fp8_block: tuple[int, int] | None, where: str
    ) -> None:
        self.used: set[str] = set()  # The names of the tensors that have been found.
        self._tensors = tensors
        self._fp8_block = fp8_block
        self._where = where

    def find(self, name: str, shape: tuple[int, ...]) -> StoredMatrix:
        """`name` and `shape` are those that the tensor would have if it were not quantized."""
        if len(shape) == 2 and f"{name}_packed" in self._tensors:
            return self._nvfp4(name, shape, is_modelopt=False)
        if len(shape) == 2 and self._get(name).dtype == "U8":
            return self._nvfp4(name, shape, is_modelopt=True)

        values = self._take(name, shape)
        module = name.removesuffix(".weight")
        spellings = [f"{name}_scale_inv", f"{module}.scale", f"{module}.qscale_weight"]
        if values.dtype == "F8_E4M3":
            return self._fp8(values, [*spellings, f"{name}_scale"])
        for scale_name in spellings:
            if scale_name in self._tensors:
                raise SetupError(
                    f"tensor {name} is {values.dtype}, yet has the FP8 scales {scale_name} "
                    "beside it, and nothing says whether they have been applied"
                )
        return StoredMatrix(PLAIN, values)

    def _fp8(self, values: StoredTensor, scale_names: list[str]) -> StoredMatrix:
        if len(values.shape) < 2:
            raise SetupError(f"tensor {values.name} is FP8, which only a matrix can be")
        name = self._scale_name(values.name, scale_names)
        if self._tensors[name].dtype in EXPONENT_DTYPES:
            self._tensors[name] = self._tensors[name].as_powers_of_two()
        stored_shape = self._tensors[name].shape
        *experts, rows, columns = values.shape

        by_block = None
        if self._fp8_block:
            block_rows, block_columns = self._fp8_block
            by_block = (*experts, ceil_div(rows, block_rows), ceil_div(columns, block_columns))
        if stored_shape != by_block:
            if stored_shape in ((*experts, rows), (*experts, rows, 1)):
                scales = self._take_as(name, (*experts, rows, 1))
                return StoredMatrix(FP8_BY_ROW, values, row_scales=scales)
            if math.prod(stored_shape) == math.prod(experts):
                scales = self._take_as(name, (*experts, 1, 1))
                return StoredMatrix(FP8_BY_ROW, values, row_scales=scales)
        if not (self._fp8_block and by_block):
            raise SetupError(
                f"tensor {values.name} is FP8, and the config has no weight_block_size for it"
            )
        return StoredMatrix(fp8_by_block(*self._fp8_block), values, self._take(name, by_block))

    def _scale_name(self, name: str, spellings: list[str]) -> str:
        for spelling in spellings:
            if spelling in self._tensors:
                return spelling
        module = name.removesuffix(".weight")
        others = [other for other in self._tensors if other.startswith(module) and other != name]
        instead = f", which has {list_briefly(others)} instead" if others else ""
        raise SetupError(f"tensor {spellings[0]} is missing from {self._where}{instead}")

    def _nvfp4(self, name: str, shape: tuple[int, ...], is_modelopt: bool) -> StoredMatrix:
        rows, columns = shape
        if columns % NVFP4_GROUP:
            raise SetupError(
                f"tensor {name} is packed, and its {columns} columns are not "
                f"whole groups of {NVFP4_GROUP}"
            )
        codes = self._take(name if is_modelopt else f"{name}_packed", (rows, columns // 2), ["U8"])
        scales = self._take(f"{name}_scale", (rows, columns // NVFP4_GROUP), ["F8_E4M3"])
        if is_modelopt:
            return StoredMatrix(NVFP4, codes, scales, self._take_as(f"{name}_scale_2", (1, 1)))
        divisor = self._take_as(f"{name}_global_scale", (1, 1))
        self._tensors[divisor.name] = divisor.as_divisor()
        return StoredMatrix(NVFP4, codes, scales, divisor.as_reciprocal())

    def _take_as(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """A small tensor, which may be stored in any shape of the same size."""
        tensor = self._get(name)
        if math.prod(tensor.shape) == math.prod(shape):
            self._tensors[name] = tensor.reshaped(shape)
        return self._take(name, shape)

    def _take(
        self, name: str, shape: tuple[int, ...], dtypes: Collection[str] = DTYPES
    ) -> StoredTensor:
        self.used.add(name)
        return self._get(name).check(shape, dtypes)

    def _get(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise SetupError(f"tensor {name} is missing from {self._where}")
        return self._tensors[name]
