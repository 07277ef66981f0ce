"""The audit's tolerance for FP8 activations, against what the references give."""

import numpy as np
import pytest

from experiments.audit_error import measure_audits
from glm_jax.checkpoint.load import load
from serving.engine.flags import engine_config, flags_from_keywords
from tests.models import GLM52


def tolerance(has_fp8_activations, **keywords):
    config = engine_config(GLM52, flags_from_keywords(keywords))
    return config.monitor_rules(has_fp8_activations).tolerance


def test_each_tolerance_has_a_flag_of_its_own():
    keywords = {"monitor_tolerance": 0.2, "monitor_fp8_tolerance": 0.7}
    assert tolerance(False, **keywords) == 0.2
    assert tolerance(True, **keywords) == 0.7


@pytest.mark.soak
def test_the_fp8_tolerance_passes_healthy_pages_that_the_other_would_not_and_finds_a_foreign_one():
    model = load(GLM52, dtype="bfloat16")
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=512)
    audits = measure_audits(model, tokens)
    healthy = max(
        errors["largest_page_error"] for case, errors in audits.items() if "healthy" in case
    )
    foreign = audits["audit, a foreign page"]["least_page_error"]
    assert tolerance(False) < healthy < tolerance(True) < foreign
