import jax
import numpy as np
import pytest

from glm_jax.kernels import top_k
from glm_jax.kernels.tpu import top_k as pallas
from tests.glm_jax.kernels.versions import PALLAS, slow


def with_xla(scores, k):
    padding = ((0, 0), (0, -scores.shape[1] % top_k.WORD))
    keys = jax.numpy.pad(top_k.ranked(scores), padding, constant_values=top_k.LOWEST)
    return top_k.top_k(keys, k)


def with_pallas(scores, k):
    padding = ((0, 0), (0, -scores.shape[1] % pallas.CHUNK))
    padded = jax.numpy.pad(scores, padding, constant_values=np.nan)
    lengths = np.full(len(scores), scores.shape[1])
    return pallas.top_k(PALLAS.core, padded.reshape(len(scores), -1, 128), lengths, k)


def hard_rows(width):
    rng = np.random.default_rng(width)
    rising = np.arange(width)
    rows = {
        "distinct": rng.standard_normal(width),
        "negative": -rng.uniform(1, 2, width),
        "all equal": np.full(width, -3.0),
        "few values": rng.integers(-2, 3, width),
        "both zeros": rng.choice([0.0, -0.0, -1.0], width),
        "neighbouring floats": 1 + rng.integers(0, 4, width) * 2.0**-23,
        "extremes": rng.choice([np.inf, -np.inf, 3e38, -3e38, 2e-38, -2e-38], width),
        "rising": rising,
        "ties at the end": rising > width - 100,
    }
    return rows.keys(), np.array([*rows.values()], np.float32)


@pytest.mark.parametrize("version", [top_k.reference, with_xla, with_pallas])
@pytest.mark.parametrize(
    ("width", "k"),
    [
        (2049, 2048),
        (pallas.CHUNK + 1, 2048),
        pytest.param(300, 1, marks=slow),
        pytest.param(300, 129, marks=slow),
        pytest.param(2048, 2048, marks=slow),
        pytest.param(pallas.CHUNK - 1, 2048, marks=slow),
        pytest.param(pallas.CHUNK, 2048, marks=slow),
        pytest.param(70_000, 2048, marks=slow),
    ],
)
def test_the_largest_are_listed_in_order_and_ties_go_to_the_lower_position(version, width, k):
    names, scores = hard_rows(width)
    all_chosen = jax.jit(version, static_argnums=1)(scores, k)
    for name, row, chosen in zip(names, scores, all_chosen, strict=True):
        np.testing.assert_array_equal(chosen, np.sort(np.argsort(-row, kind="stable")[:k]), name)
