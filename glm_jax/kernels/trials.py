"""Random inputs at a model's widths, for comparing an operation's versions with its reference.

These are the operations on the cache. `weight_trials` has the products with weights.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Wrapped

from glm_jax.batch import Batch
from glm_jax.config import Config
from glm_jax.kernels.reference import REFERENCE, reference_for
from glm_jax.kernels.xla import Kernels
from kvstore.checksums import PageRows, word_tables
from kvstore.layout import PageLayout, Part
from kvstore.paged import NOWHERE, PagedCache, PageMapping, RowMapping, row_mapping
from sharding.arithmetic import ceil_div

# The largest error allowed, relative to the largest value. The versions round at different steps,
# each time by up to 2**-9 in bfloat16.
TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2}
LOCAL_LAYER = 1  # The layer that trials use in every pool and stack. The one before it holds NaN.


@dataclass(frozen=True)
class Trial:
    name: str
    run: Callable[..., jax.Array]  # (kernels, *arguments)
    arguments: tuple[Any, ...]
    tolerance: float
    flops: float  # The least that any version must compute.
    bytes: float  # The least that any version must read from memory.
    _expected: dict[Kernels, jax.Array] = field(default_factory=dict, init=False)

    def program(self, kernels: Kernels) -> Wrapped:
        options = dict(kernels.compiler_options)
        return jax.jit(functools.partial(self.run, kernels), compiler_options=options)

    def expected(self, kernels: Kernels) -> jax.Array:
        """The result of the references that round as `kernels` do."""
        reference = reference_for(kernels)
        if reference not in self._expected:
            self._expected[reference] = self.program(reference)(*self.arguments)
        return self._expected[reference]

    def error(self, result: jax.Array, kernels: Kernels = REFERENCE) -> float:
        """The relative error of what `kernels` gave. A NaN makes it NaN, so compare with `<=`."""
        actual = np.asarray(result, np.float64)
        expected = np.asarray(self.expected(kernels), np.float64)
        if not self.tolerance:  # The results are positions, which may come in any order.
            actual = np.sort(actual)
            expected = np.sort(expected)
        return float(np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-30))


def batch_of(lengths: Sequence[int], tile_queries: int, page_size: int) -> Batch:
    """A tile for each request, with its last `tile_queries` tokens, on shuffled pages.

    A length of 0 gives a tile of padding.
    """
    ends = np.array(lengths)[:, None]
    positions = np.maximum(ends - tile_queries, 0) + np.arange(tile_queries)
    table_width = ceil_div(max(lengths), page_size) + 1
    pages = np.random.default_rng(0).permutation(len(lengths) * table_width)
    return Batch(
        tokens=jnp.asarray(np.zeros_like(positions), jnp.int32),
        positions=jnp.asarray(np.where(positions < ends, positions, -1), jnp.int32),
        tables=jnp.asarray(pages.reshape(-1, table_width), jnp.int32),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def stored(layout: PageLayout, part: Part, batch: Batch, rows: jax.Array) -> PagedCache:
    """A pool with each request's `rows` [tiles, context, width] up to its length, else NaN."""
    packing = layout.packing(part)
    shape = (LOCAL_LAYER + 1, *layout.block(part, batch.tables.size))
    nan = -1 if packing else jnp.nan  # A word with all bits set unpacks to NaN.
    empty = PagedCache(jnp.full(shape, nan, layout.stored_dtype(part)), LOCAL_LAYER, packing)
    positions = jnp.arange(rows.shape[1])
    flat = rows.reshape(-1, part.width).astype(layout.dtype)
    positions = jnp.where(positions <= batch.positions.max(1, keepdims=True), positions, -1)
    mapping = row_mapping(batch.tables, positions, layout.page_size)
    return empty.with_rows(mapping, packing.encode(flat) if packing else flat)


def selection(
    config: Config, layout: PageLayout, lengths: Sequence[int], tile_queries: int
) -> Trial:
    """The indexer on small integers: scores are exact, many tie, and only one answer is right."""
    rng = np.random.default_rng(1)
    batch = batch_of(lengths, tile_queries, layout.page_size)

    def integers(*shape: int, dtype: str = config.dtype) -> jax.Array:
        return jnp.asarray(rng.integers(-2, 3, shape, np.int8).astype(dtype))

    def run(
        kernels: Kernels, queries: jax.Array, weights: jax.Array, keys: PagedCache, batch: Batch
    ) -> jax.Array:
        chosen = kernels.select(keys.padded(queries), weights, keys, batch, config.index_topk)
        return jnp.where(batch.positions.reshape(-1, 1) < 0, -1, chosen)

    heads = config.index_n_heads
    width = config.index_head_dim
    tokens = batch.positions.size
    _, index_part = layout.parts
    keys = stored(layout, index_part, batch, integers(len(lengths), max(lengths), width))
    queries = integers(tokens, heads, width)
    weights = integers(tokens, heads, dtype="float32")
    scored_keys = sum(length for length in lengths if length > config.index_topk)
    return Trial(
        "indexer",
        run,
        (queries, weights, keys, batch),
        tolerance=0,
        flops=2 * tile_queries * scored_keys * heads * width,
        bytes=scored_keys * width * keys.pool.itemsize,
    )


def attention(
    config: Config, layout: PageLayout, lengths: Sequence[int], tile_queries: int, tp: int = 1
) -> Trial:
    rng = np.random.default_rng(2)
    batch = batch_of(lengths, tile_queries, layout.page_size)
    part, _ = layout.parts
    k = config.index_topk
    heads = config.num_attention_heads // tp

    def run(
        kernels: Kernels, queries: jax.Array, latent: PagedCache, chosen: jax.Array, batch: Batch
    ) -> jax.Array:
        mixed = kernels.attend(queries, latent, chosen, batch, config.kv_lora_rank)
        return jnp.where(batch.positions.reshape(-1, 1, 1) < 0, 0, mixed)

    chosen = np.full((batch.positions.size, k), -1, np.int32)
    for token, position in enumerate(batch.positions.ravel().tolist()):
        chosen[token, : position + 1] = rng.permutation(position + 1)[:k]
    queries = normal(rng, (len(chosen), heads, part.width), config.dtype, 3 * part.width**-0.5)
    rows = normal(rng, (len(lengths), max(lengths), part.width), config.dtype)
    rows_read = sum(min(length, tile_queries * k) for length in lengths)
    return Trial(
        "sparse_mla",
        run,
        (queries, stored(layout, part, batch, rows), jnp.asarray(chosen), batch),
        tolerance=TOLERANCE[config.dtype],
        flops=2 * int((chosen >= 0).sum()) * heads * (part.width + config.kv_lora_rank),
        bytes=rows_read * layout.layer_bytes(part) / layout.page_size,
    )


def page_writing(layout: PageLayout, part: Part) -> Trial:
    """Two runs of rows that start and end inside pages, written over other rows."""
    rng = np.random.default_rng(6)
    page_size = layout.page_size
    context = 4 * page_size
    batch = batch_of([context, context], 1, page_size)
    tables = np.asarray(batch.tables)
    requests = np.repeat([0, 1], [2 * page_size, page_size // 2])
    positions = np.concatenate([3 + np.arange(2 * page_size), np.arange(page_size // 2)])
    row_pages = tables[requests, positions // page_size]
    offsets = positions % page_size

    pages, page_of_row = np.unique(row_pages, return_inverse=True)
    sources = np.full((len(pages) + 1, page_size), -1)
    sources[page_of_row, offsets] = np.arange(len(positions))
    fields = (row_pages, offsets, [*pages, NOWHERE], sources, len(pages))
    arrays = [jnp.asarray(values, jnp.int32) for values in fields]
    mapping = PageMapping(RowMapping(*arrays[:2]), *arrays[2:])

    def run(
        kernels: Kernels, cache: PagedCache, mapping: PageMapping, rows: jax.Array
    ) -> jax.Array:
        rows = cache.packing.encode(rows) if cache.packing else rows
        cache = kernels.write_rows(cache, mapping, rows)
        return jnp.stack([cache.rows(table, jnp.arange(context)) for table in batch.tables])

    cache = stored(layout, part, batch, normal(rng, (2, context, part.width), layout.dtype))
    rows = normal(rng, (len(positions), part.width), layout.dtype)
    return Trial(
        "copy_pages",
        run,
        (cache, mapping, rows),
        tolerance=TOLERANCE["float32"],
        flops=0,
        bytes=len(pages) * layout.layer_bytes(part),
    )


def page_summing(layout: PageLayout, part: Part, num_layers: int = 9, num_pages: int = 9) -> Trial:
    """Random bits in shuffled pages. Most are whole, and the first and the last are not."""
    rng = np.random.default_rng(7)
    shape = (LOCAL_LAYER + num_layers, *layout.block(part, num_pages))
    dtype = jnp.dtype(layout.stored_dtype(part))
    array = np.frombuffer(rng.bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    array = np.where(np.isnan(array), 0, array).astype(dtype)  # A NaN's bits may change in a copy.
    first_rows = [3] + [0] * num_pages
    end_rows = [layout.page_size] * (num_pages - 1) + [5, 0]
    slots = [*rng.permutation(num_pages), NOWHERE]
    pages = PageRows(*jnp.array([slots, slots, first_rows, end_rows], jnp.int32))
    tables = word_tables(layout, part)

    def run(kernels: Kernels, array: jax.Array, pages: PageRows) -> jax.Array:
        return kernels.sum_pages(array, LOCAL_LAYER, num_layers, pages, tables)

    num_bytes = num_layers * num_pages * layout.layer_bytes(part)
    return Trial("sum_pages", run, (jnp.asarray(array), pages), 0, flops=0, bytes=num_bytes)


def normal(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: str, scale: float = 1
) -> jax.Array:
    return jnp.asarray((rng.standard_normal(shape, np.float32) * scale).astype(dtype))
