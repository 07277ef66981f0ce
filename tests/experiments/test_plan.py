import json
import re
import subprocess
import sys
from dataclasses import replace

import jax
import pytest

from experiments.capacity import AGENT_CONTEXT, ROLES, Slice, glm52_fp8, plan_role
from experiments.chips import CHIPS
from experiments.layer_split import full_size
from experiments.random_checkpoint import SPECS
from experiments.roofline import step_work
from glm_jax.checkpoint.load import read_config
from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.kernels.xla import XLA_ON_TPU
from serving.executor.sizing import Machine, SizeOptions, size
from serving.metrics import Metrics
from serving.worker import base
from serving.worker.decode import DecodeWorker
from serving.worker.prefill import PrefillWorker
from sharding.mesh import make_mesh
from tests.models import GLM52, ROOT, shared


@pytest.fixture
def glm52():
    return glm52_fp8()


def bytes_on(device, tree):
    return sum(
        s.data.nbytes
        for leaf in jax.tree.leaves(tree)
        for s in leaf.addressable_shards
        if s.device == device
    )


@pytest.mark.parametrize(
    ("kind", "layer_split"), [(PrefillWorker, True), (PrefillWorker, False), (DecodeWorker, True)]
)
def test_the_planners_bytes_are_the_engines(kind, layer_split, monkeypatch):
    """Eight CPU devices stand in for a host of v7x chips with 20 MB each. The worker sizes its own pools."""
    chip = replace(CHIPS["v7x"], hbm_bytes=20e6, host_bytes=50e6)
    mesh = make_mesh(4, 2)
    options = SizeOptions(16, chunked_prefill_size=64, layer_split=layer_split)
    monkeypatch.setattr(base, "_machine", lambda *_: Machine(50 * 10**6, 20 * 10**6, local_ranks=4))
    monkeypatch.setattr(base, "choose", lambda *_: XLA_ON_TPU)
    monkeypatch.setattr(kind.executor_type, "warm_up", lambda _: None)
    worker = kind(base.WorkerConfig(GLM52, options=options), mesh, Metrics())
    plan = plan_role(kind.role, read_config(GLM52), Slice(chip, 4), options, tp=2)
    executor = worker.executor
    for device in mesh.devices.flat:
        assert bytes_on(device, worker.model) == plan["weight_bytes_per_device"]
        assert bytes_on(device, executor.pool.arrays) == plan["cache_bytes_per_device"]
        held = bytes_on(
            device, [worker.model, executor.pool.arrays, getattr(executor, "scratch", None)]
        )
        parcels = worker.sizes.parcel_pages * worker.sizes.layout.page_bytes(worker.sizes.split)
        assert held + parcels + worker.sizes.working_bytes == plan["total_bytes_per_device"]
    assert plan["host_bytes_per_host"] == (
        executor.host_pool.nbytes if kind is PrefillWorker else 0
    )


def documented_rows(page, start):
    """The cells of a page's table rows that begin with `start`, a regular expression."""
    rows = re.findall(rf"^\| ({start} \|.*) \|$", (ROOT / "docs" / page).read_text(), re.M)
    assert rows
    return [row.split(" | ") for row in rows]


def mesh_of(plan):
    return f"{plan.get('cp_size') or plan['dp_size']} x {plan['tp_size']}"


@pytest.mark.parametrize(
    "row", documented_rows("deployment.md", "(?:FP8|bf16)"), ids=lambda row: " ".join(row[:3])
)
def test_the_table_of_deployments_is_the_planners(row, glm52):
    weights, chip, chips, *figures = row
    config = glm52 if weights == "FP8" else glm52.replace(fp8_block=None)
    prefill, decode = (
        plan_role(role, config, Slice(CHIPS[chip], int(chips)), SizeOptions()) for role in ROLES
    )
    longest = max(decode["context_length_by_tp_size"].values())
    assert longest <= prefill["context_length"]  # So decode's mesh alone decides.
    tokens_a_rank = decode["cached_tokens"] // decode["dp_size"]
    counts = [
        decode["context_length"],
        decode["dp_size"] * (tokens_a_rank // AGENT_CONTEXT),
        longest,
        prefill["cached_tokens"],
        prefill["cached_tokens_without_layer_split"],
    ]
    assert figures == [mesh_of(prefill), mesh_of(decode), *(f"{count:,}" for count in counts)]


def test_the_table_of_decodes_meshes_is_the_planners(glm52):
    for mesh, context, total in documented_rows("deployment.md", r"\d+ x \d+"):
        plan = plan_role(
            "decode", glm52, Slice(CHIPS["v7x"], 8), SizeOptions(), tp=int(mesh.split()[-1])
        )
        assert [mesh, context, total] == [
            mesh_of(plan),
            f"{plan['context_length']:,}",
            f"{plan['cached_tokens']:,}",
        ]


@pytest.mark.slow
def test_the_table_of_lowered_meshes_is_the_planners(glm52):
    configs = {"GLM-5-FP8": Config.read(SPECS / "glm-5-fp8"), "GLM-5.2-FP8": glm52}
    for model, chips, cache, *figures in documented_rows("tpu.md", r"GLM-5(?:\.2)?-FP8"):
        count, chip = chips.split()
        options = SizeOptions(
            context_length=200_000, kv_cache_dtype="fp8" if cache == "FP8" else "auto"
        )
        expected = []
        for role in ROLES:
            plan = plan_role(role, configs[model], Slice(CHIPS[chip], int(count)), options)
            expected += [mesh_of(plan), f"{plan['weight_bytes_per_device'] / 1e9:.1f} GB"]
        assert figures == expected


def test_the_layer_split_experiment_reports_the_documented_worker():
    (row,) = documented_rows("deployment.md", r"FP8 \| v7x")
    capacity = full_size()
    assert row[-2:] == [f"{capacity['with']:,}", f"{capacity['without']:,}"]


def test_the_built_in_config_is_planned_as_the_released_one(glm52):
    released = read_config(str(shared("glm5/GLM-5.2-FP8")))
    where = Slice(CHIPS["v7x"], 8)
    for role in ROLES:
        assert plan_role(role, glm52, where, SizeOptions()) == plan_role(
            role, released, where, SizeOptions()
        )


@pytest.mark.parametrize(("chip", "chips", "gib"), [("v6e", 64, 31.25), ("v7x", 8, 94.74)])
def test_a_planned_worker_starts_in_the_memory_that_the_runtime_gives(chip, chips, gib):
    config = Config.read(SPECS / "glm-5-fp8")
    options = SizeOptions(context_length=AGENT_CONTEXT)
    where = Slice(CHIPS[chip], chips)
    machine = Machine(720 * 10**9, int(gib * 2**30), needs_packed_rows=True)
    for role in ROLES:
        plan = plan_role(role, config, where, options)
        sizes = size(
            role, config, where.devices // plan["tp_size"], plan["tp_size"], options, machine
        )
        assert sizes.pool_bytes == plan["cache_bytes_per_device"]


@pytest.mark.parametrize(("chip", "chips"), [("v5p", 16), ("v6e", 32), ("v7x", 8)])
def test_the_smallest_slices_are_those_in_the_docs(glm52, chip, chips):
    assert documented_rows("deployment.md", rf"FP8 \| {chip} \| {chips}")
    for role in ROLES:
        assert (
            plan_role(role, glm52, Slice(CHIPS[chip], chips), SizeOptions())["context_length"]
            >= 16384
        )
        with pytest.raises(SetupError, match="too small") as caught:
            plan_role(role, glm52, Slice(CHIPS[chip], chips // 2), SizeOptions())
        needed, there = map(int, re.findall(r"(\d+) GB (?:needed|there)", str(caught.value)))
        assert needed > max(there, 756) and there == round(
            chips / 2 * CHIPS[chip].devices_per_chip * CHIPS[chip].hbm_bytes / 1e9
        )


def test_tp_is_the_smallest_that_holds_the_context(glm52):
    def tp(chip, chips, **options):
        return plan_role("decode", glm52, Slice(CHIPS[chip], chips), SizeOptions(**options))[
            "tp_size"
        ]

    assert tp("v7x", 8) == 1
    assert 1 < tp("v6e", 64, context_length=16384) < tp("v6e", 64) < 64
    assert tp("v7x", 8, context_length=300_000) > 1


def test_rows_are_counted_as_a_tpu_stores_them(glm52):
    """Any kernels pad a page this small, and XLA's store it as Pallas's do."""

    def token_bytes(kernels, **options):
        plan = plan_role(
            "decode", glm52, Slice(CHIPS["v7x"], 8, kernels), SizeOptions(page_size=16, **options)
        )
        return plan["cache_bytes_per_device"] * plan["dp_size"] / plan["cached_tokens"]

    assert (
        token_bytes("auto", kv_cache_dtype="fp8")
        < 96_640
        < token_bytes("auto")
        == token_bytes("xla")
    )


def test_layer_split_multiplies_what_prefill_caches(glm52):
    plan = plan_role("prefill", glm52, Slice(CHIPS["v7x"], 8), SizeOptions())
    assert plan["cached_tokens"] == plan["cached_tokens_with_layer_split"]
    assert (
        10 < plan["cached_tokens_with_layer_split"] / plan["cached_tokens_without_layer_split"] < 16
    )


@pytest.mark.parametrize(
    ("chips", "tp", "cause"), [(12, None, "does not divide n_routed"), (8, 3, "slice's 16 devices")]
)
def test_a_slice_that_no_mesh_covers_is_refused(glm52, chips, tp, cause):
    with pytest.raises(SetupError, match=cause):
        plan_role("decode", glm52, Slice(CHIPS["v7x"], chips), SizeOptions(), tp)


def test_one_token_costs_the_published_active_parameters_and_a_full_batch_reads_every_weight(glm52):
    chip = replace(CHIPS["v5p"], hbm_bytes=2e12)
    sizes = Slice(chip, 1).size("decode", glm52, 1, SizeOptions())
    one, many = (
        step_work(glm52, (1, 1), sizes.layout, sizes.split, 0, tokens, one_request=False)
        for tokens in (1, 4096)
    )
    assert one.flops == pytest.approx(2 * 40.30e9, rel=1e-3)
    assert many.memory == pytest.approx(743.4e9, rel=2e-3)
    assert one.network == 0


@pytest.mark.slow
def test_the_command_writes_its_plan_or_refuses_in_one_line(tmp_path):
    def plan(chips):
        flags = [f"--model_path={shared('glm5/GLM-5.2-FP8')}", "--chip=v7x", f"--chips={chips}"]
        command = [
            sys.executable,
            "-m",
            "experiments.plan",
            *flags,
            "--hicache_ratio=0",
            f"--output_dir={tmp_path}",
        ]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    small = plan(4)
    assert small.returncode == 1 and re.fullmatch(
        r"error: .*\d+ GB needed, 814 GB there.*\n", small.stderr
    )
    assert not list(tmp_path.iterdir())
    printed = plan(8).stdout
    assert "--cp_size 16 --tp_size 1" in printed and "--tp_size 16 has the longest" in printed
    assert json.loads((tmp_path / "plan.json").read_text())["prefill"]["host_bytes_per_host"] == 0
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
