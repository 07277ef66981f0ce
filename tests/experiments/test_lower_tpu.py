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
from experiments.lower_tpu import equations, lower
from experiments.selfcheck import GLM5_FP8
from serving.executor.sizing import SizeOptions
from tests.glm_jax.kernels.test_lowering import KERNELS
from tests.glm_jax.kernels.versions import slow
from tests.models import ROOT, shared

CONTEXT = 200_000
GLM52 = glm52_fp8()


@functools.cache
def lowered(role, context=CONTEXT):
    options = SizeOptions(context_length=context, max_total_tokens=CONTEXT + 64)
    return lower(role, GLM52, Slice(CHIPS["v7x"], 8), options)


def outside_kernels(jaxpr):
    inside = {
        id(e)
        for call in equations(jaxpr)
        if "compiler_params" in call.params
        for e in inner_equations(call)
    }
    return [e for e in equations(jaxpr) if id(e) not in inside]


def inner_equations(call):
    return equations(call.params["jaxpr"]) if call.primitive.name == "pallas_call" else ()


def queries_a_request(role):
    return 1 + lowered(role).sizes.drafts if role == "decode" else 1


roles = pytest.mark.parametrize("role", ["decode", pytest.param("prefill", marks=slow)])


@roles
def test_no_sort_spans_the_context(role):
    """What is left sorts experts, a step's pairs of token and expert, or the vocabulary for top log-probabilities."""
    step = lowered(role).sizes.step
    kinds = ("sort", "top_k", "approx_top_k")
    sorts = [
        e
        for trace in lowered(role).traces.values()
        for e in equations(trace)
        if e.primitive.name in kinds
    ]
    widths = {e.invars[0].aval.shape[-1] for e in sorts}
    pairs = {step * GLM52.num_experts_per_tok * each for each in (1, queries_a_request(role))}
    assert widths == {GLM52.n_routed_experts, *pairs, GLM52.vocab_size}


@slow
@roles
def test_only_one_score_for_each_query_and_key_grows_with_the_context(role):
    """So there is no [queries, heads, context] array, in whatever shape."""
    half = lowered(role, CONTEXT // 2)
    whole = lowered(role)
    queries = whole.sizes.step // 16 * queries_a_request(role)
    grown = set()
    for name, trace in whole.traces.items():
        for short, long in zip(
            outside_kernels(half.traces[name]), outside_kernels(trace), strict=True
        ):
            pairs = zip(short.outvars, long.outvars, strict=True)
            grown |= {
                b.aval.shape
                for a, b in pairs
                if getattr(a.aval, "shape", 0) != getattr(b.aval, "shape", 0)
            }
    scratch = whole.sizes.scratch_pages  # Its size follows the context too.
    largest = max(
        math.prod(shape)
        for shape in grown
        if not (scratch and any(n % scratch == 0 for n in shape))
    )
    assert queries * CONTEXT <= largest < 1.1 * queries * CONTEXT


@roles
def test_every_pool_is_aliased_from_input_to_output(role):
    sizes = lowered(role).sizes
    for name, text in lowered(role).texts.items():
        arguments = re.search(r"func.func public @main\((.*?)\) ->", text)[1].split("%arg")
        pools = [
            argument
            for argument in arguments
            if f"x{sizes.pages}x" in argument and '"data"' in argument
        ]
        # `begin` only reads the pools.
        assert ["tf.aliasing_output" in pool for pool in pools] == [name != "prefill_begin"] * 2, (
            name
        )


@roles
def test_every_product_in_the_module_gives_float32_and_the_routers_is_at_full_precision(role):
    products = [
        line
        for text in lowered(role).texts.values()
        for line in text.splitlines()
        if "dot_general" in line
    ]
    assert all(line.endswith("xf32>") for line in products)
    routers = [
        line
        for line in products
        if f"tensor<{GLM52.n_routed_experts}x{GLM52.hidden_size}xf32>)" in line
    ]
    assert routers and all("precision = [HIGHEST, HIGHEST]" in line for line in routers)
    calls = [
        e
        for trace in lowered(role).traces.values()
        for e in equations(trace)
        if "compiler_params" in e.params
    ]
    inner = {
        (c.params["name"], e.outvars[0].aval.dtype)
        for c in calls
        for e in inner_equations(c)
        if is_product(e)
    }
    assert {dtype for _, dtype in inner} == {np.dtype("float32")}
    assert {name for name, _ in inner} >= {"fp8_per_head", "sparse_mla", "sparse_mla_masked"}


def is_product(equation):
    return equation.primitive.name == "dot_general"


@roles
def test_no_fp8_weight_is_expanded_outside_a_kernel(role):
    steps = [e for trace in lowered(role).traces.values() for e in outside_kernels(trace)]
    readers = {e.primitive.name for e in steps if any("float8" in str(v.aval) for v in e.invars)}
    assert "pallas_call" in readers and not readers & {
        "convert_element_type",
        "dot_general",
        "dynamic_slice",
        "gather",
    }


@pytest.mark.parametrize(
    ("model", "chip", "chips", "cache"),
    [
        pytest.param(None, "v6e", 64, "fp8", marks=slow),
        pytest.param("GLM-5-FP8", "v7x", 8, "auto", marks=pytest.mark.soak),
        pytest.param("GLM-5-FP8", "v6e", 64, "fp8", marks=pytest.mark.soak),
        pytest.param("GLM-5.2-FP8", "v7x", 8, "auto", marks=slow),
        pytest.param("GLM-5.2-FP8", "v6e", 64, "fp8", marks=pytest.mark.soak),
    ],
)
def test_the_command_lowers_a_released_model_with_its_kernels(model, chip, chips, cache, tmp_path):
    given = {
        "model_path": shared(f"glm5/{model}") if model else GLM5_FP8,
        "chip": chip,
        "chips": chips,
    }
    given |= {"kv_cache_dtype": cache, "context_length": CONTEXT, "output_dir": tmp_path}
    command = [
        sys.executable,
        "-m",
        "experiments.lower_tpu",
        *(f"--{name}={value}" for name, value in given.items()),
    ]
    subprocess.run(command, cwd=ROOT, check=True)
    found = json.loads((tmp_path / "lower_tpu.json").read_text())
    for role, name in (("prefill", "prefill_layer_experts"), ("decode", "decode")):
        program = found[role]["programs"][name]
        text = (tmp_path / f"{name}.mlir").read_text()
        assert set(program["kernels"]) == set(re.findall(r'kernel_name = "(\w+)"', text)) == KERNELS
        assert program["collectives"]["reduce_scatter"]["calls"] == 1 + (
            role == "decode"
        )  # Its MTP layer's too.
        assert found[role]["context_length"] == CONTEXT
        assert found[role]["total_bytes_per_device"] <= CHIPS[chip].hbm_bytes
    assert (tmp_path / "lower_tpu.png").stat().st_size


@slow
@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_without_pallas_the_programs_lower_with_pools_in_whole_lanes(role):
    found = lower(role, GLM52, Slice(CHIPS["v7x"], 8, "xla"), SizeOptions(context_length=CONTEXT))
    text = "".join(found.texts.values())
    assert "kernel_name" not in text
    assert set(re.findall(rf"tensor<\d+x{found.sizes.pages}x\d+x(\d+)x", text)) == {"128"}
