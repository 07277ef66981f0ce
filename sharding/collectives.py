"""What devices send each other inside a program."""

import jax
import jax.numpy as jnp
from jax import lax

from sharding.mesh import DATA, TP


def all_tokens(local: jax.Array) -> jax.Array:
    """[tokens, ...] of this rank -> [ranks * tokens, ...]."""
    return lax.all_gather(local, DATA, tiled=True)


def own_tokens(gathered: jax.Array) -> jax.Array:
    """[ranks * tokens, ...] -> this rank's [tokens, ...]. Nothing is sent."""
    size = len(gathered) // lax.axis_size(DATA)
    return lax.dynamic_slice_in_dim(gathered, lax.axis_index(DATA) * size, size)


def sum_to_own_tokens(partial: jax.Array) -> jax.Array:
    """Sums [ranks * tokens, ...] over the ranks, and leaves each its own [tokens, ...]."""
    return lax.psum_scatter(partial, DATA, tiled=True)


def sum_over_tp(partial: jax.Array) -> jax.Array:
    return lax.psum(partial, TP)


def broadcast(value: jax.Array, is_source: jax.Array, axis: str) -> jax.Array:
    """The `value` of the one device along `axis` where `is_source` holds.

    It is a masked sum because `lax.pbroadcast` runs only on GPUs.
    """
    return lax.psum(jnp.where(is_source, value, 0), axis)


def expert_rank() -> jax.Array:
    """This device's index among all devices of the mesh, over which the experts are split."""
    return lax.axis_index((DATA, TP))
