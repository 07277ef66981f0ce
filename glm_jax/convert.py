"""Turns a Hugging Face checkpoint into an Orbax one, which workers can read from a bucket, each host its own part.

python -m glm_jax.convert --model_path FOLDER_OR_HUB_ID --output_dir FOLDER_OR_GS_URL
"""

import asyncio
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
from glm_jax.checkpoint.load import open_checkpoint
from glm_jax.checkpoint.stacks import Checkpoint
from glm_jax.checkpoint.tensor import DTYPES, Stored, check_finite
from glm_jax.config import Config
from glm_jax.errors import SetupError, one_line

BATCH_BYTES = 1 << 30  # In memory at once, unless one array is larger.
CHUNK_BYTES = 16 << 20  # At most. A host reads whole chunks.
EXPERT = re.compile(r"\.experts\.\d+\.")


def convert(model_path: str, output_dir: str) -> None:
    """Checks the source's headers first. It never writes over anything but a conversion that did not finish."""
    output = _output_path(output_dir)
    folder = metadata_folder(model_path)
    config = Config.read(folder)
    read_tokenizer(folder)
    try:
        if output.exists() and any(output.iterdir()) and not (output / UNFINISHED).exists():
            raise SetupError(f"{output_dir} is not empty; choose a new folder")
        arrays = _stack_experts(_tensors_to_keep(open_checkpoint(model_path, folder, config)))
        output.mkdir(parents=True, exist_ok=True)
        (output / UNFINISHED).write_text(
            "python -m glm_jax.convert is writing this folder, or was interrupted.\n"
        )
        _save(arrays, output / WEIGHTS)
        for name in METADATA:
            if (folder / name).exists():
                (output / name).parent.mkdir(exist_ok=True)
                (output / name).write_bytes((folder / name).read_bytes())
            else:
                (output / name).unlink(
                    missing_ok=True
                )  # The interrupted run may have had another source.
        described = {name: (array.dtype, array.shape) for name, array in arrays.items()}
        (output / MANIFEST).write_text(
            Manifest(format_version=FORMAT_VERSION, arrays=described).model_dump_json()
        )
        (output / UNFINISHED).unlink()
    except SetupError:
        raise
    except (
        Exception
    ) as error:  # The file system, TensorStore and the bucket's client each have their own errors.
        raise SetupError(f"cannot write {output_dir}: {one_line(error)}") from error


def _output_path(output_dir: str) -> epath.Path:
    if output_dir.startswith("gs://"):
        return epath.Path(
            output_dir
        )  # Resolving it would make it a folder named "gs:" under the current one.
    if not output_dir or "://" in output_dir:
        raise SetupError(f"output {output_dir!r} is not a folder or a gs:// URL")
    return epath.Path(output_dir).expanduser().resolve()


def _tensors_to_keep(checkpoint: Checkpoint) -> dict[str, Stored]:
    """Those that the model uses, which are checked as they are read, and the others of a known type."""
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if name in checkpoint.used:
            tensors[name] = _checked(tensor)
        elif tensor.dtype in DTYPES:
            tensors[name] = tensor
    return tensors


def _checked(tensor: Stored) -> Stored:
    def read(index: tuple[Any, ...]) -> np.ndarray:
        values = tensor.read(index)
        check_finite(values, tensor.name)
        return values

    return replace(tensor, read=read)


def _stack_experts(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """GLM-5's 119,000 tensors become 2,500 arrays. Experts that differ in type keep an array each."""
    groups = defaultdict[str, dict[str, Stored]](dict)
    for name, tensor in sorted(tensors.items()):
        groups[EXPERT.sub(ALL_EXPERTS, name)][name] = tensor
    arrays = {}
    for name, group in groups.items():
        numbered = [name.replace(ALL_EXPERTS, f".experts.{e}.") for e in range(len(group))]
        alike = len({(tensor.dtype, tensor.shape) for tensor in group.values()}) == 1
        if ALL_EXPERTS in name and alike and set(numbered) == set(group):
            arrays[name] = _stacked(name, [group[each] for each in numbered])
        else:
            arrays |= group
    return arrays


def _stacked(name: str, experts: list[Stored]) -> Stored:
    dtype = experts[0].dtype
    shape = (len(experts), *experts[0].shape)

    def read(index: tuple[Any, ...]) -> np.ndarray:
        whole = np.empty(shape, DTYPES[dtype])
        for e, expert in enumerate(experts):  # One at a time: each holds a file open.
            whole[e] = expert.read(())
        return whole[index]

    return Stored(name, dtype, shape, read)


def _save(arrays: dict[str, Stored], path: epath.Path) -> None:
    registry = ocp.type_handlers.create_type_handler_registry(
        (Stored, _InBatches(deepcopy_host_arrays=False))
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True, use_compression=False, type_handler_registry=registry
    )
    # No chunk has two experts, because every mesh divides them.
    chunking = {
        name: ocp.SaveArgs(
            chunk_byte_size=CHUNK_BYTES, shard_axes=(0,) if len(array.shape) == 3 else ()
        )
        for name, array in arrays.items()
    }
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(arrays, save_args=chunking), force=True)


class _InBatches(ocp.type_handlers.NumpyHandler):
    """Saves tensors as NumPy arrays. Orbax would start on all of them at once, and so need the model in memory."""

    async def serialize(
        self, values: Sequence[Any], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        with tqdm(
            total=sum(value.nbytes for value in values),
            desc="Converting",
            unit="B",
            unit_scale=True,
        ) as progress:
            for batch in _batches(values):
                await self._write(values[batch], infos[batch], args[batch])
                progress.update(sum(value.nbytes for value in values[batch]))
        return []

    async def _write(self, values: Sequence[Stored], infos: Sequence[Any], args: Any) -> None:
        # A view of a file would hold it open, and a batch can have more tensors than a process may have open files.
        arrays = [
            np.array(a) if isinstance(a := value.read(()), np.memmap) else a for value in values
        ]
        for commit in await super().serialize(arrays, infos, args):
            await asyncio.to_thread(commit.result)


def _batches(tensors: Sequence[Stored]) -> Iterator[slice]:
    start = held = 0
    for i, tensor in enumerate(tensors):
        if held and held + tensor.nbytes > BATCH_BYTES:
            yield slice(start, i)
            start = i
            held = 0
        held += tensor.nbytes
    yield slice(start, len(tensors))


def _main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"unexpected argument {argv[1]}")
    logging.getLogger().setLevel(logging.ERROR)  # Orbax warns that no array is a jax.Array.
    logging.getLogger("glm_jax").setLevel(logging.WARNING)
    jax.config.update(
        "jax_platforms", "cpu"
    )  # On one host of a slice, opening the TPU would wait for the others.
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
