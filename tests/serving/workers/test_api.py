"""The gateway's options and the workers' own routes, on the real model."""

import json
import socket
from dataclasses import replace

import httpx
import jax
import numpy as np
import pytest

from experiments.client import wait_until
from experiments.damage import editing, renew_checksums
from kvstore.labels import LabelledPages, key_label
from serving.scheduler.commands import Pull
from tests.models import GLM52, TOLERANCE, cases, random_prompt
from tests.serving.api.scripted import events_of
from tests.serving.workers.harness import (
    PAGE,
    Stall,
    as_case,
    cached_tokens,
    decode_runner,
    deploy,
    evict_device_tiers,
    is_idle,
    limited,
    prefill_runner,
    spoil,
    together,
)

CASE = cases(GLM52)[65]


@pytest.fixture
def server():
    with deploy() as server:
        yield server
        assert server.metric("compilations_after_ready_total", "decode") == 0


def job(server, room=1):
    port = int(server.prefill_url.rpartition(":")[2])
    given = {
        "input_ids": CASE["prompt"],
        "sampling_params": {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True},
    }
    return given | {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room}


def generate(server, role, room=1, **body):
    url = getattr(server, f"{role}_url")
    return httpx.post(
        f"{url}/generate", json=job(server, room) | body, timeout=None, trust_env=False
    )


def test_echo_scores_the_prompt_whether_or_not_it_is_cached(server):
    for _ in range(2):
        choice = server.complete(CASE["prompt"] + CASE["tokens"], 0, echo=True, logprobs=3).json()[
            "choices"
        ][0]
        scores = choice["logprobs"]["token_logprobs"]
        assert len(scores) == 97 and scores[0] is None and choice["finish_reason"] == "length"
        np.testing.assert_allclose(scores[65:], CASE["logprobs"], atol=TOLERANCE)
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][65:]]
        np.testing.assert_allclose(best, CASE["logprobs"], atol=TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("scoring", [{}, {"echo": True, "logprobs": 0}], ids=["plain", "scored"])
def test_n_choices_compute_the_prompt_once_and_equal_requests_with_their_seeds(server, scoring):
    def tokens(seed, n):
        reply = server.complete(prompt, 6, temperature=1, seed=seed, n=n, **scoring).json()
        return [choice["token_ids"] for choice in reply["choices"]]

    prompt = CASE["prompt"]
    choices = tokens(seed=7, n=4)
    num_cached = server.metric("cached_tokens_total", "prefill")
    num_computed = server.metric("prompt_tokens_total", "prefill") - num_cached
    assert num_computed == len(prompt) + 3 * (len(prompt) % PAGE)
    assert choices == [tokens(seed, n=1)[0] for seed in range(7, 11)]
    assert len({tuple(choice) for choice in choices}) == 4


@pytest.mark.slow
def test_log_probabilities_at_fifty_prompt_lengths_compile_nothing_and_keep_nothing(server):
    def arrays_after(lengths):
        server.http.post(
            "/v1/completions",
            json={
                "prompt": [random_prompt(n, n) for n in lengths],
                "max_tokens": 2,
                "echo": True,
                "logprobs": 5,
            },
        ).raise_for_status()
        wait_until(lambda: is_idle(server))
        return sum(array.nbytes for array in jax.live_arrays())

    before = arrays_after([5])
    assert arrays_after(range(1, 150, 3)) - before < 100_000


@pytest.mark.slow
def test_a_seed_gives_the_same_text_alone_and_in_a_batch(server):
    def sample(seed):
        return as_case(
            server.complete(CASE["prompt"], 24, temperature=1.3, top_p=0.9, top_k=50, seed=seed)
        )["tokens"]

    seeds = [0, 1, -1, 2**63, 2**32]
    alone = [sample(seed) for seed in seeds]
    assert together(sample, seeds) == alone and len(set(map(tuple, alone))) == len(seeds)
    assert sample(None) != sample(None)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-30}])
def test_the_narrowest_sampling_is_greedy_and_scores_ignore_temperature(server, narrow):
    result = as_case(server.complete(CASE["prompt"], 8, **{"temperature": 2} | narrow))
    assert result["tokens"] == CASE["tokens"][:8]
    np.testing.assert_allclose(result["logprobs"], CASE["logprobs"][:8], atol=TOLERANCE)


@pytest.mark.parametrize("at", [0, 2])
def test_a_stop_token_is_included_even_on_the_last_allowed_token(server, at):
    for limit in (at + 1, 32):
        choice = server.complete(CASE["prompt"], limit, stop_token_ids=[CASE["tokens"][at]]).json()[
            "choices"
        ][0]
        assert (choice["token_ids"], choice["finish_reason"]) == (CASE["tokens"][: at + 1], "stop")


def test_the_checkpoints_stop_tokens_end_a_generation(server):
    choice = server.complete([1], 2000, temperature=100, top_p=1, seed=0, ignore_eos=False).json()[
        "choices"
    ][0]
    assert choice["finish_reason"] == "stop" and choice["token_ids"][-1] in (367, 371, 373)


def test_a_stream_has_the_whole_replys_text_and_usage(server):
    whole = server.complete(CASE["prompt"], 32).json()
    *events, last = server.stream(CASE["prompt"], 32)
    assert "".join(event["choices"][0]["text"] for event in events) == whole["choices"][0]["text"]
    assert (
        last["usage"]["completion_tokens"] == 32
        and last["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    )


def test_the_context_can_be_filled_exactly_and_no_further():
    with deploy(decode=limited(decode_runner(), pages=6, context_length=96)) as server:
        assert as_case(server.complete(CASE["prompt"], 1000))["tokens"] == CASE["tokens"][:31]
        assert server.complete([1] * 96, 0).status_code == 200
        for refusal in (
            server.complete([1] * 96, 1),
            generate(server, "decode", input_ids=[1] * 96),
        ):
            assert refusal.status_code == 400
            assert refusal.json()["error"]["message"].startswith(
                "prompt is too long: 96 tokens > 95 maximum"
            )


def test_a_cache_that_is_late_is_a_retryable_error():
    decode = decode_runner()
    decode.config = replace(decode.config, prefill_timeout=0.5)
    stall = Stall(decode, Pull)
    with deploy(decode=decode) as server:
        response = server.complete(CASE["prompt"], 8)
        assert (response.status_code, response.headers["retry-after"]) == (
            503,
            "1",
        ) and "timed out" in response.text
        stall.resume()


def spoil_as_if_computed(server, role):
    """Fills a pool with NaN, and gives its cached pages valid checksums."""
    if role == "prefill":
        tree = server.prefill.scheduler.tree
        checks = server.prefill_executor.checks
    else:
        (tree,) = server.decode.scheduler.trees
        checks = server.decode_executor._checks
    spoil(getattr(server, f"{role}_executor").pool.arrays)
    slots = tuple(tree._by_key.values())
    labels = tuple(map(key_label, tree._by_key))
    renew_checksums(checks, LabelledPages(slots, labels, len(slots) * PAGE), PAGE, ranks=1)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_logits_that_are_not_finite_give_no_token_and_the_retry_avoids_the_bad_pages(server, role):
    server.complete(CASE["prompt"], 1)
    wait_until(lambda: is_idle(server))
    spoil_as_if_computed(server, role)
    assert as_case(server.complete(CASE["prompt"], 8))["tokens"] == CASE["tokens"][:8]
    assert [server.metric("num_requests_total", each) for each in ("gateway", "decode")] == [2, 3]


def cached_under(server, salt):
    room = server.metric("num_requests_total", "decode")
    return generate(server, "decode", int(room), cache_salt=salt).json()["meta_info"][
        "cached_tokens"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("row", "found_by_prefill"), [(5, False), (20, True)])
def test_a_page_that_overflows_leaves_both_workers_and_takes_no_other_keys_pages(
    row, found_by_prefill
):
    """The prompt's last token does not attend to row 5, and later ones do."""

    def overflow(page):
        page["latent"][5, row % PAGE, -1] = np.inf

    prefill = prefill_runner()
    edits = {(0, row // PAGE): overflow}
    with editing(prefill, edits, computed_wrongly=True), deploy(prefill) as server:
        server.complete(CASE["prompt"], 1, seed=0)
        cached_under(server, "another key")
        evict_device_tiers(server)
        assert as_case(server.complete(CASE["prompt"], 32))["tokens"] == CASE["tokens"]
        assert server.metric("num_retries_total", "gateway") == 1
        assert server.metric("num_aborted_requests_total", "prefill") == found_by_prefill
        assert cached_under(server, "another key") == 64


def test_a_flush_of_one_namespace_leaves_the_others(server):
    salts = ("a/1", "a/2", "b/1")
    assert [cached_under(server, salt) for salt in salts] == [0, 0, 0]
    httpx.post(f"{server.prefill_url}/flush_cache?namespace=a", trust_env=False).raise_for_status()
    assert [cached_under(server, salt) for salt in salts] == [0, 0, 64]


@pytest.mark.slow
@pytest.mark.parametrize("start", [0, 1, 140])
def test_a_prompts_scores_come_in_blocks_that_add_up_to_the_whole_reply(server, start):
    body = {"input_ids": cases(GLM52)[300]["prompt"], "sampling_params": {"max_new_tokens": 0}}
    body |= {"return_logprob": True, "logprob_start_len": start, "top_logprobs_num": 2}
    whole = generate(server, "decode", 1, **body).json()["meta_info"]
    stream = generate(server, "decode", 2, **body, stream=True, incremental=True)
    parts = [event["meta_info"] for event in events_of(stream)]
    assert [token for _, token, _ in whole["input_token_logprobs"]] == body["input_ids"][start:]
    for name in ("input_token_logprobs", "input_top_logprobs"):
        assert [score for part in parts for score in part.get(name, [])] == whole[name]
        assert max(len(part.get(name, [])) for part in parts) <= 129


@pytest.mark.parametrize("order", [("prefill", "decode"), ("decode", "prefill")])
def test_both_workers_answer_generate_in_either_order(server, order):
    def first_has_come():
        return server.prefill.scheduler.rooms._waiting or server.metric(
            "num_requests_total", "prefill"
        )

    def call(i):
        wait_until(lambda: i == 0 or first_has_come())
        return generate(server, order[i], return_logprob=True, logprob_start_len=60).json()

    replies = dict(zip(order, together(call, [0, 1]), strict=True))
    assert replies["prefill"]["output_ids"] == CASE["tokens"][:1]
    assert replies["decode"]["output_ids"] == CASE["tokens"][:8]
    meta = replies["decode"]["meta_info"]
    assert meta["finish_reason"] == {"type": "length", "length": 8} and meta["prompt_tokens"] == 65
    assert [token for _, token, _ in meta["input_token_logprobs"]] == CASE["prompt"][60:]
    np.testing.assert_allclose(
        [s for s, _, _ in meta["output_token_logprobs"]], CASE["logprobs"][:8], atol=TOLERANCE
    )


def test_generate_streams_everything_so_far(server):
    *events, done = generate(server, "decode", stream=True).text.removesuffix("\n\n").split("\n\n")
    outputs = [json.loads(event.removeprefix("data: "))["output_ids"] for event in events]
    assert done == "data: [DONE]" and outputs[-1] == CASE["tokens"][:8]
    assert all(ids == CASE["tokens"][: len(ids)] for ids in outputs)


def test_closing_the_connection_to_prefill_aborts_the_request(server):
    body = json.dumps(job(server)).encode()
    with socket.create_connection(("127.0.0.1", httpx.URL(server.prefill_url).port)) as connection:
        connection.sendall(
            b"POST /generate HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%s"
            % (len(body), body)
        )
        wait_until(lambda: server.prefill.scheduler.rooms._waiting)
    wait_until(lambda: server.prefill.scheduler.rooms.is_abandoned(1))
    response = generate(server, "decode")
    assert response.status_code == 503 and "aborted" in response.text


def test_salts_share_no_pages(server):
    cached = [cached_under(server, salt) for salt in "aba"]
    assert cached == [0, 0, 64] and cached_tokens(server.complete(CASE["prompt"], 1)) == 0


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input_ids": []}, "input_ids"),
        ({"input_ids": [384]}, "outside the vocabulary"),
        ({"input_ids": [-1]}, "input_ids"),
        ({"sampling_params": {"n": 2}}, "n is not supported"),
        ({"sampling_params": {"temperature": -1}}, "temperature"),
        ({"bootstrap_host": None}, "bootstrap_host"),
        (
            {
                "input_ids": [1] * 50_000,
                "return_logprob": True,
                "logprob_start_len": 0,
                "top_logprobs_num": 20,
            },
            "1,050,000 log-probabilities",
        ),
    ],
)
def test_a_bad_generate_body_is_a_400_that_names_the_cause(server, body, cause):
    response = generate(server, "decode", **body)
    assert response.status_code == 400 and cause in response.text


def test_a_bad_hand_off_message_is_refused_and_harms_nothing(server):
    headers = {"x-reply-host": "127.0.0.1", "x-reply-port": server.decode_url.rpartition(":")[2]}
    for body in (b"nonsense", b"Open [{}]", b'Alive [{"ticket": 1}]'):
        assert (
            httpx.post(
                f"{server.prefill_url}/handoff", content=body, headers=headers, trust_env=False
            ).status_code
            == 400
        )
    assert as_case(server.complete(CASE["prompt"], 2))["tokens"] == CASE["tokens"][:2]
