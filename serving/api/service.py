"""Jobs in, deltas out: what every API adapter calls."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from serving.api.dispatch import Step, dispatch
from serving.api.job import Delta, Finish, Job, Token, Usage, join
from serving.api.meter import Meter
from serving.api.model import Model
from serving.api.pool import Pair, Pool
from serving.api.retries import Budget, Tries
from serving.api.tasks import Tasks
from serving.api.worker import Failure
from serving.errors import RequestError
from serving.text.parser import OutputParser

log = logging.getLogger(__name__)

KEEP_ALIVE = 5.0  # Seconds.
JOBS_AT_ONCE = (
    32  # Of one request, so that a long list of prompts does not overflow the workers' queues.
)


class Service:
    def __init__(self, model: Model, pool: Pool, meter: Meter, budget: Budget) -> None:
        self.model = model
        self.pool = pool
        self._meter = meter
        self._budget = budget

    async def stream(self, job: Job) -> AsyncGenerator[Delta]:
        """The job's deltas, or a RequestError. Close the generator to abort the job."""
        tries = Tries(self._budget)
        sent = False
        with self._meter.measure() as saw:
            pairs = self.pool.fitting(job)
            while True:
                pair = self.pool.pick(job, pairs)
                held = list[Delta]()
                try:
                    async with contextlib.aclosing(self._deltas(job, pair)) as deltas:
                        async for delta in deltas:
                            saw(delta)
                            held.append(delta)
                            if _is_due(job, delta):
                                sent = True
                                yield join(held)
                                held.clear()
                    return
                except Failure as failure:
                    tries.record(pair, failure, started=bool(held))
                    if (
                        sent
                        or not (pairs := tries.best(self._still_fitting(job)))
                        or not tries.spend(failure)
                    ):
                        raise
                    self._meter.retries += 1
                    log.warning("[%s] is run again: %s", job.id, failure.message)

    def _still_fitting(self, job: Job) -> list[Pair]:
        try:
            return self.pool.fitting(job)
        except RequestError:
            return []

    async def stream_all(
        self, jobs: Sequence[Job], keep_alive: bool = False
    ) -> AsyncGenerator[tuple[int, Delta | None]]:
        """The deltas of several jobs as they come, each with its job's index. One failure ends them all.

        With `keep_alive`, None stands in for a delta whenever there has been none for a while.
        """
        try:
            for job in jobs:
                self.pool.fitting(
                    job
                )  # A prompt that cannot fit is refused before any other starts.
        except RequestError:
            self._meter.never_started(len(jobs))
            raise
        inbox: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue()
        waiting = enumerate(jobs)

        async def work() -> None:
            try:
                for index, job in waiting:
                    async with contextlib.aclosing(self.stream(job)) as deltas:
                        async for delta in deltas:
                            inbox.put_nowait((index, delta))
            except Exception as error:
                inbox.put_nowait(error)

        async with Tasks() as tasks:
            for _ in jobs[:JOBS_AT_ONCE]:
                tasks.start(work())
            unfinished = len(jobs)
            while unfinished:
                try:
                    item = await asyncio.wait_for(inbox.get(), KEEP_ALIVE if keep_alive else None)
                except TimeoutError:
                    yield 0, None
                    continue
                if isinstance(item, Exception):
                    raise item
                unfinished -= item[1].finish is not None
                yield item

    async def complete_all(self, jobs: Sequence[Job]) -> list[Delta]:
        """For jobs that are delivered whole."""
        deltas = {index: delta async for index, delta in self.stream_all(jobs) if delta}
        return [deltas[index] for index in range(len(jobs))]

    async def _deltas(self, job: Job, pair: Pair) -> AsyncGenerator[Delta]:
        parser = OutputParser(
            self.model.vocabulary, job.stops, job.thinking, job.skip_special_tokens, job.tools
        )
        count = 0
        async with contextlib.aclosing(dispatch(job, pair)) as steps:
            async for step in steps:
                tokens, finish = _parse(parser, step)
                count += len(tokens)
                accepted = step.accepted_drafts - sum(
                    step.drafted[len(tokens) :]
                )  # Not those past a stop string.
                usage = Usage(
                    len(job.prompt),
                    step.cached_tokens,
                    count,
                    parser.reasoning_tokens,
                    accepted,
                    step.rejected_drafts,
                )
                reasoning, text = parser.take()
                delta = Delta(
                    reasoning if job.show_reasoning else "",
                    text,
                    tokens,
                    step.prompt_scores,
                    usage,
                    finish,
                )
                if finish:
                    break
                yield delta
        self._meter.malformed_calls += parser.malformed_calls
        log.info(
            "[%s] %s, by %s and %s", job.id, _summary(delta), pair.prefill.name, pair.decode.name
        )
        # After the connection has closed, so that decode does not run on past a stop string.
        yield replace(delta, calls=parser.calls if job.parallel_calls else parser.calls[:1])


def _summary(delta: Delta) -> str:
    usage = delta.usage
    return f"{usage.prompt_tokens} tokens in, {usage.cached_tokens} of them cached, {usage.completion_tokens} out"


def _is_due(job: Job, delta: Delta) -> bool:
    visible = bool(delta.reasoning or delta.text)
    return (
        delta.finish is not None or job.delivery == "tokens" or (job.delivery == "text" and visible)
    )


def _parse(parser: OutputParser, step: Step) -> tuple[list[Token], Finish | None]:
    """The step's tokens, up to the one that completes a stop string."""
    tokens = []
    stopped = step.finish is not None and step.finish.reason == "stop"
    for position, token in enumerate(step.tokens, 1):
        tokens.append(replace(token, offset=parser.offset))
        if not (stopped and position == len(step.tokens)):  # A stop token counts, but has no text.
            parser.push(token.id)
        if parser.stop_string:
            break
    if step.finish:
        parser.finish(
            cut_off=not stopped, stop_token=step.tokens[-1].id if stopped and step.tokens else None
        )
    return tokens, Finish("stop", parser.stop_string) if parser.stop_string else step.finish
