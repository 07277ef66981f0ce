"""A tensor that is still in storage, whatever the format."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from glm_jax.errors import SetupError

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}


@dataclass(frozen=True)
class Stored:
    name: str
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    read: Callable[[tuple[Any, ...]], np.ndarray]  # Takes a NumPy index, and reads only that part.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(DTYPES[self.dtype]).itemsize

    def check(self, shape: tuple[int, ...]) -> "Stored":
        if self.dtype not in DTYPES:
            raise SetupError(f"tensor {self.name} is {self.dtype}; only {', '.join(DTYPES)} can be read")
        if self.shape != shape:
            raise SetupError(f"tensor {self.name} has shape {list(self.shape)}, and the config gives {list(shape)}")
        return self

    def __getitem__(self, i: int) -> "Stored":
        return replace(self, shape=self.shape[1:], read=lambda index: self.read((i, *index)))
