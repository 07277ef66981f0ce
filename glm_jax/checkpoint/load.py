"""Puts a checkpoint on a mesh."""

import math
from collections.abc import Callable
from pathlib import Path

import jax
from jax.sharding import Mesh, NamedSharding
from tqdm import tqdm

from glm_jax.checkpoint.files import MANIFEST, is_hub_id, metadata_folder
from glm_jax.checkpoint.matrix import Shard
from glm_jax.checkpoint.shards import read_headers
from glm_jax.checkpoint.stacks import Checkpoint
from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.hosts import failing_together, same_on_all_hosts
from glm_jax.kernels.matrices import Matrices
from glm_jax.model import Glm, abstract_model
from glm_jax.stack import Stack, Substack
from glm_jax.weights import Weight, abstract_weight, weights_of
from sharding.mesh import make_mesh


def read_config(model_path: str, dtype: str | None = None) -> Config:
    return Config.read(metadata_folder(model_path), dtype)


def open_checkpoint(model_path: str, folder: Path, config: Config) -> Checkpoint:
    """Downloads a Hub model's weights, and reads only their headers.

    `folder` is the model's `metadata_folder`.
    """
    # The imports are here so that each format pays only for the library that it needs.
    if (folder / MANIFEST).exists():
        from glm_jax.checkpoint.converted import read_arrays

        return Checkpoint(read_arrays(model_path, folder), config, model_path)
    if is_hub_id(model_path):
        from glm_jax.checkpoint.hub import fetch_shards

        fetch_shards(model_path, folder)
    return Checkpoint(read_headers(folder), config, model_path)


def load(
    model_path: str,
    *,
    dtype: str | None = None,
    mesh: Mesh | None = None,
    check: Callable[[Config], object] = lambda _: None,
) -> Glm:
    """Loads a model from a folder, a bucket or the Hub onto `mesh`, by default one device.

    Bad input raises `SetupError`. `check` can refuse the model by raising. It is called twice: with
    the config before any weight is downloaded, and with what the tensors' headers add to the config
    before any weight is allocated.

    If the mesh spans hosts, all must call this together, and all raise if one does.
    """
    mesh = mesh or make_mesh()
    with failing_together(mesh):
        folder = metadata_folder(model_path)
        config = Config.read(folder, dtype)
        config.check_mesh(*mesh.devices.shape)
        check(config)
        checkpoint = open_checkpoint(model_path, folder, config)
        config = checkpoint.config
        check(config)
    if not same_on_all_hosts(config.model_dump_json(), mesh):
        raise SetupError(
            f"the hosts have different copies of {model_path}: "
            "in the config, or in which tensors exist"
        )
    return _load_weights(checkpoint, mesh)


def _load_weights(checkpoint: Checkpoint, mesh: Mesh) -> Glm:
    config = checkpoint.config
    total = 0
    for weight in weights_of(abstract_model(config, mesh)):
        shard_bytes = sum(map(_shard_bytes, jax.tree.leaves(weight)))
        total += len(_local_shards(weight.stack, mesh)) * shard_bytes

    with tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True) as progress:

        def place(substack: Substack, abstract: Matrices) -> Matrices:
            """Fills abstract arrays one shard at a time, so the host never holds more."""
            copies = []
            for shard, devices in _local_shards(substack.stack, mesh).items():
                arrays = checkpoint.read(substack, shard)
                copies += jax.block_until_ready([_put(arrays, device) for device in devices])
                progress.update(arrays.nbytes)
                del arrays
            return jax.tree.map(_join, abstract, *copies)

        def make(stack: Stack) -> Weight:
            abstract = abstract_weight(stack, config, mesh)
            with failing_together(mesh):
                arrays = {part: place(part, like) for part, like in abstract.by_substack.items()}
                return Weight(abstract.stack, arrays)

        return Glm(config, make)


def _put(arrays: Matrices, device: jax.Device) -> Matrices:
    return jax.tree.map(lambda array: jax.device_put(array, device), arrays)


def _join(abstract: jax.Array, *shards: jax.Array) -> jax.Array:
    return jax.make_array_from_single_device_arrays(abstract.shape, abstract.sharding, list(shards))


def _local_shards(stack: Stack, mesh: Mesh) -> dict[Shard, list[jax.Device]]:
    """Each distinct shard of this process, with the devices that hold it."""
    shape = stack.stacked_shape
    sharding = NamedSharding(mesh, stack.split.value)
    holders: dict[Shard, list[jax.Device]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        assert index is not None
        shard = tuple(_bounded(part, size) for part, size in zip(index, shape, strict=True))
        holders.setdefault(shard, []).append(device)
    return holders


def _bounded(part: slice, size: int) -> slice:
    """The same slice, with numbers in place of None."""
    start, stop, _ = part.indices(size)
    return slice(start, stop)


def _shard_bytes(array: jax.Array) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
