from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax.forward import QUERY_TILE
from glm_jax.kernels import dense_mla, trials
from glm_jax.kernels.dense_trials import dense_attention
from glm_jax.kernels.tpu.dense_mla import BLOCK
from glm_jax.kernels.xla import XLA, XLA_ON_TPU, Kernels
from kvstore.paged import PagedCache
from tests.glm_jax.kernels.versions import (
    CPU,
    FLASH,
    PALLAS,
    TWO_CORES,
    assert_close,
    run,
    slow,
    versions,
)


@dataclass(frozen=True)
class ShortTrips(Kernels):
    """Trips that both split a tile's blocks and mix several tiles'."""

    def attend_densely(self, queries, latent, batch, latent_dim):
        return dense_mla.attend(queries, latent, batch, latent_dim, dense_mla.Trip(3, 200))


def expected(queries, latent, batch):
    """Rows are read back from the pool, so that FP8's rounding is not counted."""
    queries = np.asarray(queries, np.float64)
    mixed = np.zeros((*queries.shape[:2], FLASH.kv_lora_rank))
    context = jnp.arange(batch.tables.shape[1] * latent.page_size)
    read = jax.jit(lambda latent, table: latent.rows(table, context))
    for tile, positions in enumerate(np.asarray(batch.positions)):
        all_rows = np.asarray(read(latent, np.asarray(batch.tables)[tile]), np.float64)
        for token, position in enumerate(positions[positions >= 0], tile * len(positions)):
            rows = all_rows[: position + 1]
            weights = np.exp(queries[token] @ rows.T)
            mixed[token] = weights @ rows[:, : FLASH.kv_lora_rank] / weights.sum(1, keepdims=True)
    return mixed


def trial_of(kernels, lengths, tile_queries, dtype="float32", fp8=False, page_size=256, **options):
    config = FLASH.replace(dtype=dtype)
    layout = config.page_layout(page_size, fp8, kernels.needs_packed_rows)
    return dense_attention(config, layout, lengths, tile_queries, **options)


def check(kernels, *sizes, **options):
    trial = trial_of(kernels, *sizes, **options)
    assert_close(run(trial, kernels), expected(*trial.arguments), trial.tolerance)


@versions(xla=ShortTrips())
def test_a_batch_of_short_long_and_empty_contexts(kernels):
    """Every row past a request's end holds NaN. The fourth tile is part padding."""
    check(kernels, [300, 0, BLOCK + 1, 1, 0], 3, tp=4)


@slow
@pytest.mark.parametrize(
    "kernels",
    [XLA_ON_TPU, CPU, replace(CPU, native_bf16=True), TWO_CORES],
    ids=["xla", "cpu", "cpu with bf16", "pallas"],
)
def test_prefills_tiles_read_their_own_requests_rows(kernels):
    """A TPU joins four tiles: the second request spans two groups, and the last group is short."""
    lengths = [BLOCK + 20, 2 * BLOCK + 40, 20]
    check(kernels, lengths, QUERY_TILE, dtype="bfloat16", fp8=True, tp=2, tiles_per_request=3)


@slow
@pytest.mark.parametrize("kernels", [ShortTrips(), PALLAS], ids=["xla", "pallas"])
def test_nan_in_one_requests_rows_stays_in_that_request(kernels):
    trial = trial_of(kernels, [40, 50, 60], QUERY_TILE, tp=4)
    queries, latent, batch = trial.arguments
    healthy = expected(queries, latent, batch).reshape(3, -1)
    nan = -1 if latent.packing else jnp.nan
    damaged = latent._replace(pool=latent.pool.at[:, batch.tables[1, 0]].set(nan))

    mixed = run(trial, kernels, queries, damaged, batch).reshape(3, -1)
    assert np.isnan(mixed[1]).all()
    assert_close(mixed[::2], healthy[::2], trial.tolerance)


@pytest.mark.soak
@versions(pallas=TWO_CORES, short_trips=ShortTrips())
@pytest.mark.parametrize(
    ("lengths", "tile_queries", "options"),
    [
        ([63, 64, 65, 511, 512, 513, 1023, 1024, 1025, 2048, 2049, 0], 1, {"page_size": 64}),
        ([2051, 4097], 6, {"fp8": True, "page_size": 16}),
        ([2100, 0, 33], QUERY_TILE, {"dtype": "bfloat16", "tiles_per_request": 3}),
        ([1030, 17], QUERY_TILE, {"tp": 4, "tiles_per_request": 9}),
    ],
)
def test_every_edge_of_a_page_or_a_block(kernels, lengths, tile_queries, options):
    check(kernels, lengths, tile_queries, **options)


@pytest.mark.soak
@pytest.mark.parametrize("kernels", [XLA, CPU, PALLAS], ids=lambda kernels: kernels.name)
def test_a_long_context_beside_a_short_one(kernels):
    check(kernels, [140_000, 3], 2, dtype="bfloat16", page_size=512, tp=4)


@pytest.mark.soak
def test_memory_does_not_grow_with_the_context_and_is_within_what_is_planned():
    tiles = 32
    heads = FLASH.num_attention_heads
    width = FLASH.kv_lora_rank + FLASH.qk_rope_head_dim

    def temporary_bytes(context):
        batch = trials.batch_of([context] * tiles, QUERY_TILE, 64)
        queries = jax.ShapeDtypeStruct((tiles * QUERY_TILE, heads, width), jnp.float32)
        pool = jax.ShapeDtypeStruct((1, batch.tables.size, 64, width), jnp.float32)
        attend = jax.jit(XLA.attend_densely, static_argnums=3)
        compiled = attend.lower(queries, PagedCache(pool, 0), batch, FLASH.kv_lora_rank).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    longest = temporary_bytes(1 << 20)
    assert longest <= temporary_bytes(1 << 15)
    assert longest <= dense_mla.trip_bytes(tiles, QUERY_TILE * heads, width)
