"""Sampling and log-probabilities, on the device."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.limits import TOP_LOGPROBS


class SamplingArrays(NamedTuple):
    """One entry a row."""

    temperature: jax.Array  # 0 is greedy
    top_p: jax.Array
    top_k: jax.Array  # 0 is no limit
    seed: jax.Array  # [rows, 2] uint32
    wants_top: jax.Array  # whether `Scores.top_*` will be read


class Scores(NamedTuple):
    """Tokens with their log-probabilities before temperature, and the likeliest alternatives."""

    tokens: jax.Array  # [rows]
    logprobs: jax.Array  # [rows]
    top_tokens: jax.Array  # [rows, TOP_LOGPROBS]
    top_logprobs: jax.Array  # [rows, TOP_LOGPROBS]


def score(logits: jax.Array, tokens: jax.Array, wants_top: jax.Array) -> Scores:
    logprobs = jax.nn.log_softmax(logits)
    shape = (len(logits), min(TOP_LOGPROBS, logits.shape[1]))
    top_logprobs, top_tokens = lax.cond(
        wants_top,
        lambda: tuple(lax.top_k(logprobs, shape[1])),
        lambda: (jnp.zeros(shape), jnp.zeros(shape, jnp.int32)),
    )
    return Scores(
        tokens, jnp.take_along_axis(logprobs, tokens[:, None], 1)[:, 0], top_tokens, top_logprobs
    )


def sample(logits: jax.Array, settings: SamplingArrays, positions: jax.Array) -> Scores:
    """The token at `positions` [rows], drawn with the key (seed, position): batching and pauses cannot change it."""
    greedy = jnp.argmax(logits, -1)

    def draw() -> jax.Array:
        temperature = jnp.maximum(settings.temperature, 1e-20)[:, None]
        scaled = (logits - logits.max(-1, keepdims=True)) / temperature
        scaled = _keep(scaled, lambda: jnp.ones_like(scaled), settings.top_k, settings.top_k > 0)
        scaled = _keep(
            scaled,
            lambda: jax.nn.softmax(scaled),
            jnp.maximum(settings.top_p, 1e-30),
            settings.top_p < 1,
        )
        keys = jax.vmap(jax.random.fold_in)(
            jax.random.wrap_key_data(settings.seed, impl="threefry2x32"), positions
        )
        return jnp.where(
            settings.temperature > 0, jax.vmap(jax.random.categorical)(keys, scaled), greedy
        )

    tokens = lax.cond(jnp.any(settings.temperature > 0), draw, lambda: greedy)
    return score(logits, tokens, jnp.any(settings.wants_top))


def _keep(
    scaled: jax.Array, weigh: Callable[[], jax.Array], target: jax.Array, limited: jax.Array
) -> jax.Array:
    """In the `limited` rows, keeps the fewest best logits whose weights reach `target`, and those that tie with them.

    It finds the cut a bit at a time, which costs an accelerator far less than sorting the vocabulary.
    """

    def cut() -> jax.Array:
        # No logit is positive, so the bits of its magnitude rank it.
        distance = lax.bitcast_convert_type(jnp.abs(scaled), jnp.int32)
        weights = weigh()

        def next_bit(i: jax.Array, limit: jax.Array) -> jax.Array:
            trial = limit | (1 << (30 - i))
            return jnp.where(
                jnp.sum(jnp.where(distance < trial[:, None], weights, 0), -1) < target, trial, limit
            )

        limit = lax.fori_loop(0, 31, next_bit, jnp.zeros(len(scaled), jnp.int32))
        return jnp.where(limited[:, None] & (distance > limit[:, None]), -jnp.inf, scaled)

    return lax.cond(jnp.any(limited), cut, lambda: scaled)


def mask_unused(logits: jax.Array, tokens: int) -> jax.Array:
    """GLM-5's embedding has more rows than its tokenizer has `tokens`. Those ids must never be sampled."""
    return jnp.where(jnp.arange(logits.shape[1]) < tokens, logits, -jnp.inf)
