"""Decode's step: draft, verify and sample, in one program.

With the last token at position p and two drafts:

    position        p - 1          p              p + 1          p + 2
    MTP layer       token -> d1    d1 -> d2
    model                          token -> s1    d1 -> s2       d2 -> s3

It gives s1, then s2 if d1 = s1, then s3 if d2 = s2 too. So every token is the model's own sample, whatever the drafts.
The rows of rejected drafts lie past the request's end, where nothing reads them before the next step rewrites them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from glm_jax.batch import Batch
from glm_jax.config import INDEX
from glm_jax.forward import DirectCache, Pools, run_layers
from glm_jax.model import Glm, describe_layer, specs
from glm_jax.sampling import SamplingArrays, Scores, mask_unused, sample
from kvstore.layout import PageLayout
from kvstore.paged import places
from sharding.collectives import all_tokens
from sharding.mesh import BY_RANK, EVERYWHERE, program


class RequestStates(NamedTuple):
    """Where each running request stands. It stays on the device, so a step never waits for the host."""

    tokens: jax.Array  # [seats]: the last token, which is not yet in the cache
    positions: jax.Array  # [seats]: of that token
    states: jax.Array  # [seats, hidden]: the final state from which it was sampled


class Rows(NamedTuple):
    """The requests of one step."""

    seats: jax.Array  # [rows]: NOWHERE for padding
    ends: (
        jax.Array
    )  # [rows]: the most tokens that each may have, its prompt's included. 0 for padding
    tables: jax.Array  # [rows, pages]
    settings: SamplingArrays  # [rows]


class Drafts(NamedTuple):
    tokens: jax.Array  # [rows, drafts]
    logprobs: jax.Array  # [rows, drafts]


class Results(NamedTuple):
    scores: Scores  # [rows * (1 + drafts)]
    kept: jax.Array  # [rows]: how many of a row's samples are output
    drafts: Drafts
    proposed: (
        jax.Array
    )  # [rows]: how many drafts were verified. Near its end a request has room for fewer


def decode_program(
    model: Glm, mesh: Mesh, vocabulary: int, layout: PageLayout | None, drafts: int
) -> Any:
    """(model's leaves, pools, seats, rows) -> (pools, seats, verified). `pools` and `seats` are donated."""
    structure = jax.tree.structure(model)
    width = 1 + drafts

    def decode(
        leaves: list[jax.Array], pools: Pools, seats: RequestStates, rows: Rows
    ) -> tuple[Pools, RequestStates, Results]:
        model = jax.tree.unflatten(structure, leaves)
        last = RequestStates(*(array.at[rows.seats].get(mode="clip") for array in seats))
        pools, guesses = draft(model, pools, last, rows, drafts, vocabulary, layout)

        positions = last.positions[:, None] + jnp.arange(width)
        live = positions + 1 < rows.ends[:, None]
        tokens = jnp.concatenate([last.tokens[:, None], guesses.tokens], 1)
        batch = Batch(tokens, jnp.where(live, positions, -1), rows.tables)
        final, cache = run_layers(model, pools, batch, layout)
        settings = jax.tree.map(lambda setting: setting.repeat(width, 0), rows.settings)
        scores = sample(
            mask_unused(model.logits(final), vocabulary), settings, positions.ravel() + 1
        )
        model.store_mtp_rows(final, scores.tokens, batch, cache)

        agrees = live[:, 1:] & (guesses.tokens == scores.tokens.reshape(-1, width)[:, :-1])
        accepted = jnp.cumprod(agrees, 1).sum(1)
        kept = live[:, 0] + accepted
        newest = jnp.arange(len(tokens)) * width + accepted
        moved = RequestStates(scores.tokens[newest], last.positions + kept, final[newest])
        seats = RequestStates(
            *(
                array.at[rows.seats].set(new, mode="drop")
                for array, new in zip(seats, moved, strict=True)
            )
        )
        return (
            cache.pools,
            seats,
            jax.tree.map(all_tokens, Results(scores, kept, guesses, live[:, 1:].sum(1))),
        )

    inputs = (jax.tree.leaves(specs(model)), BY_RANK, BY_RANK, BY_RANK)
    return program(
        decode,
        mesh,
        inputs,
        (BY_RANK, BY_RANK, EVERYWHERE),
        donate=[1, 2],
        options=model.kernels.compiler_options,
    )


def draft(
    model: Glm,
    pools: Pools,
    last: RequestStates,
    rows: Rows,
    count: int,
    vocabulary: int,
    layout: PageLayout | None,
) -> tuple[Pools, Drafts]:
    """Each draft is drawn with the key that the model will use at its position, so the two agree as often as they can.

    The first step's own row is in the cache already, on a page that may be shared, so it is not written again. With
    index sharing the later steps read only what the first one chose, and write nothing either.
    """
    config = model.config
    shape = (len(last.tokens), count)
    drafts = Drafts(jnp.zeros(shape, jnp.int32), jnp.zeros(shape))
    if not count:
        return pools, drafts
    shares = config.index_share_for_mtp_iteration
    at = describe_layer(config, config.num_hidden_layers)

    def one_step(step: jax.Array, carry: Any) -> Any:
        pools, drafts, tokens, states, chosen = carry
        assert model.mtp is not None
        positions = last.positions - 1 + step
        batch = Batch(
            tokens[:, None],
            jnp.where(positions + 3 < rows.ends, positions, -1)[:, None],
            rows.tables,
        )
        written = jnp.where(shares | (step == 0), -1, batch.positions)
        cache = DirectCache(pools, places(rows.tables, written, pools[INDEX].shape[2]), layout)
        joined = model.mtp(model.embed(tokens), states)
        h, chosen = model.layer(
            joined, chosen, at._replace(has_indexer=step == 0) if shares else at, batch, cache
        )
        states = model.mtp.final_norm(h)
        settings = rows.settings._replace(wants_top=jnp.zeros((), bool))
        scores = sample(mask_unused(model.logits(states), vocabulary), settings, positions + 2)
        drafts = Drafts(
            drafts.tokens.at[:, step].set(scores.tokens),
            drafts.logprobs.at[:, step].set(scores.logprobs),
        )
        return cache.pools, drafts, scores.tokens, states, chosen

    chosen = jnp.zeros((len(last.tokens), config.index_topk), jnp.int32)
    return lax.fori_loop(0, count, one_step, (pools, drafts, last.tokens, last.states, chosen))[:2]


def seat_program(mesh: Mesh) -> Any:
    """(seats, places, newcomers) -> seats. Each rank is given one newcomer, and its seat or NOWHERE."""

    def request_index(
        seats: RequestStates, place: jax.Array, newcomer: RequestStates
    ) -> RequestStates:
        return jax.tree.map(
            lambda array, new: array.at[place].set(new, mode="drop"), seats, newcomer
        )

    return program(request_index, mesh, BY_RANK, BY_RANK, donate=[0])
