"""Random inputs for each operation at a model's widths, to compare a version of it with the reference."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax.batch import Batch
from glm_jax.config import Config
from glm_jax.kernels.experts import sort_routes
from glm_jax.kernels.linear import Matrices
from glm_jax.kernels.reference import REFERENCE
from glm_jax.kernels.xla import Kernels
from glm_jax.weights import Weight
from kvstore.layout import PageLayout, Part
from kvstore.packed_rows import FP8
from kvstore.paged import PagedCache, slot_mapping

# Of the largest error over the largest value. The versions round at different steps, each time by up to 2**-9 in bf16.
TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2}
SHELF = 1  # The layer that is used, in every pool and stack. The one before it holds NaN.


@dataclass(frozen=True)
class Trial:
    name: str
    run: Callable[..., jax.Array]  # (kernels, *arguments)
    arguments: tuple[Any, ...]
    tolerance: float
    flops: float  # The least that any version must compute, and read from memory.
    bytes: float

    def program(self, kernels: Kernels) -> Any:
        return jax.jit(
            functools.partial(self.run, kernels), compiler_options=dict(kernels.compiler_options)
        )

    @functools.cached_property
    def expected(self) -> jax.Array:
        return self.program(REFERENCE)(*self.arguments)

    def error(self, result: jax.Array) -> float:
        """NaN if `result` has one, so compare it with `<=`."""
        given, expected = (np.asarray(x, np.float64) for x in (result, self.expected))
        if not self.tolerance:  # Positions, which may come in any order.
            given = np.sort(given)
            expected = np.sort(expected)
        return float(np.abs(given - expected).max() / max(np.abs(expected).max(), 1e-30))


def batch_of(lengths: Sequence[int], each: int, page_size: int) -> Batch:
    """A tile for each request, with its last `each` tokens, and shuffled pages. A length of 0 is a tile of padding."""
    ends = np.array(lengths)[:, None]
    pages = -(-max(lengths) // page_size) + 1
    positions = np.maximum(ends - each, 0) + np.arange(each)
    tables = np.random.default_rng(0).permutation(len(lengths) * pages).reshape(-1, pages)
    arrays = np.zeros_like(positions), np.where(positions < ends, positions, -1), tables
    return Batch(*(jnp.asarray(array, jnp.int32) for array in arrays))


@functools.partial(jax.jit, static_argnums=(0, 1))
def stored(layout: PageLayout, part: Part, batch: Batch, rows: jax.Array) -> PagedCache:
    """A pool that has the requests' `rows` [tiles, context, width] up to their lengths, and NaN everywhere else."""
    packing = layout.packing(part)
    shape = (SHELF + 1, *layout.block(part, batch.tables.size))
    empty = PagedCache(
        jnp.full(shape, -1 if packing else jnp.nan, layout.stored_dtype(part)), SHELF, packing
    )
    positions = jnp.arange(rows.shape[1])
    flat = rows.reshape(-1, part.width).astype(layout.dtype)
    live = jnp.where(positions <= batch.positions.max(1, keepdims=True), positions, -1)
    return empty.with_rows(
        slot_mapping(batch.tables, live, layout.page_size),
        packing.encode(flat) if packing else flat,
    )


def selection(config: Config, layout: PageLayout, lengths: Sequence[int], each: int) -> Trial:
    """Inputs are small integers, so every score is exact, many tie, and only one answer is right."""
    c = config
    rng = np.random.default_rng(1)
    batch = batch_of(lengths, each, layout.page_size)

    def integers(*shape: int, dtype: str = c.dtype) -> jax.Array:
        return jnp.asarray(rng.integers(-2, 3, shape, np.int8).astype(dtype))

    def run(
        kernels: Kernels, queries: jax.Array, weights: jax.Array, keys: PagedCache, batch: Batch
    ) -> jax.Array:
        chosen = kernels.select(keys.padded(queries), weights, keys, batch, c.index_topk)
        return jnp.where(batch.positions.reshape(-1, 1) < 0, -1, chosen)

    heads = c.index_n_heads
    width = c.index_head_dim
    tokens = batch.positions.size
    keys = stored(layout, layout.parts[1], batch, integers(len(lengths), max(lengths), width))
    arguments = (
        integers(tokens, heads, width),
        integers(tokens, heads, dtype="float32"),
        keys,
        batch,
    )
    scored = sum(length for length in lengths if length > c.index_topk)
    return Trial(
        "indexer",
        run,
        arguments,
        0,
        2 * each * scored * heads * width,
        scored * width * keys.pool.itemsize,
    )


def attention(
    config: Config, layout: PageLayout, lengths: Sequence[int], each: int, tp: int = 1
) -> Trial:
    rng = np.random.default_rng(2)
    batch = batch_of(lengths, each, layout.page_size)
    part = layout.parts[0]
    k = config.index_topk
    rank = config.kv_lora_rank
    heads = config.num_attention_heads // tp

    def run(
        kernels: Kernels, queries: jax.Array, latent: PagedCache, chosen: jax.Array, batch: Batch
    ) -> jax.Array:
        mixed = kernels.attend(queries, latent, chosen, batch, rank)
        return jnp.where(batch.positions.reshape(-1, 1, 1) < 0, 0, mixed)

    chosen = np.full((batch.positions.size, k), -1, np.int32)
    for own, position in zip(chosen, batch.positions.ravel().tolist(), strict=True):
        own[: position + 1] = rng.permutation(position + 1)[:k]
    queries = _normal(rng, (len(chosen), heads, part.width), config.dtype, 3 * part.width**-0.5)
    latent = stored(
        layout, part, batch, _normal(rng, (len(lengths), max(lengths), part.width), config.dtype)
    )
    flops = 2 * int((chosen >= 0).sum()) * heads * (part.width + rank)
    size = (
        sum(min(length, each * k) for length in lengths)
        * layout.layer_bytes(part)
        / layout.page_size
    )
    return Trial(
        "sparse_mla",
        run,
        (queries, latent, jnp.asarray(chosen), batch),
        TOLERANCE[config.dtype],
        flops,
        size,
    )


def mixture(config: Config, weights: Sequence[Weight], choices: np.ndarray, count: int) -> Trial:
    """`weights` give the shapes of gate, up and down. Of `choices` [tokens, k], only 0 to `count` - 1 are here."""
    rng = np.random.default_rng(3)
    load = -(-choices.size // config.n_routed_experts)

    def run(
        kernels: Kernels,
        x: jax.Array,
        choices: jax.Array,
        gates: jax.Array,
        matrices: list[Matrices],
    ) -> jax.Array:
        return kernels.experts(x, sort_routes(choices, gates, count), matrices, SHELF, load)

    matrices = [_matrices(rng, weight, count) for weight in weights]
    here = choices[(choices >= 0) & (choices < count)]
    x = _normal(rng, (len(choices), config.hidden_size), config.dtype)
    gates = _normal(rng, choices.shape, "float32")
    values = 3 * config.hidden_size * config.moe_intermediate_size
    work = 2 * len(here) * values, len(set(here.tolist())) * values * matrices[0][0].itemsize
    return Trial(
        "experts", run, (x, jnp.asarray(choices), gates, matrices), TOLERANCE[config.dtype], *work
    )


def projection(config: Config, weight: Weight, tokens: int) -> Trial:
    rng = np.random.default_rng(4)
    matrices = _matrices(rng, weight)
    x = _normal(rng, (tokens, matrices[0].shape[-1]), config.dtype)
    one = matrices[0][SHELF]
    name = weight.stack.name.split(".")[-2]
    work = (2 * tokens * one.size, one.nbytes)
    return Trial(
        name,
        lambda kernels, *given: kernels.project(*given, SHELF),
        (x, matrices),
        TOLERANCE["float32"],
        *work,
    )


def absorption(config: Config, weight: Weight, tokens: int) -> Trial:
    """Queries into the latent space, and back out through the values' rows. `weight` is kv_b_proj."""
    c = config
    rng = np.random.default_rng(5)

    def run(kernels: Kernels, x: jax.Array, matrices: Matrices) -> jax.Array:
        latent = kernels.to_latent(x, matrices, SHELF).astype(x.dtype)
        return kernels.from_latent(latent, matrices, SHELF, c.v_head_dim)

    matrices = _matrices(rng, weight)
    one = matrices[0][SHELF]
    x = _normal(
        rng, (tokens, len(one) // (c.qk_nope_head_dim + c.v_head_dim), c.qk_nope_head_dim), c.dtype
    )
    return Trial(
        "kv_b_proj", run, (x, matrices), TOLERANCE[c.dtype], 2 * tokens * one.size, one.nbytes
    )


def _normal(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: str, scale: float = 1
) -> jax.Array:
    return jnp.asarray((rng.standard_normal(shape, np.float32) * scale).astype(dtype))


def random_matrices(rng: np.random.Generator, weight: Weight, stack: tuple[int, ...]) -> Any:
    """In NumPy, a `stack` of matrices shaped like one device's share of `weight`, which is abstract."""
    value, scale = weight.arrays

    def shape(array: jax.Array) -> tuple[int, ...]:
        return *stack, *array.sharding.shard_shape(array.shape)[-2:]

    # Values are looked up by random bytes, because drawing this many one by one takes seconds.
    gain = shape(value)[-1] ** -0.5
    half = rng.standard_normal(128)
    palette = (np.concatenate([half, -half]) * (64 if value.dtype == FP8 else gain)).astype(
        value.dtype
    )
    values = palette[np.frombuffer(rng.bytes(math.prod(shape(value))), np.uint8)].reshape(
        shape(value)
    )
    return values, None if scale is None else (
        rng.uniform(0.5, 1.5, shape(scale)) * gain / 64
    ).astype(np.float32)


def _matrices(rng: np.random.Generator, weight: Weight, *experts: int) -> Matrices:
    values, scales = random_matrices(rng, weight, (SHELF + 1, *experts))
    values[:SHELF] = np.nan
    return jax.device_put((values, scales))
