"""Jobs in, deltas out: what every API adapter calls."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from serving.api.dispatch import Step, dispatch
from serving.api.job import Delta, Finish, Job, Token, Usage, join
from serving.api.meter import Meter
from serving.api.model import Model
from serving.api.pool import Pool
from serving.api.tasks import Tasks
from serving.text.parser import OutputParser

JOBS_AT_ONCE = 32  # Of one request, so that a long list of prompts does not overflow the workers' queues.


class Service:
    def __init__(self, model: Model, pool: Pool, meter: Meter) -> None:
        self.model, self.pool, self._meter = model, pool, meter

    def stream(self, job: Job) -> AsyncGenerator[Delta]:
        """The job's deltas, or a RequestError. Close the generator to abort the job."""
        return self._meter.measure(self._deltas(job))

    async def stream_all(self, jobs: Sequence[Job]) -> AsyncGenerator[tuple[int, Delta]]:
        """The deltas of several jobs as they come, each with its job's index. One failure ends them all."""
        for job in jobs:
            self.pool.pick(job)  # A prompt that cannot fit is refused before any other starts.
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
                if isinstance(item := await inbox.get(), Exception):
                    raise item
                unfinished -= item[1].finish is not None
                yield item

    async def complete_all(self, jobs: Sequence[Job]) -> list[Delta]:
        parts: list[list[Delta]] = [[] for _ in jobs]
        async for index, delta in self.stream_all(jobs):
            parts[index].append(delta)
        return [join(deltas) for deltas in parts]

    async def _deltas(self, job: Job) -> AsyncGenerator[Delta]:
        parser = OutputParser(self.model.vocabulary, job.stops, job.thinking, job.skip_special_tokens)
        count = 0
        async with contextlib.aclosing(dispatch(job, self.pool.pick(job))) as steps:
            async for step in steps:
                tokens, finish = _parse(parser, step)
                count += len(tokens)
                accepted = min(step.accepted_drafts, count)
                usage = Usage(
                    len(job.prompt), step.cached_tokens, count, parser.reasoning_tokens, accepted, step.rejected_drafts
                )
                delta = Delta(*parser.take(), tokens, step.prompt_scores, usage, finish)
                if finish:
                    break
                yield delta
        yield delta  # After the connection has closed, so that decode does not run on past a stop string.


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
        parser.finish(cut_off=not stopped)
    return tokens, Finish("stop", parser.stop_string) if parser.stop_string else step.finish
