"""A tensor that is still in storage, whatever the format."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from glm_jax.errors import SetupError

DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}
# The types of scales that are powers of two: the byte b means 2 ** (b - 127).
EXPONENT_DTYPES = ("F8_E8M0", "U8")
NUMPY_TYPES = DTYPES | dict.fromkeys(EXPONENT_DTYPES, np.uint8)


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    read: Callable[[tuple[Any, ...]], np.ndarray]  # Takes a NumPy index, and reads only that part.
    file: Path | None = None  # The safetensors shard that `read` needs.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(NUMPY_TYPES[self.dtype]).itemsize

    def check(self, shape: tuple[int, ...], dtypes: Collection[str] = DTYPES) -> "StoredTensor":
        """Returns this tensor, or raises `SetupError` if its type or its shape is wrong."""
        if self.dtype not in dtypes:
            raise SetupError(
                f"tensor {self.name} is {self.dtype}; only {', '.join(dtypes)} can be read"
            )
        if self.shape != shape:
            raise SetupError(
                f"tensor {self.name} has shape {list(self.shape)}, "
                f"and the config gives {list(shape)}"
            )
        return self

    def as_powers_of_two(self) -> "StoredTensor":
        """A tensor of one of the `EXPONENT_DTYPES`, as the float32 values that it stands for."""

        def read(index: tuple[Any, ...]) -> np.ndarray:
            return self.read(index).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)

        return replace(self, dtype="F32", read=read)

    def as_divisor(self) -> "StoredTensor":
        """The same tensor, whose reading raises `SetupError` if nothing can be divided by it."""

        def read(index: tuple[Any, ...]) -> np.ndarray:
            values = self.read(index)
            check_finite(values, self.name)
            if np.any(np.abs(values.astype(np.float32)) < np.finfo(np.float32).tiny):
                raise SetupError(f"tensor {self.name} is 0, and the weights are divided by it")
            return values

        return replace(self, read=read)

    def as_reciprocal(self) -> "StoredTensor":
        read = self.as_divisor().read
        return replace(self, dtype="F32", read=lambda index: 1 / read(index).astype(np.float32))

    def reshaped(self, shape: tuple[int, ...]) -> "StoredTensor":
        """Only for small tensors: reading any part of the result reads the whole tensor."""
        return replace(
            self, shape=shape, read=lambda index: np.reshape(self.read(()), shape)[index]
        )

    def __getitem__(self, i: int) -> "StoredTensor":
        return replace(self, shape=self.shape[1:], read=lambda index: self.read((i, *index)))


def check_finite(values: np.ndarray, name: str) -> None:
    """Raises `SetupError` if `values`, a part of the tensor `name`, have a NaN or an infinity.

    `np.isfinite` takes bf16 and FP8 one value at a time. But the bits of a float, read as an
    integer, grow with its magnitude, and infinity and NaN come last. So two integer maxima find
    them, at the speed of memory: the signed maximum among the positive values, and the unsigned
    one among the negative.
    """
    if values.dtype == np.uint8:  # Every code of NVFP4 is a number.
        return
    signed = f"i{values.itemsize}"
    unsigned = f"u{values.itemsize}"
    largest = ml_dtypes.finfo(values.dtype).max
    bounds = np.array([largest, -largest], values.dtype)
    bad_positive = values.view(signed).max(initial=0) > bounds.view(signed)[0]
    bad_negative = values.view(unsigned).max(initial=0) > bounds.view(unsigned)[1]
    if bad_positive or bad_negative:
        raise SetupError(
            f"tensor {name} has a value that is NaN or infinite in {values.dtype.name}"
        )
