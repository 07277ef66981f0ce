"""Constraints and penalties on random weights, which never obey by themselves."""

import itertools
import json
import random
import re
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from llguidance import LLParserLimits

from experiments.client import concurrently, wait_until
from glm_jax.checkpoint.files import read_stop_tokens, read_tokenizer
from serving.errors import unavailable
from serving.grammar.matcher import Matcher, Matchers
from serving.protocol.sampling import Penalties
from serving.scheduler.decode import DecodeScheduler
from serving.scheduler.monitor import MonitorRules
from tests.models import GLM5, GLM52, SCRIPTED, TOLERANCE, random_prompt
from tests.reference.penalties import penalize
from tests.reference.plain import Plain
from tests.serving.grammar.schemas import random_schema
from tests.serving.workers.harness import (
    as_case,
    colocated_runner,
    decode_runner,
    deploy,
    limited,
    prefill_runner,
    together,
)
from tests.serving.workers.steered import (
    MAX_TOKENS,
    OPTIONS,
    PENALTIES,
    SCHEMA,
    all_tokens,
    ask,
    tokens_of,
)
from tests.statistics import follows

slow = pytest.mark.slow
soak = pytest.mark.soak
TOKENIZER = read_tokenizer(Path(GLM52))
EOS = read_stop_tokens(Path(GLM52))
END_OF_THINKING = TOKENIZER.token_to_id("</think>")
PROMPT = random_prompt(0, 20)
EVERY_REQUEST = range(len(OPTIONS))


def with_template(prefill):
    """The gateway reads this folder, which has the same tokenizer and a chat template too."""
    prefill.config = replace(prefill.config, model_path=SCRIPTED)
    return prefill


def chat(server, **options):
    body = {"messages": [{"role": "user", "content": "Hi"}], "return_token_ids": True}
    response = server.http.post("/v1/chat/completions", json=body | options)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def alone():
    """The tokens of each request, when it has the server to itself."""
    with deploy() as server:
        replies = [ask(server, index) for index in EVERY_REQUEST]
        assert server.metric("compilations_after_ready_total", "decode") == 0
    details = [reply["usage"]["completion_tokens_details"] for reply in replies]
    assert all(detail["accepted_prediction_tokens"] for detail in details)
    return [tokens_of(reply) for reply in replies]


@pytest.mark.parametrize("count", [pytest.param(12, marks=slow), pytest.param(400, marks=soak)])
def test_every_finished_reply_and_call_fits_its_random_schema(count):
    def check(seed):
        rng = random.Random(seed)
        is_call = seed % 2 == 1
        schema = random_schema(rng, is_object=is_call)
        thinking = {"type": "enabled", "budget_tokens": rng.randint(0, 8)}
        options = {"response_format": json_format(schema)}
        if is_call:
            function = {"name": "f", "parameters": schema, "strict": True}
            tools = [{"type": "function", "function": function}]
            options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        choice = chat(server, seed=seed, max_tokens=200, thinking=thinking, **options)
        message = choice["message"]
        if choice["finish_reason"] == "length":
            assert len(choice["token_ids"]) == 200 and "tool_calls" not in message
            return False
        text = message["content"]
        if is_call:
            (call,) = message["tool_calls"]
            text = call["function"]["arguments"]
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        return True

    with deploy(with_template(prefill_runner())) as server:
        finished = concurrently(check, range(count), at_once=8)
    assert sum(finished) >= 0.75 * count


def test_every_penalized_token_is_the_references_and_its_score_is_the_models_own():
    penalties = Penalties(0.4, 0.7, 1.3, logit_bias=((7, 6.0), (9, -3.0)))
    with deploy() as server:
        reply = server.complete(PROMPT, 60, **PENALTIES, logit_bias={"7": 6, "9": -3})
        unpenalized = as_case(server.complete(PROMPT, 60))["tokens"]
    tokens, logprobs = as_case(reply).values()
    assert tokens != unpenalized and len(set(tokens)) < len(tokens)
    plain = Plain(GLM52)
    states = plain.states(PROMPT + tokens)[len(PROMPT) - 1 : -1]
    for index, logits in enumerate(plain.logits(states)):
        assert tokens[index] == penalize(logits, penalties, PROMPT, tokens[:index]).argmax()
    expected = plain.logprobs(states)[range(60), tokens]
    np.testing.assert_allclose(logprobs, expected, rtol=0, atol=TOLERANCE)


def test_min_tokens_and_ignore_eos_hold_the_end_back_while_the_grammar_can_go_on(alone):
    assert [token in EOS for token in alone[2]] == [False] * 21 + [True]
    eager = {"regex": "[a-c]{1,12}", "logit_bias": {str(min(EOS)): 100}, "ignore_eos": False}
    with deploy() as server:
        for options in [{}, {"min_tokens": 99}, {"ignore_eos": True}]:
            (choice,) = server.complete(PROMPT, 99, **eager | options).json()["choices"]
            assert re.fullmatch("[a-c]*", choice["text"]) and choice["finish_reason"] == "stop"
            assert (len(choice["text"]) == 12) == bool(options)


def test_a_batch_changes_no_token(alone):
    with deploy() as server:
        assert all_tokens(server) == alone


@pytest.mark.parametrize("drafts", [pytest.param(0, marks=slow), pytest.param(5, marks=soak)])
def test_the_number_of_drafts_changes_no_token(alone, drafts):
    def calls_and_budgets(server):
        function = {"name": "f", "parameters": SCHEMA, "strict": True}
        tools = {"tools": [{"type": "function", "function": function}], "max_tokens": 60}
        budget = {"thinking": {"type": "enabled", "budget_tokens": 9}, "seed": 1}
        kinds = [{"tool_choice": "required"}, {"tool_choice": "none"}, {}]
        kinds.append({"response_format": {"type": "json_object"}, "parallel_tool_calls": False})
        return together(lambda kind: chat(server, **tools | budget | kind)["token_ids"], kinds)

    with deploy(with_template(prefill_runner())) as server:
        expected = calls_and_budgets(server)
    decode = decode_runner(speculative_num_steps=drafts, max_running_requests=2)
    prefill = limited(prefill_runner(), fingerprint=decode.limits["decode"].fingerprint)
    with deploy(with_template(prefill), decode) as server:
        assert all_tokens(server) == alone
        assert [tokens_of(ask(server, index)) for index in EVERY_REQUEST] == alone
        assert calls_and_budgets(server) == expected


def test_masks_wait_for_a_matcher_that_is_slow_to_read_the_last_step(alone, monkeypatch):
    advance = Matcher.advance

    def late(self, tokens):
        time.sleep(0.02)
        advance(self, tokens)

    monkeypatch.setattr(Matcher, "advance", late)
    with deploy() as server:
        assert tokens_of(ask(server, 5)) == alone[5]


def test_preemptions_change_no_token(alone, monkeypatch):
    stepped = DecodeScheduler._stepped
    turns = itertools.count()

    def preempting(self, results):
        stepped(self, results)
        running = [request for request in self.running[0] if request.has_cache]
        if running and next(turns) % 2 == 0:
            self._preempt(random.Random(len(running[0].tokens)).choice(running))

    monkeypatch.setattr(DecodeScheduler, "_stepped", preempting)
    with deploy() as server:
        assert all_tokens(server) == alone
        assert server.metric("num_retracted_requests_total", "decode") > len(OPTIONS)


@pytest.mark.slow
def test_a_stream_that_the_gateway_resumes_has_the_same_tokens(alone, monkeypatch):
    accept_step = DecodeScheduler._accept_step

    def cutting_off(self, request, step):
        accept_step(self, request, step)
        if not request.engine_request.num_resumed and len(request.output) > 8:
            self.stop(request, unavailable("a test cut it off"))

    monkeypatch.setattr(DecodeScheduler, "_accept_step", cutting_off)
    with deploy() as server:
        for index, options in enumerate(OPTIONS):
            *events, _ = server.stream(random_prompt(index, 20), MAX_TOKENS, seed=index, **options)
            assert list(itertools.chain(*map(tokens_of, events))) == alone[index]
        assert server.metric("num_resumed_streams_total", "gateway") == len(OPTIONS)


@pytest.mark.slow
def test_audits_change_no_token(alone):
    decode = decode_runner()
    always = MonitorRules(window=4, min_accept_length=9, audits_per_minute=1000)
    decode.config = replace(decode.config, monitor=always)
    with deploy(decode=decode) as server:
        assert all_tokens(server) == alone
        assert server.metric("monitor_trips_total", "decode", verdict="healthy") > len(OPTIONS)


@pytest.mark.parametrize(
    ("model", "mesh", "options"),
    [
        pytest.param(GLM52, (1, 1), {}, marks=slow),
        pytest.param(
            GLM5,
            (2, 2),
            {"page_size": 64, "chunked_prefill_size": 30, "max_running_requests": 4},
            marks=soak,
        ),
    ],
    ids=["1x1", "2x2"],
)
def test_a_colocated_mesh_changes_no_token(model, mesh, options):
    with deploy(prefill_runner(model), decode_runner(model)) as server:
        expected = all_tokens(server)
    with deploy(colocated_runner(model, mesh, **options)) as server:
        assert all_tokens(server) == expected


@pytest.mark.parametrize(
    "options",
    [{"regex": "[ab]{40}"}, {"regex": "(ab)+"}, {"logit_bias": {"7": 100}}],
    ids=["few tokens", "a loop", "a bias"],
)
def test_forced_tokens_do_not_trip_the_monitor(options):
    decode = decode_runner()
    always = MonitorRules(window=8, min_accept_length=9)
    decode.config = replace(decode.config, monitor=always)
    with deploy(decode=decode) as server:
        server.complete(PROMPT, 30, **options).raise_for_status()
        assert server.metric("monitor_trips_total", "decode") == 0
        # Inside a string the model has its say, and is watched.
        server.complete(PROMPT, 30, regex='"[^"]+"').raise_for_status()
        assert server.metric("monitor_trips_total", "decode") > 0


@pytest.mark.parametrize("draws", [pytest.param(300, marks=slow), pytest.param(3000, marks=soak)])
def test_constrained_samples_follow_the_masked_distribution(draws):
    """The first token is prefill's, and the others are decode's. Top-k counts allowed tokens."""
    signs = np.array([TOKENIZER.token_to_id(sign) for sign in "#%&+"])
    plain = Plain(GLM52)
    chances = {(): 1.0}
    for _ in range(3):
        longer = {}
        for tokens, chance in chances.items():
            weights = np.exp(plain.logprobs(plain.states([*PROMPT, *tokens])[-1])[signs] / 3)
            best = weights.argsort()[-2:]
            for index in best:
                share = weights[index] / weights[best].sum()
                longer[*tokens, int(signs[index])] = chance * share
        chances = longer

    options = {"regex": "[#%&+]{3}", "temperature": 3, "top_k": 2, "n": 50}
    seen = Counter()
    with deploy() as server:
        for seed in range(0, draws, 50):
            choices = server.complete(PROMPT, 3, seed=seed, **options).json()["choices"]
            seen.update(tuple(choice["token_ids"]) for choice in choices)
    assert seen.keys() <= chances.keys() and min(chances.values()) * draws > 5
    assert follows([seen[tokens] for tokens in chances], list(chances.values()))


def test_thinking_is_free_until_its_budget_and_the_answer_comes_after_it():
    thinking = {"type": "enabled", "budget_tokens": 12}
    no_end = {"logit_bias": {str(END_OF_THINKING): -100}, "seed": 0, "temperature": 0}
    with deploy(with_template(prefill_runner())) as server:
        free = chat(server, max_tokens=20, **no_end)["token_ids"]
        budgeted = chat(server, max_tokens=20, thinking=thinking, **no_end)["token_ids"]
        both = chat(server, thinking=thinking, response_format=json_format(SCHEMA), **no_end)
        cut = chat(server, max_tokens=20, thinking=thinking, response_format=json_format(SCHEMA))
    assert budgeted[:13] == [*free[:12], END_OF_THINKING]
    assert both["token_ids"].index(END_OF_THINKING) == 12
    jsonschema.validate(json.loads(both["message"]["content"]), SCHEMA)
    assert (both["finish_reason"], cut["finish_reason"]) == ("stop", "length")


@pytest.mark.slow
def test_a_grammar_that_proves_too_complex_midway_is_a_400_with_one_victim(alone, monkeypatch):
    limits = LLParserLimits(max_lexer_states=30)
    monkeypatch.setattr("serving.grammar.matcher.PARSER_LIMITS", limits)
    with deploy() as server:
        requests = [lambda: server.complete(PROMPT, 300, regex="[ab]{222}"), lambda: ask(server, 0)]
        refused, other = together(lambda request: request(), requests)
    assert refused.status_code == 400 and "too complex" in refused.json()["error"]["message"]
    assert tokens_of(other) == alone[0]


@pytest.mark.slow
def test_streams_go_on_while_a_grammar_compiles(alone, monkeypatch):
    entered = threading.Event()
    release = threading.Event()
    start = Matchers.start

    def held(self, constraint, output):
        if "held" in constraint.grammar:
            entered.set()
            release.wait()
        return start(self, constraint, output)

    def other_requests():
        try:
            wait_until(entered.is_set)
            return all_tokens(server)
        finally:
            release.set()

    monkeypatch.setattr(Matchers, "start", held)
    with deploy() as server:
        requests = [lambda: server.complete(PROMPT, 9, regex="held").json(), other_requests]
        reply, others = together(lambda request: request(), requests)
    assert reply["choices"][0]["text"] == "held" and others == alone


def test_a_bias_for_a_token_that_does_not_exist_is_a_400():
    with deploy() as server:
        error = server.complete(PROMPT, 1, logit_bias={"384": 1}).json()["error"]
    assert "logit_bias" in error["message"] and "384" in error["message"]
