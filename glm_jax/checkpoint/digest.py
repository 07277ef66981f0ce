"""A name for a model's config and every bit of its weights, whatever their mesh."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from glm_jax.model import Glm, specs
from glm_jax.weights import weights_of
from sharding.mesh import DATA, EVERYWHERE, TP, program


def digest(model: Glm) -> str:
    """It tells mistakes apart, not forgeries."""
    mesh = jax.tree.leaves(model)[0].sharding.mesh
    shares = np.asarray(program(_checksums, mesh, (specs(model),), EVERYWHERE)(model))
    return hashlib.sha256(
        model.config.model_dump_json().encode() + shares.sum(0, np.uint32).tobytes()
    ).hexdigest()


def _checksums(model: Glm) -> jax.Array:
    """Every device's share of each array's sum."""
    sums = []
    # In the order of the checkpoint's names, so that the modules' structure does not matter.
    for weight in sorted(weights_of(model), key=lambda weight: weight.stack.name):
        (value, scale) = weight.arrays
        spec = weight.stack.split.value
        sums.append(_checksum(value, spec))
        if scale is not None and (block := model.config.fp8_block):
            sizes = zip(block, scale.shape[-2:], value.shape[-2:], strict=True)
            sums.append(
                _checksum(scale, spec, *(size * scales // values for size, scales, values in sizes))
            )
    return lax.all_gather(jnp.stack(sums), (DATA, TP))


def _checksum(shard: jax.Array, spec: PartitionSpec, *repeats: int) -> jax.Array:
    """Counts each value once: not in its replicas, nor where a mesh `repeats` it along the last axes."""
    named = jax.tree.leaves(tuple(spec))
    counts = jnp.all(jnp.array([axis in named or lax.axis_index(axis) == 0 for axis in (DATA, TP)]))
    place = jnp.uint32(0)
    for i, repeat in enumerate((1,) * (shard.ndim - len(repeats)) + repeats):
        index = lax.broadcasted_iota(jnp.uint32, shard.shape, i)
        if i < len(spec) and spec[i]:
            index += lax.axis_index(spec[i]).astype(jnp.uint32) * shard.shape[i]
        if repeat > 1:
            index, counts = index // repeat, counts & (index % repeat == 0)
        place = (place + index) * np.uint32(2654435761)
    bits = lax.bitcast_convert_type(shard, f"uint{8 * shard.dtype.itemsize}").astype(jnp.uint32)
    mixed = (bits ^ place) * np.uint32(2246822519)
    return jnp.sum(jnp.where(counts, mixed ^ (mixed >> 15), 0))
