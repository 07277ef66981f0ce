"""Exact top-k without a sort. Ties go to the lower position."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

WORD = 32  # Bits.
LOWEST = jnp.iinfo(jnp.int32).min


def reference(scores: jax.Array, k: int) -> jax.Array:
    return jnp.sort(jnp.argsort(-scores, stable=True)[:, :k])


def ranked(scores: jax.Array) -> jax.Array:
    """float32 -> int32 in the same order, with -0.0 equal to 0.0."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.where(bits < 0, LOWEST - bits, bits)


def top_k(keys: jax.Array, k: int) -> jax.Array:
    """The positions of each row's `k` largest `keys`, ascending: [rows, width] -> [rows, k].

    `keys` are int32, and WORD divides their width.
    """
    positions = jnp.arange(keys.shape[1], dtype=jnp.int32)

    def count(mask: jax.Array) -> jax.Array:
        return jnp.sum(mask, 1, jnp.int32, keepdims=True)

    # Find the k-th largest key, a bit at a time. Adding the top bit to LOWEST wraps around to 0.
    lowest = jnp.full((len(keys), 1), LOWEST)
    threshold = largest(lambda trial: count(keys >= trial) >= k, lowest, 32)

    # Find the position up to which keys equal to it are taken. Usually there is space for all of
    # them in every row, and this search runs for no bits.
    room_for_ties = k - count(keys > threshold)
    too_many_ties = _has_too_many_ties(count(keys == threshold), room_for_ties)
    bits = jnp.where(too_many_ties, len(positions).bit_length(), 0)

    def ties_fit(end: jax.Array) -> jax.Array:
        return count((keys == threshold) & (positions < end)) <= room_for_ties

    ties_end = largest(ties_fit, jnp.zeros_like(threshold), bits)
    is_above = keys > threshold
    is_taken_tie = (keys == threshold) & ((positions < ties_end) | (bits == 0))
    return _true_positions(is_above | is_taken_tie, k)


@jax.jit  # So that `experiments.cost` finds it by name.
def _has_too_many_ties(ties: jax.Array, room_for_ties: jax.Array) -> jax.Array:
    return jnp.any(ties > room_for_ties)


def largest(
    holds: Callable[[jax.Array], jax.Array], start: jax.Array, bits: jax.Array | int
) -> jax.Array:
    """Binary search for the largest value below `start` + 2**`bits` for which `holds` is true.

    `holds` must be true for all smaller values too.
    """

    def next_bit(i: jax.Array, value: jax.Array) -> jax.Array:
        trial = value + (jnp.int32(1) << (bits - 1 - i))
        return jnp.where(holds(trial), trial, value)

    return lax.fori_loop(0, bits, next_bit, start)


def _true_positions(mask: jax.Array, k: int) -> jax.Array:
    """Where the `k` true values of each row are.

    The mask is packed into words, because counting a word's bits is much cheaper than counting
    values one by one. Output j is then the set bit that has j others before it.
    """
    bits = mask.reshape(len(mask), -1, WORD).astype(jnp.uint32)
    words = jnp.sum(bits << jnp.arange(WORD, dtype=jnp.uint32), -1)
    num_words = words.shape[1]
    counts = lax.population_count(words).astype(jnp.int32)
    counts_before = jnp.cumsum(counts, 1) - counts
    wanted = jnp.arange(k)
    zero = jnp.zeros((len(mask), k), jnp.int32)

    def take(array: jax.Array, index: jax.Array) -> jax.Array:
        return jnp.take_along_axis(array, index, 1, mode="clip")

    def word_is_not_past(index: jax.Array) -> jax.Array:
        return (index < num_words) & (take(counts_before, index) <= wanted)

    word_index = largest(word_is_not_past, zero, num_words.bit_length())
    word = take(words, word_index)
    wanted_in_word = wanted - take(counts_before, word_index)

    def bit_is_not_past(index: jax.Array) -> jax.Array:
        lower_bits = word << (WORD - index).astype(jnp.uint32)
        return lax.population_count(lower_bits) <= wanted_in_word

    bit_index = largest(bit_is_not_past, zero, 5)  # 2**5 is WORD.
    return word_index * WORD + bit_index
