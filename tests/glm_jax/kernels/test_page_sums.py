import numpy as np
import pytest

from glm_jax.kernels import trials
from glm_jax.kernels.reference import REFERENCE
from tests.glm_jax.kernels.versions import GLM, PALLAS, TWO_CORES, run, slow


@pytest.mark.parametrize(
    ("kernels", "part", "page_size", "config", "fp8", "layers", "pages"),
    [
        (TWO_CORES, 0, 64, GLM, False, 9, 9),
        (PALLAS, 1, 16, GLM, False, 1, 3),
        pytest.param(PALLAS, 0, 16, GLM, True, 5, 130, marks=slow),
        pytest.param(PALLAS, 1, 64, GLM.replace(dtype="float32"), False, 16, 2, marks=slow),
    ],
)
def test_the_kernel_gives_the_references_sums(kernels, part, page_size, config, fp8, layers, pages):
    layout = config.page_layout(page_size, fp8, packed=True)
    trial = trials.page_summing(layout, layout.parts[part], layers, pages)
    expected = run(trial, REFERENCE)
    assert np.count_nonzero(expected) == layers * pages
    np.testing.assert_array_equal(run(trial, kernels), expected)
