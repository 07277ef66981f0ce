"""The documented estimates, most for GLM-5.2-FP8 on 8 v7x chips. Nothing here is timed."""

import functools
import re

import pytest

from experiments.capacity import Slice, glm52_fp8
from experiments.chips import CHIPS
from experiments.cost.cases import CASES, estimate_case
from experiments.cost.speeds import latency_mesh
from experiments.cost.steps import StepEstimator
from experiments.tracing import SlicePrograms
from glm_jax.checkpoint.load import inspect_config
from glm_jax.quantization import UNQUANTIZED
from serving.executor.footprint import weight_bytes
from serving.executor.sizing import SizeOptions
from serving.protocol.messages import BOTH_ROLES
from tests.experiments.test_plan import table_rows
from tests.models import ROOT, shared

GLM52 = glm52_fp8()
V7X = Slice(CHIPS["v7x"], 8)
LATENCY_TP = 16
GOALS = {"A": 0.016, "B": 0.048, "C": 5.5, "D": 0.34}  # In seconds.

slow = pytest.mark.slow
soak = pytest.mark.soak


@functools.cache
def result(name):
    case = CASES[name]
    tp = LATENCY_TP if name == "A" else None
    return estimate_case(case, [case.role], GLM52, V7X, SizeOptions(), tp)


def estimate(name):
    return result(name).estimate


def documented_milliseconds(name):
    page = (ROOT / "docs/estimates.md").read_text()
    row = re.search(
        rf"^\| {name}\. [^|]*\| [^|]*\| \*\*([\d,.]+) ms\*\* \| ([\d,.]+) ms", page, re.M
    )
    return [float(figure.replace(",", "")) for figure in row.groups()]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=soak if name == "C" else slow) for name in CASES]
)
def test_each_estimate_meets_its_goal_and_is_the_documented_one(name):
    assert estimate(name).seconds <= GOALS[name]
    milliseconds = [estimate(name).seconds * 1e3, estimate(name).total.seconds * 1e3]
    assert milliseconds == pytest.approx(documented_milliseconds(name), rel=0.005)
    assert 0 < result(name).checksum_seconds < 0.03 * estimate(name).seconds


@soak
@table_rows("docs/estimates.md", "GLM-[^ ]+")
def test_the_estimates_on_one_host_are_the_documented_ones(row):
    model, chip, chips, *figures = row
    config = inspect_config(str(shared(f"glm5/{model}")))
    tpu_slice = Slice(CHIPS[chip], int(chips))
    for case, documented in zip(CASES.values(), figures, strict=True):
        found = estimate_case(case, BOTH_ROLES, config, tpu_slice, SizeOptions()).estimate
        if documented == "does not fit":
            assert found is None
            continue
        milliseconds = [float(text.replace(",", "")) for text in re.findall(r"[\d,.]+", documented)]
        counted = [found.seconds * 1e3, found.total.seconds * 1e3]
        assert counted == pytest.approx(milliseconds, rel=0.01)


@soak
def test_the_mesh_for_latency_splits_every_matrix_over_all_devices():
    mesh = latency_mesh(["decode"], GLM52, V7X, SizeOptions())
    assert mesh.tp == LATENCY_TP
    assert mesh.step.seconds == pytest.approx(estimate("A").seconds)


@slow
def test_the_kernels_of_a_full_step_state_that_they_read_every_weight_about_once():
    costs = estimate("B").by_operation
    products = [name for name in costs if name.startswith(("experts", "packed_", "xla matmul"))]
    read = sum(costs[name].work.hbm_bytes for name in products)
    embedding = 2 * GLM52.vocab_size * GLM52.hidden_size  # It is only looked up in.
    assert 1 < read / (weight_bytes(GLM52, 16, 1) - embedding) < 1.15


@slow
def test_an_agents_turn_scatters_few_rows_and_hides_its_broadcasts_and_some_of_its_gathers():
    turn = estimate("D")
    # Writing a step's 8,192 tokens a row at a time would take 81,920 in each layer.
    assert turn.total.work.scattered_rows / GLM52.num_hidden_layers <= 81_920 / 100
    broadcasts = turn.by_operation["psum over data"]
    assert broadcasts.exposed_seconds < broadcasts.seconds / 5
    gathers = turn.by_operation["sparse_mla_gather"]
    assert gathers.exposed_seconds < gathers.seconds - turn.by_operation["sparse_mla"].seconds * 0.7
    # Two indices for each row that a live query of the busiest rank attends to, in whole groups.
    assert gathers.work.gathered_lines == GLM52.num_hidden_layers * 448 * GLM52.index_topk * 2


def test_a_case_that_the_mesh_cannot_hold_has_no_estimate():
    unfit = estimate_case(CASES["C"], ["prefill"], GLM52, V7X, SizeOptions(context_length=8192))
    assert str(unfit).endswith("it does not fit")
    assert "estimated_seconds" not in unfit.summary()


@soak
@pytest.mark.parametrize(
    ("config", "tpu_slice"),
    [
        (GLM52, Slice(CHIPS["v7x"], 8, kernels="xla")),
        (GLM52, Slice(CHIPS["v7x"], 8, kernels="xla_gather", fp8_activations=False)),
        (GLM52.replace(quantization=UNQUANTIZED), Slice(CHIPS["v7x"], 16)),
        (GLM52, Slice(CHIPS["v5p"], 16)),
    ],
    ids=["xla", "xla_gather", "bf16", "v5p"],
)
def test_every_choice_of_kernels_can_be_counted_and_none_beats_reading_its_weights(
    config, tpu_slice
):
    programs = SlicePrograms(["prefill", "decode"], config, tpu_slice, SizeOptions())
    estimator = StepEstimator(programs)
    weights = programs.sizes["decode"].weight_bytes
    least = 0.9 * weights / tpu_slice.chip.rates.hbm_bytes_per_second
    assert (
        least < estimator.decode_step(64, 20_000).seconds < estimator.prefill(16_000, 4096).seconds
    )
