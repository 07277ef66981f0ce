"""The gateway's metrics."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from serving.api.job import Delta
from serving.api.pool import Pool
from serving.intake import Intake
from serving.metrics import Metrics

ROLE = "gateway"


class Meter:
    def __init__(self, metrics: Metrics, pool: Pool, intake: Intake) -> None:
        self._pool = pool
        self._intake = intake
        self._running = self._requests = self._aborted = self._prompt = self._cached = (
            self._generated
        ) = 0
        self.retries = self.malformed_calls = 0
        self._first_token = metrics.latencies["time_to_first_token_seconds"].labels(ROLE)
        self._next_token = metrics.latencies["inter_token_latency_seconds"].labels(ROLE)
        self._whole = metrics.latencies["e2e_request_latency_seconds"].labels(ROLE)
        metrics.sources[ROLE] = self._values

    def _values(self) -> dict[str, Any]:
        usable = [worker.role for worker in self._pool.workers if worker.info]
        return {
            "num_running_reqs": self._running,
            "num_requests_total": self._requests,
            "num_aborted_requests_total": self._aborted,
            "num_refused_requests_total": self._intake.refused,
            "num_retries_total": self.retries,
            "malformed_tool_calls_total": self.malformed_calls,
            "num_usable_workers": {(role,): usable.count(role) for role in ("prefill", "decode")},
            "prompt_tokens_total": self._prompt,
            "cached_tokens_total": self._cached,
            "generation_tokens_total": self._generated,
            "cache_hit_rate": self._cached / max(self._prompt, 1),
        }

    def never_started(self, jobs: int) -> None:
        self._requests += jobs
        self._aborted += jobs

    @contextlib.contextmanager
    def measure(self) -> Iterator[Callable[[Delta], None]]:
        """Spans one job, with all its tries. Call the result with each delta, whether or not it is sent."""
        start = time.monotonic()
        previous = None
        finished = False

        def saw(delta: Delta) -> None:
            nonlocal previous, finished
            now = time.monotonic()
            if previous is None:
                self._first_token.observe(now - start)
                self._prompt += delta.usage.prompt_tokens
                self._cached += delta.usage.cached_tokens
            else:
                for _ in delta.tokens:
                    self._next_token.observe((now - previous) / len(delta.tokens))
            self._generated += len(delta.tokens)
            previous = now
            finished = delta.finish is not None
            if finished:
                self._whole.observe(now - start)

        self._requests += 1
        self._running += 1
        try:
            yield saw
        finally:
            self._running -= 1
            self._aborted += not finished
