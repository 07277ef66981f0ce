"""Exact top-k without a sort. Ties go to the lower position."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

WORD = 32
LOWEST = jnp.iinfo(jnp.int32).min


def reference(scores: jax.Array, k: int) -> jax.Array:
    return jnp.sort(jnp.argsort(-scores, stable=True)[:, :k])


def ranked(scores: jax.Array) -> jax.Array:
    """float32 -> int32 in the same order, with -0.0 equal to 0.0."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.where(bits < 0, LOWEST - bits, bits)


def top_k(keys: jax.Array, k: int) -> jax.Array:
    """The positions of the `k` largest of `keys` [rows, width], int32 -> [rows, k], ascending. WORD divides width."""
    places = jnp.arange(keys.shape[1], dtype=jnp.int32)

    def count(mask: jax.Array) -> jax.Array:
        return jnp.sum(mask, 1, jnp.int32, keepdims=True)

    # The k-th largest key, a bit at a time. Adding the top bit to LOWEST wraps around to 0.
    cut = largest(lambda trial: count(keys >= trial) >= k, jnp.full((len(keys), 1), LOWEST), 32)
    # Then how far along its ties are still taken. Mostly there are none, and no bit has to be tried.
    room = k - count(keys > cut)
    width_bits = len(places).bit_length()
    bits = jnp.where(jnp.any(count(keys == cut) > room), width_bits, 0)
    end = largest(
        lambda trial: count((keys == cut) & (places < trial)) <= room, jnp.zeros_like(cut), bits
    )
    return _set_places((keys > cut) | ((keys == cut) & ((places < end) | (bits == 0))), k)


def largest(
    holds: Callable[[jax.Array], jax.Array], start: jax.Array, bits: jax.Array | int
) -> jax.Array:
    """The largest value below start + 2**bits for which `holds`, which must hold for all smaller ones too."""

    def next_bit(i: jax.Array, value: jax.Array) -> jax.Array:
        trial = value + (jnp.int32(1) << (bits - 1 - i))
        return jnp.where(holds(trial), trial, value)

    return lax.fori_loop(0, bits, next_bit, start)


def _set_places(mask: jax.Array, k: int) -> jax.Array:
    """Where the `k` true values of each row are. Counting them a word at a time is much cheaper than one by one."""
    bits = mask.reshape(len(mask), -1, WORD).astype(jnp.uint32) << jnp.arange(
        WORD, dtype=jnp.uint32
    )
    packing = jnp.sum(bits, -1)
    counts = lax.population_count(packing).astype(jnp.int32)
    before = jnp.cumsum(counts, 1) - counts
    wanted = jnp.arange(k)
    zero = jnp.zeros((len(mask), k), jnp.int32)
    width = packing.shape[1]

    def at(array: jax.Array, word: jax.Array) -> jax.Array:
        return jnp.take_along_axis(array, word, 1, mode="clip")

    word = largest(
        lambda trial: (trial < width) & (at(before, trial) <= wanted), zero, width.bit_length()
    )
    own = at(packing, word)
    skip = wanted - at(before, word)
    bit = largest(
        lambda trial: lax.population_count(own << (WORD - trial).astype(jnp.uint32)) <= skip,
        zero,
        5,
    )
    return word * WORD + bit
