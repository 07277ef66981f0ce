"""Which workers can serve together, and which of them get the next job."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from serving.api.job import Job
from serving.api.worker import Worker
from serving.errors import RequestError, too_long, unavailable


@dataclass(frozen=True)
class Pair:
    prefill: Worker
    decode: Worker
    context_length: int


class Pool:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers

    def pairs(self) -> list[Pair]:
        """At least one, or a 503 that says why not."""
        usable = [(worker, worker.info) for worker in self.workers if worker.info]
        pairs = [
            Pair(prefill, decode, min(ours.context_length, theirs.context_length))
            for prefill, ours in usable
            for decode, theirs in usable
            if (prefill.role, decode.role) == ("prefill", "decode") and ours.fingerprint == theirs.fingerprint
        ]
        if pairs:
            return pairs
        causes = [worker.problem for worker in self.workers if not worker.info]
        if len({worker.role for worker, _ in usable}) == 2:
            listed = ", ".join(f"{worker.role} has {info.fingerprint}" for worker, info in usable)
            causes.append(f"the workers' fingerprints differ, so they have other weights or settings: {listed}")
        raise unavailable("; ".join(causes))

    def context_length(self) -> int | None:
        try:
            return max(pair.context_length for pair in self.pairs())
        except RequestError:
            return None

    def pick(self, job: Job) -> Pair:
        """The least loaded pair with room for the prompt and, if any is wanted, a token of output."""
        pairs, output = self.pairs(), min(job.sampling.max_new_tokens, 1)
        fitting = [pair for pair in pairs if len(job.prompt) + output <= pair.context_length]
        if not fitting:
            raise too_long(len(job.prompt), max(pair.context_length for pair in pairs) - output)
        return min(fitting, key=lambda pair: len(pair.prefill.dependents) + len(pair.decode.dependents))

    async def flush_cache(self) -> None:
        """Asks every worker, and fails if any of them may still hold its cache."""
        calls = [worker.call("POST", "/flush_cache") for worker in self.workers]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
