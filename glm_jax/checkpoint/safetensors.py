"""Reads parts of tensors from safetensors shards. The `safetensors` package cannot give FP8 to NumPy."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from glm_jax.checkpoint.tensor import NUMPY_TYPES, Stored
from glm_jax.errors import SetupError


def read_header(path: Path) -> dict[str, Stored]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > size:
                raise SetupError(
                    f"{path} is truncated or not a safetensors file: it has only {size} bytes"
                )
            header = file.read(start - 8)
    except FileNotFoundError:
        raise SetupError(f"shard {path} is missing") from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    tensors = {}
    needed = start
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                stored = _mapped(name, entry["dtype"], tuple(entry["shape"]), path, start + begin)
                if begin < 0 or (stored.dtype in NUMPY_TYPES and end - begin != stored.nbytes):
                    raise ValueError(
                        f"{name} has bytes {begin} to {end} for shape {list(stored.shape)}"
                    )
                tensors[name] = stored
                needed = max(needed, start + end)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} has a damaged safetensors header: {error}") from error
    if size < needed:
        raise SetupError(
            f"{path} is truncated: it has {size} bytes, and its header describes {needed}"
        )
    return tensors


def _mapped(name: str, dtype: str, shape: tuple[int, ...], path: Path, offset: int) -> Stored:
    def read(index: tuple[Any, ...]) -> np.ndarray:
        """A view of the file: only the bytes that are then copied out of it get read."""
        return np.memmap(path, NUMPY_TYPES[dtype], "r", offset, shape)[index]

    return Stored(name, dtype, shape, read)
