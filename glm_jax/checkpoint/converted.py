"""Reads what `glm_jax.convert` writes. docs/checkpoints.md describes the format.

The arrays are opened with TensorStore, the library that Orbax stores them with. Orbax's own restore
takes whole arrays, and stops at barriers that every process must reach in the same order. A worker
wants slices of many arrays joined into one, and may share its process with another worker that is
loading too.
"""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import tensorstore as ts

from glm_jax.checkpoint.files import MANIFEST, read_json, store_of
from glm_jax.checkpoint.tensor import StoredTensor
from glm_jax.errors import SetupError, one_line

WEIGHTS = "weights"
# Replaces the expert's number in the name of an array [experts, ...].
ALL_EXPERTS = ".experts.all."
CACHE_BYTES = 256 << 20  # For the store's index, and for chunks that several shards share.


class Manifest(pydantic.BaseModel):
    format_version: int
    arrays: dict[str, tuple[str, tuple[int, ...]]]  # Each one's dtype and shape.


def read_arrays(model_path: str, folder: Path) -> dict[str, StoredTensor]:
    """The tensors, under the names that they had before the conversion.

    `folder` is the model's `metadata_folder`.
    """
    try:
        manifest = Manifest.model_validate(read_json(folder / MANIFEST))
    except pydantic.ValidationError as error:
        raise SetupError(
            f"{MANIFEST} in {model_path} is damaged: {error.errors()[0]['msg']}"
        ) from error
    context = ts.Context({"cache_pool": {"total_bytes_limit": CACHE_BYTES}})
    database = {"driver": "ocdbt", "base": store_of(model_path, WEIGHTS)}

    @functools.cache
    def open_array(name: str) -> ts.TensorStore:
        # By default a chunk that is missing would read as zeros.
        spec = {
            "driver": "zarr3",
            "kvstore": database | {"path": name},
            "fill_missing_data_reads": False,
        }
        return ts.open(spec, read=True, recheck_cached="open", context=context).result()

    def read(name: str, index: tuple[Any, ...]) -> np.ndarray:
        try:
            return open_array(name)[index].read().result()
        except (ValueError, IndexError) as error:
            raise SetupError(
                f"cannot read tensor {name} from {model_path}: {one_line(error)}"
            ) from error

    tensors: dict[str, StoredTensor] = {}
    for name, (dtype, shape) in manifest.arrays.items():
        array = StoredTensor(name, dtype, shape, functools.partial(read, name))
        if ALL_EXPERTS in name:
            for expert in range(shape[0]):
                expert_name = name.replace(ALL_EXPERTS, f".experts.{expert}.")
                tensors[expert_name] = replace(array[expert], name=expert_name)
        else:
            tensors[name] = array
    return tensors
