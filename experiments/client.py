"""Talking to a running server."""

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from serving import http
from serving.metrics import PREFIX


class Client:
    """Talks to a gateway, or reads a worker's metrics."""

    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = url
        headers = http.bearer(key)
        self.http = httpx.Client(
            base_url=url, headers=headers, timeout=3600, trust_env=False, limits=httpx.Limits()
        )

    def complete(self, prompt: Sequence[int], max_tokens: int, **options: Any) -> httpx.Response:
        return self.http.post("/v1/completions", json=self._body(prompt, max_tokens) | options)

    def stream(
        self, prompt: Sequence[int], max_tokens: int, **options: Any
    ) -> Generator[dict[str, Any]]:
        """The events of a streamed completion. If it is refused, the only one is the error."""
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        body = self._body(prompt, max_tokens) | streaming | options
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            if response.status_code != 200:
                yield json.loads(response.read())
                return
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))

    def metric(self, name: str, role: str, **labels: str) -> float:
        """The sum of the matching series. It is an error if there is none."""
        values = self.series(name, role, **labels)
        if not values:
            raise ValueError(f"{role} has no series {name} with the labels {labels}")
        return sum(values)

    def series(self, name: str, role: str, **labels: str) -> list[float]:
        """The value of each series of this name that has at least these labels."""
        required_labels = labels.items()
        return [
            sample.value
            for sample in self._samples(role)
            if sample.name == PREFIX + name and required_labels <= sample.labels.items()
        ]

    def totals(self, role: str) -> dict[str, float]:
        """For each name, the sum of its series."""
        totals: dict[str, float] = defaultdict(float)
        for sample in self._samples(role):
            totals[sample.name.removeprefix(PREFIX)] += sample.value
        return totals

    def _samples(self, role: str) -> list[Sample]:
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return [sample for sample in samples if sample.labels.get("role") == role]

    def is_healthy(self) -> bool:
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    @staticmethod
    def _body(prompt: Sequence[int], max_tokens: int) -> dict[str, Any]:
        greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        return {"prompt": list(prompt), "max_tokens": max_tokens, **greedy}


def concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], at_once: int
) -> list[Result]:
    with ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(function, items))


def wait_until(condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition did not hold within {seconds:g} s")
        time.sleep(0.01)
