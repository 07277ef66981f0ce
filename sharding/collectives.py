"""What devices send each other inside a program."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from sharding.mesh import DATA, TP


def all_tokens(local: jax.Array) -> jax.Array:
    """[tokens, ...] of this rank -> [ranks * tokens, ...]."""
    return lax.all_gather(local, DATA, tiled=True)


def all_tokens_together[Tree](local: Tree) -> Tree:
    """`all_tokens` of every [tokens, width] array in a tree, for the fixed cost of one collective.

    They travel side by side as integers of the narrowest type among them. So the arrays of that
    type, which should be the large ones, keep their layout in memory.
    """
    if is_one_rank():
        return local
    arrays, structure = jax.tree.flatten(local)
    word = jnp.dtype(f"uint{8 * min(array.itemsize for array in arrays)}")
    words = [array.view(word) for array in arrays]
    ends = list(itertools.accumulate(part.shape[1] for part in words))
    parts = jnp.split(all_tokens(jnp.concatenate(words, 1)), ends[:-1], 1)
    gathered = [part.view(array.dtype) for part, array in zip(parts, arrays, strict=True)]
    return jax.tree.unflatten(structure, gathered)


def is_one_rank() -> bool:
    """Whether this rank's tokens are all the tokens."""
    return lax.axis_size(DATA) == 1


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
