"""Reads parts of tensors from safetensors shards. The `safetensors` package cannot give FP8 to NumPy."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np

from glm_jax.checkpoint.files import shard_names
from glm_jax.errors import SetupError

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies in a file."""

    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def check(self, shape: tuple[int, ...]) -> "Stored":
        if self.dtype not in DTYPES:
            raise SetupError(f"tensor {self.name} is {self.dtype}; only {', '.join(DTYPES)} can be read")
        if self.shape != shape:
            raise SetupError(f"tensor {self.name} has shape {list(self.shape)}, and the config gives {list(shape)}")
        return self

    def read(self, index: tuple[slice, ...]) -> np.ndarray:
        """A view of the file: only the bytes that are then copied out of it get read."""
        return np.memmap(self.path, DTYPES[self.dtype], "r", self.offset, self.shape)[index]

    def __getitem__(self, i: int) -> "Stored":
        size = math.prod(self.shape[1:]) * np.dtype(DTYPES[self.dtype]).itemsize
        return replace(self, offset=self.offset + i * size, shape=self.shape[1:])


def read_headers(folder: Path) -> dict[str, Stored]:
    return {stored.name: stored for name in shard_names(folder) for stored in _read_header(folder / name)}


def _read_header(path: Path) -> list[Stored]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > size:
                raise SetupError(f"{path} is truncated or not a safetensors file: it has only {size} bytes")
            header = file.read(start - 8)
    except FileNotFoundError:
        raise SetupError(f"shard {path} is missing") from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    tensors, needed = [], start
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                (begin, end), dtype, shape = entry["data_offsets"], entry["dtype"], tuple(entry["shape"])
                if dtype in DTYPES and end - begin != math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize:
                    raise ValueError(f"{name} has {end - begin} bytes for shape {list(shape)}")
                tensors.append(Stored(name, path, start + begin, dtype, shape))
                needed = max(needed, start + end)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} has a damaged safetensors header: {error}") from error
    if size < needed:
        raise SetupError(f"{path} is truncated: it has {size} bytes, and its header describes {needed}")
    return tensors
