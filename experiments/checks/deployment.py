"""Checks a running deployment through its API.

It flushes no cache, so it is safe beside real traffic.
"""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median_high, median_low
from typing import Any, NamedTuple

import httpx
import numpy as np

from experiments.checks.result import CheckResult, Outcome, run_check
from experiments.client import Client
from glm_jax.errors import SetupError
from serving.scheduler.monitor import MonitorRules

# The largest median difference between two runs' log-probabilities, in nats. Rounding in bf16 and
# an FP8 cache stay below it. Other weights, or another request's pages, do not.
TOLERANCE = 0.15
MIN_ACCEPT_LENGTH = MonitorRules.min_accept_length
QUESTIONS = {
    "What is the capital of France? Answer in one word.": "paris",
    "What is 17 times 23? Answer with the number only.": "391",
    "Which Python keyword starts the definition of a function? Answer in one word.": "def",
}
REPEATED_PROMPTS = 7
TEST_MODEL_TOKENS = 2048  # The longest prompt for a test model, which is likely to be on a CPU.
NO_LANGUAGE = "the tokenizer has no words, so this is a test model"


class ScoredTokens(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


def check(client: Client, model_path: str | None, max_prompt_tokens: int) -> Iterator[CheckResult]:
    """`model_path` may have an expected.json. `max_prompt_tokens` is approximate."""
    try:
        checks = Checks(client, model_path, max_prompt_tokens)
    except httpx.HTTPError as error:
        reason = str(error).splitlines()[0]
        raise SetupError(f"no gateway answers at {client.url}: {reason}") from error
    yield _run_timed("known answers", checks.known_answers)
    yield _run_timed("look up", checks.look_up)
    yield _run_timed("cold against cached", checks.cold_against_cached)
    yield _run_timed("accept length", checks.accept_length)


def _run_timed(name: str, check: Callable[[], Outcome]) -> CheckResult:
    start = time.perf_counter()
    result = run_check(name, check)
    return replace(result, seconds=time.perf_counter() - start)


class Checks:
    def __init__(self, client: Client, model_path: str | None, max_prompt_tokens: int) -> None:
        (model_card,) = client.http.get("/v1/models").raise_for_status().json()["data"]
        self.client = client
        self.context_length = model_card["max_model_len"]
        self.expected_file = Path(model_path).expanduser() / "expected.json" if model_path else None
        # Only a real model's tokenizer has whole words. Judging by the model's answers instead
        # would let a damaged model pass for a test model.
        question = next(iter(QUESTIONS))
        self.knows_language = len(self._tokenize(question)) < len(question) / 3
        self.max_prompt_tokens = min(max_prompt_tokens, self.context_length * 3 // 4)
        if not self.knows_language:
            self.max_prompt_tokens = min(self.max_prompt_tokens, TEST_MODEL_TOKENS)

    def known_answers(self) -> Outcome:
        if self.expected_file and self.expected_file.exists():
            return self._compare_with_recorded(self.expected_file)
        if not self.knows_language:
            detail = f"{NO_LANGUAGE}, and --model_path names no folder with an expected.json"
            return Outcome(None, detail)
        wrong_replies = {}
        for question, answer in QUESTIONS.items():
            reply, _ = self._ask(question, 32)
            if answer not in reply.lower():
                wrong_replies[question] = reply
        if wrong_replies:
            return Outcome(False, f"wrong replies: {wrong_replies}")
        return Outcome(True, f"all {len(QUESTIONS)} questions answered")

    def look_up(self) -> Outcome:
        records = self._random_records(self.max_prompt_tokens * 3 // 4)
        key, value = records[len(records) // 4].split(" = ")
        question = f"What is the value of {key}? Answer with the value only."
        reply, usage = self._ask("\n".join([*records, question]), 24)
        detail = f"a prompt of {usage['prompt_tokens']} tokens was answered with {reply!r}"
        if not self.knows_language:
            return Outcome(None, f"{detail}, but {NO_LANGUAGE}")
        return Outcome(value in reply, f"{detail}, and the value is {value}")

    def cold_against_cached(self) -> Outcome:
        """Sends new random prompts twice each, and compares the two replies.

        Decode has its own copy of their pages, so prefill's cache shows mainly in the first token.
        """
        differences = []
        total_cached_tokens = 0
        for _ in range(REPEATED_PROMPTS):
            records = self._random_records(self.max_prompt_tokens // 2)
            prompt = self._tokenize("\n".join(records))
            cold = self._complete(prompt, 16)
            repeated = self._complete(prompt, 16)
            cached_tokens = repeated["usage"]["prompt_tokens_details"]["cached_tokens"]
            if cached_tokens:
                differences.append(_differences(_generated(repeated), _generated(cold)))
                total_cached_tokens += cached_tokens
        if not differences:
            return Outcome(None, "no repeated prompt was found in a cache")
        return _judge(differences, f"with {total_cached_tokens} cached tokens")

    def accept_length(self) -> Outcome:
        _, usage = self._ask("Explain how a hash table works.", min(256, self.context_length // 4))
        accepted = usage["completion_tokens_details"]["accepted_prediction_tokens"]
        rejected = usage["completion_tokens_details"]["rejected_prediction_tokens"]
        if accepted + rejected == 0:
            return Outcome(None, "the server did not draft")
        decoded_tokens = usage["completion_tokens"] - 1  # Prefill samples the first token.
        steps = max(decoded_tokens - accepted, 1)
        length = 1 + accepted / steps
        detail = f"{length:.2f} tokens a step"
        if not self.knows_language:
            return Outcome(None, f"{detail}, but {NO_LANGUAGE}")
        return Outcome(length >= MIN_ACCEPT_LENGTH, f"{detail}, of {MIN_ACCEPT_LENGTH} needed")

    def _compare_with_recorded(self, file: Path) -> Outcome:
        differences = []
        for case in json.loads(file.read_text())["cases"]:
            expected = ScoredTokens(case["tokens"], case["logprobs"])
            if len(case["prompt"]) + len(expected.tokens) <= self.context_length:
                reply = self._complete(case["prompt"], len(expected.tokens))
                differences.append(_differences(_generated(reply), expected))
        if not differences:
            return Outcome(None, "no prompt fits")
        return _judge(differences, f"against {file}")

    def _random_records(self, num_tokens: int) -> list[str]:
        """Lines of the form `key = value`, with about `num_tokens` in all."""

        def record() -> str:
            return f"key-{secrets.token_hex(3)} = {100_000 + secrets.randbelow(900_000)}"

        sample = [record() for _ in range(20)]
        tokens_per_record = len(self._tokenize("\n".join(sample))) / len(sample)
        num_records = max(int(num_tokens / tokens_per_record), 1)
        return [record() for _ in range(num_records)]

    def _ask(self, text: str, max_tokens: int) -> tuple[str, dict[str, Any]]:
        """The reply's text, and its usage."""
        if not self.knows_language:  # A test model may have no chat template.
            reply = self._complete(self._tokenize(text), max_tokens)
            return reply["choices"][0]["text"], reply["usage"]
        # Some releases cannot turn thinking off, so the limit allows for it.
        tokens_with_thinking = min(2048, self.context_length // 8)
        body = {
            "messages": [{"role": "user", "content": text}],
            "max_tokens": max(max_tokens, tokens_with_thinking),
            "temperature": 0,
            "reasoning_effort": "none",
        }
        reply = _json(self.client.http.post("/v1/chat/completions", json=body))
        return reply["choices"][0]["message"]["content"] or "", reply["usage"]

    def _complete(self, prompt: list[int], max_tokens: int) -> dict[str, Any]:
        return _json(self.client.complete(prompt, max_tokens))

    def _tokenize(self, text: str) -> list[int]:
        return _json(self.client.http.post("/tokenize", json={"prompt": text}))["tokens"]


def _json(response: httpx.Response) -> dict[str, Any]:
    if response.status_code != 200:
        raise httpx.HTTPError(f"status {response.status_code}: {response.text[:300]}")
    return response.json()


def _generated(reply: dict[str, Any]) -> ScoredTokens:
    (choice,) = reply["choices"]
    return ScoredTokens(choice["token_ids"], choice["logprobs"]["token_logprobs"])


def _differences(actual: ScoredTokens, expected: ScoredTokens) -> list[float]:
    """The difference in each token's log-probability.

    At the first token that differs it is infinite. The list ends there, because the later tokens
    have different contexts.
    """
    differences = []
    for index, is_same in enumerate(np.equal(actual.tokens, expected.tokens)):
        if not is_same:
            differences.append(np.inf)
            break
        differences.append(abs(actual.logprobs[index] - expected.logprobs[index]))
    return differences


def _judge(differences: list[list[float]], description: str) -> Outcome:
    """`differences` has a list for each reply.

    Single tokens may flip in bf16, so medians decide. Each reply counts once, however soon it
    diverged.
    """
    first_tokens = median_high(reply[0] for reply in differences)
    all_tokens = median_high(median_low(reply) for reply in differences)
    detail = (
        f"{description}, the first tokens of {len(differences)} replies differ by "
        f"{first_tokens:.2g} nats at the median and all their tokens by {all_tokens:.2g}, "
        f"of {TOLERANCE} allowed"
    )
    return Outcome(max(first_tokens, all_tokens) <= TOLERANCE, detail)
