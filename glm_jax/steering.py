"""What changes a request's logits before they are sampled: its penalties, and a grammar's mask.

The order is that of transformers and vLLM: the bias, the repetition penalty, the frequency and
presence penalties, and then the tokens that are ruled out.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from glm_jax.rows import read_rows
from kvstore.paged import NOWHERE
from sharding.arithmetic import ceil_div

NO_TOKEN = -1


class PenaltyTables(NamedTuple):
    """One row for each request. They stay on the device, which keeps the counts up to date."""

    presence: jax.Array  # [requests]
    frequency: jax.Array  # [requests]
    repetition: jax.Array  # [requests]
    bias: jax.Array  # [requests, vocab]
    in_prompt: jax.Array  # [requests, vocab] bool
    counts: jax.Array  # [requests, vocab]: how often each token is in the output
    earliest: jax.Array  # [requests, vocab]: the first position that each token should take


class Masks(NamedTuple):
    """The tokens that a grammar allows, for each row of logits."""

    bits: jax.Array  # [rows, vocab / 8] uint8: a bit for each token, the lowest first
    is_masked: jax.Array  # [rows]: if not, the row's bits mean nothing


class Steering(NamedTuple):
    tables: PenaltyTables
    table_rows: jax.Array  # [rows]: into the tables; NOWHERE for a request with no penalties
    # [rows, any]: output that comes before the row's token and is not in the counts, or NO_TOKEN.
    uncounted: jax.Array
    masks: Masks | None = None


class Steered(NamedTuple):
    logits: jax.Array  # [rows, vocab]
    # [rows]: the model had little say. Its best token has changed, or most tokens are ruled out.
    is_forced: jax.Array
    is_stuck: jax.Array  # [rows]: no token is allowed, so the row's sample means nothing


def steer(logits: jax.Array, steering: Steering, positions: jax.Array) -> Steered:
    """`logits` [rows, vocab] are for the tokens at `positions` [rows]."""
    masks = steering.masks
    is_penalized = steering.table_rows != NOWHERE

    def change() -> Steered:
        tables = read_rows(steering.tables, steering.table_rows)
        penalized = _penalize(logits, tables, steering.uncounted)
        changed = jnp.where(is_penalized[:, None], penalized, logits)

        is_token = logits != -jnp.inf
        allowed = is_token
        if masks is not None:
            in_mask = jnp.unpackbits(masks.bits, axis=1, count=logits.shape[1], bitorder="little")
            allowed &= in_mask.astype(bool) | ~masks.is_masked[:, None]
        # A reply whose grammar cannot go on must end, however short it is.
        is_early = is_penalized[:, None] & (positions[:, None] < tables.earliest)
        on_time = allowed & ~is_early
        allowed = jnp.where(on_time.any(1, keepdims=True), on_time, allowed)
        changed = jnp.where(allowed, changed, -jnp.inf)

        num_allowed = allowed.sum(1)
        has_new_best = changed.argmax(1) != logits.argmax(1)
        is_forced = has_new_best | (2 * num_allowed < is_token.sum(1))
        return Steered(changed, is_forced, is_stuck=(num_allowed == 0) & is_token.any(1))

    def keep() -> Steered:
        never = jnp.zeros(len(logits), bool)
        return Steered(logits, never, never)

    is_steered = is_penalized if masks is None else is_penalized | masks.is_masked
    return lax.cond(is_steered.any(), change, keep)


def _penalize(logits: jax.Array, tables: PenaltyTables, uncounted: jax.Array) -> jax.Array:
    """`tables` has a row for each row of `logits`."""
    counts = tables.counts
    for tokens in uncounted.T:
        counts += jnp.arange(logits.shape[1]) == tokens[:, None]
    in_output = counts > 0

    logits += tables.bias
    repetition = tables.repetition[:, None]
    repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(tables.in_prompt | in_output, repeated, logits)
    return logits - tables.frequency[:, None] * counts - tables.presence[:, None] * in_output


def count_tokens(
    tables: PenaltyTables, table_rows: jax.Array, tokens: jax.Array, num_tokens: jax.Array
) -> PenaltyTables:
    """Counts the first `num_tokens` [rows] of each row of `tokens` [rows, any] as output."""
    is_output = jnp.arange(tokens.shape[1]) < num_tokens[:, None]
    counts = tables.counts.at[table_rows[:, None], tokens]
    return tables._replace(counts=counts.add(is_output.astype(jnp.int32), mode="drop"))


def table_shapes(num_requests: int, vocab_size: int) -> PenaltyTables:
    by_request = (num_requests,)
    by_token = (num_requests, vocab_size)
    return PenaltyTables(
        presence=_shape(by_request, jnp.float32),
        frequency=_shape(by_request, jnp.float32),
        repetition=_shape(by_request, jnp.float32),
        bias=_shape(by_token, jnp.float32),
        in_prompt=_shape(by_token, jnp.bool_),
        counts=_shape(by_token, jnp.int32),
        earliest=_shape(by_token, jnp.int32),
    )


def mask_shapes(num_rows: int, vocab_size: int) -> Masks:
    bits = _shape((num_rows, ceil_div(vocab_size, 8)), jnp.uint8)
    return Masks(bits, is_masked=_shape((num_rows,), jnp.bool_))


def _shape(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Typed `Any` because it fills fields that are annotated for arrays."""
    return jax.ShapeDtypeStruct(shape, dtype)
