"""Puts a checkpoint on a mesh."""

import math
from collections.abc import Iterable
from pathlib import Path

import jax
from jax.sharding import Mesh, NamedSharding
from tqdm import tqdm

from glm_jax.checkpoint.files import MANIFEST, is_hub_id, metadata_folder
from glm_jax.checkpoint.matrix import Shard
from glm_jax.checkpoint.shards import has_all_shards, read_headers
from glm_jax.checkpoint.stacks import Checkpoint
from glm_jax.checkpoint.tensor import StoredTensor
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


def inspect_config(model_path: str, dtype: str | None = None) -> Config:
    """The config as a load would settle it, if the tensors' headers are to be had.

    For a folder without its weights, the formats are those that its settings forecast.
    """
    folder = metadata_folder(model_path)
    config = Config.read(folder, dtype)
    if is_hub_id(model_path) or (folder / MANIFEST).exists() or has_all_shards(folder):
        return open_checkpoint(model_path, folder, config).config
    return config


def open_checkpoint(model_path: str, folder: Path, config: Config) -> Checkpoint:
    """Reads only the tensors' headers. `folder` is the model's `metadata_folder`."""
    # The imports are here so that each format pays only for the library that it needs.
    if (folder / MANIFEST).exists():
        from glm_jax.checkpoint.converted import read_arrays

        return Checkpoint(read_arrays(model_path, folder), config, model_path)
    if is_hub_id(model_path):
        from glm_jax.checkpoint.hub import HubShards

        return Checkpoint(HubShards(model_path, folder).read_headers(), config, model_path)
    return Checkpoint(read_headers(folder), config, model_path)


def download(model_path: str, folder: Path, tensors: Iterable[StoredTensor]) -> None:
    """Makes these tensors readable. Only those of a model on the Hub need it."""
    if is_hub_id(model_path):
        from glm_jax.checkpoint.hub import HubShards

        HubShards(model_path, folder).download({tensor.file for tensor in tensors if tensor.file})


def load(model_path: str, *, dtype: str | None = None, mesh: Mesh | None = None) -> Glm:
    """Loads a model from a folder, a bucket or the Hub onto `mesh`, by default one device.

    Bad input raises `SetupError`. If the mesh spans hosts, all must call this together, and all
    raise if one does.
    """
    return Loader(model_path, dtype, mesh or make_mesh()).load()


class Loader:
    """`load` in two steps, so that a caller can refuse the model before any weight is downloaded.

    Making one reads the config and the tensors' headers.
    """

    def __init__(self, model_path: str, dtype: str | None, mesh: Mesh) -> None:
        self._model_path = model_path
        self._mesh = mesh
        with failing_together(mesh):
            self.folder = metadata_folder(model_path)
            config = Config.read(self.folder, dtype)
            config.check_mesh(*mesh.devices.shape)
            self._checkpoint = open_checkpoint(model_path, self.folder, config)
        self.config = self._checkpoint.config
        self._check_hosts_agree()

    def load(self) -> Glm:
        """From the Hub, it downloads only the shards that this host's devices read."""
        tensors = []
        for weight in weights_of(abstract_model(self.config, self._mesh)):
            for shard in _local_shards(weight.stack, self._mesh):
                tensors += self._checkpoint.tensors_of(weight.stack, shard)
        with failing_together(self._mesh):
            download(self._model_path, self.folder, tensors)
        return _load_weights(self._checkpoint, self._mesh)

    def _check_hosts_agree(self) -> None:
        # The Hub's cache names a snapshot's folder after its commit.
        commit = self.folder.name if is_hub_id(self._model_path) else ""
        if not same_on_all_hosts(commit, self._mesh):
            raise SetupError(
                f"the hosts have different commits of {self._model_path}; "
                "start again, with all of them able to reach the Hub"
            )
        if not same_on_all_hosts(self.config.model_dump_json(), self._mesh):
            raise SetupError(
                f"the hosts have different copies of {self._model_path}: "
                "in the config, or in which tensors exist"
            )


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
