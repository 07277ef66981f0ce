import jax
import numpy as np
import pytest

from glm_jax.sampling import mask_unused, sample
from glm_jax.steering import NO_TOKEN, Steering, count_tokens, steer
from kvstore.paged import NOWHERE
from serving.executor.sampling import sampling_arrays
from serving.executor.steering import mask_arrays, penalty_row
from serving.protocol.sampling import Penalties, PenaltyState, Sampling
from tests.reference.penalties import penalize
from tests.statistics import follows

VOCABULARY = 11  # Not a whole number of bytes.
LOGITS = np.random.default_rng(0).normal(size=VOCABULARY).astype(np.float32)
compiled = jax.jit(steer)


def bits(allowed):
    return np.packbits(np.isin(np.arange(VOCABULARY), allowed), bitorder="little")


def steered(state=None, allowed=None, uncounted=(), position=0, logits=LOGITS):
    """The second row has no penalty and no mask, and must come through unchanged."""
    masks = mask_arrays(2, {} if allowed is None else {0: bits(allowed)}, VOCABULARY)
    steering = Steering(
        tables=penalty_row(state or PenaltyState(), VOCABULARY),
        table_rows=np.array([0 if state else NOWHERE, NOWHERE]),
        uncounted=np.array([uncounted, uncounted], np.int32),
        masks=masks,
    )
    result = compiled(np.stack([logits, LOGITS]), steering, np.array([position, position]))
    np.testing.assert_array_equal(result.logits[1], LOGITS)
    assert not result.is_forced[1] and not result.is_stuck[1]
    return jax.tree.map(lambda array: np.asarray(array[0]), result)


def possible(result):
    return np.flatnonzero(np.isfinite(result.logits)).tolist()


@pytest.mark.parametrize("seed", range(8))
def test_the_penalties_are_those_of_transformers_and_openai(seed):
    rng = np.random.default_rng(seed)
    penalties = Penalties(
        presence=rng.uniform(-2, 2),
        frequency=rng.uniform(-2, 2),
        repetition=rng.uniform(0.5, 2),
        logit_bias=((1, rng.uniform(-3, 3)), (10, -100)),
    )
    prompt = rng.integers(VOCABULARY, size=3).tolist()
    *counted, first, second = rng.integers(VOCABULARY, size=9).tolist()
    state = PenaltyState(penalties, tuple(set(prompt)), tuple(counted))
    result = steered(state, uncounted=[first, second, NO_TOKEN])
    expected = penalize(LOGITS, penalties, prompt, [*counted, first, second])
    np.testing.assert_allclose(result.logits, expected, rtol=1e-6, atol=1e-6)


def test_only_a_steps_output_is_counted_and_only_in_its_own_row():
    row = penalty_row(PenaltyState(output=(3,)), VOCABULARY)
    tables = jax.tree.map(lambda array: jax.numpy.concatenate([array, array]), row)
    tokens = np.array([[3, 3, 4, 5], [6, 6, 6, 6]])
    counts = count_tokens(tables, np.array([1, NOWHERE]), tokens, np.array([3, 4])).counts
    assert counts.tolist() == [[0, 0, 0, 1, 0, *[0] * 6], [0, 0, 0, 3, 1, *[0] * 6]]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.02, 0.08, 0.04, 0.06]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        # None of these tokens is among the model's best 2, or in its nucleus.
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
    ],
)
def test_masked_draws_follow_the_masked_distribution(options, weights):
    draws = 4000
    allowed = [0, 3, 8, 10]
    probabilities = np.full(VOCABULARY, 1e-9)
    probabilities[[1, 9, *allowed]] = [0.5, 0.3, 0.02, 0.08, 0.04, 0.06]
    logits = steered(allowed=allowed, logits=np.log(probabilities, dtype=np.float32)).logits
    sampling = sampling_arrays([Sampling(**{"temperature": 1} | options)] * draws)
    tokens = jax.jit(sample)(np.tile(logits, (draws, 1)), sampling, np.arange(draws))
    counts = np.bincount(tokens, minlength=VOCABULARY)
    assert counts[allowed].sum() == draws
    assert follows(counts[allowed], weights)


def test_a_token_waits_for_its_earliest_position_unless_nothing_else_is_allowed():
    state = PenaltyState(earliest=((2, 7),))
    assert 2 not in possible(steered(state, position=6))
    assert 2 in possible(steered(state, position=7))
    assert possible(steered(state, allowed=[1, 2], position=6)) == [1]
    assert possible(steered(state, allowed=[2], position=6)) == [2]


def test_a_row_is_stuck_if_its_mask_allows_no_token_that_the_tokenizer_has():
    logits = np.asarray(mask_unused(LOGITS[None], 9)[0])
    assert steered(allowed=[]).is_stuck
    assert steered(allowed=[10], logits=logits).is_stuck
    assert not steered(allowed=[8, 10], logits=logits).is_stuck
    # That is the model's failure, and must be reported as such.
    assert not steered(allowed=[8], logits=np.full_like(LOGITS, -np.inf)).is_stuck


def test_a_row_is_forced_if_its_best_token_changes_or_few_are_left():
    best = int(LOGITS.argmax())
    worst = int(LOGITS.argmin())
    everything = set(range(VOCABULARY))
    assert steered(allowed=[best]).is_forced
    assert steered(allowed=list(everything - {best})).is_forced
    assert steered(PenaltyState(Penalties(logit_bias=((worst, 100),)))).is_forced
    assert not steered(allowed=list(everything - {worst})).is_forced
    assert not steered(PenaltyState(Penalties(logit_bias=((worst, -100),)))).is_forced
