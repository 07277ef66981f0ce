"""Products whose activations are quantized too, against NumPy with the same rounding."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from experiments.chips import CHIPS
from glm_jax.checkpoint.load import load
from glm_jax.kernels import choice, trials, weight_trials
from glm_jax.kernels.matrices import Matrices
from glm_jax.kernels.reference import reference_for
from glm_jax.kernels.trials import LOCAL_LAYER
from glm_jax.model import specs
from glm_jax.quantization import UNQUANTIZED
from kvstore.packed_rows import FP8
from sharding.mesh import BY_RANK, make_mesh, program
from tests.glm_jax.kernels.test_matmuls import NARROW, ROUTINGS, expand, layer_of, mixture
from tests.glm_jax.kernels.versions import FP8_PALLAS, GLM, TWO_CORES, assert_close, run, slow
from tests.models import GLM52

FP8_REFERENCE = reference_for(FP8_PALLAS)
FP8_TWO_CORES = replace(TWO_CORES, fp8_activations=True)
both = pytest.mark.parametrize("kernels", [FP8_REFERENCE, FP8_PALLAS], ids=["reference", "pallas"])


def rounded(x):
    """To e4m3, with each 128 values of a token scaled so that the largest is 448."""
    blocks = np.asarray(x, np.float32).reshape(len(x), -1, 128)
    largest = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-20)
    values = (blocks * (448 / largest)).astype(FP8).astype(np.float64)
    return (values * largest / 448).reshape(x.shape)


def mixed(x, choices, gates, matrices):
    gate, up, down = (expand(matrix, np.float32) for matrix in matrices)
    rows = rounded(x)
    total = np.zeros(x.shape)
    for expert in range(len(gate)):
        gated = rows @ gate[expert].T
        hidden = gated / (1 + np.exp(-gated)) * (rows @ up[expert].T)
        weights = np.where(choices == expert, gates, 0).sum(1, keepdims=True)
        total += weights * (rounded(hidden.astype(x.dtype)) @ down[expert].T)
    return total


def projection(config, name, tokens):
    """A trial, and inputs that differ widely in size between blocks. One block is all zeros."""
    trial = weight_trials.projection(config, getattr(layer_of(config).attention, name), tokens)
    x, matrices = trial.arguments
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-2, 2, (tokens, x.shape[1] // 128))
    sizes[0, 0] = 0
    return trial, (rng.standard_normal(x.shape) * sizes.repeat(128, 1)).astype(x.dtype), matrices


@both
@pytest.mark.parametrize(
    ("config", "name", "tokens"),
    [
        (NARROW, "kv_a", 3),  # 576 rows are four blocks and a half.
        pytest.param(NARROW, "q_a", 530, marks=slow),
        pytest.param(NARROW.replace(num_attention_heads=12), "out", 17, marks=slow),
    ],
)
def test_a_dense_product_rounds_each_block_of_a_token_to_fp8(kernels, config, name, tokens):
    trial, x, matrices = projection(config, name, tokens)
    expected = rounded(x) @ expand(matrices, np.float32).T
    assert_close(run(trial, kernels, x, matrices), expected, trial.tolerance)


@slow
def test_a_tokens_product_does_not_depend_on_its_batch():
    trial, x, matrices = projection(NARROW, "out", 130)
    x[:-1] = np.nan
    alone = run(trial, FP8_PALLAS, x[-1:], matrices)
    assert_close(run(trial, FP8_PALLAS, x, matrices)[-1:], alone, trial.tolerance)


@both
@pytest.mark.parametrize(
    "from_other_ranks",
    [pytest.param(False, marks=slow), pytest.param(True, marks=pytest.mark.soak)],
)
def test_no_routing_drops_a_quantized_token(kernels, from_other_ranks):
    trial = mixture(NARROW, ROUTINGS["even"], 4, from_other_ranks=from_other_ranks)
    x, _, gates, matrices = trial.arguments
    program = trial.program(kernels)
    for choices in ROUTINGS.values():
        arguments = (x, choices, gates, matrices)
        assert_close(program(*arguments), mixed(*arguments), trial.tolerance)


@slow
def test_a_token_that_is_not_finite_stays_so_and_harms_no_other():
    choices = np.random.default_rng(0).integers(3, size=(400, 2))
    choices[[7, 300], 0] = 0
    config = NARROW.replace(n_routed_experts=4)
    trial = mixture(config, choices, 2, from_other_ranks=True)
    x, _, gates, matrices = trial.arguments
    expected = mixed(x, choices, gates, matrices)
    x = x.at[7, 3].set(np.nan).at[300, 200].set(np.inf)
    result = run(trial, FP8_TWO_CORES, x, choices, gates, matrices)
    assert np.isnan(result[[7, 300]]).all()
    others = ~np.isin(np.arange(400), [7, 300])
    assert_close(result[others], expected[others], trial.tolerance)


@slow
def test_tokens_that_two_ranks_exchange_quantized_get_what_one_rank_gives_them():
    def experts_on(mesh, kernels):
        model = load(GLM52, dtype="bfloat16", mesh=mesh).using(kernels)
        x = np.random.default_rng(0).standard_normal((6, model.config.hidden_size), np.float32)

        def layer(model, x):
            return model.decoder_layer.experts(x, 1, np.ones(len(x), bool))

        return np.asarray(program(layer, mesh, (specs(model), BY_RANK), BY_RANK)(model, x))

    expected = experts_on(make_mesh(), FP8_REFERENCE)
    assert_close(experts_on(make_mesh(2, 1), FP8_PALLAS), expected, trials.TOLERANCE["bfloat16"])


@slow
def test_the_start_up_check_tells_quantized_products_from_others():
    trial = weight_trials.projection(NARROW, layer_of(NARROW).attention.out, 16)
    assert choice._problem(FP8_PALLAS, trial) is None
    unquantized = trial.program(replace(FP8_PALLAS, fp8_activations=False))(*trial.arguments)
    assert trial.error(unquantized, FP8_PALLAS) > trial.tolerance


def test_float32_rows_and_weights_that_are_not_fp8_are_never_quantized():
    x, matrices = weight_trials.projection(NARROW, layer_of(NARROW).attention.out, 1).arguments
    plain = Matrices(matrices.values[LOCAL_LAYER].astype(x.dtype))
    assert FP8_PALLAS.quantizes(x, matrices)
    assert not FP8_PALLAS.quantizes(x.astype(np.float32), matrices)
    assert not FP8_PALLAS.quantizes(x, matrices, plain)


@pytest.mark.parametrize(
    ("chip", "changes", "allowed", "expected"),
    [
        ("v7x", {}, True, True),
        ("v7x", {}, False, False),
        ("v7x", {"activation_scheme": None}, True, False),
        ("v7x", {"activation_scheme": "static"}, True, False),
        ("v7x", {"dtype": "float32"}, True, False),
        ("v7x", {"quantization": UNQUANTIZED}, True, False),
        ("v6e", {}, True, False),
        ("v5p", {}, True, False),
    ],
)
def test_they_need_the_checkpoint_the_chip_and_the_flag(chip, changes, allowed, expected):
    with jax.sharding.use_abstract_mesh(CHIPS[chip].mesh()):
        kernels = choice.choose("auto", GLM.replace(**changes), 64, "tpu", fp8_activations=allowed)
    assert kernels.fp8_activations == expected
