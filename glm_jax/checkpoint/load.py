"""Puts a checkpoint on a mesh."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from tqdm import tqdm

from glm_jax.checkpoint.files import fetch_weights, metadata_folder
from glm_jax.checkpoint.hugging_face import HubCheckpoint, Shard
from glm_jax.config import DTYPES, Config
from glm_jax.errors import SetupError
from glm_jax.model import Glm
from glm_jax.weights import Stack, Weight, abstract_weight, weights_of
from sharding.mesh import make_mesh


def read_config(model_path: str, dtype: str | None = None) -> Config:
    if dtype not in (None, *DTYPES):
        raise SetupError(f"dtype is {dtype!r}; it must be {' or '.join(DTYPES)}")
    config = Config.read(metadata_folder(model_path))
    return config.replace(dtype=dtype or config.dtype)


def load(model_path: str, *, dtype: str | None = None, mesh: Mesh | None = None) -> Glm:
    """The model in a folder or under a Hub id, on `mesh` or on one device. Raises `SetupError` before it allocates."""
    mesh = mesh or make_mesh()
    config, folder = read_config(model_path, dtype), metadata_folder(model_path)
    config.check_mesh(*mesh.devices.shape)
    fetch_weights(model_path, folder)
    checkpoint = HubCheckpoint(folder, config)
    config, platform = checkpoint.config, mesh.devices.flat[0].platform

    @functools.cache
    def plan(stack: Stack) -> Weight:
        return abstract_weight(stack, config, mesh, checkpoint.is_fp8(stack))

    total = sum(_local_bytes(array) for array in jax.tree.leaves(Glm(config, plan, platform)))
    with tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True) as progress:

        def place(array: Any, read: Callable[..., np.ndarray]) -> jax.Array:
            """One shard at a time, so that the host never holds more than that."""
            shards = []
            for shard, devices in _local_shards(array):
                data = read(shard, array.dtype)
                shards += jax.block_until_ready([jax.device_put(data, device) for device in devices])
                progress.update(data.nbytes)
            return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)

        def make(stack: Stack) -> Weight:
            (value, scale), read = plan(stack).arrays, functools.partial(checkpoint.read, stack)
            if scale is not None:
                scale = place(scale, functools.partial(read, steps=_block(value, scale)))
            return Weight(stack, place(value, read), scale)

        return Glm(config, make, platform)


def _local_shards(array: Any) -> list[tuple[Shard, list[Any]]]:
    """Each distinct shard of this process, with the devices that hold it."""
    holders: dict[Shard, list[Any]] = {}
    for device, index in array.sharding.addressable_devices_indices_map(array.shape).items():
        shard = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, array.shape, strict=True))
        holders.setdefault(shard, []).append(device)
    return list(holders.items())


def _local_bytes(array: Any) -> int:
    return len(_local_shards(array)) * int(np.prod(array.sharding.shard_shape(array.shape))) * array.dtype.itemsize


def _block(value: Any, scale: Any) -> tuple[int, int]:
    return value.shape[-2] // scale.shape[-2], value.shape[-1] // scale.shape[-1]


def digest(model: Glm) -> str:
    """Names the config and every bit of the weights, whatever their mesh. It tells mistakes apart, not forgeries."""
    return hashlib.sha256(model.config.model_dump_json().encode() + np.asarray(_checksums(model)).tobytes()).hexdigest()


@jax.jit
def _checksums(model: Glm) -> jax.Array:
    arrays = []
    for value, scale in (weight.arrays for weight in weights_of(model)):
        arrays.append(value)
        if scale is not None and (block := model.config.fp8_block):
            rows, columns = _block(value, scale)
            arrays.append(scale[..., :: block[0] // rows, :: block[1] // columns])  # As the checkpoint has them.
    return jnp.stack([_checksum(array) for array in arrays])


def _checksum(array: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}").astype(jnp.uint32)
    place = jnp.uint32(0)
    for axis in range(array.ndim):
        place = (place + lax.broadcasted_iota(jnp.uint32, array.shape, axis)) * np.uint32(2654435761)
    mixed = (bits ^ place) * np.uint32(2246822519)
    return jnp.sum(mixed ^ (mixed >> 15))
