"""Runs trials on a server, many at once, and says how each one ended."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tqdm import tqdm

from experiments.client import concurrently, wait_until
from experiments.damage import WrongPages
from experiments.deployment import Deployment, recording_chunks, was_computed_again
from experiments.trials.injector import Injector
from experiments.trials.plans import Planner, Trial
from experiments.trials.questions import EXTRA_TOKENS, Reply, make_questions
from serving.engine.runner import ModelRunner
from serving.errors import ErrorCode
from serving.scheduler.commands import Chunk

type Outcome = Literal[
    "pause",  # The workers fetched or computed the page again.
    "retry",  # The gateway ran the request again, and the client saw nothing of that.
    "error",  # The client got the retryable `corrupt_cache`.
    "harmless",  # Nothing was done again, and no layer that the output depends on had changed.
    "unnoticed",  # Such a layer had changed, but the reply was right.
    "other error",
    "wrong",  # A success with wrong tokens, or a wrong tool call.
]

CLIENTS = 24
STORE_BYTES = 10**9
STORE_SECONDS = 600  # A slow machine must not turn a stored page into a miss.


@dataclass(frozen=True)
class Result:
    trial: Trial
    reply: Reply
    outcome: Outcome
    next_is_right: bool  # The reply to the same request, sent again.

    @property
    def has_wrong_tokens(self) -> bool:
        """Whether the client saw any, even if an error followed."""
        return self.reply.tokens != self.trial.question.answer.tokens[: len(self.reply.tokens)]


class Bench:
    """`open_bench` makes one."""

    def __init__(self, server: Deployment, injector: Injector, chunks: dict[int, list[Chunk]]):
        self.server = server
        self._injector = injector
        self._chunks = chunks
        self._seeds = itertools.count()

    def run(self, trials: Sequence[Trial]) -> list[Result]:
        """It goes in rounds that the pools can hold, so no page is evicted before it is read."""
        schedulers = (self.server.prefill.scheduler, self.server.decode.scheduler)
        limits = min((each.limits for each in schedulers), key=lambda limits: limits.pages)
        questions = [trial.question for trial in trials]
        longest = max(len(each.prompt) + len(each.answer.tokens) for each in questions)
        round_size = min(limits.pages // limits.pages_for(longest + EXTRA_TOKENS), 4 * CLIENTS)
        results = []
        rounds = list(itertools.batched(trials, round_size))
        for some_trials in tqdm(rounds, trials[0].place, unit="round"):
            results += self._run_round(some_trials)
        return results

    def _run_round(self, trials: Sequence[Trial]) -> list[Result]:
        cached = [trial for trial in trials if trial.is_cached]
        for trial, seed in zip(cached, self._for_each(self._fill_caches, cached), strict=True):
            self._injector.damage_cached(trial, self.server, seed)
        results = self._for_each(self._run_trial, trials)

        prefill = self.server.prefill.scheduler
        for tree in (prefill.tree, prefill.host.tree, *self.server.decode.scheduler.trees):
            self.server.on_loop(tree.check_idle)  # It raises if a page has leaked.
            self.server.on_loop(tree.flush)
        self._injector.tries.clear()
        self._chunks.clear()
        return results

    def _for_each[T](self, function: Callable[[Trial], T], trials: Sequence[Trial]) -> list[T]:
        results = concurrently(function, trials, CLIENTS)
        wait_until(self.server.is_idle)
        return results

    def _fill_caches(self, trial: Trial) -> int:
        """Gives the request's seed."""
        seed = next(self._seeds)
        limit = {} if trial.target == "cached reply" else {"max_tokens": 1}
        reply = trial.earlier_question.ask(self.server, seed=seed, cache_salt=trial.salt, **limit)
        if reply.error:
            raise RuntimeError(f"a request with no damage failed: {reply.error}")
        return seed

    def _run_trial(self, trial: Trial) -> Result:
        question = trial.question
        seed = next(self._seeds)
        if not trial.is_cached:
            self._injector.damage_when_running(trial, seed)
        reply = question.ask(
            self.server, seed=seed, cache_salt=trial.salt, stream=trial.is_streamed
        )
        outcome = self._outcome(trial, seed, reply)
        next_reply = question.ask(self.server, seed=next(self._seeds), cache_salt=trial.salt)
        return Result(trial, reply, outcome, next_is_right=next_reply == question.answer)

    def _outcome(self, trial: Trial, seed: int, reply: Reply) -> Outcome:
        if trial.salt not in self._injector.changed_model:
            raise RuntimeError(f"the damage of trial {trial.salt} was never done: {reply}")
        answer = trial.question.answer
        if reply.calls and reply.calls != answer.calls:
            return "wrong"
        if reply.error:
            return "error" if reply.error["code"] == ErrorCode.CORRUPT else "other error"
        if reply != answer:
            return "wrong"
        first_try, *retries = self._injector.tries[seed]
        if retries:
            return "retry"
        if first_try.preempted or was_computed_again(self._chunks[seed]):
            return "pause"
        return "unnoticed" if self._injector.changed_model[trial.salt] else "harmless"


def make_planner(prefill: ModelRunner, decode: ModelRunner, num_questions: int) -> Planner:
    """The runners must have the bundled model. `num_questions` is for each way to end a reply."""
    layout = prefill.pools["prefill"].layout
    wrong_pages = WrongPages(prefill)
    with Deployment(prefill, decode) as server:
        return Planner(layout, make_questions(server, num_questions, layout.page_size), wrong_pages)


@contextlib.contextmanager
def open_bench(
    prefill: ModelRunner, decode: ModelRunner, store: Path | None = None
) -> Iterator[Bench]:
    """A server with empty caches. Trials in storage need an empty folder as the `store`."""
    injector = Injector(prefill, decode, store)
    with (
        _storing(prefill, store) if store else contextlib.nullcontext(),
        recording_chunks(prefill) as chunks,
        injector.watching_runners(),
        Deployment(prefill, decode) as server,
        injector.watching_requests(server),
    ):
        yield Bench(server, injector, chunks)


@contextlib.contextmanager
def _storing(prefill: ModelRunner, folder: Path) -> Iterator[None]:
    prefill.open_storage(str(folder), STORE_BYTES)
    storage = prefill.storage
    assert storage and storage.store
    storage.store.journal.wait_until_synced(STORE_SECONDS)
    patient = dict.fromkeys(("first_look_up", "patience", "read", "write"), STORE_SECONDS)
    storage.limits = replace(storage.limits, **patient)
    try:
        yield
    finally:
        storage.close()
        prefill.storage = None
