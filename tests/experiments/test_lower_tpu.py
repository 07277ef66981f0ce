"""The engine's own programs at full size, lowered for real slices."""

import functools
import json
import math
import re
import subprocess
import sys

import numpy as np
import pytest

from experiments.capacity import Slice, glm52_fp8
from experiments.chips import CHIPS
from experiments.cost.graph import equations
from experiments.lower_tpu import lower
from experiments.random_checkpoint import SPECS
from serving.executor.sizing import SizeOptions
from tests.glm_jax.kernels.test_lowering import KERNELS
from tests.glm_jax.kernels.versions import slow
from tests.models import ROOT, shared

CONTEXT = 200_000
GLM52 = glm52_fp8()


@functools.cache
def lowered(role, context=CONTEXT):
    options = SizeOptions(context_length=context, max_total_tokens=CONTEXT + 64)
    return lower([role], GLM52, Slice(CHIPS["v7x"], 8), options)[role]


def all_equations(role):
    return [equation for trace in lowered(role).traces.values() for equation in equations(trace)]


def is_kernel_call(equation):
    return "compiler_params" in equation.params


def inner_equations(call):
    return equations(call.params["jaxpr"]) if call.primitive.name == "pallas_call" else ()


def outside_kernels(jaxpr):
    calls = filter(is_kernel_call, equations(jaxpr))
    inside = {id(equation) for call in calls for equation in inner_equations(call)}
    return [equation for equation in equations(jaxpr) if id(equation) not in inside]


def queries_per_request(role):
    return 1 + lowered(role).sizes.drafts if role == "decode" else 1


def arguments_of(module_text):
    return re.search(r"func.func public @main\((.*?)\) ->", module_text)[1].split("%arg")


def run_command(folder, model, **flags):
    """Gives lower_tpu.json. With no `model`, it lowers the built-in config of GLM-5-FP8."""
    flags["model_path"] = shared(f"glm5/{model}") if model else SPECS / "glm-5-fp8"
    flags["output_dir"] = folder
    flags.setdefault("cases", "")
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    command = [sys.executable, "-m", "experiments.lower_tpu", *arguments]
    subprocess.run(command, cwd=ROOT, check=True)
    return json.loads((folder / "lower_tpu.json").read_text())


def assert_both_roles_lowered_with_their_kernels(summary, folder, context):
    for role, name in (("prefill", "prefill_layer_experts"), ("decode", "decode_verify")):
        program = summary[role]["programs"][name]
        text = (folder / f"{name}.mlir").read_text()
        expected = KERNELS | {"copy_pages"} if role == "prefill" else KERNELS
        assert (
            set(program["kernels"]) == set(re.findall(r'kernel_name = "(\w+)"', text)) == expected
        )
        assert program["collectives"]["reduce_scatter"]["calls"] == 1
        assert summary[role]["context_length"] == context
        assert summary[role]["total_bytes_per_device"] <= CHIPS[summary["chip"]].hbm_bytes
    assert (folder / "lower_tpu.png").stat().st_size


roles = pytest.mark.parametrize("role", ["decode", pytest.param("prefill", marks=slow)])


@roles
def test_no_sort_spans_the_context(role):
    """The only sorts are of experts, of (token, expert) pairs, and of the vocabulary."""
    kinds = ("sort", "top_k", "approx_top_k")
    sorts = [equation for equation in all_equations(role) if equation.primitive.name in kinds]
    widths = {sort.invars[0].aval.shape[-1] for sort in sorts}
    pairs = lowered(role).sizes.step * GLM52.num_experts_per_tok
    pairs_with_drafts = pairs * queries_per_request(role)
    pairs_of_a_round = 18 * {"decode": 64, "prefill": 384}[role]  # Tiles, and rows in each.
    all_pairs = {pairs, pairs_with_drafts, pairs_of_a_round}
    assert widths == {GLM52.n_routed_experts, *all_pairs, GLM52.vocab_size}


@slow
@roles
def test_only_one_score_for_each_query_and_key_grows_with_the_context(role):
    """So there is no [queries, heads, context] array, in whatever shape."""
    half = lowered(role, CONTEXT // 2)
    whole = lowered(role)
    grown_shapes = set()
    for name, trace in whole.traces.items():
        half_equations = outside_kernels(half.traces[name])
        for short, long in zip(half_equations, outside_kernels(trace), strict=True):
            for before, after in zip(short.outvars, long.outvars, strict=True):
                if getattr(before.aval, "shape", None) != getattr(after.aval, "shape", None):
                    grown_shapes.add(after.aval.shape)

    def is_scratch(shape):
        """Prefill's scratch follows the context too."""
        pages = whole.sizes.scratch_pages
        return pages > 0 and any(length % pages == 0 for length in shape)

    largest = max(math.prod(shape) for shape in grown_shapes if not is_scratch(shape))
    queries = whole.sizes.step // 16 * queries_per_request(role)
    assert queries * CONTEXT <= largest < 1.1 * queries * CONTEXT


@roles
def test_every_pool_is_aliased_from_input_to_output(role):
    pages = f"x{lowered(role).sizes.pages}x"
    for name, text in lowered(role).texts.items():
        by_rank = [argument for argument in arguments_of(text) if '"data"' in argument]
        aliased = ["tf.aliasing_output" in argument for argument in by_rank if pages in argument]
        if name == "prefill_begin" or name.startswith(f"{role}_check"):
            assert aliased and not any(aliased), name
        else:
            assert aliased == [True] * 4, name  # Each part's rows, and their checksums.


@roles
def test_every_product_in_the_module_gives_float32_and_the_routers_is_at_full_precision(role):
    lines = "\n".join(lowered(role).texts.values()).splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert all(line.endswith("xf32>") for line in products)
    router_weights = f"tensor<{GLM52.n_routed_experts}x{GLM52.hidden_size}xf32>)"
    routers = [line for line in products if router_weights in line]
    assert routers and all("precision = [HIGHEST, HIGHEST]" in line for line in routers)

    kernels_with_products = set()
    for call in filter(is_kernel_call, all_equations(role)):
        for equation in inner_equations(call):
            if equation.primitive.name == "dot_general":
                assert equation.outvars[0].aval.dtype == np.float32
                kernels_with_products.add(call.params["name"])
    assert kernels_with_products >= {"packed_per_head", "sparse_mla", "sparse_mla_masked"}


@roles
def test_no_fp8_weight_is_expanded_outside_a_kernel(role):
    def is_stack_of_fp8_weights(variable):
        """Quantized activations have a row for each token, which no layer count equals here."""
        layer_counts = {3, 22, 76, 79}
        return "float8" in str(variable.aval) and variable.aval.shape[0] in layer_counts

    readers = set()
    for trace in lowered(role).traces.values():
        for equation in outside_kernels(trace):
            if any(map(is_stack_of_fp8_weights, equation.invars)):
                readers.add(equation.primitive.name)
    assert "pallas_call" in readers
    assert not readers & {"convert_element_type", "dot_general", "dynamic_slice", "gather"}


@pytest.mark.parametrize(
    ("model", "chip", "chips", "cache"),
    [
        pytest.param(None, "v6e", 64, "fp8", marks=slow),
        pytest.param("GLM-5-FP8", "v7x", 8, "auto", marks=pytest.mark.soak),
        pytest.param("GLM-5-FP8", "v6e", 64, "fp8", marks=pytest.mark.soak),
        pytest.param("GLM-5.2-FP8", "v7x", 8, "auto", marks=pytest.mark.soak),
        pytest.param("GLM-5.2-FP8", "v6e", 64, "fp8", marks=pytest.mark.soak),
    ],
)
def test_the_command_lowers_a_released_model_with_its_kernels(model, chip, chips, cache, tmp_path):
    summary = run_command(
        tmp_path, model, chip=chip, chips=chips, kv_cache_dtype=cache, context_length=CONTEXT
    )
    assert_both_roles_lowered_with_their_kernels(summary, tmp_path, CONTEXT)


@slow
def test_the_command_lowers_both_roles_and_their_hand_off_for_one_slice_of_8_v7x_chips(tmp_path):
    summary = run_command(
        tmp_path,
        "GLM-5.2-FP8",
        chip="v7x",
        chips=8,
        context_length=131_072,
        colocate=True,
        cases="D",
    )
    assert_both_roles_lowered_with_their_kernels(summary, tmp_path, 131_072)
    turn = summary["cases"]["D"]
    by_operation = [cost["exposed_seconds"] for cost in turn["by_operation"].values()]
    assert 0.1 < turn["estimated_seconds"] == pytest.approx(sum(by_operation))
    assert summary["rates"]["hbm_bytes_per_second"] == 3.1e12
    prefill = summary["prefill"]
    decode = summary["decode"]
    assert prefill["mesh"] == decode["mesh"] == [16, 1]
    pool_bytes = prefill["cache_bytes_per_device"] + decode["cache_bytes_per_device"]
    assert decode["weight_bytes_per_device"] + pool_bytes < decode["total_bytes_per_device"]

    # A page has two parts and their checksums. Each array is gathered once, and written in place.
    assert not prefill["programs"]["handoff_read"]["collectives"]
    for name in ("handoff_commit", "handoff_compare"):
        assert decode["programs"][name]["collectives"]["all_gather"]["calls"] == 4
    commit_arguments = arguments_of((tmp_path / "handoff_commit.mlir").read_text())
    assert sum("tf.aliasing_output" in argument for argument in commit_arguments) == 4


@pytest.mark.soak
@pytest.mark.parametrize(("chip", "chips", "context"), [("v6e", 4, 131_072), ("v5e", 8, 32_768)])
def test_the_command_lowers_glm47_flash_for_one_host_with_dense_attention(
    chip, chips, context, tmp_path
):
    summary = run_command(
        tmp_path, "GLM-4.7-Flash", chip=chip, chips=chips, context_length=context, colocate=True
    )
    programs = summary["prefill"]["programs"] | summary["decode"]["programs"]
    for name in ("prefill_layer_dense", "prefill_layer_experts", "decode_draft", "decode_verify"):
        assert programs[name]["kernels"]["dense_mla"]["calls"] == 1
        assert 'kernel_name = "dense_mla"' in (tmp_path / f"{name}.mlir").read_text()
        assert not programs[name]["kernels"].keys() & {"indexer", "topk", "sparse_mla"}
    assert summary["decode"]["context_length"] == context
    assert summary["decode"]["total_bytes_per_device"] <= CHIPS[chip].hbm_bytes


@slow
@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_without_pallas_the_programs_lower_with_pools_in_whole_lanes(role):
    tpu_slice = Slice(CHIPS["v7x"], 8, kernels="xla")
    programs = lower([role], GLM52, tpu_slice, SizeOptions(context_length=CONTEXT))[role]
    text = "".join(programs.texts.values())
    assert "kernel_name" not in text
    assert set(re.findall(rf"tensor<\d+x{programs.sizes.pages}x\d+x(\d+)x", text)) == {"128"}


@slow
def test_a_prefill_layer_scatters_no_row_into_its_caches():
    """Writing a step's 8,192 tokens a row at a time would scatter 81,920 rows on every rank."""
    for name, trace in lowered("prefill").traces.items():
        all_outside = outside_kernels(trace)
        scatters = [each for each in all_outside if each.primitive.name.startswith("scatter")]
        page_counts = {lowered("prefill").sizes.pages, lowered("prefill").sizes.scratch_pages}
        into_caches = [each for each in scatters if page_counts & set(each.invars[0].aval.shape)]
        assert all(each.invars[0].aval.ndim == 2 for each in into_caches), name  # The checksums.
        if name.startswith(("prefill_layer", "prefill_end")):
            assert 'kernel_name = "copy_pages"' in lowered("prefill").texts[name]
