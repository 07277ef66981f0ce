"""Experts and dense products, on plain and on block-scaled FP8 weights."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh

from glm_jax.kernels import weight_trials
from glm_jax.kernels.tpu.combine import combine
from glm_jax.kernels.trials import LOCAL_LAYER
from glm_jax.model import abstract_model
from glm_jax.quantization import UNQUANTIZED
from kvstore.paged import NOWHERE
from sharding.mesh import DATA, TP
from tests.glm_jax.kernels.versions import (
    CPU,
    GLM,
    PALLAS,
    TWO_CORES,
    assert_close,
    run,
    slow,
    versions,
)

NARROW = GLM.replace(
    hidden_size=256, moe_intermediate_size=128, num_attention_heads=3, n_routed_experts=8
)
TOKENS = 40
LOCAL_EXPERTS = 4
ROUTINGS = {
    "even": np.arange(2 * TOKENS).reshape(-1, 2) % 8,
    "all on one expert": np.tile([2, 7], (TOKENS, 1)),
    "more tiles than one round takes": np.tile([0, 3], (TOKENS, 1)),
    "a tile and one more, a tile, none, one": np.array(
        [[0, -4]] * 17 + [[1, 4]] * 16 + [[3, 9]] + [[-1, -1]] * 6
    ),
    "none on this device": np.full((TOKENS, 2), LOCAL_EXPERTS),
}


def layer_of(config):
    return abstract_model(config, AbstractMesh((1, 1), (DATA, TP))).decoder_layer


def nvfp4_values(codes, scales):
    """[..., in, out]"""
    *stack, _, out_width = codes.shape
    in_order = np.stack([codes & 15, codes >> 4], -2).reshape(*stack, -1, out_width)
    values = in_order.view(jnp.float4_e2m1fn).astype(np.float32)
    return values * scales.astype(np.float32).repeat(16, -2)


def expand(matrices, dtype):
    """The weights, rounded to `dtype` before their rows' scales multiply them."""
    values, scales, row_scales = jax.tree.map(np.asarray, matrices.at(LOCAL_LAYER))
    if matrices.is_nvfp4:
        matrix = nvfp4_values(values, scales).swapaxes(-1, -2)
    else:
        matrix = values.astype(np.float32)
    if matrices.is_block_fp8:
        for axis in (-2, -1):
            scales = scales.repeat(matrix.shape[axis] // scales.shape[axis], axis)
        matrix = matrix * scales
    rounded = matrix.astype(dtype).astype(np.float64)
    return rounded if row_scales is None else rounded * row_scales.swapaxes(-1, -2)


def mixed(x, choices, gates, matrices):
    gate, up, down = (expand(matrix, x.dtype) for matrix in matrices)
    x = np.asarray(x, np.float64)
    gates = np.asarray(gates)
    total = np.zeros(x.shape)
    for (token, choice), expert in np.ndenumerate(choices):
        if 0 <= expert < len(gate):
            gated = gate[expert] @ x[token]
            hidden = gated / (1 + np.exp(-gated)) * (up[expert] @ x[token])
            total[token] += gates[token, choice] * down[expert] @ hidden
    return total


def mixture(config, choices, num_experts, **options):
    experts = layer_of(config).experts
    return weight_trials.mixture(
        config, (experts.gate, experts.up, experts.down), choices, num_experts, **options
    )


@versions()
@pytest.mark.parametrize(
    "config",
    [NARROW.replace(dtype="float32"), NARROW.replace(quantization=UNQUANTIZED)],
    ids=["fp8", "bf16"],
)
def test_no_routing_drops_a_token(kernels, config):
    trial = mixture(config, ROUTINGS["even"], LOCAL_EXPERTS)
    x, _, gates, matrices = trial.arguments
    program = trial.program(kernels)
    for choices in ROUTINGS.values():
        arguments = (x, choices, gates, matrices)
        assert_close(program(*arguments), mixed(*arguments), trial.tolerance)


@pytest.mark.parametrize(
    "config",
    [NARROW.replace(dtype="float32"), NARROW.replace(quantization=UNQUANTIZED)],
    ids=["fp8", "bf16"],
)
def test_no_routing_drops_a_token_where_a_cpu_takes_each_pair_alone(config):
    test_no_routing_drops_a_token(CPU, config.replace(n_routed_experts=64))


@versions()
def test_more_pairs_than_twice_the_expected_load_drop_none(kernels):
    config = NARROW.replace(quantization=UNQUANTIZED, n_routed_experts=64)
    choices = np.tile([0, 1], (100, 1))
    trial = mixture(config, choices, 2)
    assert_close(run(trial, kernels), mixed(*trial.arguments), trial.tolerance)


@pytest.mark.parametrize(
    "kernels",
    [pytest.param(PALLAS, marks=slow), pytest.param(TWO_CORES, marks=pytest.mark.soak)],
    ids=["one_core", "two_cores"],
)
def test_many_tokens_with_uneven_routing_all_reach_their_experts(kernels):
    """Tiles have three chunks. Expert 0 needs a second round, and a tile of tokens has no pair."""
    choices = np.full((1100, 2), -1)
    choices[:768, 0] = 0
    choices[1030:, 0] = 0
    choices[5:134, 1] = 1
    trial = mixture(NARROW, choices, 2)
    assert_close(run(trial, kernels), mixed(*trial.arguments), trial.tolerance)


@pytest.mark.parametrize("num_tokens", [20, pytest.param(600, marks=slow)])
def test_a_row_that_is_not_finite_reaches_its_own_token_and_no_other(num_tokens):
    rng = np.random.default_rng(0)
    tokens = rng.integers(num_tokens, size=300)
    rows = rng.integers(-9, 10, (300, 128)).astype(np.float32)
    expected = np.zeros((num_tokens, 128))
    np.add.at(expected, tokens[100:], rows[100:])
    tokens[:100] = NOWHERE
    rows[:100] = np.nan  # As a tile that was never written may be.
    rows[[100, 200, 299], [0, 5, 127]] = [np.nan, np.inf, -np.inf]
    expected[tokens[[100, 200, 299]]] = np.nan
    sums = combine(PALLAS.core, jnp.asarray(rows, "bfloat16"), jnp.asarray(tokens), num_tokens)
    np.testing.assert_array_equal(np.asarray(sums, np.float64), expected)


@slow
@versions()
@pytest.mark.parametrize("expanded", ["gate", "down"])
def test_experts_that_are_only_partly_fp8(kernels, expanded):
    quantization = replace(NARROW.quantization, ignore=(f"*.{expanded}_proj",))
    trial = mixture(NARROW.replace(quantization=quantization), ROUTINGS["even"], 2)
    assert_close(run(trial, kernels), mixed(*trial.arguments), trial.tolerance)


@slow
@versions()
def test_a_dense_mlps_gate_and_up(kernels):
    shared = layer_of(NARROW).experts.shared
    trial = weight_trials.swiglu(NARROW, shared.gate, shared.up, 5)
    x, *matrices = trial.arguments
    gate, up = (np.asarray(x, np.float64) @ expand(matrix, x.dtype).T for matrix in matrices)
    assert_close(run(trial, kernels), gate / (1 + np.exp(-gate)) * up, trial.tolerance)


@slow
@versions(two_cores=TWO_CORES)
@pytest.mark.parametrize(
    "config", [GLM, GLM.replace(quantization=UNQUANTIZED)], ids=["fp8", "bf16"]
)
def test_an_expert_of_full_size(kernels, config):
    trial = mixture(config, np.array([[0], [1], [0]]), 1)
    assert_close(run(trial, kernels), mixed(*trial.arguments), trial.tolerance)


@versions()
@pytest.mark.parametrize(
    ("config", "name", "tokens"),
    [
        (NARROW, "kv_a", 3),  # 576 rows are four blocks and a half.
        (NARROW, "q_a", 40),
        pytest.param(NARROW, "out", 530, marks=slow),
        pytest.param(GLM, "q_a", 17, marks=slow),
    ],
)
def test_a_dense_fp8_product(kernels, config, name, tokens):
    trial = weight_trials.projection(config, getattr(layer_of(config).attention, name), tokens)
    x, matrices = trial.arguments
    expected = np.asarray(x, np.float64) @ expand(matrices, x.dtype).T
    assert_close(run(trial, kernels), expected, trial.tolerance)


@versions()
def test_a_layer_past_the_stack_reads_the_last_one(kernels):
    """Decode computes index keys in the layers that have no indexer too, for the layer NOWHERE."""
    trial = weight_trials.projection(NARROW, layer_of(NARROW).indexer.key, 1)
    project = jax.jit(kernels.project, compiler_options=dict(kernels.compiler_options))
    np.testing.assert_array_equal(
        project(*trial.arguments, NOWHERE), project(*trial.arguments, LOCAL_LAYER)
    )


@pytest.mark.slow
@versions()
@pytest.mark.parametrize("tokens", [1, 5])
def test_absorbing_takes_the_scales_of_blocks_that_straddle_heads(kernels, tokens):
    config = NARROW.replace(dtype="float32", num_attention_heads=4)
    trial = weight_trials.absorption(config, layer_of(config).attention.kv_b, tokens)
    x, matrices = trial.arguments
    keys, values = np.split(expand(matrices, x.dtype).reshape(4, 448, 512), [192], 1)
    expected = np.einsum("thd,hdr,hvr->thv", x, keys, values, optimize=True)
    assert_close(run(trial, kernels), expected, trial.tolerance)
