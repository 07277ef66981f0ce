import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import pytest

from experiments.capacity import Slice, agent_contexts, glm52_fp8, plan_deployment, plan_role
from experiments.chips import CHIPS
from experiments.layer_split import full_size
from experiments.plan import describe, given_flags, make_plan, planned_config, plot
from experiments.random_checkpoint import SPECS
from glm_jax.checkpoint.load import inspect_config, read_config
from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.quantization import UNQUANTIZED
from serving.engine import devices, machine
from serving.engine.flags import engine_config, flags_from_keywords
from serving.executor.sizing import AGENT_CONTEXT, Machine, SizeOptions, size, size_roles
from serving.protocol.messages import BOTH_ROLES
from tests.glm_jax.checkpoints import copy_of
from tests.models import NVFP4, ROOT, shared

DEPLOYMENT = "docs/deployment.md"


@pytest.fixture
def glm52():
    return glm52_fp8()


def documented_rows(page, start):
    """The cells of a page's table rows that begin with `start`, a regular expression."""
    rows = re.findall(rf"^\| ({start} \|.*) \|$", (ROOT / page).read_text(), re.M)
    assert rows
    return [row.split(" | ") for row in rows]


def mesh_of(plan):
    return f"{plan.get('cp_size') or plan['dp_size']} x {plan['tp_size']}"


def table_rows(page, start):
    """Runs a test for each of the rows."""
    rows = documented_rows(page, start)
    return pytest.mark.parametrize("row", rows, ids=lambda row: " ".join(row[:3]))


def with_weights(config, weights):
    return config if weights == "FP8" else config.replace(quantization=UNQUANTIZED)


def with_commas(*counts):
    return [f"{count:,}" for count in counts]


@table_rows(DEPLOYMENT, "(?:FP8|bf16)")
def test_the_table_of_separate_deployments_is_the_planners(row, glm52):
    weights, chip, chips, *figures = row
    tpu_slice = Slice(CHIPS[chip], int(chips))
    plans = plan_deployment(with_weights(glm52, weights), tpu_slice, SizeOptions())
    prefill = plans["prefill"]
    decode = plans["decode"]
    longest = max(decode["context_length_by_tp_size"].values())
    assert longest <= prefill["context_length"]  # So decode's mesh alone decides.
    tokens_a_rank = decode["cached_tokens"] // decode["dp_size"]
    assert agent_contexts(plans) == decode["dp_size"] * (tokens_a_rank // AGENT_CONTEXT)
    counts = with_commas(
        decode["context_length"],
        agent_contexts(plans),
        longest,
        prefill["cached_tokens"],
        prefill["cached_tokens_without_layer_split"],
    )
    assert figures == [mesh_of(prefill), mesh_of(decode), *counts]


@table_rows(DEPLOYMENT, r"v\d\w")
def test_the_table_of_colocated_deployments_is_the_planners(row, glm52):
    chip, weights, chips, *figures = row
    tpu_slice = Slice(CHIPS[chip], int(chips))
    plans = plan_deployment(with_weights(glm52, weights), tpu_slice, SizeOptions(), colocate=True)
    decode = plans["decode"]
    counts = with_commas(
        decode["context_length"],
        agent_contexts(plans),
        max(decode["context_length_by_tp_size"].values()),
        plans["prefill"]["cached_tokens"],
    )
    assert figures == [mesh_of(decode), *counts]


@table_rows("README.md", r"v\d\w")
def test_the_readme_has_the_smallest_deployments_that_hold_an_agents_context(row, glm52):
    """Only a power of two of chips divides the experts, so the next smaller slice is half."""
    chip, arrangement, chips, *figures = row
    colocate = arrangement.startswith("colocated")
    options = SizeOptions(kv_cache_dtype="fp8" if "fp8" in arrangement else "auto")
    slice_chips = int(chips.split()[0])
    assert chips == (f"{slice_chips}" if colocate else f"{slice_chips} + {slice_chips}")

    plans = plan_deployment(glm52, Slice(CHIPS[chip], slice_chips), options, colocate=colocate)
    assert agent_contexts(plans) > 0
    assert figures == with_commas(plans["decode"]["context_length"], agent_contexts(plans))

    half = Slice(CHIPS[chip], slice_chips // 2)
    for_agents = replace(options, context_length=AGENT_CONTEXT)
    with pytest.raises(SetupError, match="too small"):
        plan_deployment(glm52, half, for_agents, colocate=colocate)


def test_both_roles_fit_on_8_v7x_chips_at_an_agents_context(glm52):
    options = SizeOptions(context_length=131_072)
    plan = make_plan(glm52, Slice(CHIPS["v7x"], 8), options, tp=None, colocate=True)
    for role in BOTH_ROLES:
        assert mesh_of(plan[role]) == "16 x 1"
        assert plan[role]["context_length"] == 131_072
        assert plan[role]["total_bytes_per_device"] <= CHIPS["v7x"].hbm_bytes
    printed = describe(plan | {"chip": "v7x"})
    assert "python -m serving --colocate --dp_size 16 --tp_size 1" in printed
    assert "It decodes 16 context(s) of 131,072 tokens at once" in printed


@table_rows(DEPLOYMENT, "GLM-[^ ]+")
def test_the_table_of_deployments_on_one_host_is_the_planners(row):
    model, chip, chips, cache, *figures = row
    config = inspect_config(str(shared(f"glm5/{model}")))
    options = SizeOptions(kv_cache_dtype="fp8" if cache == "FP8" else "auto")
    plan = make_plan(config, Slice(CHIPS[chip], int(chips)), options, tp=None, colocate=True)
    decode = plan["decode"]
    assert plan["hosts"] == 1
    assert figures == [
        mesh_of(decode),
        f"{decode['weight_bytes_per_device'] / 1e9:.1f} GB",
        *with_commas(decode["context_length"], plan["agent_contexts"]),
    ]


@table_rows("docs/first-run.md", "one GPU of 80 GB")
def test_first_runs_contexts_on_a_gpu_are_the_engines(row):
    config = inspect_config(str(shared("glm5/GLM-4.7-Flash")))
    cuda_mebibytes = 81_079  # Less than nvidia-smi shows.
    h100 = Machine(128 * 10**9, int(cuda_mebibytes * 2**20 * devices.GPU_MEMORY_FRACTION))
    for cache, documented in zip(("auto", "fp8"), row[-2:], strict=True):
        sizes = size_roles(BOTH_ROLES, config, 1, 1, SizeOptions(kv_cache_dtype=cache), h100)
        assert documented == f"{sizes['decode'].context_length:,}"


@pytest.mark.parametrize(
    ("model", "chip", "chips", "context"),
    [
        ("GLM-5.2-NVFP4", "v7x", 4, 131_072),
        ("GLM-4.7-Flash", "v6e", 4, 131_072),
        ("GLM-4.7-Flash", "v5e", 8, 32_768),
    ],
)
def test_one_host_fits_and_its_server_finds_the_plan(model, chip, chips, context, monkeypatch):
    model_path = str(shared(f"glm5/{model}"))
    config = inspect_config(model_path)
    tpu_slice = Slice(CHIPS[chip], chips)
    requested = flags_from_keywords({"context_length": context, "hicache_ratio": 1})
    options = engine_config(model_path, requested).options
    plan = make_plan(config, tpu_slice, options, tp=None, colocate=True)
    assert plan["decode"]["context_length"] == context
    assert plan["decode"]["total_bytes_per_device"] <= tpu_slice.chip.hbm_bytes

    printed = describe(plan | {"chip": chip, "flags": given_flags(requested)})
    (command,) = re.findall("python -m serving --colocate (.*)", printed)
    printed_flags = flags_from_keywords(dict(re.findall(r"--(\w+)[ =](\w\S*)", command)))
    host = tpu_slice.machine(config, options.page_size)
    monkeypatch.setattr(devices, "start_devices", lambda *_: jax.devices()[: tpu_slice.devices])
    monkeypatch.setattr(machine, "describe_machine", lambda *_: host)
    for values in (printed_flags, requested):
        engine, mesh = devices.colocated_setup(model_path, values)
        ranks, tp = mesh.devices.shape
        sizes = size_roles(BOTH_ROLES, config, ranks, tp, engine.options, host.with_tp(tp))
        for role in BOTH_ROLES:
            assert f"{ranks} x {tp}" == mesh_of(plan[role])
            assert sizes[role].pool_bytes == plan[role]["cache_bytes_per_device"]
            assert sizes[role].host_bytes == plan[role]["host_bytes_per_host"]


@pytest.mark.parametrize(
    ("chips", "colocate", "advised"), [(4, False, True), (2, False, False), (4, True, False)]
)
def test_slices_that_are_too_small_say_when_their_chips_would_do_as_one(
    glm52, chips, colocate, advised
):
    with pytest.raises(SetupError, match="too small") as caught:
        make_plan(glm52, Slice(CHIPS["v7x"], chips), SizeOptions(), None, colocate)
    assert (f"--colocate --chips {2 * chips}" in str(caught.value)) == advised


@pytest.mark.parametrize(
    ("chips", "context_length", "advised"), [(32, None, True), (32, 8192, False), (64, None, False)]
)
def test_slices_that_hold_no_agents_context_say_when_one_slice_would_hold_more(
    glm52, chips, context_length, advised
):
    options = SizeOptions(context_length=context_length)
    plan = make_plan(glm52, Slice(CHIPS["v6e"], chips), options, tp=None, colocate=False)
    assert (f"--colocate --chips {2 * chips}" in describe(plan | {"chip": "v6e"})) == advised


def test_the_table_of_decodes_meshes_is_the_planners(glm52):
    for mesh, context, total in documented_rows(DEPLOYMENT, r"\d+ x \d+"):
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
    for model, chips, cache, *figures in documented_rows("docs/tpu.md", r"GLM-5(?:\.2)?-FP8"):
        count, chip = chips.split()
        options = SizeOptions(
            context_length=200_000, kv_cache_dtype="fp8" if cache == "FP8" else "auto"
        )
        expected = []
        for role in BOTH_ROLES:
            plan = plan_role(role, configs[model], Slice(CHIPS[chip], int(count)), options)
            expected += [mesh_of(plan), f"{plan['weight_bytes_per_device'] / 1e9:.1f} GB"]
        assert figures == expected


def test_the_layer_split_experiment_reports_the_documented_worker():
    (row,) = documented_rows(DEPLOYMENT, r"FP8 \| v7x")
    capacity = full_size()
    assert row[-2:] == [f"{capacity['with']:,}", f"{capacity['without']:,}"]


def test_the_built_in_config_is_planned_as_the_released_one(glm52):
    released = read_config(str(shared("glm5/GLM-5.2-FP8")))
    tpu_slice = Slice(CHIPS["v7x"], 8)
    for role in BOTH_ROLES:
        assert plan_role(role, glm52, tpu_slice, SizeOptions()) == plan_role(
            role, released, tpu_slice, SizeOptions()
        )


@pytest.mark.parametrize(("chip", "chips", "gib"), [("v6e", 64, 31.25), ("v7x", 8, 94.74)])
def test_a_planned_worker_starts_in_the_memory_that_the_runtime_gives(chip, chips, gib):
    config = Config.read(SPECS / "glm-5-fp8")
    options = SizeOptions(context_length=AGENT_CONTEXT)
    tpu_slice = Slice(CHIPS[chip], chips)
    worker = Machine(720 * 10**9, int(gib * 2**30), needs_packed_rows=True)
    for role in BOTH_ROLES:
        plan = plan_role(role, config, tpu_slice, options)
        sizes = size(
            role, config, tpu_slice.devices // plan["tp_size"], plan["tp_size"], options, worker
        )
        assert sizes.pool_bytes == plan["cache_bytes_per_device"]


@pytest.mark.parametrize(("chip", "chips"), [("v5p", 16), ("v6e", 32), ("v7x", 8)])
def test_the_smallest_slices_are_those_in_the_docs(glm52, chip, chips):
    assert documented_rows(DEPLOYMENT, rf"FP8 \| {chip} \| {chips}")
    for role in BOTH_ROLES:
        plan = plan_role(role, glm52, Slice(CHIPS[chip], chips), SizeOptions())
        assert plan["context_length"] >= 16384
        half = Slice(CHIPS[chip], chips // 2)
        with pytest.raises(SetupError, match="too small") as caught:
            plan_role(role, glm52, half, SizeOptions())
        needed, there = map(int, re.findall(r"(\d+) GB (?:needed|there)", str(caught.value)))
        assert needed > max(there, 756)
        assert there == round(half.devices * half.chip.hbm_bytes / 1e9)


def test_tp_is_the_smallest_that_holds_the_context(glm52):
    def tp(chip, chips, **options):
        plan = plan_role("decode", glm52, Slice(CHIPS[chip], chips), SizeOptions(**options))
        return plan["tp_size"]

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

    assert token_bytes("auto", kv_cache_dtype="fp8") < 96_640 < token_bytes("auto")
    assert token_bytes("auto") == token_bytes("xla")


def test_layer_split_multiplies_what_prefill_caches(glm52):
    plan = plan_role("prefill", glm52, Slice(CHIPS["v7x"], 8), SizeOptions())
    assert plan["cached_tokens"] == plan["cached_tokens_with_layer_split"]
    gain = plan["cached_tokens_with_layer_split"] / plan["cached_tokens_without_layer_split"]
    assert 10 < gain < 16


@pytest.mark.parametrize(
    ("chips", "tp", "cause"), [(12, None, "does not divide n_routed"), (8, 3, "slice's 16 devices")]
)
def test_a_slice_that_no_mesh_covers_is_refused(glm52, chips, tp, cause):
    with pytest.raises(SetupError, match=cause):
        plan_role("decode", glm52, Slice(CHIPS["v7x"], chips), SizeOptions(), tp)


@pytest.mark.soak
def test_the_command_writes_its_plan_or_refuses_in_one_line(tmp_path):
    def plan(*flags):
        command = [sys.executable, "-m", "experiments.plan", *flags]
        command += [f"--model_path={shared('glm5/GLM-5.2-FP8')}", "--chip=v7x"]
        command += ["--hicache_ratio=0", f"--output_dir={tmp_path}"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    small = plan("--chips=4")
    assert small.returncode == 1
    assert re.fullmatch(r"error: .*\d+ GB needed, 814 GB there.*\n", small.stderr)
    assert not list(tmp_path.iterdir())

    advised_flags = small.stderr.partition("plan it with ")[2].split()
    printed = plan(*advised_flags, "--context_length=8192").stdout
    assert "--colocate --dp_size 16 --tp_size 1" in printed
    assert "for latency  --dp_size 1 --tp_size 16: an estimated" in printed
    written = json.loads((tmp_path / "plan.json").read_text())
    assert written["prefill"]["host_bytes_per_host"] == 0
    (step,) = written["prefill"]["estimates"]
    assert step["tokens_per_step"] == 8192
    assert 0.1 < step["seconds_per_step"] < 0.34  # Over the peaks' bound, and under case D.
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_a_plan_of_separate_slices_is_printed_and_plotted_for_each_role(glm52):
    plan = make_plan(glm52, Slice(CHIPS["v7x"], 8), SizeOptions(), tp=None, colocate=False)
    plan |= {"model_path": "GLM-5.2-FP8", "chip": "v7x"}
    for role in BOTH_ROLES:
        plan[role]["estimates"] = []
    printed = describe(plan)
    assert "prefill: --cp_size 16 --tp_size 1" in printed
    assert "--tp_size 16 has the longest" in printed
    memory_axes = plot(plan).axes[0]
    assert [label.get_text() for label in memory_axes.get_xticklabels()] == list(BOTH_ROLES)


def test_a_plan_does_without_headers_that_it_cannot_read(tmp_path, capsys):
    """A clone without Git LFS has such pointers in place of its shards."""
    model = copy_of(NVFP4, tmp_path / "m")
    (shard,) = Path(model).glob("*.safetensors")
    shard.unlink()
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert planned_config(model, None) == read_config(NVFP4)
    assert "Planning from the config alone" in capsys.readouterr().out
