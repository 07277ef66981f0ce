"""The gateway's metrics."""

import contextlib
import time
from collections.abc import AsyncGenerator

from serving.api.job import Delta
from serving.metrics import Metrics

ROLE = "gateway"


class Meter:
    def __init__(self, metrics: Metrics) -> None:
        self._running = self._requests = self._aborted = self._prompt = self._cached = self._generated = 0
        self._first_token = metrics.latencies["time_to_first_token_seconds"].labels(ROLE)
        self._next_token = metrics.latencies["inter_token_latency_seconds"].labels(ROLE)
        self._whole = metrics.latencies["e2e_request_latency_seconds"].labels(ROLE)
        metrics.sources[ROLE] = self._values

    def _values(self) -> dict[str, float]:
        return {
            "num_running_reqs": self._running,
            "num_requests_total": self._requests,
            "num_aborted_requests_total": self._aborted,
            "prompt_tokens_total": self._prompt,
            "cached_tokens_total": self._cached,
            "generation_tokens_total": self._generated,
            "cache_hit_rate": self._cached / max(self._prompt, 1),
        }

    async def measure(self, deltas: AsyncGenerator[Delta]) -> AsyncGenerator[Delta]:
        """Passes one job's deltas on."""
        start, previous, finished = time.monotonic(), None, False
        self._requests += 1
        self._running += 1
        try:
            async with contextlib.aclosing(deltas):
                async for delta in deltas:
                    now = time.monotonic()
                    if previous is None:
                        self._first_token.observe(now - start)
                        self._prompt += delta.usage.prompt_tokens
                        self._cached += delta.usage.cached_tokens
                    else:
                        for _ in delta.tokens:
                            self._next_token.observe((now - previous) / len(delta.tokens))
                    self._generated += len(delta.tokens)
                    previous, finished = now, delta.finish is not None
                    if finished:
                        self._whole.observe(now - start)
                    yield delta
        finally:
            self._running -= 1
            self._aborted += not finished
