"""Turns a Hugging Face checkpoint into an Orbax one.

    python -m glm_jax.convert --model_path FOLDER_OR_HUB_ID --output_dir FOLDER_OR_GS_URL

Workers can read the result from a bucket, each host only its own part.
"""

import asyncio
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from absl import app, flags
from etils import epath
from tqdm import tqdm

from glm_jax.checkpoint.converted import ALL_EXPERTS, WEIGHTS, Manifest
from glm_jax.checkpoint.files import (
    FORMAT_VERSION,
    MANIFEST,
    METADATA,
    UNFINISHED,
    metadata_folder,
    read_tokenizer,
)
from glm_jax.checkpoint.load import download, open_checkpoint
from glm_jax.checkpoint.stacks import Checkpoint
from glm_jax.checkpoint.tensor import DTYPES, NUMPY_TYPES, StoredTensor, check_finite
from glm_jax.config import Config
from glm_jax.errors import SetupError, one_line

BATCH_BYTES = 1 << 30  # The most in memory at once, unless one array is larger.
CHUNK_BYTES = 16 << 20  # The largest chunk of an array. A host reads whole chunks.
EXPERT = re.compile(r"\.experts\.\d+\.")


def convert(model_path: str, output_dir: str) -> None:
    """Checks the source's headers first. It overwrites only an unfinished conversion."""
    output = _output_path(output_dir)
    folder = metadata_folder(model_path)
    config = Config.read(folder)
    read_tokenizer(folder)
    try:
        if output.exists() and any(output.iterdir()) and not (output / UNFINISHED).exists():
            raise SetupError(f"{output_dir} is not empty; choose a new folder")
        checkpoint = open_checkpoint(model_path, folder, config)
        download(model_path, folder, checkpoint.tensors.values())
        arrays = _stack_experts(_tensors_to_keep(checkpoint))
        output.mkdir(parents=True, exist_ok=True)
        (output / UNFINISHED).write_text(
            "python -m glm_jax.convert is writing this folder, or was interrupted.\n"
        )
        _save(arrays, output / WEIGHTS)
        _copy_metadata(folder, output)
        described = {name: (array.dtype, array.shape) for name, array in arrays.items()}
        manifest = Manifest(format_version=FORMAT_VERSION, arrays=described)
        (output / MANIFEST).write_text(manifest.model_dump_json())
        (output / UNFINISHED).unlink()
    except SetupError:
        raise
    except Exception as error:
        # The file system, TensorStore and the bucket's client each have their own errors.
        raise SetupError(f"cannot write {output_dir}: {one_line(error)}") from error


def _output_path(output_dir: str) -> epath.Path:
    if output_dir.startswith("gs://"):
        # Resolving it would make it a folder named "gs:" under the current one.
        return epath.Path(output_dir)
    if not output_dir or "://" in output_dir:
        raise SetupError(f"output {output_dir!r} is not a folder or a gs:// URL")
    return epath.Path(output_dir).expanduser().resolve()


def _copy_metadata(folder: Path, output: epath.Path) -> None:
    for name in METADATA:
        if (folder / name).exists():
            (output / name).parent.mkdir(exist_ok=True)
            (output / name).write_bytes((folder / name).read_bytes())
        else:
            # An interrupted conversion of another model may have left this file.
            (output / name).unlink(missing_ok=True)


def _tensors_to_keep(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """The tensors that the model uses, checked as they are read, and others of a known type."""
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if name in checkpoint.used:
            tensors[name] = _checked(tensor)
        elif tensor.dtype in DTYPES:
            tensors[name] = tensor
    return tensors


def _checked(tensor: StoredTensor) -> StoredTensor:
    def read(index: tuple[Any, ...]) -> np.ndarray:
        values = tensor.read(index)
        check_finite(values, tensor.name)
        return values

    return replace(tensor, read=read)


def _stack_experts(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Joins each layer's experts, unless they differ in type or shape.

    GLM-5's 119,000 tensors become 2,500 arrays.
    """
    groups = defaultdict[str, dict[str, StoredTensor]](dict)
    for name, tensor in sorted(tensors.items()):
        groups[EXPERT.sub(ALL_EXPERTS, name)][name] = tensor
    arrays = {}
    for name, group in groups.items():
        numbered = [name.replace(ALL_EXPERTS, f".experts.{i}.") for i in range(len(group))]
        alike = len({(tensor.dtype, tensor.shape) for tensor in group.values()}) == 1
        if ALL_EXPERTS in name and alike and set(numbered) == set(group):
            arrays[name] = _stacked(name, [group[expert_name] for expert_name in numbered])
        else:
            arrays |= group
    return arrays


def _stacked(name: str, experts: list[StoredTensor]) -> StoredTensor:
    dtype = experts[0].dtype
    shape = (len(experts), *experts[0].shape)

    def read(index: tuple[Any, ...]) -> np.ndarray:
        whole = np.empty(shape, NUMPY_TYPES[dtype])
        for i, expert in enumerate(experts):  # One at a time: each holds a file open.
            whole[i] = expert.read(())
        return whole[index]

    return StoredTensor(name, dtype, shape, read)


def _save(arrays: dict[str, StoredTensor], path: epath.Path) -> None:
    registry = ocp.type_handlers.create_type_handler_registry(
        (StoredTensor, _InBatches(deepcopy_host_arrays=False))
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True, use_compression=False, type_handler_registry=registry
    )
    # No chunk spans two experts, because a mesh may put any two on different hosts.
    chunking = {
        name: ocp.SaveArgs(
            chunk_byte_size=CHUNK_BYTES, shard_axes=(0,) if len(array.shape) == 3 else ()
        )
        for name, array in arrays.items()
    }
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(arrays, save_args=chunking), force=True)


class _InBatches(ocp.type_handlers.NumpyHandler):
    """Saves tensors as NumPy arrays, a batch at a time.

    Orbax would start on all of them at once, and so need the whole model in memory.
    """

    async def serialize(
        self, values: Sequence[Any], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        total = sum(value.nbytes for value in values)
        with tqdm(total=total, desc="Converting", unit="B", unit_scale=True) as progress:
            for batch in _batches(values):
                await self._write(values[batch], infos[batch], args[batch])
                progress.update(sum(value.nbytes for value in values[batch]))
        return []

    async def _write(self, values: Sequence[StoredTensor], infos: Sequence[Any], args: Any) -> None:
        arrays = [_read_into_memory(value) for value in values]
        for commit in await super().serialize(arrays, infos, args):
            await asyncio.to_thread(commit.result)


def _read_into_memory(tensor: StoredTensor) -> np.ndarray:
    # A view of a file holds the file open, and a batch can have more tensors than a process may
    # have open files.
    array = tensor.read(())
    return np.array(array) if isinstance(array, np.memmap) else array


def _batches(tensors: Sequence[StoredTensor]) -> Iterator[slice]:
    start = 0
    batch_bytes = 0
    for i, tensor in enumerate(tensors):
        if batch_bytes and batch_bytes + tensor.nbytes > BATCH_BYTES:
            yield slice(start, i)
            start = i
            batch_bytes = 0
        batch_bytes += tensor.nbytes
    yield slice(start, len(tensors))


def _main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"unexpected argument {argv[1]}")
    logging.getLogger().setLevel(logging.ERROR)  # Orbax warns that no array is a jax.Array.
    logging.getLogger("glm_jax").setLevel(logging.WARNING)
    # On one host of a slice, opening the TPU would wait for the other hosts.
    jax.config.update("jax_platforms", "cpu")
    try:
        convert(flags.FLAGS.model_path, flags.FLAGS.output_dir)
    except SetupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(f"Converted. Serve it with --model_path {flags.FLAGS.output_dir}")


if __name__ == "__main__":
    flags.DEFINE_string(
        "model_path", None, "A Hugging Face checkpoint's folder or Hub id.", required=True
    )
    flags.DEFINE_string("output_dir", None, "A new or empty folder: local or gs://.", required=True)
    app.run(_main)
