"""Speculation on the real model. Output cannot show a wrong draft, so drafts are compared too."""

import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from experiments.deployment import recording
from glm_jax.errors import SetupError
from serving.scheduler.decode import DecodeScheduler
from tests.models import FLASH, GLM5, GLM52, ODD, TOLERANCE, assert_matches, cases, random_prompt
from tests.reference.plain import Plain
from tests.serving.workers.harness import (
    PAGE,
    as_case,
    assert_drafts_match,
    cached_tokens,
    decode_runner,
    deploy,
    limited,
    prefill_runner,
    together,
)

slow = pytest.mark.slow
CASES = cases(GLM52)


def assert_plain_drafts(model, prompt, reply, steps):
    plain = Plain(model)
    tokens = prompt + as_case(reply)["tokens"]
    states = plain.states(tokens)
    assert steps
    for position, step in steps:
        expected = plain.drafts(tokens[: position + 1], states[:position], len(step.drafts))
        assert [draft.id for draft in step.drafts] == [token for token, _ in expected]
        np.testing.assert_allclose(
            [d.logprob for d in step.drafts], [s for _, s in expected], rtol=0, atol=TOLERANCE
        )


@pytest.mark.parametrize("model", [GLM5, GLM52, FLASH], ids=lambda path: Path(path).name)
def test_the_plain_reference_agrees_with_transformers(model):
    case = cases(model)[63]
    plain = Plain(model)
    tokens = case["prompt"] + case["tokens"]
    states = plain.states(tokens)
    np.testing.assert_allclose(
        plain.logprobs(states[62:-1]).max(1), case["logprobs"], rtol=0, atol=TOLERANCE
    )
    guesses, logprobs = zip(
        *(plain.drafts(tokens[: n + 1], states[:n], 1)[0] for n in range(63, 95)), strict=True
    )
    assert list(guesses) == case["drafts"]
    np.testing.assert_allclose(logprobs, case["draft_logprobs"], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    "model", [pytest.param(GLM5, marks=slow), GLM52], ids=["own indices", "shared indices"]
)
@pytest.mark.parametrize("length", [20, 65])
def test_every_draft_step_matches_the_plain_reference(model, length):
    prompt = cases(model)[length]["prompt"]
    with (
        recording(decode := decode_runner(model)) as steps,
        deploy(prefill_runner(model), decode) as server,
    ):
        reply = server.complete(prompt, 32, seed=0)
    assert {len(step.tokens) > 1 for _, step in steps[0]} == {False, True} and len(
        steps[0][0][1].drafts
    ) == 3
    assert_plain_drafts(model, prompt, reply, steps[0])


def test_prompts_that_differ_just_after_a_page_draft_as_if_cold():
    first = random_prompt(0, 2 * PAGE + 1)
    second = [*first[:-1], first[-1] ^ 1]
    with recording(decode := decode_runner()) as steps, deploy(decode=decode) as server:
        server.complete(first, 8, seed=1)
        reply = server.complete(second, 8, seed=0)
    assert cached_tokens(reply) == PAGE
    assert_plain_drafts(GLM52, second, reply, steps[0])


def test_rejected_drafts_leave_nothing_in_the_pages_that_a_later_turn_finds():
    longer = CASES[65]["prompt"] + CASES[65]["tokens"] + [5]
    with recording(decode := decode_runner()) as steps, deploy(decode=decode) as server:
        server.complete(CASES[65]["prompt"], 32, seed=1)
        reply = server.complete(longer, 8, seed=0)
        assert server.metric("kv_transfer_tokens_total", "decode") == 65 + 2
    assert_plain_drafts(GLM52, longer, reply, steps[0])


def test_a_request_that_is_preempted_beside_another_drafts_from_its_own_state(monkeypatch):
    stepped = DecodeScheduler._stepped
    turns = itertools.count()

    def preempting(self, results):
        stepped(self, results)
        if next(turns) % 3 == 0 and (running := [r for r in self.running[0] if not r.attempt]):
            self._preempt(running[0])

    monkeypatch.setattr(DecodeScheduler, "_stepped", preempting)
    with recording(decode := decode_runner()) as steps, deploy(decode=decode) as server:
        replies = together(lambda n: server.complete(CASES[n]["prompt"], 32, seed=n), [63, 65, 300])
        assert server.metric("num_retracted_requests_total", "decode") > 6
    for length, reply in zip([63, 65, 300], replies, strict=True):
        assert_matches(reply, CASES[length])
        assert_drafts_match(steps[length], CASES[length])


@pytest.mark.parametrize(
    "each", [pytest.param(8, marks=slow), pytest.param(50, marks=pytest.mark.soak)]
)
def test_drafts_are_the_same_after_the_pools_have_turned_over_many_times(each):
    def others(seed):
        for i in range(each):
            prompt = CASES[300]["prompt"][: (seed * 50 + i) % 90] + random_prompt(
                seed * 50 + i, 3 + i % 40
            )
            server.complete(prompt, i % 7, temperature=i % 2, seed=9).raise_for_status()

    decode = limited(decode_runner(), pages=40)
    with recording(decode) as steps, deploy(limited(prefill_runner(), pages=40), decode) as server:
        server.complete(CASES[300]["prompt"], 32, seed=0)
        together(others, range(8))
        server.complete(CASES[300]["prompt"], 32, seed=1)
    assert [len(step.tokens) for _, step in steps[0]] == [len(step.tokens) for _, step in steps[1]]
    assert_drafts_match(steps[1], CASES[300])


@pytest.mark.parametrize(
    "counts",
    [pytest.param((3, 0), marks=slow), pytest.param((3, 1, 5, 15), marks=pytest.mark.soak)],
    ids=str,
)
def test_greedy_and_seeded_output_do_not_depend_on_the_number_of_drafts(counts):
    requests = [
        (CASES[length]["prompt"], options)
        for length in (20, 300)
        for options in (
            {},
            {"temperature": 1, "seed": 3},
            {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "seed": 4},
        )
    ]
    expected = None
    for drafts in counts:
        decode = (
            decode_runner()
            if drafts == 3
            else decode_runner(speculative_num_steps=drafts, max_running_requests=2)
        )
        # Prefill runs the same programs for any number.
        with deploy(
            limited(prefill_runner(), fingerprint=decode.limits["decode"].fingerprint), decode
        ) as server:
            replies = together(
                lambda request: server.complete(request[0], 48, **request[1]), requests
            )
        expected = expected or [as_case(reply) for reply in replies]
        for reply, case in zip(replies, expected, strict=True):
            assert_matches(reply, case)
            usage = reply.json()["usage"]
            assert usage["completion_tokens"] == 48
            assert bool(usage["completion_tokens_details"]["accepted_prediction_tokens"]) == bool(
                drafts
            )


@pytest.mark.soak
def test_samples_follow_the_models_distribution():
    prompt = CASES[20]["prompt"]
    plain = Plain(GLM52)
    draws = 800
    chances = {(): 1.0}
    for _ in range(4):
        longer = {}
        for tokens, chance in chances.items():
            weights = np.exp(plain.logprobs(plain.states([*prompt, *tokens])[-1]) / 2)
            best = weights.argsort()[-2:]
            longer |= {
                (*tokens, int(token)): chance * weights[token] / weights[best].sum()
                for token in best
            }
        chances = longer

    def sample(seeds):
        return [
            tuple(as_case(server.complete(prompt, 4, temperature=2, top_k=2, seed=s))["tokens"])
            for s in seeds
        ]

    with deploy() as server:
        seen = Counter(itertools.chain(*together(sample, [range(i, draws, 8) for i in range(8)])))
        assert 0.1 < server.metric("spec_accept_rate", "decode") < 0.9
    assert seen.keys() <= chances.keys() and min(chances.values()) * draws > 5
    # Chi-squared with 15 degrees of freedom is above 37.7 once in a thousand.
    assert (
        sum((seen[tokens] - draws * p) ** 2 / (draws * p) for tokens, p in chances.items()) < 37.7
    )


@pytest.mark.slow
def test_a_stop_or_a_length_limit_inside_a_step_cuts_exactly_there():
    with recording(decode := decode_runner()) as steps, deploy(decode=decode) as server:
        together(lambda n: server.complete(CASES[n]["prompt"], 32, seed=n), list(CASES))
        inside = [
            (length, position + 1 + i - length)
            for length in CASES
            for position, step in steps[length]
            for i in range(len(step.tokens) - 1)
            if CASES[length]["tokens"].index(step.tokens[i].id) == position + 1 + i - length
        ]
        assert len(inside) > 5
        for length, at in inside[:3]:
            case = CASES[length]
            drafted = sum(n == length and earlier < at for n, earlier in inside)
            stopped = server.complete(
                case["prompt"], 32, stop_token_ids=[case["tokens"][at]]
            ).json()
            cut = server.complete(case["prompt"], at + 1).json()
            for reply, reason in ((stopped, "stop"), (cut, "length")):
                assert reply["choices"][0]["token_ids"] == case["tokens"][: at + 1]
                assert (
                    reply["choices"][0]["finish_reason"],
                    reply["usage"]["completion_tokens"],
                ) == (reason, at + 1)
            assert (
                drafted
                < stopped["usage"]["completion_tokens_details"]["accepted_prediction_tokens"]
                <= at
            )


def test_usage_and_metrics_count_the_drafts():
    with recording(decode := decode_runner()) as steps, deploy(decode=decode) as server:
        details = server.complete(CASES[300]["prompt"], 32, seed=0).json()["usage"][
            "completion_tokens_details"
        ]
        length, rate = (
            server.metric(name, "decode") for name in ("spec_accept_length", "spec_accept_rate")
        )
    drafting = [step for _, step in steps[0] if step.drafts]
    accepted = sum(len(s.tokens) - 1 for s in drafting)
    proposed = sum(len(s.drafts) for s in drafting)
    assert details["accepted_prediction_tokens"] == accepted > 0
    assert details["rejected_prediction_tokens"] == proposed - accepted
    assert (length, rate) == pytest.approx((1 + accepted / len(drafting), accepted / proposed))


def test_drafts_need_an_mtp_layer():
    with pytest.raises(SetupError, match="--speculative_num_steps 2 needs an MTP layer"):
        decode_runner(ODD, speculative_num_steps=2)
