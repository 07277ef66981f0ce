"""Which workers can serve together, and which of them get the next job."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from serving.errors import RequestError, too_long, unavailable
from serving.protocol.limits import MAX_SPARE_PREFILLS
from serving.protocol.messages import WorkerInfo
from serving.protocol.workers import DecodeApi, PrefillApi
from serving.routing.affinity import Affinity, prefix_hashes
from serving.routing.job import Job
from serving.routing.worker import WorkerHandle

# A worker is overloaded if its jobs exceed twice those of the idlest in its role by more than this.
SLACK = 8

type AnyWorker = WorkerHandle[Any]


@dataclass(frozen=True)
class WorkerPair:
    prefill: WorkerHandle[PrefillApi]
    decode: WorkerHandle[DecodeApi]
    context_length: int
    fingerprint: str

    @property
    def workers(self) -> tuple[AnyWorker, AnyWorker]:
        return self.prefill, self.decode


class WorkerPool:
    def __init__(
        self,
        prefill: Sequence[WorkerHandle[PrefillApi]],
        decode: Sequence[WorkerHandle[DecodeApi]],
    ) -> None:
        self._prefill = prefill
        self._decode = decode
        self.workers: list[AnyWorker] = [*prefill, *decode]
        self._affinity = Affinity[WorkerPair]()
        # When each worker last got a new conversation, so that equally loaded workers take turns.
        self._last_turn = dict.fromkeys(self.workers, 0)
        self._turns = itertools.count(1)

    def pairs(self) -> list[WorkerPair]:
        """The usable pairs. If there is none, it raises a 503 that says why."""
        pairs = []
        for prefill, prefill_info in _usable(self._prefill):
            for decode, decode_info in _usable(self._decode):
                if prefill_info.fingerprint == decode_info.fingerprint:
                    context_length = min(prefill_info.context_length, decode_info.context_length)
                    pairs.append(
                        WorkerPair(prefill, decode, context_length, decode_info.fingerprint)
                    )
        if not pairs:
            raise unavailable(self._why_no_pair())
        return pairs

    def check_usable(self) -> None:
        """Raises a 503 if no job could be served now."""
        self.pairs()

    def _why_no_pair(self) -> str:
        causes = [worker.problem for worker in self.workers if not worker.info]
        if _usable(self._prefill) and _usable(self._decode):
            fingerprints = ", ".join(
                f"{worker.role} has {info.fingerprint}" for worker, info in _usable(self.workers)
            )
            causes.append(
                "the workers' fingerprints differ, so they have other weights or settings: "
                + fingerprints
            )
        return "; ".join(causes)

    def context_length(self) -> int | None:
        """The longest of any usable pair, or None if there is no such pair."""
        try:
            return max(pair.context_length for pair in self.pairs())
        except RequestError:
            return None

    def fitting(self, job: Job) -> list[WorkerPair]:
        """The pairs with space for the prompt and, if any output is wanted, for one token of it."""
        pairs = self.pairs()
        min_output = min(job.max_tokens, 1)
        fitting = [pair for pair in pairs if len(job.prompt) + min_output <= pair.context_length]
        if not fitting:
            longest_context = max(pair.context_length for pair in pairs)
            raise too_long(len(job.prompt), longest_context - min_output)
        return fitting

    def pick(self, job: Job, pairs: list[WorkerPair]) -> WorkerPair:
        """In each role, prefers the worker that has the job's cache, unless it is overloaded.

        Otherwise it takes the least loaded worker, and among equals the one whose turn it is.
        """
        if len(self.workers) == 2:
            return pairs[0]
        hashes = prefix_hashes(job)
        preferred = _not_overloaded(self._affinity.find(job, hashes), pairs)

        def new_workers(pair: WorkerPair) -> list[AnyWorker]:
            return [worker for worker in pair.workers if worker not in preferred]

        def cost(pair: WorkerPair) -> tuple[int, int, int]:
            workers = new_workers(pair)
            load = sum(worker.load for worker in workers)
            last_turns = sum(self._last_turn[worker] for worker in workers)
            return len(workers), load, last_turns

        pair = min(pairs, key=cost)
        if workers := new_workers(pair):
            turn = next(self._turns)
            for worker in workers:
                self._last_turn[worker] = turn
        self._affinity.remember(job, hashes, pair)
        return pair

    def spare_prefills(self, pair: WorkerPair, num_tokens: int) -> tuple[str, ...]:
        """The addresses of the prefill workers that could stand in for the pair's, idlest first."""
        spares = [
            worker
            for worker, info in _usable(self._prefill)
            if worker is not pair.prefill
            and info.fingerprint == pair.fingerprint
            and info.context_length >= num_tokens
        ]
        spares.sort(key=lambda worker: (worker.seems_lost, worker.load))
        return tuple(worker.address for worker in spares[:MAX_SPARE_PREFILLS])

    async def flush_cache(self, namespace: str | None) -> None:
        """Flushes one namespace, or all, on every worker. Raises if any of them failed to."""
        calls = [worker.flush_cache(namespace) for worker in self.workers]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome


def _usable(workers: Sequence[AnyWorker]) -> list[tuple[AnyWorker, WorkerInfo]]:
    """Reads each `info` only once, because jobs are built on threads while polls change it."""
    infos = [(worker, worker.info) for worker in workers]
    return [(worker, info) for worker, info in infos if info]


def _not_overloaded(home: WorkerPair | None, pairs: list[WorkerPair]) -> set[AnyWorker]:
    """Those of `home`'s workers that are not much busier than the idlest in their role."""
    if home is None:
        return set()
    workers: set[AnyWorker] = set()
    if home.prefill.load <= 2 * min(pair.prefill.load for pair in pairs) + SLACK:
        workers.add(home.prefill)
    if home.decode.load <= 2 * min(pair.decode.load for pair in pairs) + SLACK:
        workers.add(home.decode)
    return workers
