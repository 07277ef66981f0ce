"""Reads parts of tensors from safetensors shards.

The `safetensors` package is not used, because it cannot give FP8 to NumPy.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from glm_jax.checkpoint.tensor import NUMPY_TYPES, StoredTensor
from glm_jax.errors import SetupError

LENGTH_BYTES = 8
LARGEST_HEADER = 100_000_000  # The format's own limit.


def read_header(path: Path) -> dict[str, StoredTensor]:
    def first_bytes(count: int) -> bytes:
        with path.open("rb") as file:
            return file.read(count)

    try:
        return read_header_with(first_bytes, path, path.stat().st_size)
    except FileNotFoundError:
        raise SetupError(f"shard {path} is missing") from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error


def read_header_with(
    first_bytes: Callable[[int], bytes], path: Path, file_size: int
) -> dict[str, StoredTensor]:
    """The tensors of a file that need not be at `path` until one of them is read.

    A file is the header's length in 8 bytes, the header as JSON, and then the tensors' data.
    """
    header_size = int.from_bytes(first_bytes(LENGTH_BYTES), "little")
    data_start = LENGTH_BYTES + header_size
    if data_start > file_size:
        raise SetupError(
            f"{path} is truncated or not a safetensors file: it has only {file_size} bytes"
        )
    if header_size > LARGEST_HEADER:
        raise SetupError(f"{path} is not a safetensors file: its header has {header_size} bytes")
    header = first_bytes(data_start)[LENGTH_BYTES:]

    try:
        tensors, data_end = _parse_header(header, path, data_start)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} has a damaged safetensors header: {error}") from error
    if file_size < data_end:
        raise SetupError(
            f"{path} is truncated: it has {file_size} bytes, and its header describes {data_end}"
        )
    return tensors


def _parse_header(
    header: bytes, path: Path, data_start: int
) -> tuple[dict[str, StoredTensor], int]:
    """The tensors, and the offset in the file at which the last of them ends."""
    tensors = {}
    data_end = data_start
    for name, entry in json.loads(header).items():
        if name == "__metadata__":
            continue
        begin, end = entry["data_offsets"]
        tensor = _mapped(name, entry["dtype"], tuple(entry["shape"]), path, data_start + begin)
        if begin < 0 or (tensor.dtype in NUMPY_TYPES and end - begin != tensor.nbytes):
            raise ValueError(f"{name} has bytes {begin} to {end} for shape {list(tensor.shape)}")
        tensors[name] = tensor
        data_end = max(data_end, data_start + end)
    return tensors, data_end


def _mapped(name: str, dtype: str, shape: tuple[int, ...], path: Path, offset: int) -> StoredTensor:
    def read(index: tuple[Any, ...]) -> np.ndarray:
        """A view of the file: only the bytes that are then copied out of it get read."""
        return np.memmap(path, NUMPY_TYPES[dtype], "r", offset, shape)[index]

    return StoredTensor(name, dtype, shape, read, path)
