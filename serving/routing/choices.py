"""A job's choices: several samples of one prompt, which is computed only once.

The first choice runs alone until decode's first output. By then its workers' prefix caches have the
prompt's whole pages, and the other choices start on those workers.
"""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace

from serving.protocol.limits import NUM_SEEDS
from serving.routing.job import Delta, Job, ScoredToken
from serving.routing.pool import WorkerPair


class SharedPrompt:
    """What a job's first choice leaves for the others.

    Their waits end with that choice's own deadlines, because its failure cancels them.
    """

    def __init__(self, is_scored: bool) -> None:
        self._is_scored = is_scored
        self._pair: WorkerPair | None = None
        self._is_computed = asyncio.Event()
        self._scores: Sequence[ScoredToken] = ()
        self._has_scores = asyncio.Event()

    def note_computed(self, pair: WorkerPair) -> None:
        self._pair = pair
        self._is_computed.set()

    async def pair(self) -> WorkerPair | None:
        """Waits for the workers that have the prompt's pages."""
        await self._is_computed.wait()
        return self._pair

    def note_scores(self, delta: Delta) -> None:
        self._scores = delta.prompt_scores
        self._has_scores.set()

    async def with_scores(self, delta: Delta) -> Delta:
        if not self._is_scored:
            return delta
        await self._has_scores.wait()
        return replace(delta, prompt_scores=self._scores)


class Choice:
    def __init__(self, job: Job, number: int, prompt: SharedPrompt) -> None:
        self.job = _job_of_choice(job, number)
        self._is_first = number == 0
        self._prompt = prompt
        self._has_delta = False

    async def wait_for_turn(self) -> WorkerPair | None:
        """Returns the pair to start on, or None if any will do."""
        return None if self._is_first else await self._prompt.pair()

    def note_output(self, pair: WorkerPair) -> None:
        if self._is_first:
            self._prompt.note_computed(pair)

    async def share_scores(self, delta: Delta) -> Delta:
        """Takes each delta. Every choice's first gets the scores that the first choice got."""
        if self._has_delta:
            return delta
        self._has_delta = True
        if self._is_first:
            self._prompt.note_scores(delta)
            return delta
        return await self._prompt.with_scores(delta)


def choices_of(jobs: Sequence[Job]) -> Iterator[Choice]:
    for job in jobs:
        prompt = SharedPrompt(job.scores_prompt)
        for number in range(job.num_choices):
            yield Choice(job, number, prompt)


def _job_of_choice(job: Job, number: int) -> Job:
    if number == 0:
        return job
    seed = (job.sampling.seed + number) % NUM_SEEDS
    return replace(
        job,
        caller=replace(job.caller, id=f"{job.id}.{number}"),
        sampling=replace(job.sampling, seed=seed),
        scores_prompt=False,  # Scoring would compute the prompt again.
    )
