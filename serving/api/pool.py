"""Which workers can serve together, and which of them get the next job."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from serving.api.affinity import Affinity, prefix_hashes
from serving.api.job import Job
from serving.api.worker import Worker
from serving.errors import RequestError, too_long, unavailable

SLACK = (
    8  # A worker is overloaded with this many jobs more than twice those of the idlest in its role.
)


@dataclass(frozen=True)
class Pair:
    prefill: Worker
    decode: Worker
    context_length: int

    @property
    def workers(self) -> tuple[Worker, Worker]:
        return self.prefill, self.decode


class Pool:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self._affinity = Affinity[Pair]()
        self._turns = dict.fromkeys(
            workers, 0
        )  # Higher for the workers that last got a new conversation.

    def pairs(self) -> list[Pair]:
        """At least one, or a 503 that says why not."""
        usable = [(worker, worker.info) for worker in self.workers if worker.info]
        pairs = [
            Pair(prefill, decode, min(ours.context_length, theirs.context_length))
            for prefill, ours in usable
            for decode, theirs in usable
            if (prefill.role, decode.role) == ("prefill", "decode")
            and ours.fingerprint == theirs.fingerprint
        ]
        if pairs:
            return pairs
        causes = [worker.problem for worker in self.workers if not worker.info]
        if len({worker.role for worker, _ in usable}) == 2:
            listed = ", ".join(f"{worker.role} has {info.fingerprint}" for worker, info in usable)
            causes.append(
                f"the workers' fingerprints differ, so they have other weights or settings: {listed}"
            )
        raise unavailable("; ".join(causes))

    def context_length(self) -> int | None:
        try:
            return max(pair.context_length for pair in self.pairs())
        except RequestError:
            return None

    def fitting(self, job: Job) -> list[Pair]:
        """The pairs with room for the prompt and, if any is wanted, a token of output."""
        pairs = self.pairs()
        output = min(job.sampling.max_new_tokens, 1)
        fitting = [pair for pair in pairs if len(job.prompt) + output <= pair.context_length]
        if not fitting:
            raise too_long(len(job.prompt), max(pair.context_length for pair in pairs) - output)
        return fitting

    def pick(self, job: Job, pairs: list[Pair]) -> Pair:
        """In each role the worker with the job's cache, unless it is overloaded. Else the least loaded, in turns."""
        if len(self.workers) == 2:
            return pairs[0]
        hashes = prefix_hashes(job)
        home = self._affinity.find(job, hashes)
        kept = set()
        for role, worker in enumerate(home.workers if home else ()):
            if worker.load <= 2 * min(pair.workers[role].load for pair in pairs) + SLACK:
                kept.add(worker)

        def cost(pair: Pair) -> tuple[int, int, int]:
            others = [worker for worker in pair.workers if worker not in kept]
            return (
                len(others),
                sum(worker.load for worker in others),
                sum(self._turns[worker] for worker in others),
            )

        pair = min(pairs, key=cost)
        self._turns |= dict.fromkeys(set(pair.workers) - kept, max(self._turns.values()) + 1)
        self._affinity.remember(job, hashes, pair)
        return pair

    async def flush_cache(self, namespace: str | None) -> None:
        """Of one namespace, or of all. Asks every worker, and fails if any of them may still find those pages."""
        path = "/flush_cache" if namespace is None else f"/flush_cache?namespace={namespace}"
        calls = [worker.call("POST", path) for worker in self.workers]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
