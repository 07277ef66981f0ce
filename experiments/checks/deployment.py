"""Checks a running deployment through its API. It flushes nothing, so it is safe beside real traffic."""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from statistics import median_high, median_low
from typing import Any

import httpx
import numpy as np

from experiments.checks.result import CheckResult, Outcome, attempt
from experiments.client import Client
from glm_jax.errors import SetupError
from serving.scheduler.monitor import MonitorRules

# Nats, at the median. bf16 and an FP8 cache stay below this; other weights or another request's pages do not.
TOLERANCE = 0.15
LEAST_ACCEPT_LENGTH = MonitorRules.min_accept_length
QUESTIONS = {
    "What is the capital of France? Answer in one word.": "paris",
    "What is 17 times 23? Answer with the number only.": "391",
    "Which Python keyword starts the definition of a function? Answer in one word.": "def",
}
REPEATED_PROMPTS = 7
TEST_MODEL_TOKENS = 2048  # Such a model is likely to be on a CPU.
NO_LANGUAGE = "the tokenizer has no words, so this is a test model"


def check(client: Client, model_path: str | None, longest: int) -> Iterator[CheckResult]:
    """`model_path` may have an expected.json. No prompt is longer than about `longest` tokens."""
    try:
        checks = Checks(client, model_path, longest)
    except httpx.HTTPError as error:
        raise SetupError(
            f"no gateway answers at {client.url}: {str(error).splitlines()[0]}"
        ) from error
    for each in (
        checks.known_answers,
        checks.look_up,
        checks.cold_against_cached,
        checks.accept_length,
    ):
        yield _timed(each)


def _timed(each: Callable[[], Outcome]) -> CheckResult:
    start = time.perf_counter()
    return replace(
        attempt(each.__name__.replace("_", " "), each), seconds=time.perf_counter() - start
    )


class Checks:
    def __init__(self, client: Client, model_path: str | None, longest: int) -> None:
        (card,) = client.http.get("/v1/models").raise_for_status().json()["data"]
        self.client = client
        self.context = card["max_model_len"]
        self.expected = Path(model_path).expanduser() / "expected.json" if model_path else None
        # Told from the tokenizer and not from any answer, or a damaged model would excuse itself.
        question = next(iter(QUESTIONS))
        self.knows_language = len(self._tokens(question)) < len(question) / 3
        self.longest = min(
            longest, self.context * 3 // 4, longest if self.knows_language else TEST_MODEL_TOKENS
        )

    def known_answers(self) -> Outcome:
        if self.expected and self.expected.exists():
            return self._answers_in(self.expected)
        if not self.knows_language:
            return Outcome(
                None, f"{NO_LANGUAGE}, and --model_path names no folder with an expected.json"
            )
        replies = {question: self._ask(question, 32)[0] for question in QUESTIONS}
        wrong = {
            question: reply
            for question, reply in replies.items()
            if QUESTIONS[question] not in reply.lower()
        }
        return Outcome(
            not wrong,
            f"wrong replies: {wrong}" if wrong else f"all {len(replies)} questions answered",
        )

    def look_up(self) -> Outcome:
        records = self._records(self.longest * 3 // 4)
        key, value = records[len(records) // 4].split(" = ")
        reply, usage = self._ask(
            "\n".join([*records, f"What is the value of {key}? Answer with the value only."]), 24
        )
        detail = f"a prompt of {usage['prompt_tokens']} tokens was answered with {reply!r}"
        if not self.knows_language:
            return Outcome(None, f"{detail}, but {NO_LANGUAGE}")
        return Outcome(value in reply, f"{detail}, and the value is {value}")

    def cold_against_cached(self) -> Outcome:
        """New random prompts, each sent twice.

        Decode has its own copy of their pages, so prefill's cache shows mainly in the first token.
        """
        replies = []
        cached = 0
        for _ in range(REPEATED_PROMPTS):
            prompt = self._tokens("\n".join(self._records(self.longest // 2)))
            cold, again = (self._complete(prompt, 16) for _ in range(2))
            if hit := again["usage"]["prompt_tokens_details"]["cached_tokens"]:
                replies.append(_differences(_generated(again), _generated(cold)))
                cached += hit
        if not cached:
            return Outcome(None, "no repeated prompt was found in a cache")
        return _judge(replies, f"with {cached} cached tokens")

    def accept_length(self) -> Outcome:
        _, usage = self._ask("Explain how a hash table works.", min(256, self.context // 4))
        drafts = usage["completion_tokens_details"]
        tokens = usage["completion_tokens"]
        if (
            not (accepted := drafts["accepted_prediction_tokens"])
            + drafts["rejected_prediction_tokens"]
        ):
            return Outcome(None, "the server did not draft")
        length = 1 + accepted / max(tokens - accepted - 1, 1)  # The first token is prefill's.
        if not self.knows_language:
            return Outcome(None, f"{length:.2f} tokens a step, but {NO_LANGUAGE}")
        return Outcome(
            length >= LEAST_ACCEPT_LENGTH,
            f"{length:.2f} tokens a step, of {LEAST_ACCEPT_LENGTH} needed",
        )

    def _answers_in(self, file: Path) -> Outcome:
        replies = []
        for case in json.loads(file.read_text())["cases"]:
            if len(case["prompt"]) + len(case["tokens"]) <= self.context:
                replies.append(
                    _differences(
                        _generated(self._complete(case["prompt"], len(case["tokens"]))), case
                    )
                )
        return _judge(replies, f"against {file}") if replies else Outcome(None, "no prompt fits")

    def _records(self, tokens: int) -> list[str]:
        def record() -> str:
            return f"key-{secrets.token_hex(3)} = {100_000 + secrets.randbelow(900_000)}"

        each = len(self._tokens("\n".join(record() for _ in range(20)))) / 20
        return [record() for _ in range(max(int(tokens / each), 1))]

    def _ask(self, text: str, max_tokens: int) -> tuple[str, dict[str, Any]]:
        if not self.knows_language:  # It may have no chat template either.
            reply = self._complete(self._tokens(text), max_tokens)
            return reply["choices"][0]["text"], reply["usage"]
        room = max(
            max_tokens, min(2048, self.context // 8)
        )  # Some releases cannot turn thinking off.
        body = {
            "messages": [{"role": "user", "content": text}],
            "max_tokens": room,
            "temperature": 0,
        }
        reply = _json(
            self.client.http.post("/v1/chat/completions", json=body | {"reasoning_effort": "none"})
        )
        return reply["choices"][0]["message"]["content"] or "", reply["usage"]

    def _complete(self, prompt: list[int], max_tokens: int) -> dict[str, Any]:
        return _json(self.client.complete(prompt, max_tokens))

    def _tokens(self, text: str) -> list[int]:
        return _json(self.client.http.post("/tokenize", json={"prompt": text}))["tokens"]


def _json(response: httpx.Response) -> dict[str, Any]:
    if response.status_code != 200:
        raise httpx.HTTPError(f"status {response.status_code}: {response.text[:300]}")
    return response.json()


def _generated(reply: dict[str, Any]) -> dict[str, Any]:
    (choice,) = reply["choices"]
    return {"tokens": choice["token_ids"], "logprobs": choice["logprobs"]["token_logprobs"]}


def _differences(a: dict[str, Any], b: dict[str, Any]) -> list[float]:
    """Of the log-probabilities while two outputs agree. Where they part it is infinite, and the rest says nothing."""
    agreed = int(np.cumprod(np.equal(a["tokens"], b["tokens"])).sum())
    differences = np.abs(np.subtract(a["logprobs"][:agreed], b["logprobs"][:agreed])).tolist()
    return differences + [np.inf] * (agreed < len(a["tokens"]))


def _judge(replies: list[list[float]], what: str) -> Outcome:
    """Single tokens may flip in bf16, so medians decide. Each reply counts once, however soon it went astray."""
    first, later = (median_high(map(summary, replies)) for summary in (itemgetter(0), median_low))
    detail = f"{what}, the first tokens of {len(replies)} replies differ by {first:.2g} nats at the median"
    return Outcome(
        max(first, later) <= TOLERANCE,
        f"{detail} and all their tokens by {later:.2g}, of {TOLERANCE} allowed",
    )
