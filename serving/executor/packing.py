"""Lays a prefill step's chunks out as arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glm_jax.batch import Batch
from glm_jax.forward import QUERY_TILE
from glm_jax.prefill import Paging, SamplingInputs
from kvstore.paged import NOWHERE, SlotMapping
from serving.executor.base import settings_of
from serving.executor.sizing import Sizes
from serving.scheduler.commands import Chunk

STEP_REQUESTS = 32  # The most that can share a step: each costs a row of logits.


class Packed(NamedTuple):
    batch: Batch
    paging: Paging
    ends: SamplingInputs
    rows: list[np.ndarray]  # For each chunk, where its tokens are among all ranks' tokens.


def tiles_of(chunk: Chunk) -> int:
    return -(-len(chunk.tokens) // QUERY_TILE)


def pack(chunks: Sequence[Chunk], ranks: int, tiles: int, sizes: Sizes) -> Packed:
    """Each rank has `tiles` tiles. They are dealt round-robin, so that the ranks' causal work is even."""
    size = sizes.layout.page_size
    total = ranks * tiles * QUERY_TILE
    requests = min(STEP_REQUESTS, ranks * tiles)

    def filled(shape: Any, value: int) -> Any:
        return np.full(shape, value, np.int32)

    tokens = filled(total, 0)
    next_tokens = filled(total, 0)
    positions = filled(total, -1)
    in_pool = filled(total, NOWHERE)
    in_scratch = filled(total, NOWHERE)
    tables = np.zeros((ranks * tiles, sizes.context_pages), np.int32)
    last = filled(requests, NOWHERE)
    first_positions = filled(requests, 0)

    # Scratch pages are numbered with those that hold earlier rows first: only they need sending.
    earlier = dict.fromkeys(
        page for chunk in chunks for page in chunk.pages[: -(-chunk.start // size)]
    )
    scratch = {
        page: i
        for i, page in enumerate(
            earlier | dict.fromkeys(p for chunk in chunks for p in chunk.pages)
        )
    }
    all_rows = []
    dealt = 0
    for i, chunk in enumerate(chunks):
        turn, rank = np.divmod(dealt + np.arange(tiles_of(chunk)), ranks)
        own = rank * tiles + turn
        dealt = dealt + tiles_of(chunk)
        rows = (own[:, None] * QUERY_TILE + np.arange(QUERY_TILE)).ravel()[: len(chunk.tokens)]
        at = chunk.start + np.arange(len(rows))
        table = np.array([scratch[page] for page in chunk.pages])
        tokens[rows] = chunk.tokens
        next_tokens[rows] = (*chunk.tokens[1:], chunk.next_token or 0)
        positions[rows] = at
        in_pool[rows] = np.array(chunk.pages)[at // size]
        in_scratch[rows] = table[at // size]
        tables[own, : len(table)] = table
        if chunk.next_token is None:
            last[i] = rows[-1]
            first_positions[i] = at[-1] + 1
        all_rows.append(rows)

    listed = filled(sizes.scratch_pages, 0)
    listed[: len(earlier)] = list(earlier)
    offsets = positions % size
    paging = Paging(
        SlotMapping(in_pool, offsets),
        SlotMapping(in_scratch, offsets),
        listed,
        filled((), len(earlier)),
    )
    settings = settings_of([chunk.sampling for chunk in chunks] + [None] * (requests - len(chunks)))
    ends = SamplingInputs(
        next_tokens,
        last,
        first_positions,
        settings,
        filled((), any(c.scores_prompt for c in chunks)) > 0,
    )
    batch = Batch(tokens.reshape(-1, QUERY_TILE), positions.reshape(-1, QUERY_TILE), tables)  # type: ignore[arg-type]
    return Packed(batch, paging, ends, all_rows)
