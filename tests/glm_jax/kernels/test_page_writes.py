import jax
import numpy as np
import pytest

from glm_jax.kernels import trials
from glm_jax.kernels.tpu.page_copy import IN_FLIGHT
from glm_jax.kernels.xla import XLA, XLA_ON_TPU
from kvstore.paged import NOWHERE, PagedCache
from tests.glm_jax.kernels.versions import GLM, PALLAS, TWO_CORES, run, slow


@pytest.mark.parametrize("kernels", [XLA, TWO_CORES], ids=["xla", "pallas"])
def test_only_the_counted_pages_are_copied(kernels):
    rng = np.random.default_rng(0)
    source, target = rng.integers(1 << 30, size=(2, 2, 40, 8, 128), dtype=np.int32)
    source_pages = rng.permutation(40)
    target_pages = rng.permutation(40)
    copy = jax.jit(kernels.copy_pages)
    for count in (0, 1, IN_FLIGHT + 2):
        copied = copy(
            PagedCache(source, 0), source_pages, PagedCache(target, 1), target_pages, count
        )
        expected = target.copy()
        expected[1, target_pages[:count]] = source[0, source_pages[:count]]
        np.testing.assert_array_equal(copied.pool, expected)


@pytest.mark.parametrize(
    ("kernels", "part", "page_size", "config", "fp8"),
    [
        (PALLAS, 0, 64, GLM, False),
        (XLA_ON_TPU, 1, 16, GLM.replace(index_head_dim=64), False),
        pytest.param(PALLAS, 1, 64, GLM, False, marks=slow),
        pytest.param(PALLAS, 0, 16, GLM, True, marks=slow),
        pytest.param(XLA_ON_TPU, 0, 48, GLM.replace(dtype="float32"), False, marks=slow),
        pytest.param(XLA_ON_TPU, 0, 208, GLM.replace(kv_lora_rank=16), False, marks=slow),
    ],
)
def test_writing_whole_pages_gives_what_writing_rows_does(kernels, part, page_size, config, fp8):
    layout = config.page_layout(page_size, fp8, packed=True)
    trial = trials.page_writing(layout, layout.parts[part])
    assert np.isfinite(run(trial, XLA)).all()
    np.testing.assert_array_equal(run(trial, kernels), run(trial, XLA))


@pytest.mark.parametrize("kernels", [XLA_ON_TPU, PALLAS], ids=["xla", "pallas"])
def test_rows_for_the_layer_nowhere_are_dropped(kernels):
    layout = GLM.page_layout(16, packed=True)
    cache, mapping, rows = trials.page_writing(layout, layout.parts[1]).arguments
    written = jax.jit(kernels.write_rows)(cache._replace(local_layer=NOWHERE), mapping, rows)
    assert np.asarray(written.pool).tobytes() == np.asarray(cache.pool).tobytes()
