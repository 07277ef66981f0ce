import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax.sampling import mask_unused, sample
from serving.executor.sampling import sampling_arrays
from serving.protocol.sampling import Sampling
from tests.statistics import follows

DRAWS = 4000
PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
compiled = jax.jit(sample)


def draw(settings, positions, logits=None):
    logits = np.log(PROBABILITIES) if logits is None else logits
    return compiled(
        jnp.broadcast_to(jnp.float32(logits), (DRAWS, 5)), sampling_arrays(settings), positions
    )


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.66}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0.64}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),  # top_p counts within what top_k left.
        ({"min_p": 0.45}, [0, 0.4, 0, 0.25, 0.2]),
        ({"min_p": 0.45, "temperature": 0.5}, [0, 1, 0, 0, 0]),  # It comes after the temperature.
        ({"min_p": 1}, [0, 1, 0, 0, 0]),
        ({"temperature": 0, "top_k": 3}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e300}, [1, 1, 1, 1, 1]),
    ],
)
def test_draws_follow_the_distribution(options, weights):
    tokens = draw([Sampling(**{"temperature": 1} | options)] * DRAWS, np.arange(DRAWS))
    assert follows(np.bincount(tokens, minlength=5), weights)


def test_a_draw_depends_on_its_own_seed_position_and_settings_only():
    rows = [Sampling(temperature=1, seed=i % 7) for i in range(DRAWS)]
    positions = np.arange(DRAWS) // 7
    alone = np.asarray(draw(rows, positions))
    others = [
        Sampling(temperature=i % 4, top_k=2, top_p=0.5) if i % 2 else row
        for i, row in enumerate(rows)
    ]
    in_reverse = np.asarray(draw(others[::-1], positions[::-1]))
    np.testing.assert_array_equal(in_reverse[::-1][::2], alone[::2])


def test_ids_that_have_no_token_are_never_drawn():
    logits = mask_unused(jnp.array([[0.0, 0, 0, 50, 50]]), 3)[0]
    rows = [Sampling(temperature=i % 2, top_p=0.99) for i in range(DRAWS)]
    assert set(draw(rows, np.arange(DRAWS), logits).tolist()) == {0, 1, 2}
