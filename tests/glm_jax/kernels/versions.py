"""Every version of the operations, and GLM-5's widths.

The tests compute their answers with NumPy, so the references are tested too.
"""

from dataclasses import replace

import numpy as np
import pytest

from glm_jax.config import Config
from glm_jax.kernels.cpu.kernels import CpuKernels
from glm_jax.kernels.reference import REFERENCE
from glm_jax.kernels.tpu.kernels import PallasKernels
from glm_jax.kernels.xla import XLA
from tests.models import ROOT

CPU = CpuKernels(native_bf16=False)
PALLAS = PallasKernels.interpreted()
TWO_CORES = PallasKernels.interpreted("v5p", cores=2)
FP8_PALLAS = replace(PALLAS, fp8_activations=True)
MASKED = replace(PALLAS, masked_limit=1 << 20)
GATHERED = replace(PALLAS, masked_limit=0)
VERSIONS = {"reference": REFERENCE, "xla": XLA, "cpu": CPU, "pallas": PALLAS}
slow = pytest.mark.slow

GLM = Config.read(ROOT / "experiments" / "specs" / "glm-5-fp8")
FLASH = Config.model_validate({"model_type": "glm4_moe_lite", "num_nextn_predict_layers": 1})


def versions(**others):
    named = VERSIONS | others
    return pytest.mark.parametrize("kernels", named.values(), ids=named)


def run(trial, kernels, *arguments):
    return np.asarray(trial.program(kernels)(*(arguments or trial.arguments)), np.float64)


def in_order(paged, batch, tile):
    """The live rows of a tile's request, from a pool that stores them as they are."""
    table = np.asarray(batch.tables)[tile]
    pages = np.asarray(paged.pool, np.float64)[int(paged.local_layer), table]
    length = np.asarray(batch.positions)[tile].max() + 1
    return pages.reshape(-1, pages.shape[-1])[:length]


def assert_close(actual, expected, tolerance):
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
