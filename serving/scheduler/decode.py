"""Decode's scheduler: admission, continuous batching, preemption and audits."""

import bisect
import functools
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kvstore.prefix_tree import Chain, PrefixTree
from kvstore.slots import Slots
from serving.errors import RequestError, corrupt, invalid, no_cache, not_finite, too_long, unavailable
from serving.scheduler.base import Commands, Limits, World
from serving.scheduler.commands import DecodeStep, Row, Start, Token, Verified
from serving.scheduler.handoff import Bar, First, Open, Purge, ToDecode
from serving.scheduler.keys import Keys
from serving.scheduler.monitor import Monitor, Rule, Rules, Verdict, Watch
from serving.scheduler.receiver import Attempt, Receiver
from serving.scheduler.request import Audit, Job, Output, Request

STEPS_AT_ONCE = 2  # The host prepares one while the device runs the other.


@dataclass(frozen=True)
class DecodeLimits:
    ranks: int
    running: int  # Over all ranks.
    prefill_timeout: float
    drafts: int = 0
    monitor: Rules = field(default_factory=Rules)

    @property
    def seats(self) -> int:
        """On one rank."""
        return -(-self.running // self.ranks)


class Rider(NamedTuple):
    """A request in a step. The step has locks of its own on the pages that it names, so the request may leave."""

    request: Request
    chain: Chain
    locked: list[int]

    @property
    def has_left(self) -> bool:
        return self.request.chain is not self.chain


class DecodeScheduler:
    """Call `plan` after any other method."""

    def __init__(self, limits: Limits, own: DecodeLimits, world: World, receiver: type[Receiver] = Receiver) -> None:
        self.limits, self.own, self.world, self.commands = limits, own, world, Commands(limits, world)
        self.trees = [PrefixTree(Slots(limits.pages)) for _ in range(own.ranks)]
        self.keys, self.receiver = Keys(limits.page_size, self.trees), receiver(limits, world, self.commands)
        self.monitor = Monitor(own.monitor, limits.page_size, world)
        self.queue: list[Request] = []  # Oldest first, which puts the preempted before new work.
        self.seated: list[list[Request]] = [[] for _ in self.trees]  # Oldest first.
        self._steps: deque[list[Rider]] = deque()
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
        end = min(len(job.prompt) + job.max_tokens, self.limits.context_length)
        salt, watch = self.keys.salt(job.salt), Watch(self.own.monitor)
        request = Request(job, emit, next(self._ages), salt, list(job.prompt), end, self._deadline(), watch)
        self.keys.extend(request.keys, salt, request.tokens)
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
        now, late = self.world.now(), f"timed out after {self.own.prefill_timeout:g} s waiting for"
        for request in [*self.queue, *itertools.chain(*self.seated)]:
            if now < request.deadline:
                continue
            if request.audit:
                self.receiver.abort(request.audit.attempt)
                self._audited(request, unavailable(f"{late} fresh pages"))
            elif request.attempt:
                self.cancel(request, no_cache(f"{late} the prompt's cache"))
            elif not request.chain:
                self.cancel(request, unavailable(f"{late} room on the decode worker"))

    def plan(self) -> None:
        self.receiver.start_pulls()
        for _ in range(STEPS_AT_ONCE - len(self._steps)):
            self._step()
        while self.queue and self._admit(self.queue[0]):
            del self.queue[0]
        if not (any(self.seated) or self.receiver.attempts or self.commands):
            for tree in self.trees:
                tree.check_idle()

    def flush(self) -> None:
        self.keys.flush()

    def stats(self) -> dict[str, Any]:
        in_use = sum(tree.in_use for tree in self.trees)
        counted = ("num_requests", "num_aborted_requests", "num_retracted_requests", "generation_tokens")
        return {f"{name}_total": self._counts[f"{name}_total"] for name in counted} | {
            "num_running_reqs": sum(map(len, self.seated)),
            "num_queue_reqs": len(self.queue),
            "kv_pages_in_use": in_use,
            "token_usage": in_use / (self.limits.pages * self.own.ranks),
            "kv_transfer_tokens_total": self.receiver.tokens_received,
            "stale_writes_dropped_total": self.receiver.stale_writes,
            **self.monitor.stats(),
        }

    def _deadline(self) -> float:
        return self.world.now() + self.own.prefill_timeout

    def _admit(self, request: Request) -> bool:
        """All or nothing, and only if it leaves a page for each request that is already there to grow into."""
        if sum(map(len, self.seated)) >= self.own.running:
            return False
        total, choices = self.limits.pages_for(len(request.tokens)), []
        for rank, (tree, seated) in enumerate(zip(self.trees, self.seated, strict=True)):
            cached = tree.match(request.keys)
            if len(seated) < self.own.seats and tree.fits(cached, total - len(cached) + len(seated)):
                # A prefix that running requests hold is a common one, and must not draw every request to one rank.
                own = len(cached) if cached and tree.is_idle(cached[-1]) else 0
                choices.append((-own, len(seated), -len(cached), rank, cached))
        if not choices:
            return False
        *_, request.rank, cached = min(choices)
        request.chain = Chain.reserve(self.trees[request.rank], cached, total)
        request.seat = min(set(range(self.own.seats)) - {other.seat for other in self.seated[request.rank]})
        bisect.insort(self.seated[request.rank], request, key=lambda r: r.age)
        request.attempt = self._open(request, request.chain, audit=False)
        return True

    def _open(self, request: Request, chain: Chain, audit: bool) -> Attempt:
        job = request.job
        opening = Open(
            ticket=self.world.random_id(),
            worker=self._name,
            fingerprint=self.limits.fingerprint,
            room=None if request.preempted or audit else job.room,
            tokens=tuple(request.tokens),
            salt=job.salt,
            sampling=job.sampling,
            scores_prompt=job.scores_prompt and not request.has_output,
            first_page=chain.shared,
            seconds=request.deadline - self.world.now(),
            audit=audit,
            bars=self.keys.bars_on(request.keys),
        )
        on_end = functools.partial(self._audited if audit else self._received, request)
        attempt = Attempt(opening, job.prefill, request.rank, chain, () if audit else tuple(request.keys), on_end)
        self.receiver.open(attempt)
        return attempt

    def _received(self, request: Request, outcome: First | RequestError) -> None:
        request.attempt = None
        if isinstance(outcome, RequestError):
            request.chain = None
            self.cancel(request, outcome)
            return
        if request.cached_tokens is None:
            request.cached_tokens = outcome.cached_tokens
        for bar in outcome.bars:
            if bar not in self.keys:
                self._bar(request, bar)
        if not request.chain:
            return  # It was on a harmful page.
        request.start, request.settled = Start(outcome.token.id, len(request.tokens), outcome.token.state), 0
        self._append(request, [replace(outcome.token, state=b"")], prompt=outcome.prompt)

    def _step(self) -> None:
        ranks = [[r for r in list(seated) if self._make_room(r)] for seated in self.seated]
        if any(ranks):
            self._steps.append(riders := list[Rider]())
            step = DecodeStep(tuple(tuple(_board(request, riders) for request in rank) for rank in ranks))
            self.commands.issue(step, self._stepped)

    def _make_room(self, request: Request) -> bool:
        """Whether the request has a step to take, and pages for all it may write. Only younger ones yield to it."""
        length, drafts = len(request.tokens), self.own.drafts
        if request.attempt or request.audit or length + request.stepping >= request.end:
            return False
        rows = min(length + request.stepping * (1 + drafts) + drafts, request.end - 1)
        while chain := request.chain:
            if len(chain.pages) >= self.limits.pages_for(rows):
                return True
            if chain.tree.available:
                chain.pages.append(chain.tree.allocate())
            elif request.stepping or self._pages_are_coming_back(request.rank) or self.seated[request.rank][-1].audit:
                break  # It may not need any, or soon will have them; and no audit is cut short. Sit this step out.
            else:
                self._preempt(self.seated[request.rank][-1])
        return False

    def _pages_are_coming_back(self, rank: int) -> bool:
        riders = itertools.chain(*self._steps)
        return self.receiver.in_quarantine(rank) or any(r.has_left and r.chain.tree is self.trees[rank] for r in riders)

    def _preempt(self, request: Request) -> None:
        self._counts["num_retracted_requests_total"] += 1
        if not request.attempt:
            request.deadline = self._deadline()
        self._unseat(request)
        request.preempted = True
        bisect.insort(self.queue, request, key=lambda r: r.age)

    def _stepped(self, results: list[list[Verified]]) -> None:
        for rider, step in zip(self._steps.popleft(), itertools.chain(*results), strict=True):
            rider.chain.tree.unlock(rider.locked)
            if not rider.has_left:
                rider.request.stepping -= 1
                self._observe(rider.request, step)

    def _observe(self, request: Request, step: Verified) -> None:
        if request.audit:
            request.audit.held.append(step)
            return
        self.monitor.observe(step)
        if self.own.drafts and (rule := request.watch.observe(step)):
            if self.monitor.may_audit():
                return self._audit(request, rule, step)
            self._record(request, rule, "skipped", "the audits' budget is spent")
        self._append(request, step.tokens, len(step.drafts))

    def _audit(self, request: Request, rule: Rule, step: Verified) -> None:
        """The fresh pages are compared in staging, so an audit needs no room in the pool."""
        assert request.chain
        tree, pages = request.chain.tree, request.chain.pages[: self.limits.pages_for(len(request.tokens))]
        tree.lock(pages)
        request.deadline = self._deadline()
        request.audit = Audit(rule, self._open(request, Chain(tree, pages, 0), audit=True), [step])

    def _audited(self, request: Request, outcome: First | RequestError) -> None:
        audit, request.audit = request.audit, None
        assert audit
        if isinstance(outcome, RequestError):
            self._record(request, audit.rule, "failed", outcome.message)
        else:
            audit.attempt.chain.release()
            verdict, page, error = self.monitor.judge(audit.attempt.row_errors(len(request.tokens) - 1))
            where = f", the first bad one is page {page}" * (verdict != "healthy")
            self._record(request, audit.rule, verdict, f"the pages' largest error is {error:.3f}{where}")
            if verdict != "healthy":
                return self._purge(request, Bar(audit.attempt.opening.ticket, page, harmful=verdict == "corrupt"))
        self._append(request, audit.held[0].tokens, len(audit.held[0].drafts))
        for step in audit.held[1:]:
            if not request.ended:
                self._observe(request, step)

    def _record(self, request: Request, rule: Rule, verdict: Verdict, detail: str) -> None:
        self.monitor.record(request.job.id, request.watch, rule, verdict, detail)
        request.watch.rest()

    def _purge(self, request: Request, bar: Bar) -> None:
        if bar.harmful:
            self.cancel(request, corrupt())
        else:
            self._preempt(request)
        if bar.page < len(request.keys):  # Else it was never shared.
            reach = self._bar(request, bar)
            self.receiver.purge(request.job.prefill, Purge(bar.id, request.job.salt, tuple(reach), bar))

    def _bar(self, request: Request, bar: Bar) -> list[int]:
        """Drops a page of the request's, and returns the tokens that name it.

        If it is harmful, every request on it fails, except that one with no token yet asks for its cache again.
        """
        salt, reach = request.job.salt, request.tokens[: (bar.page + 1) * self.limits.page_size + 1]
        # After a flush the request's own key for the page is not the one that later requests get.
        for key in {request.keys[bar.page], self.keys.extend([], self.keys.salt(salt), reach)[-1]}:
            self.keys.bar(key, bar)
        for other in [*self.queue, *itertools.chain(*self.seated)]:
            if other.job.salt != salt or other.tokens[: len(reach)] != reach:
                continue
            if bar.harmful and other.has_output:
                self.cancel(other, corrupt())
            elif bar.harmful or not other.chain:
                if other.chain:
                    self._preempt(other)
                other.salt = self.keys.salt(salt)
                other.keys = self.keys.extend([], other.salt, other.tokens)
        return reach

    def _append(
        self, request: Request, given: Sequence[Token], proposed: int = 0, prompt: tuple[Token, ...] = ()
    ) -> None:
        """Every token of `given` but its last was a draft. Those after a stop token are dropped."""
        job = request.job
        assert request.chain and request.cached_tokens is not None
        stop = next((i + 1 for i, token in enumerate(given) if token.id in job.stop_tokens), None)
        tokens = tuple(given[:stop])
        if not all(math.isfinite(token.logprob) for token in tokens):
            self.cancel(request, not_finite())
            self.flush()  # A cached page may be the cause, and would fail every retry.
            return
        request.tokens += [token.id for token in tokens]
        request.chain.publish(self.keys.extend(request.keys, request.salt, request.tokens), len(request.keys))
        tokens, accepted = tokens[: job.max_tokens], min(len(tokens), len(given) - 1)
        finish = "stop" if tokens and stop else "length" if len(request.tokens) >= request.end else None
        self._counts["generation_tokens_total"] += len(tokens)
        if finish:
            self._end(request)
        request.emit(Output(tokens, finish, request.cached_tokens, prompt, accepted, proposed - accepted))

    def _end(self, request: Request) -> None:
        request.ended = True
        if request in self.seated[request.rank]:
            self._unseat(request)
        else:
            self.queue.remove(request)

    def _unseat(self, request: Request) -> None:
        self.seated[request.rank].remove(request)
        if request.audit:
            self.receiver.abort(request.audit.attempt)
            self.monitor.record(
                request.job.id, request.watch, request.audit.rule, "failed", "the request left its seat"
            )
        if request.attempt:
            self.receiver.abort(request.attempt)
        elif request.chain:
            request.chain.release()
        request.chain, request.attempt, request.audit, request.stepping = None, None, None, 0


def _board(request: Request, riders: list[Rider]) -> Row:
    chain = request.chain
    assert chain
    locked = chain.pages[max(chain.shared - 1, 0) :]  # A shared page's lock holds those before it.
    chain.tree.lock(locked)
    riders.append(Rider(request, chain, locked))
    pages = tuple(chain.pages[request.settled :])
    row = Row(request.seat, request.end, request.job.sampling, pages, request.settled, request.start)
    request.start, request.settled, request.stepping = None, chain.shared, request.stepping + 1
    return row
