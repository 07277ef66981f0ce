"""Products with NVFP4 and with FP8 by row, alone and beside the other formats.

PALLAS is a v7x, which converts float4 itself. TWO_CORES is a v5p, which does not.
"""

import functools
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import AbstractMesh

from glm_jax.kernels import weight_trials
from glm_jax.kernels.cpu import streamed
from glm_jax.kernels.experts import sort_routes
from glm_jax.kernels.matrices import Matrices, matrices_like
from glm_jax.kernels.tpu import nvfp4
from glm_jax.kernels.trials import LOCAL_LAYER
from glm_jax.kernels.work import MATMUL_ROWS
from glm_jax.model import abstract_model
from glm_jax.quantization import FP8_BY_ROW, NVFP4, PLAIN, Quantization, Scheme, fp8_by_block
from kvstore.packed_rows import FP8
from kvstore.paged import NOWHERE
from sharding.mesh import DATA, TP
from tests.glm_jax.kernels.test_matmuls import (
    NARROW,
    ROUTINGS,
    expand,
    layer_of,
    mixed,
    mixture,
    nvfp4_values,
)
from tests.glm_jax.kernels.versions import (
    CPU,
    FP8_PALLAS,
    GLM,
    PALLAS,
    TWO_CORES,
    XLA,
    assert_close,
    run,
    slow,
)

soak = pytest.mark.soak
FP8_BY_BLOCK = fp8_by_block(128, 128)


def all_in(format, config=NARROW, **changes):
    return config.replace(quantization=Quantization((Scheme(format),)), **changes)


def mlps_in(gate, up, down):
    formats = {"*.gate_proj": gate, "*.up_proj": up, "*.down_proj": down}
    schemes = tuple(Scheme(format, (pattern,)) for pattern, format in formats.items())
    return NARROW.replace(quantization=Quantization(schemes))


@pytest.mark.parametrize("has_float4", [True, False])
def test_every_pair_of_codes_times_every_scale_is_exact(has_float4):
    """That includes the scales that are subnormal, and the two that are NaN."""
    every_byte = np.arange(256, dtype=np.uint8)
    codes = np.tile(every_byte[:, None], (1, 256))
    scales = np.tile(every_byte, (32, 1)).view(FP8)

    def kernel(codes, scales, out):
        out[...] = nvfp4.decode(codes[...], scales[...], has_float4)

    out = jax.ShapeDtypeStruct((512, 256), jnp.bfloat16)
    values = pl.pallas_call(kernel, out, interpret=PALLAS.core.interpreter)(codes, scales)
    np.testing.assert_array_equal(np.asarray(values, np.float32), nvfp4_values(codes, scales))


def test_on_a_cpu_too_with_every_finite_scale():
    scales = np.arange(256, dtype=np.uint8).view(FP8)
    scales = scales[np.isfinite(scales.astype(np.float32))][None].repeat(32, 0)
    codes = np.arange(256, dtype=np.uint8)[:, None].repeat(scales.shape[1], 1)
    matrices = Matrices(codes[None], scales[None], np.ones((1, 1, scales.shape[1]), np.float32))
    values = jax.jit(streamed.project)(np.eye(512, dtype=np.float32), matrices, 0)
    np.testing.assert_array_equal(values, nvfp4_values(codes, scales))


@slow
@pytest.mark.parametrize("format", [NVFP4, FP8_BY_ROW, FP8_BY_BLOCK], ids=lambda each: each.kind)
@pytest.mark.parametrize("tokens", [1, 64])
def test_a_cpu_copies_no_stack_to_read_a_layer_of_it(format, tokens):
    def temporary_bytes(layers):
        def all_layers(x, routes, stack):
            def one_layer(layer, x):
                return CPU.experts(x, routes, [stack] * 3, layer, tokens)

            return jax.lax.fori_loop(0, layers, one_layer, x)

        stack = matrices_like(format, (layers, 4, 256, 256), jnp.float32)
        routes = sort_routes(jnp.zeros((tokens, 2), int), jnp.ones((tokens, 2)), 4)
        lowered = jax.jit(all_layers).lower(jnp.ones((tokens, 256)), routes, stack)
        return lowered.compile(dict(CPU.compiler_options)).memory_analysis().temp_size_in_bytes

    assert temporary_bytes(200) == temporary_bytes(20)


@pytest.mark.parametrize(
    ("kernels", "config", "name", "tokens"),
    [
        (PALLAS, all_in(NVFP4), "kv_a", 3),  # 576 rows are four tiles of lanes and a half.
        (PALLAS, all_in(FP8_BY_ROW), "kv_a", 3),
        (XLA, all_in(NVFP4), "kv_a", 3),
        (CPU, all_in(NVFP4), "kv_a", 3),
        (CPU, all_in(FP8_BY_ROW), "kv_a", 3),
        (CPU, all_in(NVFP4), "kv_a", 40),
        # Several tiles for each core, and several steps and panels in each.
        pytest.param(TWO_CORES, all_in(NVFP4, hidden_size=4096), "q_a", 17, marks=slow),
        pytest.param(TWO_CORES, all_in(FP8_BY_ROW, hidden_size=4096), "q_a", 17, marks=slow),
        # With more than one chunk of tokens, a tile is expanded into VMEM.
        pytest.param(PALLAS, all_in(NVFP4, dtype="float32"), "out", 140, marks=slow),
        pytest.param(PALLAS, all_in(NVFP4, hidden_size=1024), "q_a", 140, marks=slow),
        pytest.param(PALLAS, all_in(NVFP4, hidden_size=96, q_lora_rank=32), "q_a", 1, marks=slow),
        pytest.param(PALLAS, all_in(FP8_BY_ROW, hidden_size=1024), "q_a", 140, marks=slow),
    ],
)
def test_a_dense_product(kernels, config, name, tokens):
    trial = weight_trials.projection(config, getattr(layer_of(config).attention, name), tokens)
    x, matrices = trial.arguments
    expected = np.asarray(x, np.float64) @ expand(matrices, x.dtype).T
    assert_close(run(trial, kernels), expected, trial.tolerance)


@slow
@pytest.mark.parametrize("rows", [128, 96], ids=["in place", "sliced"])
def test_a_layer_past_the_stack_reads_the_last_one(rows):
    config = all_in(NVFP4, q_lora_rank=rows)
    trial = weight_trials.projection(config, layer_of(config).attention.q_a, 1)
    project = functools.partial(jax.jit(PALLAS.project), *trial.arguments)
    np.testing.assert_array_equal(project(jnp.int32(NOWHERE)), project(jnp.int32(LOCAL_LAYER)))


@slow
@pytest.mark.parametrize(
    ("gate", "up"), [(NVFP4, PLAIN), (FP8_BY_BLOCK, NVFP4), (FP8_BY_ROW, FP8_BY_BLOCK)]
)
def test_a_gate_and_an_up_of_different_formats(gate, up):
    """Neither is multiplied in FP8, which takes two matrices that are FP8 by block."""
    config = mlps_in(gate, up, PLAIN)
    shared = layer_of(config).experts.shared
    trial = weight_trials.swiglu(config, shared.gate, shared.up, 5)
    x, *matrices = trial.arguments
    gate, up = (np.asarray(x, np.float64) @ expand(matrix, x.dtype).T for matrix in matrices)
    assert_close(run(trial, FP8_PALLAS), gate / (1 + np.exp(-gate)) * up, trial.tolerance)


@pytest.mark.parametrize(
    ("kernels", "config"),
    [
        (PALLAS, all_in(NVFP4, dtype="float32")),
        pytest.param(TWO_CORES, all_in(FP8_BY_ROW, dtype="float32"), marks=slow),
        pytest.param(PALLAS, mlps_in(FP8_BY_ROW, NVFP4, FP8_BY_BLOCK), marks=slow),
        pytest.param(TWO_CORES, all_in(NVFP4, GLM, n_routed_experts=8), marks=soak),
    ],
)
def test_each_expert_has_its_own_values_and_scales(kernels, config):
    trial = mixture(config, ROUTINGS["even"][:8], 2)
    assert_close(run(trial, kernels), mixed(*trial.arguments), trial.tolerance)


@pytest.mark.parametrize(
    ("kernels", "format", "heads", "tokens", "dtype"),
    [
        (PALLAS, NVFP4, 4, 3, "float32"),
        (CPU, NVFP4, 4, 3, "float32"),
        pytest.param(PALLAS, FP8_BY_ROW, 4, 3, "float32", marks=slow),
        # A step takes five heads, so every other one starts in the middle of a pair.
        pytest.param(TWO_CORES, NVFP4, 20, 1, "bfloat16", marks=slow),
        # No run of heads ends where a tile of lanes does, and a step takes only one of them.
        pytest.param(PALLAS, NVFP4, 3, 700, "bfloat16", marks=slow),
        pytest.param(TWO_CORES, NVFP4, 64, 2, "float32", marks=soak),
    ],
)
def test_absorbing_finds_each_heads_rows(kernels, format, heads, tokens, dtype):
    config = all_in(format, dtype=dtype, num_attention_heads=heads)
    trial = weight_trials.absorption(config, layer_of(config).attention.kv_b, tokens)
    x, matrices = trial.arguments
    keys, values = np.split(expand(matrices, x.dtype).reshape(heads, 448, 512), [192], 1)
    expected = np.einsum("thd,hdr,hvr->thv", np.asarray(x, np.float64), keys, values, optimize=True)
    assert_close(run(trial, kernels), expected, trial.tolerance)


@slow
def test_the_start_up_check_tries_every_format_that_some_layer_has(monkeypatch):
    monkeypatch.setattr(weight_trials, "MANY_TOKENS", 8)
    quantization = Quantization(
        (Scheme(NVFP4), Scheme(FP8_BY_ROW, ("model.layers.4.*",))),
        ignore=(f"model.layers.{NARROW.num_hidden_layers}.mlp.*",),
    )
    config = NARROW.replace(quantization=quantization, q_lora_rank=128, intermediate_size=128)
    tried = defaultdict(set)
    for trial in weight_trials.of_model(abstract_model(config, AbstractMesh((1, 1), (DATA, TP)))):
        x, *_, last = jax.tree.leaves(trial.arguments, lambda node: isinstance(node, Matrices))
        tried[trial.name].add((last.values.dtype.name, len(x) > MATMUL_ROWS))

    few_tokens = {("uint8", False), ("float8_e4m3fn", False)}
    any_tokens = few_tokens | {("uint8", True), ("float8_e4m3fn", True)}
    assert tried["experts"] == few_tokens | {("bfloat16", False)}
    assert tried["swiglu"] == any_tokens | {("bfloat16", False)}
    assert tried["kv_b_proj"] == few_tokens
    assert tried["o_proj"] == tried["down_proj"] == any_tokens
