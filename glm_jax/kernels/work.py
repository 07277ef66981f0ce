"""The work that an operation gives one device, in the units that a TPU's rates apply to.

Kernels state theirs, and `experiments.cost` counts that of everything else in a traced program.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from sharding.arithmetic import round_up

MATMUL_ROWS = 128  # A product with fewer rows takes the matrix unit just as long.
FLOAT32_PASSES = 6  # The bfloat16 products that make up one at float32's full precision.
PER_SCALAR = "work_per_scalar_"


@dataclass(frozen=True)
class Work:
    hbm_bytes: float = 0  # Read or written.
    matmul_flops: float = 0  # With padding: see `matmul_flops`.
    expanded_weights: float = 0  # Those that a product must wait for, at FP8's cost each.
    vector_values: float = 0  # Values that the vector unit handles beside the products.
    scattered_rows: float = 0  # One for each index of an XLA scatter.
    gathered_lines: float = 0  # One for each index of a gather.
    collectives: float = 0
    link_bytes: float = 0  # Sent to other devices.

    def __add__(self, other: "Work") -> "Work":
        return Work(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __mul__(self, times: float) -> "Work":
        return Work(**{name: value * times for name, value in vars(self).items()})

    def to_text(self) -> str:
        return " ".join(f"{name}={value}" for name, value in vars(self).items() if value)

    @classmethod
    def from_text(cls, text: str) -> Self:
        pairs = (pair.split("=") for pair in text.split())
        return cls(**{name: float(value) for name, value in pairs})


@dataclass(frozen=True)
class KernelWork:
    """A kernel's work: `fixed`, plus `per_scalar[i]` times the sum of its i-th scalar argument.

    It travels in the kernel's metadata, so a traced program and a profile both have it.
    """

    fixed: Work
    per_scalar: Mapping[int, Work]

    def to_metadata(self) -> dict[str, str]:
        per_scalar = {f"{PER_SCALAR}{i}": work.to_text() for i, work in self.per_scalar.items()}
        return {"work": self.fixed.to_text(), **per_scalar}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        per_scalar = {
            int(key.removeprefix(PER_SCALAR)): Work.from_text(text)
            for key, text in metadata.items()
            if key.startswith(PER_SCALAR)
        }
        return cls(Work.from_text(metadata["work"]), per_scalar)


def matmul_flops(rows: int, inner: int, columns: int, dtype: DTypeLike) -> int:
    """Of [rows, inner] times [inner, columns]. FP8 counts as bfloat16 does."""
    passes = FLOAT32_PASSES if jnp.dtype(dtype) == jnp.float32 else 1
    return 2 * round_up(rows, MATMUL_ROWS) * inner * columns * passes


def size_in_bytes(*arrays: jax.Array | jax.ShapeDtypeStruct | jax.core.ShapedArray) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
