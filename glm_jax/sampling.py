"""Sampling and log-probabilities, on the device."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.limits import TOP_LOGPROBS


class SamplingArrays(NamedTuple):
    """The sampling options, with one entry for each row of logits."""

    temperature: jax.Array  # 0 is greedy
    top_p: jax.Array
    top_k: jax.Array  # 0 is no limit
    min_p: jax.Array
    seed: jax.Array  # [rows, 2] uint32
    wants_top: jax.Array  # whether `Scores.top_*` will be read


class Scores(NamedTuple):
    """Tokens with their log-probabilities before temperature, and the likeliest alternatives."""

    tokens: jax.Array  # [rows]
    logprobs: jax.Array  # [rows]
    top_tokens: jax.Array  # [rows, TOP_LOGPROBS]
    top_logprobs: jax.Array  # [rows, TOP_LOGPROBS]


def score(logits: jax.Array, tokens: jax.Array, wants_top: jax.Array) -> Scores:
    """The log-probabilities of `tokens` [rows]. Unless `wants_top`, the alternatives are zeros."""
    logprobs = jax.nn.log_softmax(logits)
    num_top = min(TOP_LOGPROBS, logits.shape[1])
    shape = (len(logits), num_top)
    top_logprobs, top_tokens = lax.cond(
        wants_top,
        lambda: tuple(lax.top_k(logprobs, num_top)),
        lambda: (jnp.zeros(shape), jnp.zeros(shape, jnp.int32)),
    )
    token_logprobs = jnp.take_along_axis(logprobs, tokens[:, None], 1)[:, 0]
    return Scores(tokens, token_logprobs, top_tokens, top_logprobs)


def sample(logits: jax.Array, sampling: SamplingArrays, positions: jax.Array) -> jax.Array:
    """Samples the tokens at `positions` [rows].

    A token's random key is (seed, position), so neither batching nor a pause can change it.
    """
    greedy = jnp.argmax(logits, -1)

    def draw() -> jax.Array:
        temperature = jnp.maximum(sampling.temperature, 1e-20)[:, None]
        scaled = (logits - logits.max(-1, keepdims=True)) / temperature
        scaled = _keep_best(scaled, jnp.ones_like, sampling.top_k, sampling.top_k > 0)
        top_p = jnp.maximum(sampling.top_p, 1e-30)  # So that the best token is always kept.
        scaled = _keep_best(scaled, jax.nn.softmax, top_p, sampling.top_p < 1)
        scaled = jnp.where(scaled < jnp.log(sampling.min_p)[:, None], -jnp.inf, scaled)
        seeds = jax.random.wrap_key_data(sampling.seed, impl="threefry2x32")
        keys = jax.vmap(jax.random.fold_in)(seeds, positions)
        is_random = sampling.temperature > 0
        return jnp.where(is_random, jax.vmap(jax.random.categorical)(keys, scaled), greedy)

    return lax.cond(jnp.any(sampling.temperature > 0), draw, lambda: greedy)


def _keep_best(
    logits: jax.Array,
    weigh: Callable[[jax.Array], jax.Array],
    target: jax.Array,
    is_limited: jax.Array,
) -> jax.Array:
    """Keeps the fewest best logits whose weights add up to `target` [rows], and masks the others.

    With weights of 1 this is top-k, and with probabilities it is top-p. Logits that tie with a kept
    one are kept too. Rows where `is_limited` is false stay as they are. No logit may be positive.

    The threshold is found one bit at a time, which costs an accelerator far less than sorting.
    """

    def mask_rest() -> jax.Array:
        # The bits of a float's magnitude, read as an integer, grow with that magnitude.
        distance = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)
        weights = weigh(logits)

        def next_bit(i: jax.Array, threshold: jax.Array) -> jax.Array:
            trial = threshold | (1 << (30 - i))
            weight_below = jnp.sum(jnp.where(distance < trial[:, None], weights, 0), -1)
            return jnp.where(weight_below < target, trial, threshold)

        threshold = lax.fori_loop(0, 31, next_bit, jnp.zeros(len(logits), jnp.int32))
        return jnp.where(is_limited[:, None] & (distance > threshold[:, None]), -jnp.inf, logits)

    return lax.cond(jnp.any(is_limited), mask_rest, lambda: logits)


def mask_unused(logits: jax.Array, vocab_size: int) -> jax.Array:
    """Masks the ids from the tokenizer's `vocab_size` up: GLM-5's embedding has spare rows."""
    return jnp.where(jnp.arange(logits.shape[1]) < vocab_size, logits, -jnp.inf)
