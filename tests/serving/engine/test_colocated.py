"""Both roles on one mesh. The reference results are in `workers/test_reference.py`."""

import gc

import jax
import numpy as np
import pytest

from experiments.client import wait_until
from serving.engine.config import EngineConfig
from serving.engine.runner import ModelRunner
from serving.executor.sizing import SizeOptions
from serving.protocol.messages import BOTH_ROLES
from serving.scheduler.commands import (
    BeginPrefill,
    DecodeStep,
    EndPrefill,
    Export,
    Pull,
    Withdraw,
)
from sharding.mesh import make_mesh
from tests.models import GLM52, TOLERANCE, assert_matches, cases, random_prompt
from tests.serving.workers.harness import (
    as_case,
    colocated_runner,
    deploy,
    hang_up_when,
    is_idle,
    limited,
    together,
)

CASES = cases(GLM52)


def live_buffers(device):
    """The bytes of each buffer on the device, by its address."""
    gc.collect()
    shards = (shard for array in jax.live_arrays() for shard in array.addressable_shards)
    return {
        shard.data.unsafe_buffer_pointer(): shard.data.nbytes
        for shard in shards
        if shard.device == device
    }


@pytest.mark.parametrize("shape", [(1, 1), pytest.param((2, 2), marks=pytest.mark.soak)])
def test_the_devices_hold_the_weights_once(shape, monkeypatch):
    monkeypatch.setattr(ModelRunner, "_warm_up", lambda _: None)
    mesh = make_mesh(*shape, jax.devices()[12:])  # No other test's runner uses these devices.
    before = {device: live_buffers(device) for device in mesh.devices.flat}
    config = EngineConfig(GLM52, options=SizeOptions(16, max_total_tokens=64))
    runner = ModelRunner(config, mesh, BOTH_ROLES)

    weight_bytes = runner.sizes["decode"].weight_bytes
    scratch_bytes = sum(array.nbytes for array in jax.tree.leaves(runner.prefill_executor.scratch))
    cache_bytes = scratch_bytes + sum(sizes.pool_bytes for sizes in runner.sizes.values())
    for executor in (runner.prefill_executor, runner.decode_executor):
        tables = executor.steering.tables
        cache_bytes += sum(table.addressable_shards[0].data.nbytes for table in tables)
    for device in mesh.devices.flat:
        held = sum(live_buffers(device).values()) - sum(before[device].values())
        assert weight_bytes <= held - cache_bytes < 1.05 * weight_bytes

    runner.free_memory()
    for device in mesh.devices.flat:
        held = sum(live_buffers(device).values()) - sum(before[device].values())
        assert held < 0.05 * weight_bytes


@pytest.mark.slow
def test_a_stream_takes_steps_between_the_layers_of_another_requests_prefill():
    runner = colocated_runner()
    kinds = []
    run = runner.run
    runner.run = lambda command: kinds.append(type(command)) or run(command)
    with deploy(runner) as server:
        stream = server.stream(CASES[20]["prompt"], 800)
        next(stream)
        kinds.clear()
        assert_matches(server.complete(CASES[1100]["prompt"], 4), CASES[1100])
        stream.close()

    steps_inside = 0
    is_inside = False
    for kind in kinds:
        if kind in (BeginPrefill, EndPrefill):
            is_inside = kind is BeginPrefill
        elif kind is DecodeStep and is_inside:
            steps_inside += 1
    assert steps_inside > 0


@pytest.mark.slow
def test_preemption_scores_and_hang_ups_change_no_result_and_leak_no_parcel():
    prompts = [random_prompt(seed, 40) for seed in range(4)]
    case = CASES[65]
    runner = limited(colocated_runner(), pages=18)

    def sample(prompt):
        return server.complete(prompt, 60, temperature=1, seed=7)

    with deploy(runner) as server:
        alone = [as_case(sample(prompt)) for prompt in prompts]
        for response, expected in zip(together(sample, prompts), alone, strict=True):
            assert_matches(response, expected)
        assert server.metric("num_retracted_requests_total", "decode") > 0

        steps = server.metric("prefill_steps_total", "prefill")
        hang_up_when(
            server,
            random_prompt(9, 270),
            lambda: server.metric("prefill_steps_total", "prefill") > steps,
        )
        scored = server.complete(case["prompt"] + case["tokens"], 0, echo=True).json()
        logprobs = scored["choices"][0]["logprobs"]["token_logprobs"][-32:]
        np.testing.assert_allclose(logprobs, case["logprobs"], rtol=0, atol=TOLERANCE)

        wait_until(lambda: is_idle(server) and not server.prefill.scheduler.sender.attempts)
        assert runner.prefill_executor.exporter.num_parcels == 0


@pytest.mark.slow
def test_a_parcel_that_was_withdrawn_is_freed_and_cannot_be_pulled():
    runner = colocated_runner()
    transport = runner.prefill_executor.exporter
    runner.run(Export(parcel=1, slots=(0,), seconds=1))
    assert transport.num_parcels == 1
    runner.run(Withdraw(1))
    assert transport.num_parcels == 0
    assert runner.run(Pull(1, 1, transport.sources[0], rank=0, seconds=1)) is False
