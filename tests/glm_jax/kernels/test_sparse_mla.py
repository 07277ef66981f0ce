from dataclasses import replace

import jax
import numpy as np
import pytest

from glm_jax.forward import QUERY_TILE
from glm_jax.kernels import trials
from glm_jax.kernels.cpu.kernels import MASKED_CONTEXT
from glm_jax.kernels.reference import REFERENCE
from glm_jax.kernels.tpu import cost
from glm_jax.kernels.xla import XLA
from tests.glm_jax.kernels.versions import (
    CPU,
    GATHERED,
    GLM,
    MASKED,
    PALLAS,
    TWO_CORES,
    assert_close,
    run,
    slow,
    versions,
)

K = GLM.index_topk
CPU_WITH_BF16 = replace(CPU, native_bf16=True)


def expected(queries, latent, chosen, batch):
    """Rows are read back from the pool, so that FP8's rounding is not counted.

    `test_packed_rows` checks that reading.
    """
    mixed = np.zeros((*queries.shape[:2], GLM.kv_lora_rank))
    tile_queries = batch.positions.shape[1]
    read = jax.jit(lambda table, latent, positions: latent.rows(table, positions))
    for token, positions in enumerate(np.asarray(chosen)):
        is_used = positions >= 0
        if is_used.any():
            table = batch.tables[token // tile_queries]
            rows = np.asarray(read(table, latent, positions), np.float64)[is_used]
            weights = np.exp(np.asarray(queries[token], np.float64) @ rows.T)
            mixed[token] = weights @ rows[:, : GLM.kv_lora_rank] / weights.sum(1, keepdims=True)
    return mixed


def trial_of(kernels, lengths, tile_queries, k=K, dtype="bfloat16", fp8=False, page_size=64, tp=1):
    config = GLM.replace(index_topk=k, dtype=dtype)
    layout = config.page_layout(page_size, fp8, kernels.needs_packed_rows)
    return trials.attention(config, layout, lengths, tile_queries, tp)


def check(kernels, *sizes, **options):
    trial = trial_of(kernels, *sizes, **options)
    assert_close(run(trial, kernels), expected(*trial.arguments), trial.tolerance)


@versions(pallas=replace(TWO_CORES, masked_limit=600))
@pytest.mark.parametrize(("dtype", "fp8"), [("bfloat16", False), ("float32", True)])
def test_a_batch_of_short_long_and_empty_contexts(kernels, dtype, fp8):
    """The first tile's queries have k - 1, k and k + 1 tokens.

    The last two tiles are part padding and all padding.
    """
    check(kernels, [129, 513, 900, 1, 0], 3, k=128, dtype=dtype, fp8=fp8)


@pytest.mark.parametrize("tile_queries", [1, 3])
def test_a_cpu_that_joins_tiles_keeps_each_query_on_its_own_requests_pages(tile_queries):
    check(
        CPU_WITH_BF16, [129, 0, 513, 900, 1, 64, 300, 700, 77, 0, 0, 0], tile_queries, k=128, tp=16
    )


@pytest.mark.parametrize(
    ("kernels", "dtype"), [(CPU_WITH_BF16, "bfloat16"), (CPU, "bfloat16"), (CPU, "float32")]
)
def test_a_cpu_attends_alike_on_both_sides_of_its_limit_for_masking(kernels, dtype):
    limit = MASKED_CONTEXT * 128
    check(
        kernels, [5, 0, 257, limit, limit + 1, limit + 200], QUERY_TILE, k=128, dtype=dtype, tp=16
    )


@pytest.mark.parametrize(
    ("kernels", "tile_queries", "k"),
    [
        *((kernels, 2, 128) for kernels in (REFERENCE, XLA, MASKED, GATHERED)),
        *((CPU, tile_queries, 384) for tile_queries in (2, 16)),
    ],
    ids=["reference", "xla", "masked", "gathered", "cpu gathered", "cpu masked"],
)
def test_a_row_that_is_not_chosen_has_no_weight_even_if_a_whole_block_has_none(
    kernels, tile_queries, k
):
    trial = trial_of(kernels, [1100], tile_queries, k=k, dtype="float32", page_size=256, tp=16)
    queries, latent, _, batch = trial.arguments
    chosen = np.full((tile_queries, k), -1, np.int32)
    chosen[2:, 0] = 600
    chosen[0, 77] = 1030
    chosen[1, :3] = (0, 511, 1099)
    arguments = queries, latent, chosen, batch
    assert_close(run(trial, kernels, *arguments), expected(*arguments), trial.tolerance)


@slow
@versions(pallas=MASKED, gathered=replace(TWO_CORES, masked_limit=0))
@pytest.mark.parametrize(
    ("lengths", "tile_queries", "options"),
    [
        ([63, 64, 65, 511, 512, 513, K - 1, K, K + 1, 4 * K + 1, 0], 1, {"dtype": "float32"}),
        ([K + 3, 2 * K + 1], 6, {"fp8": True}),
        # Three groups, and two lines of a page table.
        ([2100, 17, 33], 16, {"k": 200, "page_size": 16, "tp": 8}),
    ],
)
def test_every_edge_of_a_page_or_a_block(kernels, lengths, tile_queries, options):
    check(kernels, lengths, tile_queries, **options)


def test_the_cost_model_gives_the_times_that_it_was_fitted_to():
    layout = GLM.page_layout(64, fp8=True)
    info = PALLAS.core.info
    sizes = info, layout.packing(layout.parts[0]), GLM.kv_lora_rank, GLM.num_attention_heads
    assert cost.masked_seconds(*sizes, 16, 1024) == pytest.approx(0.72e-6, rel=0.01)
    assert cost.gathered_seconds(*sizes, K) == pytest.approx(2.16e-6, rel=0.01)
    assert K <= cost.masked_limit(*sizes, 1, K) < cost.masked_limit(*sizes, 16, K)
    assert cost.masked_limit(*sizes, 16, K) == pytest.approx(6500, rel=0.01)
