"""Lays a prefill step's chunks out as arrays, on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glm_jax.batch import Batch
from glm_jax.forward import QUERY_TILE
from glm_jax.prefill import STEP_REQUESTS, PrefillInputs, SamplingInputs
from glm_jax.scratch import PrefillPaging
from kvstore.paged import NOWHERE, PageMapping, RowMapping
from serving.executor.sampling import sampling_arrays
from serving.executor.sizing import Sizes
from serving.scheduler.commands import Chunk
from sharding.arithmetic import ceil_div


class PackedStep(NamedTuple):
    inputs: PrefillInputs
    chunk_rows: list[np.ndarray]  # For each chunk, where its tokens are among all ranks' tokens.


def tiles_of(chunk: Chunk) -> int:
    return ceil_div(len(chunk.tokens), QUERY_TILE)


def tiles_per_rank(chunks: Sequence[Chunk], ranks: int) -> int:
    """The most tiles that any rank is dealt."""
    return ceil_div(sum(tiles_of(chunk) for chunk in chunks), ranks)


def pack(chunks: Sequence[Chunk], ranks: int, tiles: int, sizes: Sizes) -> PackedStep:
    """Each of the `ranks` gets `tiles` tiles. What the chunks do not fill is padding."""
    page_size = sizes.layout.page_size
    num_tiles = ranks * tiles
    num_tokens = num_tiles * QUERY_TILE
    tokens = _filled(num_tokens, 0)
    positions = _filled(num_tokens, -1)
    pool_pages = _filled(num_tokens, NOWHERE)
    scratch_pages = _filled(num_tokens, NOWHERE)
    tables = _filled((num_tiles, sizes.context_pages), 0)

    prefix_pages = _prefix_pages(chunks, page_size)
    scratch_page_of = _number_scratch_pages(chunks, prefix_pages)
    chunk_rows = []
    for chunk, chunk_tiles in zip(chunks, _deal_tiles(chunks, ranks, tiles), strict=True):
        tile_rows = chunk_tiles[:, None] * QUERY_TILE + np.arange(QUERY_TILE)
        rows = tile_rows.ravel()[: len(chunk.tokens)]
        chunk_positions = chunk.start + np.arange(len(rows))
        table = np.array([scratch_page_of[page] for page in chunk.slots])
        tokens[rows] = chunk.tokens
        positions[rows] = chunk_positions
        pool_pages[rows] = np.array(chunk.slots)[chunk_positions // page_size]
        scratch_pages[rows] = table[chunk_positions // page_size]
        tables[chunk_tiles, : len(table)] = table
        chunk_rows.append(rows)

    padded_prefix_pages = _filled(sizes.scratch_pages, 0)
    padded_prefix_pages[: len(prefix_pages)] = prefix_pages
    scratch_rows = RowMapping(scratch_pages, positions % page_size)
    scratch_mapping = _page_mapping(scratch_rows, page_size, _most_written(num_tiles, page_size))
    # Any token of a written page knows the page's number in the pool.
    a_token = np.max(scratch_mapping.sources, axis=1)
    written_pages: Any = np.where(a_token >= 0, pool_pages[a_token], NOWHERE)
    paging = PrefillPaging(
        scratch_mapping=scratch_mapping,
        token_pages=pool_pages,
        written_pages=written_pages,
        prefix_pages=padded_prefix_pages,
        num_prefix_pages=_filled((), len(prefix_pages)),
    )
    batch = Batch(tokens.reshape(-1, QUERY_TILE), positions.reshape(-1, QUERY_TILE), tables)
    sampling = _sampling_inputs(chunks, chunk_rows, ranks, num_tiles)
    return PackedStep(PrefillInputs(batch, paging, sampling), chunk_rows)


def _most_written(num_tiles: int, page_size: int) -> int:
    """The most pages that get a row. A request's chunk may both start and end inside a page."""
    by_requests = num_tiles * QUERY_TILE // page_size + 2 * STEP_REQUESTS
    pages_per_tile = 1 + ceil_div(QUERY_TILE - 1, page_size)
    return min(by_requests, num_tiles * pages_per_tile)


def _page_mapping(rows: RowMapping, page_size: int, most_pages: int) -> PageMapping:
    tokens = np.flatnonzero(rows.pages != NOWHERE)
    written, page_of_token = np.unique(rows.pages[tokens], return_inverse=True)
    pages = _filled(most_pages, NOWHERE)
    pages[: len(written)] = written
    sources = _filled((most_pages, page_size), -1)
    sources[page_of_token, rows.offsets[tokens]] = tokens
    return PageMapping(rows, pages, sources, num_pages=_filled((), len(written)))


def _deal_tiles(chunks: Sequence[Chunk], ranks: int, tiles: int) -> list[np.ndarray]:
    """Each chunk's tiles among all ranks'. Dealing them round-robin evens out the causal work."""
    chunk_tiles = []
    num_dealt = 0
    for chunk in chunks:
        turn, rank = np.divmod(num_dealt + np.arange(tiles_of(chunk)), ranks)
        chunk_tiles.append(rank * tiles + turn)
        num_dealt += tiles_of(chunk)
    return chunk_tiles


def _prefix_pages(chunks: Sequence[Chunk], page_size: int) -> list[int]:
    """The pool's pages that hold rows from before this step, each once."""
    pages: list[int] = []
    for chunk in chunks:
        pages += chunk.slots[: ceil_div(chunk.start, page_size)]
    return list(dict.fromkeys(pages))


def _number_scratch_pages(chunks: Sequence[Chunk], prefix_pages: list[int]) -> dict[int, int]:
    """Pool page -> scratch page. The prefix pages come first, because only they are sent."""
    pages = list(prefix_pages)
    for chunk in chunks:
        pages += chunk.slots
    return {page: i for i, page in enumerate(dict.fromkeys(pages))}


def _sampling_inputs(
    chunks: Sequence[Chunk], chunk_rows: Sequence[np.ndarray], ranks: int, num_tiles: int
) -> SamplingInputs:
    num_requests = min(STEP_REQUESTS, num_tiles)
    next_tokens = _filled(num_tiles * QUERY_TILE, 0)
    last_rows = _filled(num_requests, NOWHERE)
    positions = _filled(num_requests, 0)
    table_rows = _filled(num_requests, NOWHERE)
    for i, (chunk, rows) in enumerate(zip(chunks, chunk_rows, strict=True)):
        next_tokens[rows] = (*chunk.tokens[1:], chunk.next_token or 0)
        if chunk.next_token is None:  # The prompt ends here, so the step samples the next token.
            last_rows[i] = rows[-1]
            positions[i] = chunk.start + len(rows)
        if chunk.penalties:
            table_rows[i] = i
    padding = [None] * (num_requests - len(chunks))
    sampling = sampling_arrays([chunk.sampling for chunk in chunks] + padding)
    tiles_to_score = 0
    if any(chunk.scores_prompt for chunk in chunks):
        tiles_to_score = tiles_per_rank(chunks, ranks)
    return SamplingInputs(
        next_tokens, last_rows, positions, sampling, table_rows, _filled((), tiles_to_score)
    )


def _filled(shape: int | tuple[int, ...], value: int) -> Any:
    """A NumPy array, typed `Any` because it fills fields that are annotated for the device."""
    return np.full(shape, value, np.int32)
