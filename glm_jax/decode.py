"""Decode's step: draft, verify and sample, in one program.

With the last token at position p and two drafts:

    position        p - 1          p              p + 1          p + 2
    MTP layer       token -> d1    d1 -> d2
    model                          token -> s1    d1 -> s2       d2 -> s3

The output is s1, then s2 if d1 = s1, then s3 if d2 = s2 too. So every token is the model's own
sample, whatever the drafts were. The cache rows of rejected drafts lie past the request's end,
where nothing reads them before the next step rewrites them. The other rows are final, and the step
adds them to their pages' checksums.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.stages import Wrapped

from glm_jax.batch import Batch
from glm_jax.cache import DirectCache, Pools
from glm_jax.model import Activations, Glm, describe_layer, specs
from glm_jax.sampling import SamplingArrays, Scores, mask_unused, sample
from kvstore.checksums import Checksums
from kvstore.layout import PageLayout
from kvstore.paged import row_mapping
from sharding.collectives import all_tokens
from sharding.mesh import BY_RANK, EVERYWHERE, program


class RequestStates(NamedTuple):
    """Where each running request stands, by request index.

    It stays on the device, so a step never waits for the host to read the step before.
    """

    tokens: jax.Array  # [requests]: the last token, which is not yet in the cache
    positions: jax.Array  # [requests]: of that token
    states: jax.Array  # [requests, hidden]: the final state from which it was sampled


class DecodeBatch(NamedTuple):
    """The requests of one step, one in each row."""

    request_indices: jax.Array  # [rows]: into `RequestStates`; NOWHERE for padding
    max_lengths: jax.Array  # [rows]: the most tokens allowed, prompt included; 0 for padding
    tables: jax.Array  # [rows, pages]
    first_labels: jax.Array  # [rows]: a page that the step begins gets this label plus its number
    sampling: SamplingArrays  # [rows]


class Drafts(NamedTuple):
    tokens: jax.Array  # [rows, drafts]
    logprobs: jax.Array  # [rows, drafts]


class DecodeOutputs(NamedTuple):
    scores: Scores  # [rows * (1 + drafts)]: the model's samples
    num_new_tokens: jax.Array  # [rows]: how many of a row's samples are output
    drafts: Drafts
    num_proposed: jax.Array  # [rows]: drafts verified; fewer fit near a request's maximum length


class _DraftCarry(NamedTuple):
    """What one step of drafting passes to the next."""

    pools: Pools
    drafts: Drafts
    tokens: jax.Array  # [rows]: the latest token
    states: jax.Array  # [rows, hidden]: what it was sampled from
    topk_positions: jax.Array  # [rows, index_topk]


def decode_program(
    model: Glm,
    mesh: Mesh,
    vocab_size: int,
    layout: PageLayout,
    num_drafts: int,
    compiler_options: Mapping[str, str] | None = None,
) -> Wrapped:
    """(model's leaves, pools, request states, batch) -> (pools, request states, outputs).

    The pools and the request states are donated. Only ids below `vocab_size` are sampled.
    """
    structure = jax.tree.structure(model)
    width = 1 + num_drafts  # Tokens that the model reads for each request.
    page_size = layout.page_size

    def decode(
        weights: list[jax.Array], pools: Pools, running: RequestStates, requests: DecodeBatch
    ) -> tuple[Pools, RequestStates, DecodeOutputs]:
        model: Glm = jax.tree.unflatten(structure, weights)
        last = _read_states(running, requests.request_indices)
        pools, drafts = draft(model, pools, last, requests, num_drafts, vocab_size, layout)

        # Verify: sample after the last token and after each draft.
        positions = last.positions[:, None] + jnp.arange(width)
        fits = positions + 1 < requests.max_lengths[:, None]
        tokens = jnp.concatenate([last.tokens[:, None], drafts.tokens], 1)
        batch = Batch(tokens, jnp.where(fits, positions, -1), requests.tables)
        final_states, cache = model(batch, pools, layout)
        sampling = jax.tree.map(lambda setting: setting.repeat(width, 0), requests.sampling)
        logits = mask_unused(model.logits(final_states), vocab_size)
        scores = sample(logits, sampling, positions.ravel() + 1)
        model.store_mtp_rows(final_states, scores.tokens, batch, cache)

        # Accept the drafts up to the first that differs from the model's sample.
        agrees = fits[:, 1:] & (drafts.tokens == scores.tokens.reshape(-1, width)[:, :-1])
        num_accepted = jnp.cumprod(agrees, 1).sum(1)
        num_new_tokens = jnp.where(fits[:, 0], 1 + num_accepted, 0)
        newest = jnp.arange(len(tokens)) * width + num_accepted
        advanced = RequestStates(
            scores.tokens[newest], last.positions + num_new_tokens, final_states[newest]
        )
        running = _write_states(running, requests.request_indices, advanced)

        is_final = jnp.arange(width) < num_new_tokens[:, None]
        final_rows = row_mapping(requests.tables, jnp.where(is_final, positions, -1), page_size)
        labels = requests.first_labels[:, None] + positions // page_size
        pools = Checksums(layout).add_rows(cache.pools, final_rows, labels.ravel())

        outputs = DecodeOutputs(scores, num_new_tokens, drafts, num_proposed=fits[:, 1:].sum(1))
        return pools, running, jax.tree.map(all_tokens, outputs)

    return program(
        decode,
        mesh,
        inputs=(jax.tree.leaves(specs(model)), BY_RANK, BY_RANK, BY_RANK),
        outputs=(BY_RANK, BY_RANK, EVERYWHERE),
        donate=[1, 2],
        options={**model.kernels.compiler_options, **(compiler_options or {})},
    )


def draft(
    model: Glm,
    pools: Pools,
    last: RequestStates,
    requests: DecodeBatch,
    num_drafts: int,
    vocab_size: int,
    layout: PageLayout,
) -> tuple[Pools, Drafts]:
    """Runs the MTP layer `num_drafts` times.

    Each draft is drawn with the random key that the model will use at its position, so the two
    agree as often as they can.

    The first step's row is in the cache already, on a page that may be shared, so it is not
    written again. With index sharing the later steps read only the positions that the first one
    chose, so they write nothing either.
    """
    config = model.config
    num_rows = len(last.tokens)
    shape = (num_rows, num_drafts)
    no_drafts = Drafts(jnp.zeros(shape, jnp.int32), jnp.zeros(shape))
    if not num_drafts:
        return pools, no_drafts
    shares_index = config.index_share_for_mtp_iteration
    mtp_layer = describe_layer(config, config.num_hidden_layers)
    page_size = layout.page_size

    def draft_one(step: jax.Array, carry: _DraftCarry) -> _DraftCarry:
        assert model.mtp is not None
        # The row at position p drafts the token at p + 2, which is only of use if the model's
        # sample after it, at p + 3, fits in the request.
        positions = last.positions - 1 + step
        fits = positions + 3 < requests.max_lengths
        batch_positions = jnp.where(fits, positions, -1)[:, None]
        batch = Batch(carry.tokens[:, None], batch_positions, requests.tables)
        written = jnp.where(shares_index | (step == 0), -1, batch.positions)
        cache = DirectCache(carry.pools, row_mapping(requests.tables, written, page_size), layout)

        hidden = model.mtp(model.embed(carry.tokens), carry.states)
        layer = mtp_layer._replace(has_indexer=step == 0) if shares_index else mtp_layer
        output = model.decoder_layer(Activations(hidden, carry.topk_positions), layer, batch, cache)
        states = model.mtp.final_norm(output.hidden)

        sampling = requests.sampling._replace(wants_top=jnp.zeros((), bool))
        scores = sample(mask_unused(model.logits(states), vocab_size), sampling, positions + 2)
        drafts = Drafts(
            carry.drafts.tokens.at[:, step].set(scores.tokens),
            carry.drafts.logprobs.at[:, step].set(scores.logprobs),
        )
        return _DraftCarry(cache.pools, drafts, scores.tokens, states, output.topk_positions)

    no_positions = jnp.zeros((num_rows, config.index_topk), jnp.int32)
    carry = _DraftCarry(pools, no_drafts, last.tokens, last.states, no_positions)
    carry = lax.fori_loop(0, num_drafts, draft_one, carry)
    return carry.pools, carry.drafts


def add_request_program(mesh: Mesh) -> Wrapped:
    """(request states, request indices, new states) -> request states. The first is donated.

    Each rank is given one new state, and the request index for it or NOWHERE.
    """
    return program(_write_states, mesh, BY_RANK, BY_RANK, donate=[0])


def _read_states(running: RequestStates, indices: jax.Array) -> RequestStates:
    return jax.tree.map(lambda array: array.at[indices].get(mode="clip"), running)


def _write_states(running: RequestStates, indices: jax.Array, new: RequestStates) -> RequestStates:
    return jax.tree.map(lambda array, rows: array.at[indices].set(rows, mode="drop"), running, new)
