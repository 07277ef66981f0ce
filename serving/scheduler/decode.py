"""Decode's scheduler: admission, continuous batching and preemption."""

import bisect
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from kvstore.prefix_tree import Chain, PrefixTree, extend_keys
from kvstore.slots import Slots
from serving.errors import RequestError, invalid, not_finite, too_long, unavailable
from serving.scheduler.base import Commands, Epoch, Limits, World
from serving.scheduler.commands import DecodeStep, Row, Sampling, Token
from serving.scheduler.handoff import First, Open, ToDecode
from serving.scheduler.receiver import Attempt, Receiver


@dataclass(frozen=True)
class DecodeLimits:
    ranks: int
    running: int  # Over all ranks.
    prefill_timeout: float

    @property
    def seats(self) -> int:
        """On one rank."""
        return -(-self.running // self.ranks)


@dataclass(frozen=True)
class Job:
    prompt: tuple[int, ...]
    max_tokens: int
    prefill: str
    room: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    salt: str = ""
    scores_prompt: bool = False


@dataclass(frozen=True)
class Output:
    tokens: tuple[Token, ...]
    finish: str | None  # "stop" or "length"
    cached_tokens: int
    prompt: tuple[Token, ...] = ()


@dataclass(eq=False)
class Request:
    """Queued, it has no chain. Receiving, it has an attempt. Running, every token but its last is in the cache."""

    job: Job
    emit: Callable[[Output | RequestError], None]
    age: int  # Lower is older.
    salt: str
    tokens: list[int]
    deadline: float  # For its cache to arrive.
    keys: list[bytes] = field(default_factory=list)
    chain: Chain | None = None
    attempt: Attempt | None = None
    rank: int = 0
    row: int | None = None  # In its rank's previous step.
    preempted: bool = False
    cached_tokens: int | None = None
    ended: bool = False


class DecodeScheduler:
    """Call `plan` after any other method."""

    def __init__(self, limits: Limits, own: DecodeLimits, world: World, receiver: type[Receiver] = Receiver) -> None:
        self.limits, self.own, self.world, self.commands = limits, own, world, Commands(limits, world)
        self.trees = [PrefixTree(Slots(limits.pages)) for _ in range(own.ranks)]
        self.receiver = receiver(limits, world, self.commands)
        self.queue: list[Request] = []  # Oldest first, which puts the preempted before new work.
        self.seated: list[list[Request]] = [[] for _ in self.trees]  # Oldest first.
        self.epoch = Epoch()
        self._stepping: set[Request] = set()
        self._name, self._ages, self._counts = f"{world.random_id():x}", itertools.count(), Counter[str]()

    def submit(self, job: Job, emit: Callable[[Output | RequestError], None]) -> Request:
        """`emit` gets outputs until one finishes, or one error. A request that is refused at once raises instead."""
        self._counts["num_requests_total"] += 1
        if len(job.prompt) > (longest := self.limits.context_length - min(job.max_tokens, 1)):
            raise too_long(len(job.prompt), longest)
        if (largest := max(job.prompt)) >= self.limits.vocab_size:
            raise invalid(f"token id {largest} is outside the vocabulary of {self.limits.vocab_size}")
        if len(self.queue) >= self.limits.queue:
            raise unavailable(f"overloaded: {len(self.queue)} requests are waiting")
        deadline = self.world.now() + self.own.prefill_timeout
        request = Request(job, emit, next(self._ages), self.epoch.salt(job.salt), list(job.prompt), deadline)
        extend_keys(request.keys, request.salt, request.tokens, self.limits.page_size)
        self.queue.append(request)
        return request

    def cancel(self, request: Request, error: RequestError | None = None) -> None:
        if not request.ended:
            self._counts["num_aborted_requests_total"] += 1
            self._end(request)
            if error:
                request.emit(error)

    def receive(self, peer: str, message: ToDecode) -> None:
        self.receiver.receive(peer, message)

    def tick(self) -> None:
        self.commands.check_progress()
        self.receiver.tick()
        now = self.world.now()
        for request in [*self.queue, *(r for rank in self.seated for r in rank if r.attempt)]:
            if now >= request.deadline:
                waited = "the prompt's cache" if request.attempt else "room on the decode worker"
                self.cancel(
                    request, unavailable(f"timed out after {self.own.prefill_timeout:g} s waiting for {waited}")
                )

    def plan(self) -> None:
        self.receiver.start_pulls()
        if not self._stepping:
            self._step()
        while self.queue and self._admit(self.queue[0]):
            del self.queue[0]
        if not (any(self.seated) or self.receiver.attempts or self.commands):
            for tree in self.trees:
                tree.check_idle()

    def flush(self) -> None:
        self.epoch.number += 1
        for tree in self.trees:
            tree.flush()

    def stats(self) -> dict[str, float]:
        in_use = sum(tree.in_use for tree in self.trees)
        counted = ("num_requests", "num_aborted_requests", "num_retracted_requests", "generation_tokens")
        return {f"{name}_total": self._counts[f"{name}_total"] for name in counted} | {
            "num_running_reqs": sum(map(len, self.seated)),
            "num_queue_reqs": len(self.queue),
            "kv_pages_in_use": in_use,
            "token_usage": in_use / (self.limits.pages * self.own.ranks),
            "kv_transfer_tokens_total": self.receiver.tokens_received,
            "stale_writes_dropped_total": self.receiver.stale_writes,
        }

    def _admit(self, request: Request) -> bool:
        """All or nothing, and only if it leaves a page for each request that is already there to grow into."""
        if sum(map(len, self.seated)) >= self.own.running:
            return False
        job, total, choices = request.job, self.limits.pages_for(len(request.tokens)), []
        for rank, (tree, seated) in enumerate(zip(self.trees, self.seated, strict=True)):
            cached = tree.match(request.keys)
            if len(seated) < self.own.seats and tree.fits(cached, total - len(cached) + len(seated)):
                # A short common prefix must not draw every request to one rank.
                choices.append(
                    (-len(cached) if 2 * len(cached) >= total else 0, len(seated), -len(cached), rank, cached)
                )
        if not choices:
            return False
        *_, request.rank, cached = min(choices)
        request.chain = Chain.reserve(self.trees[request.rank], cached, total)
        bisect.insort(self.seated[request.rank], request, key=lambda r: r.age)
        opening = Open(
            ticket=self.world.random_id(),
            worker=self._name,
            fingerprint=self.limits.fingerprint,
            room=None if request.preempted else job.room,
            tokens=tuple(request.tokens),
            salt=job.salt,
            sampling=job.sampling,
            scores_prompt=job.scores_prompt and request.cached_tokens is None,
            first_page=len(cached),
            seconds=request.deadline - self.world.now(),
        )
        on_end = functools.partial(self._received, request)
        request.attempt = Attempt(opening, job.prefill, request.rank, request.chain, tuple(request.keys), on_end)
        self.receiver.open(request.attempt)
        return True

    def _received(self, request: Request, outcome: First | RequestError) -> None:
        request.attempt = None
        if isinstance(outcome, RequestError):
            request.chain = None
            self.cancel(request, outcome)
            return
        if request.cached_tokens is None:
            request.cached_tokens = outcome.cached_tokens
        self._append(request, outcome.token, outcome.prompt)

    def _step(self) -> None:
        ranks = [[r for r in list(seated) if self._make_room(r)] for seated in self.seated]
        self._stepping = {request for rank in ranks for request in rank}
        if self._stepping:
            step = DecodeStep(tuple(tuple(map(_next_row, rank)) for rank in ranks))
            for seated, stepping in zip(self.seated, ranks, strict=True):
                rows = {request: row for row, request in enumerate(stepping)}
                for request in seated:
                    request.row = rows.get(request)
            self.commands.issue(step, functools.partial(self._stepped, ranks))

    def _make_room(self, request: Request) -> bool:
        """Whether the request is running and has a page for its last token. Only younger ones yield to it."""
        while (chain := request.chain) and not request.attempt:
            if len(chain.pages) >= self.limits.pages_for(len(request.tokens)):
                return True
            if chain.tree.available:
                chain.pages.append(chain.tree.allocate())
            elif self.receiver.in_quarantine(request.rank):
                break  # Pages are about to come back: sit this step out.
            else:
                self._preempt(self.seated[request.rank][-1])
        return False

    def _preempt(self, request: Request) -> None:
        self._counts["num_retracted_requests_total"] += 1
        if not request.attempt:
            request.deadline = self.world.now() + self.own.prefill_timeout
        self._unseat(request)
        request.preempted = True
        bisect.insort(self.queue, request, key=lambda r: r.age)

    def _stepped(self, ranks: list[list[Request]], results: list[list[Token]]) -> None:
        self._stepping = set()
        for request, token in zip(itertools.chain(*ranks), itertools.chain(*results), strict=True):
            if not request.ended:
                self._append(request, token)
            elif request.chain:
                request.chain.release()

    def _append(self, request: Request, token: Token, prompt: tuple[Token, ...] = ()) -> None:
        job, size = request.job, self.limits.page_size
        assert request.chain and request.cached_tokens is not None
        if not math.isfinite(token.logprob):
            self.cancel(request, not_finite())
            self.flush()  # A cached page may be the cause, and would fail every retry.
            return
        request.tokens.append(token.id)
        request.chain.publish(extend_keys(request.keys, request.salt, request.tokens, size), len(request.keys))
        tokens = (token,) if job.max_tokens else ()
        full = len(request.tokens) >= min(len(job.prompt) + job.max_tokens, self.limits.context_length)
        finish = "stop" if tokens and token.id in job.stop_tokens else "length" if full else None
        self._counts["generation_tokens_total"] += len(tokens)
        if finish:
            self._end(request)
        request.emit(Output(tokens, finish, request.cached_tokens, prompt))

    def _end(self, request: Request) -> None:
        request.ended = True
        if request in self.seated[request.rank]:
            self._unseat(request)
        else:
            self.queue.remove(request)

    def _unseat(self, request: Request) -> None:
        self.seated[request.rank].remove(request)
        if request in self._stepping:
            return  # The step names its pages, and `_stepped` releases them.
        if request.attempt:
            self.receiver.abort(request.attempt)
        elif request.chain:
            request.chain.release()
        request.chain = request.attempt = request.row = None


def _next_row(request: Request) -> Row:
    assert request.chain
    # Since its previous step it has at most traded its last page for a shared one, and added one.
    first = 0 if request.row is None else max(len(request.chain.pages) - 2, 0)
    pages, tokens = tuple(request.chain.pages[first:]), request.tokens
    return Row(tokens[-1], len(tokens) - 1, request.job.sampling, pages, first, request.row or 0)
