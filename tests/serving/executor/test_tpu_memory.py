"""Where a worker's arrays are made on a TPU, and their shapes. CPU devices stand in for it."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from experiments.capacity import Slice, glm52_fp8
from experiments.chips import CHIPS
from glm_jax.checkpoint.files import BUNDLED
from glm_jax.checkpoint.load import load, read_config
from glm_jax.decode import DecodePrograms
from glm_jax.errors import SetupError
from glm_jax.forward import logits
from glm_jax.kernels.choice import choose
from glm_jax.kernels.xla import XLA
from glm_jax.model import abstract_model
from kvstore.packed_rows import LANES, SUBLANES
from kvstore.pool import DevicePool
from serving.engine.config import EngineConfig
from serving.engine.engine import Engine
from serving.engine.runner import ModelRunner
from serving.executor.decode import decode_rows, empty_request_states
from serving.executor.sizing import SizeOptions
from serving.metrics import Metrics
from serving.protocol.messages import BOTH_ROLES
from sharding.mesh import make_mesh
from tests.models import GLM52, TOLERANCE, assert_matches, cases, random_prompt
from tests.serving.workers.harness import cached_tokens, deploy, evict_device_tiers

V7X = CHIPS["v7x"]


@pytest.fixture
def as_on_a_tpu(monkeypatch):
    """Workers choose their kernels, and so their layout, as they would there."""
    monkeypatch.setattr(
        "serving.engine.runner.choose", lambda *arguments: choose(*arguments[:3], "tpu")
    )


@pytest.mark.slow
@pytest.mark.parametrize("roles", [["prefill"], ["decode"], ["prefill", "decode"]], ids="+".join)
def test_no_array_of_a_runner_is_made_on_another_device_first(roles, monkeypatch):
    monkeypatch.setattr(ModelRunner, "_warm_up", lambda _: None)
    mesh = make_mesh(2, 1, jax.devices()[8:])
    config = EngineConfig(GLM52, options=SizeOptions(max_total_tokens=128))
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        runner = ModelRunner(config, mesh, roles)
    for role in roles:
        for array in runner.pools[role].arrays.values():
            assert array.devices() == set(mesh.devices.flat)
            assert not np.asarray(array).any()


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("model", ["bundled", "GLM-5.2"])
def test_every_part_of_a_page_is_whole_tiles_and_is_counted_so(model, cache, kernels):
    config = read_config(BUNDLED) if model == "bundled" else glm52_fp8()
    where = Slice(V7X, 4 if model == "bundled" else 8, kernels)
    sizes = where.size("decode", config, 1, SizeOptions(kv_cache_dtype=cache))
    pool = DevicePool(sizes.layout, sizes.split, make_mesh(), pages=1)
    for part in sizes.layout.parts:
        array = pool.arrays[part.name]
        assert array.shape[-1] % LANES == 0
        assert array.shape[-2] % SUBLANES == 0
    assert sizes.pool_bytes == sizes.pages * pool.bytes_per_device


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_a_page_size_that_a_tpu_would_pad_is_refused(kernels):
    with pytest.raises(SetupError, match="--page_size is 3; a TPU needs a multiple of 16"):
        Slice(V7X, 8, kernels).size("decode", glm52_fp8(), 1, SizeOptions(page_size=3))


@pytest.mark.parametrize("role", BOTH_ROLES)
def test_a_small_models_default_pool_holds_every_request_and_leaves_the_memory_free(role):
    sizes = Slice(V7X, 2).size(role, read_config(BUNDLED), 1, SizeOptions())
    assert sizes.context_length == 4096
    assert sizes.pages >= 16 * sizes.context_pages
    assert sizes.pool_bytes < 1e9


def test_the_default_pool_grows_with_the_requests_that_may_run():
    sizes = Slice(V7X, 2).size(
        "decode", read_config(BUNDLED), 1, SizeOptions(max_running_requests=1024)
    )
    assert sizes.pages >= sizes.buckets[-1] * sizes.context_pages


@pytest.mark.slow
@pytest.mark.parametrize("fp8_cache", [False, True])
def test_the_bundled_model_gives_the_same_logits_in_a_tpus_layout(fp8_cache):
    model = load(BUNDLED, dtype="float32")
    kernels = choose("auto", model.config, 64, "tpu")
    assert kernels.needs_packed_rows
    tokens = random_prompt(0, 2 * model.config.index_topk)
    found, expected = (logits(model.using(each), tokens, fp8_cache) for each in (kernels, XLA))
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.slow
def test_a_step_of_one_request_does_not_copy_a_pool_in_a_tpus_layout():
    config = read_config(BUNDLED)
    mesh = make_mesh()
    sizes = Slice(V7X, 1).size("decode", config, 1, SizeOptions(kv_cache_dtype="fp8"))
    pools = jax.eval_shape(lambda: DevicePool(sizes.layout, sizes.split, mesh, sizes.pages).arrays)
    model = abstract_model(config, mesh)
    programs = DecodePrograms(model, mesh, config.vocab_size, sizes.layout, sizes.drafts)
    inputs = (empty_request_states(config, 1), decode_rows({}, 1, sizes.context_pages))
    smallest_layer = sizes.pages * min(map(sizes.layout.layer_bytes, sizes.layout.parts))
    for traced in programs.trace(pools, *inputs).values():
        assert traced.lower().compile().memory_analysis().temp_size_in_bytes < smallest_layer / 4


@pytest.mark.slow
@pytest.mark.usefixtures("as_on_a_tpu")
def test_workers_in_a_tpus_layout_give_the_reference_output_cold_and_from_both_tiers():
    options = SizeOptions(
        16, max_total_tokens=2048, chunked_prefill_size=32, max_running_requests=1
    )
    config = EngineConfig(GLM52, "float32", options, kernels="xla")
    prefill = ModelRunner(config, make_mesh(2), ["prefill"])
    decode = ModelRunner(config, make_mesh(devices=jax.devices()[8:]), ["decode"])
    for pool in (prefill.pools["prefill"], decode.pools["decode"]):
        assert {array.shape[-1] for array in pool.arrays.values()} == {LANES}

    case = cases(GLM52)[300]
    with deploy(prefill, decode) as server:
        assert_matches(server.complete(case["prompt"], 32), case)
        assert_matches(server.complete(case["prompt"], 32), case)
        evict_device_tiers(server)
        loaded = server.complete(case["prompt"], 32)
        assert_matches(loaded, case)
        assert cached_tokens(loaded) == server.metric("load_back_tokens_total", "prefill") == 288


@pytest.mark.slow
def test_a_worker_that_quantizes_activations_says_so_in_its_fingerprint_and_its_audits(monkeypatch):
    def as_the_flag_says(choice, config, page_size, platform, fp8_activations):
        return replace(XLA, fp8_activations=fp8_activations)

    monkeypatch.setattr("serving.engine.runner.choose", as_the_flag_says)
    monkeypatch.setattr("serving.engine.runner.verify", lambda *_: None)
    monkeypatch.setattr(ModelRunner, "_warm_up", lambda _: None)
    fingerprints = set()
    for is_on, tolerance in ((True, 0.3), (False, 0.1)):
        options = SizeOptions(max_total_tokens=128)
        config = EngineConfig(GLM52, options=options, fp8_activations=is_on)
        runner = ModelRunner(config, make_mesh(), BOTH_ROLES)
        fingerprints.add(runner.info("decode").fingerprint)
        scheduler = Engine(runner, Metrics()).decode.scheduler
        assert scheduler.decode_limits.monitor.tolerance == tolerance
    assert len(fingerprints) == 2
