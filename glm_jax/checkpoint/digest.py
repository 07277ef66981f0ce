"""A hash of a model's config and of every bit of its weights, the same on any mesh."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from glm_jax.kernels.matrices import Matrices
from glm_jax.model import Glm, specs
from glm_jax.stack import Substack
from glm_jax.weights import weights_of
from sharding.mesh import DATA, EVERYWHERE, TP, program


def digest(model: Glm) -> str:
    """It detects accidental differences. It is not meant to withstand a deliberate forgery."""
    mesh = jax.tree.leaves(model)[0].sharding.mesh
    partial_sums = np.asarray(program(_checksums, mesh, (specs(model),), EVERYWHERE)(model))
    checksums = partial_sums.sum(0, np.uint32)
    config_json = model.config.model_dump_json().encode()
    return hashlib.sha256(config_json + checksums.tobytes()).hexdigest()


def _checksums(model: Glm) -> jax.Array:
    """[devices, arrays]: every device's share of each array's checksum."""
    sums = []
    # In the order of the checkpoint's names, so that the modules' structure does not matter.
    for weight in sorted(weights_of(model), key=lambda weight: weight.stack.name):
        for substack, matrices in weight.by_substack.items():
            sums += _substack_checksums(substack, matrices)
    return lax.all_gather(jnp.stack(sums), (DATA, TP))


def _substack_checksums(substack: Substack, matrices: Matrices) -> list[jax.Array]:
    sums = []
    for array, spec in zip(matrices, substack.specs, strict=True):
        if array is None:
            continue
        repeats = [1] * array.ndim
        if array is matrices.block_scales and matrices.block and substack.format.block:
            # On this mesh a scale may be repeated, for blocks smaller than the checkpoint's.
            repeats[-2:] = np.floor_divide(substack.format.block, matrices.block).tolist()
        sums.append(_checksum(array, spec, tuple(repeats)))
    return sums


def _checksum(shard: jax.Array, spec: PartitionSpec, repeats: tuple[int, ...]) -> jax.Array:
    """The sum of a hash of each value with its index in the whole array.

    A value counts once, however many devices replicate it and however often it `repeats` along
    each axis.
    """
    split_axes = jax.tree.leaves(tuple(spec))
    is_first_replica = [axis in split_axes or lax.axis_index(axis) == 0 for axis in (DATA, TP)]
    is_counted = jnp.all(jnp.array(is_first_replica))
    index_hash = jnp.uint32(0)
    for axis, repeat in enumerate(repeats):
        index = lax.broadcasted_iota(jnp.uint32, shard.shape, axis)
        if axis < len(spec) and spec[axis]:
            index += lax.axis_index(spec[axis]).astype(jnp.uint32) * shard.shape[axis]
        if repeat > 1:
            is_counted &= index % repeat == 0
            index //= repeat
        index_hash = (index_hash + index) * np.uint32(2654435761)
    bits = lax.bitcast_convert_type(shard, f"uint{8 * shard.dtype.itemsize}").astype(jnp.uint32)
    mixed = (bits ^ index_hash) * np.uint32(2246822519)
    return jnp.sum(jnp.where(is_counted, mixed ^ (mixed >> 15), 0))
