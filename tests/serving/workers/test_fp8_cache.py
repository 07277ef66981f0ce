from pathlib import Path

import numpy as np
import pytest

from glm_jax.config import Config
from glm_jax.decode import DecodePrograms
from glm_jax.model import abstract_model
from kvstore.pool import abstract_pool
from serving.executor.decode import decode_rows, empty_request_states
from serving.executor.sizing import Machine, SizeOptions, size
from sharding.mesh import make_mesh
from tests.models import GLM52, cases
from tests.serving.workers.harness import (
    as_case,
    cached_tokens,
    decode_runner,
    deploy,
    evict_device_tiers,
    prefill_runner,
)


@pytest.mark.soak
def test_fp8_pages_give_one_answer_cold_and_from_both_tiers_under_layer_split():
    runners = (
        prefill_runner(mesh=(2, 1), chunked_prefill_size=32, kv_cache_dtype="fp8"),
        decode_runner(mesh=(1, 2), max_running_requests=1, kv_cache_dtype="fp8"),
    )
    case = cases(GLM52)[300]
    with deploy(*runners) as server:
        cold = as_case(server.complete(case["prompt"], 8))
        warm = server.complete(case["prompt"], 8)
        evict_device_tiers(server)
        loaded = server.complete(case["prompt"], 8)
        assert (
            cached_tokens(warm)
            == cached_tokens(loaded)
            == server.metric("load_back_tokens_total", "prefill")
            == 288
        )
        for again in map(as_case, (warm, loaded)):
            assert again["tokens"] == cold["tokens"]
            np.testing.assert_allclose(again["logprobs"], cold["logprobs"], rtol=0, atol=1e-3)
        scored = as_case(server.complete(case["prompt"] + case["tokens"], 0, echo=True))[
            "logprobs"
        ][-32:]
        assert 1e-3 < np.median(np.abs(np.array(scored) - case["logprobs"])) < 0.1
    plain = decode_runner()
    assert (
        runners[0].limits["prefill"].fingerprint
        == runners[1].limits["decode"].fingerprint
        != plain.limits["decode"].fingerprint
    )
    assert (
        runners[1].pools["decode"].bytes_per_device
        == runners[1].sizes["decode"].pool_bytes
        < plain.sizes["decode"].pool_bytes / 2
    )


@pytest.mark.slow
def test_a_step_never_copies_an_fp8_pool():
    config = Config.read(Path(GLM52)).replace(kv_lora_rank=512, qk_rope_head_dim=16)
    mesh = make_mesh()
    sizes = size(
        "decode",
        config,
        1,
        1,
        SizeOptions(max_total_tokens=1 << 22, kv_cache_dtype="fp8"),
        Machine(1 << 40),
    )
    model = abstract_model(config, mesh)
    layout = sizes.layout
    pools = abstract_pool(layout, sizes.split, mesh, sizes.pages)
    inputs = (empty_request_states(config, 2), decode_rows({}, 2, sizes.context_pages))
    smallest_layer = sizes.pages * min(map(layout.layer_bytes, layout.parts))
    for traced in DecodePrograms(model, mesh, 384, layout, 3).trace(pools, *inputs).values():
        memory = traced.lower().compile().memory_analysis()
        assert memory.alias_size_in_bytes >= sizes.pool_bytes
        assert memory.temp_size_in_bytes < smallest_layer / 4
