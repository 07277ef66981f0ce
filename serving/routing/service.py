"""Jobs in, deltas out: what every API adapter calls."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Sequence

from serving.errors import RequestError
from serving.routing.deltas import DeltaBuilder
from serving.routing.dispatch import dispatch
from serving.routing.job import Delta, Job, Usage, join
from serving.routing.meter import Meter
from serving.routing.model import ServedModel
from serving.routing.pool import WorkerPair, WorkerPool
from serving.routing.retries import JobRetries, RetryBudget
from serving.routing.worker import WorkerFailure
from serving.tasks import Tasks

log = logging.getLogger(__name__)

KEEP_ALIVE = 5.0  # Seconds.
# How many of one request's jobs run at once. A long list would overflow the workers' queues.
JOBS_AT_ONCE = 32


class Service:
    def __init__(
        self, model: ServedModel, pool: WorkerPool, meter: Meter, retry_budget: RetryBudget
    ) -> None:
        self.model = model
        self.pool = pool
        self._meter = meter
        self._retry_budget = retry_budget

    async def stream(self, job: Job) -> AsyncGenerator[Delta]:
        """Gives the job's deltas, or raises a `RequestError`. Closing the generator aborts the job.

        A job that fails on a worker is run again, as long as the caller has seen none of it.
        """
        retries = JobRetries(self._retry_budget)
        has_sent = False
        with self._meter.measure() as job_meter:
            pairs = self.pool.fitting(job)
            while True:
                pair = self.pool.pick(job, pairs)
                unsent: list[Delta] = []
                try:
                    async with contextlib.aclosing(self._try_on(pair, job)) as deltas:
                        async for delta in deltas:
                            job_meter.observe(delta)
                            unsent.append(delta)
                            if _is_due(job, delta):
                                has_sent = True
                                yield join(unsent)
                                unsent.clear()
                    return
                except WorkerFailure as failure:
                    if has_sent:
                        raise
                    retries.record(pair, failure, has_output=bool(unsent))
                    pairs = retries.best_pairs(self._still_fitting(job))
                    if not pairs or not retries.spend(failure):
                        raise
                    self._meter.count("num_retries_total")
                    log.warning("[%s] is run again: %s", job.id, failure.message)

    async def stream_all(
        self, jobs: Sequence[Job], keep_alive: bool = False, jobs_at_once: int = JOBS_AT_ONCE
    ) -> AsyncGenerator[tuple[int, Delta | None]]:
        """Gives the deltas of several jobs as they come, each with its job's index.

        One failure ends all the jobs. With `keep_alive`, None stands in for a delta whenever there
        has been none for `KEEP_ALIVE` seconds.
        """
        if jobs_at_once < 1:
            raise ValueError("jobs_at_once must be at least 1")
        self._check_all_fit(jobs)
        inbox: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue()
        waiting_jobs = enumerate(jobs)  # All the runners take from this one iterator.

        async def run_jobs() -> None:
            try:
                for index, job in waiting_jobs:
                    async with contextlib.aclosing(self.stream(job)) as deltas:
                        async for delta in deltas:
                            inbox.put_nowait((index, delta))
            except Exception as error:
                inbox.put_nowait(error)

        async with Tasks() as tasks:
            for _ in range(min(len(jobs), jobs_at_once)):
                tasks.start(run_jobs())
            num_unfinished = len(jobs)
            while num_unfinished:
                try:
                    item = await asyncio.wait_for(inbox.get(), KEEP_ALIVE if keep_alive else None)
                except TimeoutError:
                    yield 0, None
                    continue
                if isinstance(item, Exception):
                    raise item
                index, delta = item
                if delta.finish:
                    num_unfinished -= 1
                yield index, delta

    async def complete_all(self, jobs: Sequence[Job]) -> list[Delta]:
        """Returns one delta for each job, in order. The jobs' `delivery` must be "whole"."""
        deltas = {index: delta async for index, delta in self.stream_all(jobs) if delta}
        return [deltas[index] for index in range(len(jobs))]

    def _check_all_fit(self, jobs: Sequence[Job]) -> None:
        """A prompt that cannot fit is refused before any of the others starts."""
        try:
            for job in jobs:
                self.pool.fitting(job)
        except RequestError:
            self._meter.count_never_started(len(jobs))
            raise

    def _still_fitting(self, job: Job) -> list[WorkerPair]:
        try:
            return self.pool.fitting(job)
        except RequestError:
            return []

    async def _try_on(self, pair: WorkerPair, job: Job) -> AsyncGenerator[Delta]:
        builder = DeltaBuilder(job, self.model.vocabulary)
        async with contextlib.aclosing(dispatch(job, pair)) as batches:
            async for outputs in batches:
                delta = await builder.build(outputs)
                if delta.finish:
                    break
                if delta.tokens or delta.prompt_scores:
                    yield delta
        self._meter.count("malformed_tool_calls_total", builder.num_malformed_calls)
        _log_completion(job, pair, delta.usage)
        # The last delta waits until the workers' calls are closed, so that decode does not run on
        # past a stop string while a slow caller reads.
        yield delta


def _is_due(job: Job, delta: Delta) -> bool:
    """Whether the caller gets this delta now, together with those that were held back."""
    if delta.finish or job.delivery == "tokens":
        return True
    return job.delivery == "text" and bool(delta.reasoning or delta.text)


def _log_completion(job: Job, pair: WorkerPair, usage: Usage) -> None:
    log.info(
        "[%s] %d tokens in, %d of them cached, %d out, by %s and %s",
        job.id,
        usage.prompt_tokens,
        usage.cached_tokens,
        usage.completion_tokens,
        pair.prefill.name,
        pair.decode.name,
    )
