import json
import re
import subprocess
import sys
from dataclasses import replace

import jax
import pytest

from experiments.capacity import ROLES, Slice, plan_role
from experiments.chips import CHIPS
from experiments.roofline import step_work
from glm_jax.checkpoint.load import read_config
from glm_jax.errors import SetupError
from serving.executor.sizing import Machine, Options
from serving.metrics import Metrics
from serving.worker import base
from serving.worker.decode import DecodeWorker
from serving.worker.prefill import PrefillWorker
from sharding.mesh import make_mesh
from tests.models import GLM52, ROOT, shared


@pytest.fixture
def glm52():
    return read_config(str(shared("glm5/GLM-5.2-FP8")))


def bytes_on(device, tree):
    return sum(s.data.nbytes for leaf in jax.tree.leaves(tree) for s in leaf.addressable_shards if s.device == device)


@pytest.mark.parametrize(("kind", "layer_split"), [(PrefillWorker, True), (PrefillWorker, False), (DecodeWorker, True)])
def test_the_planners_bytes_are_the_engines(kind, layer_split, monkeypatch):
    """Eight CPU devices stand in for a host of v7x chips with 20 MB each. The worker sizes its own pools."""
    chip, mesh = replace(CHIPS["v7x"], hbm_bytes=20e6, host_bytes=50e6), make_mesh(4, 2)
    options = Options(16, chunked_prefill_size=64, layer_split=layer_split)
    monkeypatch.setattr(base, "_machine", lambda *_: Machine(50 * 10**6, 20 * 10**6, local_ranks=4))
    monkeypatch.setattr(kind.executor_type, "warm_up", lambda _: None)
    worker = kind(base.WorkerConfig(GLM52, options=options), mesh, Metrics())
    plan, executor = plan_role(kind.role, read_config(GLM52), Slice(chip, 4), options, tp=2), worker.executor
    for device in mesh.devices.flat:
        assert bytes_on(device, worker.model) == plan["weight_bytes_per_device"]
        assert bytes_on(device, executor.pool.arrays) == plan["cache_bytes_per_device"]
        held = bytes_on(device, [worker.model, executor.pool.arrays, getattr(executor, "scratch", None)])
        parcels = worker.sizes.parcel_pages * worker.sizes.layout.page_bytes(worker.sizes.split)
        assert held + parcels + worker.sizes.working_bytes == plan["total_bytes_per_device"]
    assert plan["host_bytes_per_host"] == (executor.arena.nbytes if kind is PrefillWorker else 0)


@pytest.mark.parametrize(("chip", "chips"), [("v5p", 16), ("v6e", 32), ("v7x", 8)])
def test_the_smallest_slices_are_those_in_the_docs(glm52, chip, chips):
    assert re.search(rf"^\| FP8 \| {chip} \| {chips} \|", (ROOT / "docs" / "deployment.md").read_text(), re.M)
    for role in ROLES:
        assert plan_role(role, glm52, Slice(CHIPS[chip], chips), Options())["context_length"] >= 16384
        with pytest.raises(SetupError, match="too small") as caught:
            plan_role(role, glm52, Slice(CHIPS[chip], chips // 2), Options())
        needed, there = map(int, re.findall(r"(\d+) GB (?:needed|there)", str(caught.value)))
        assert needed > max(there, 756) and there == round(
            chips / 2 * CHIPS[chip].devices_per_chip * CHIPS[chip].hbm_bytes / 1e9
        )


def test_tp_is_the_smallest_that_holds_the_context(glm52):
    def tp(chip, chips, **options):
        return plan_role("decode", glm52, Slice(CHIPS[chip], chips), Options(**options))["tp_size"]

    assert tp("v7x", 8) == 1
    assert 1 < tp("v6e", 64, context_length=16384) < tp("v6e", 64) < 64
    assert tp("v7x", 8, context_length=300_000) > 1


def test_rows_are_counted_as_the_chosen_kernels_store_them(glm52):
    """The TPU kernels pad a page this small."""

    def token_bytes(kernels, **options):
        plan = plan_role("decode", glm52, Slice(CHIPS["v7x"], 8, kernels), Options(page_size=16, **options))
        return plan["cache_bytes_per_device"] * plan["dp_size"] / plan["cached_tokens"]

    assert token_bytes("auto", kv_cache_dtype="fp8") < token_bytes("xla") == 96_640 < token_bytes("auto")


def test_layer_split_multiplies_what_prefill_caches(glm52):
    plan = plan_role("prefill", glm52, Slice(CHIPS["v7x"], 8), Options())
    assert plan["cached_tokens"] == plan["cached_tokens_with_layer_split"]
    assert 10 < plan["cached_tokens_with_layer_split"] / plan["cached_tokens_without_layer_split"] < 16


@pytest.mark.parametrize(
    ("chips", "tp", "cause"), [(12, None, "does not divide n_routed"), (8, 3, "slice's 16 devices")]
)
def test_a_slice_that_no_mesh_covers_is_refused(glm52, chips, tp, cause):
    with pytest.raises(SetupError, match=cause):
        plan_role("decode", glm52, Slice(CHIPS["v7x"], chips), Options(), tp)


def test_one_token_costs_the_published_active_parameters_and_a_full_batch_reads_every_weight(glm52):
    chip = replace(CHIPS["v5p"], hbm_bytes=2e12)
    sizes = Slice(chip, 1).size("decode", glm52, 1, Options())
    one, many = (
        step_work(glm52, (1, 1), sizes.layout, sizes.split, 0, tokens, one_request=False) for tokens in (1, 4096)
    )
    assert one.flops == pytest.approx(2 * 40.30e9, rel=1e-3)
    assert many.memory == pytest.approx(743.4e9, rel=2e-3)
    assert one.network == 0


@pytest.mark.slow
def test_the_command_writes_its_plan_or_refuses_in_one_line(tmp_path):
    def plan(chips):
        flags = [f"--model_path={shared('glm5/GLM-5.2-FP8')}", "--chip=v7x", f"--chips={chips}"]
        command = [sys.executable, "-m", "experiments.plan", *flags, "--hicache_ratio=0", f"--output_dir={tmp_path}"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    small = plan(4)
    assert small.returncode == 1 and re.fullmatch(r"error: .*\d+ GB needed, 824 GB there.*\n", small.stderr)
    assert not list(tmp_path.iterdir())
    assert "--cp_size 16 --tp_size 1" in plan(8).stdout
    assert json.loads((tmp_path / "plan.json").read_text())["prefill"]["host_bytes_per_host"] == 0
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
