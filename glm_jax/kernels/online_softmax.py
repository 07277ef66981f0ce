"""Attention's softmax and weighted sum, a block of rows at a time. It runs inside kernels too."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from glm_jax.kernels.numerics import MASKED


class OnlineSoftmax(NamedTuple):
    """The blocks so far, in float32. A row's weight is exp(its score - `max_score`)."""

    max_score: jax.Array  # [..., 1]
    total: jax.Array  # [..., 1]: the sum of the weights
    mixed: jax.Array  # [..., width]: the sum of the weighted values

    @classmethod
    def empty(cls, shape: tuple[int, ...], width: int) -> "OnlineSoftmax":
        max_score = jnp.full((*shape, 1), MASKED, jnp.float32)
        return cls(max_score, jnp.zeros((*shape, 1)), jnp.zeros((*shape, width)))

    def add(self, scores: jax.Array, mix: Callable[[jax.Array], jax.Array]) -> "OnlineSoftmax":
        """`scores` are [..., rows], and `mix` multiplies weights of that shape by the values."""
        old = self.rescaled(jnp.maximum(self.max_score, scores.max(-1, keepdims=True)))
        weights = jnp.exp(scores - old.max_score)
        total = old.total + weights.sum(-1, keepdims=True)
        return OnlineSoftmax(old.max_score, total, old.mixed + mix(weights))

    def rescaled(self, max_score: jax.Array) -> "OnlineSoftmax":
        """The same sums, relative to a `max_score` that is no smaller."""
        factor = jnp.exp(self.max_score - max_score)
        return OnlineSoftmax(max_score, factor * self.total, factor * self.mixed)

    def result(self) -> jax.Array:
        # The largest score has weight 1, so the total is below 1 only if no block was added.
        return self.mixed / jnp.maximum(self.total, 1)
