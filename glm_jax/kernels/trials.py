"""Random inputs at a model's widths, for comparing an operation's versions with its reference."""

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
from glm_jax.kernels.experts import sort_routes
from glm_jax.kernels.matrices import Matrices
from glm_jax.kernels.quantized import quantize
from glm_jax.kernels.reference import REFERENCE, reference_for
from glm_jax.kernels.xla import Kernels
from glm_jax.weights import Weight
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
    queries = _normal(rng, (len(chosen), heads, part.width), config.dtype, 3 * part.width**-0.5)
    rows = _normal(rng, (len(lengths), max(lengths), part.width), config.dtype)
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

    cache = stored(layout, part, batch, _normal(rng, (2, context, part.width), layout.dtype))
    rows = _normal(rng, (len(positions), part.width), layout.dtype)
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


def mixture(
    config: Config,
    weights: Sequence[Weight],
    choices: np.ndarray,
    num_experts: int,
    from_other_ranks: bool = False,
) -> Trial:
    """`weights` give the shapes of gate, up and down, and `choices` [tokens, k] the routing.

    The device has only experts 0 to `num_experts` - 1. Tokens `from_other_ranks` arrive already
    quantized, if the kernels quantize them.
    """
    rng = np.random.default_rng(3)
    tokens_per_expert = ceil_div(choices.size, config.n_routed_experts)

    def run(
        kernels: Kernels,
        x: jax.Array,
        choices: jax.Array,
        gates: jax.Array,
        matrices: list[Matrices],
    ) -> jax.Array:
        routes = sort_routes(choices, gates, num_experts)
        gate, up, _ = matrices
        rows = quantize(x, gate) if from_other_ranks and kernels.quantizes(x, gate, up) else x
        return kernels.experts(rows, routes, matrices, LOCAL_LAYER, tokens_per_expert)

    matrices = [_matrices(rng, weight, num_experts) for weight in weights]
    x = _normal(rng, (len(choices), config.hidden_size), config.dtype)
    gates = _normal(rng, choices.shape, "float32")
    local_choices = choices[(choices >= 0) & (choices < num_experts)]
    expert_values = 3 * config.hidden_size * config.moe_intermediate_size
    expert_bytes = sum(matrix.at(LOCAL_LAYER, 0).nbytes for matrix in matrices)
    return Trial(
        "experts",
        run,
        (x, jnp.asarray(choices), gates, matrices),
        tolerance=TOLERANCE[config.dtype],
        flops=2 * len(local_choices) * expert_values,
        bytes=len(np.unique(local_choices)) * expert_bytes,
    )


def projection(config: Config, weight: Weight, tokens: int) -> Trial:
    rng = np.random.default_rng(4)

    def run(kernels: Kernels, x: jax.Array, matrices: Matrices) -> jax.Array:
        return kernels.project(x, matrices, LOCAL_LAYER)

    matrices = _matrices(rng, weight)
    matrix = matrices.at(LOCAL_LAYER)
    x = _normal(rng, (tokens, matrix.shape[-1]), config.dtype)
    if matrices.is_block_fp8:
        # Near FP8's own values, no input rounds another way if a division differs in its last bit.
        x = quantize(x, matrices).in_float32().astype(x.dtype)
    return Trial(
        weight.stack.name.split(".")[-2],
        run,
        (x, matrices),
        tolerance=TOLERANCE["float32"],
        flops=2 * tokens * math.prod(matrix.shape),
        bytes=matrix.nbytes,
    )


def swiglu(config: Config, gate: Weight, up: Weight, tokens: int) -> Trial:
    rng = np.random.default_rng(7)

    def run(kernels: Kernels, x: jax.Array, gate: Matrices, up: Matrices) -> jax.Array:
        return kernels.swiglu(x, gate, up, LOCAL_LAYER)

    matrices = [_matrices(rng, weight) for weight in (gate, up)]
    layers = [matrix.at(LOCAL_LAYER) for matrix in matrices]
    return Trial(
        "swiglu",
        run,
        (_normal(rng, (tokens, config.hidden_size), config.dtype), *matrices),
        tolerance=TOLERANCE[config.dtype],
        flops=2 * tokens * sum(math.prod(layer.shape) for layer in layers),
        bytes=sum(layer.nbytes for layer in layers),
    )


def absorption(config: Config, weight: Weight, tokens: int) -> Trial:
    """Queries into the latent space, and out through the values' rows. `weight` is kv_b_proj."""
    rng = np.random.default_rng(5)

    def run(kernels: Kernels, x: jax.Array, matrices: Matrices) -> jax.Array:
        latent = kernels.to_latent(x, matrices, LOCAL_LAYER)
        return kernels.from_latent(latent, matrices, LOCAL_LAYER, config.v_head_dim)

    matrices = _matrices(rng, weight)
    matrix = matrices.at(LOCAL_LAYER)
    heads = matrix.shape[0] // (config.qk_nope_head_dim + config.v_head_dim)
    x = _normal(rng, (tokens, heads, config.qk_nope_head_dim), config.dtype)
    return Trial(
        "kv_b_proj",
        run,
        (x, matrices),
        tolerance=TOLERANCE[config.dtype],
        flops=2 * tokens * math.prod(matrix.shape),
        bytes=matrix.nbytes,
    )


def _normal(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: str, scale: float = 1
) -> jax.Array:
    return jnp.asarray((rng.standard_normal(shape, np.float32) * scale).astype(dtype))


def random_matrices(rng: np.random.Generator, like: Matrices, stack: tuple[int, ...]) -> Matrices:
    """NumPy arrays for a `stack` of matrices like one device's share of the abstract `like`."""

    def stacked_shard(array: jax.Array) -> jax.ShapeDtypeStruct:
        shape = (*stack, *array.sharding.shard_shape(array.shape)[-2:])
        return jax.ShapeDtypeStruct(shape, array.dtype)

    def from_palette(palette: np.ndarray, array: jax.ShapeDtypeStruct) -> np.ndarray:
        """Looked up by random bytes, because drawing this many one by one takes seconds."""
        random_bytes = np.frombuffer(rng.bytes(array.size), np.uint8)
        return palette.astype(array.dtype)[random_bytes].reshape(array.shape)

    def scales(array: jax.ShapeDtypeStruct | None) -> np.ndarray | None:
        if array is None:
            return None
        return (rng.uniform(0.5, 1.5, array.shape) * gain / 64).astype(np.float32)

    shard = jax.tree.map(stacked_shard, like)
    gain = shard.shape[-1] ** -0.5
    if shard.is_nvfp4:
        codes = from_palette(np.arange(256), shard.values)
        block_scales = from_palette(rng.uniform(4, 36, 256), shard.block_scales)
        return Matrices(codes, block_scales, scales(shard.row_scales))
    half = rng.standard_normal(128)
    palette = np.concatenate([half, -half]) * (gain if shard.is_plain else 64)
    values = from_palette(palette, shard.values)
    return Matrices(values, scales(shard.block_scales), scales(shard.row_scales))


def _matrices(rng: np.random.Generator, weight: Weight, *experts: int) -> Matrices:
    matrices = random_matrices(rng, weight.arrays, (LOCAL_LAYER + 1, *experts))
    floats = matrices.block_scales if matrices.is_nvfp4 else matrices.values
    floats[:LOCAL_LAYER] = np.nan
    return jax.device_put(matrices)
