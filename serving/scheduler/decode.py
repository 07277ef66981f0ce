"""Decode's scheduler: admission, continuous batching, preemption and audits."""

import bisect
import functools
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvstore.lineage import Invalidation, Lineage
from kvstore.prefix_tree import PageTable, PrefixTree
from serving.errors import (
    RequestError,
    corrupt,
    invalid,
    no_cache,
    not_finite,
    too_long,
    unavailable,
)
from serving.protocol.messages import EngineOutput, EngineRequest, FinishReason
from serving.protocol.sampling import Token
from serving.protocol.scores import ScoreBlock
from serving.scheduler.base import Commands, Limits, Stats
from serving.scheduler.blame import bars_for_corruption, bars_from, bars_on_everything
from serving.scheduler.commands import DecodeRow, DecodeStart, DecodeStep, StepResult
from serving.scheduler.handoff import FirstToken, Open, Purge, ToDecode, ToPrefill
from serving.scheduler.interfaces import Clock, Executor, Link
from serving.scheduler.keys import Keys
from serving.scheduler.monitor import (
    AcceptanceWindow,
    Finding,
    Monitor,
    MonitorRules,
    Rule,
    Verdict,
)
from serving.scheduler.receiver import IncomingAttempt, Receiver
from serving.scheduler.request import Audit, Request

STEPS_AT_ONCE = 2  # The host prepares one while the device runs the other.


@dataclass(frozen=True)
class DecodeLimits:
    ranks: int
    running: int  # Over all ranks.
    prefill_timeout: float
    drafts: int = 0
    monitor: MonitorRules = field(default_factory=MonitorRules)

    @property
    def seats(self) -> int:
        """On one rank."""
        return -(-self.running // self.ranks)


class ScheduledRequest(NamedTuple):
    """A request in a step. The step has locks of its own on the pages that it names, so the request may leave."""

    request: Request
    page_table: PageTable
    locked: list[int]

    @property
    def has_left(self) -> bool:
        return self.request.page_table is not self.page_table


class DecodeScheduler:
    """Call `plan` after any other method."""

    def __init__(
        self,
        limits: Limits,
        decode_limits: DecodeLimits,
        trees: Sequence[PrefixTree],
        clock: Clock,
        executor: Executor,
        link: Link[ToPrefill],
        receiver_type: type[Receiver] = Receiver,
    ) -> None:
        self.limits = limits
        self.decode_limits = decode_limits
        self.clock = clock
        self.commands = Commands(limits, clock, executor)
        self.invalidations = trees[0].invalidations  # All the trees share it.
        self.trees = list(trees)  # One for each dp rank.
        self.keys = Keys(limits.page_size, self.trees)
        self.receiver = receiver_type(limits, clock, self.commands, link)
        self.monitor = Monitor(decode_limits.monitor, limits.page_size, clock)
        self.queue: list[Request] = []  # Oldest first, which puts the preempted before new work.
        self.running: list[list[Request]] = [[] for _ in self.trees]  # Oldest first.
        self._steps: deque[list[ScheduledRequest]] = deque()
        self._name = f"{clock.random_id():x}"
        self._ages = itertools.count()
        self._counts = Counter[str]()

    def submit(
        self, job: EngineRequest, emit: Callable[[EngineOutput | RequestError], None]
    ) -> Request:
        """`emit` gets outputs until one finishes, or one error. A request that is refused at once raises instead."""
        self._counts["num_requests_total"] += 1
        if len(job.prompt) > (longest := self.limits.context_length - min(job.max_tokens, 1)):
            raise too_long(len(job.prompt), longest)
        if (largest := max(job.prompt)) >= self.limits.vocab_size:
            raise invalid(
                f"token id {largest} is outside the vocabulary of {self.limits.vocab_size}"
            )
        if len(self.queue) >= self.limits.queue:
            raise unavailable(f"overloaded: {len(self.queue)} requests are waiting")
        end = min(len(job.prompt) + job.max_tokens, self.limits.context_length)
        salt = self.keys.salt(job.salt)
        watch = AcceptanceWindow(self.decode_limits.monitor)
        request = Request(
            job, emit, next(self._ages), salt, list(job.prompt), end, self._deadline(), watch
        )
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
        now = self.clock.now()
        late = f"timed out after {self.decode_limits.prefill_timeout:g} s waiting for"
        for request in [*self.queue, *itertools.chain(*self.running)]:
            if now < request.deadline:
                continue
            if request.audit:
                self.receiver.abort(request.audit.attempt)
                self._audited(request, unavailable(f"{late} fresh pages"))
            elif request.attempt:
                self.cancel(request, no_cache(f"{late} the prompt's cache"))
            elif not request.page_table:
                self.cancel(request, unavailable(f"{late} room on the decode worker"))

    def plan(self) -> None:
        self.receiver.start_pulls()
        for _ in range(STEPS_AT_ONCE - len(self._steps)):
            self._step()
        while self.queue and self._admit(self.queue[0]):
            del self.queue[0]
        if not (any(self.running) or self.receiver.attempts or self.commands):
            for tree in self.trees:
                tree.check_idle()

    def flush(self, namespace: str | None = None) -> None:
        self.keys.flush(namespace)

    def stats(self) -> Stats:
        in_use = sum(tree.in_use for tree in self.trees)
        counted = (
            "num_requests",
            "num_aborted_requests",
            "num_retracted_requests",
            "generation_tokens",
        )
        return {f"{name}_total": self._counts[f"{name}_total"] for name in counted} | {
            "num_running_reqs": sum(map(len, self.running)),
            "num_queue_reqs": len(self.queue),
            "kv_pages_in_use": in_use,
            "token_usage": in_use / (self.limits.pages * self.decode_limits.ranks),
            "kv_transfer_tokens_total": self.receiver.tokens_received,
            "stale_writes_dropped_total": self.receiver.stale_writes,
            **self.monitor.stats(),
        }

    def _deadline(self) -> float:
        return self.clock.now() + self.decode_limits.prefill_timeout

    def _admit(self, request: Request) -> bool:
        """All or nothing, and only if it leaves a page for each request that is already there to grow into."""
        if sum(map(len, self.running)) >= self.decode_limits.running:
            return False
        total = self.limits.pages_for(len(request.tokens))
        choices = []
        for rank, (tree, running) in enumerate(zip(self.trees, self.running, strict=True)):
            cached = tree.match(request.keys)
            if len(running) < self.decode_limits.seats and tree.fits(
                cached, total - len(cached) + len(running)
            ):
                # A prefix that running requests hold is a common one, and must not draw every request to one rank.
                own = len(cached) if cached and tree.is_idle(cached[-1]) else 0
                choices.append((-own, len(running), -len(cached), rank, cached))
        if not choices:
            return False
        *_, request.rank, cached = min(choices)
        request.page_table = PageTable.reserve(self.trees[request.rank], cached, total)
        request.request_index = min(
            set(range(self.decode_limits.seats))
            - {other.request_index for other in self.running[request.rank]}
        )
        bisect.insort(self.running[request.rank], request, key=lambda r: r.age)
        request.attempt = self._open(request, request.page_table, audit=False)
        return True

    def _open(self, request: Request, page_table: PageTable, audit: bool) -> IncomingAttempt:
        job = request.job
        # A running request may not yet have a page for its last token, which no step has read.
        tokens = request.tokens[: len(page_table.pages) * self.limits.page_size]
        opening = Open(
            ticket=self.clock.random_id(),
            worker=self._name,
            fingerprint=self.limits.fingerprint,
            room=None if request.preempted or audit else job.room,
            tokens=tuple(tokens),
            salt=job.salt,
            sampling=job.sampling,
            scores_prompt=job.scores_prompt and not request.has_output,
            first_page=page_table.shared,
            seconds=request.deadline - self.clock.now(),
            audit=audit,
            cached=page_table.lineage,
            invalidations=request.invalidations,
        )
        on_end = functools.partial(self._audited if audit else self._received, request)
        attempt = IncomingAttempt(
            opening,
            job.prefill,
            request.rank,
            page_table,
            () if audit else tuple(request.keys),
            on_end,
        )
        self.receiver.open(attempt)
        return attempt

    def _received(self, request: Request, outcome: FirstToken | RequestError) -> None:
        request.attempt = None
        page_table = request.page_table
        request.page_table = None  # It does not run on these pages until they have passed the bars.
        if isinstance(outcome, RequestError):
            self.cancel(request, outcome)
            return
        assert page_table
        if not request.has_output:  # What any of its attempts had to compute was no saving.
            request.cached_tokens = min(request.cached_tokens, outcome.cached_tokens)
        self._bar(outcome.invalidations)
        request.invalidations = self.invalidations.on(page_table.lineage)
        if request.invalidations or request.ended:
            page_table.release()
            if not request.ended:
                self._requeue(request)
            return
        request.page_table = page_table
        next_page = len(request.tokens) // self.limits.page_size
        page_table.add_lineage(
            Lineage.of(self.clock.random_id(), next_page, self.limits.pages_for(request.end))
        )
        request.start = DecodeStart(outcome.token.id, len(request.tokens), outcome.token.state)
        request.settled = 0
        self._append(request, [replace(outcome.token, state=b"")], prompt=outcome.prompt)

    def _step(self) -> None:
        ranks = [[r for r in list(running) if self._make_room(r)] for running in self.running]
        if any(ranks):
            self._steps.append(riders := list[ScheduledRequest]())
            step = DecodeStep(
                tuple(tuple(_board(request, riders) for request in rank) for rank in ranks)
            )
            self.commands.issue(step, self._stepped)

    def _make_room(self, request: Request) -> bool:
        """Whether the request has a step to take, and pages for all it may write. Only younger ones yield to it."""
        length = len(request.tokens)
        drafts = self.decode_limits.drafts
        if request.attempt or request.audit or length + request.stepping >= request.end:
            return False
        rows = min(length + request.stepping * (1 + drafts) + drafts, request.end - 1)
        while page_table := request.page_table:
            if len(page_table.pages) >= self.limits.pages_for(rows):
                return True
            if page_table.tree.available:
                page_table.pages.append(page_table.tree.allocate())
            elif (
                request.stepping
                or self._pages_are_coming_back(request.rank)
                or self.running[request.rank][-1].audit
            ):
                break  # It may not need any, or soon will have them; and no audit is cut short. Sit this step out.
            else:
                self._preempt(self.running[request.rank][-1])
        return False

    def _pages_are_coming_back(self, rank: int) -> bool:
        riders = itertools.chain(*self._steps)
        return self.receiver.in_quarantine(rank) or any(
            r.has_left and r.page_table.tree is self.trees[rank] for r in riders
        )

    def _preempt(self, request: Request) -> None:
        if request.is_running:
            assert request.page_table
            request.deadline = self._deadline()
            request.past = request.past.merged(request.page_table.lineage)
        self._requeue(request)

    def _requeue(self, request: Request) -> None:
        self._counts["num_retracted_requests_total"] += 1
        self._unseat(request)
        request.preempted = True
        bisect.insort(self.queue, request, key=lambda r: r.age)

    def _stepped(self, results: list[list[StepResult]]) -> None:
        for rider, step in zip(self._steps.popleft(), itertools.chain(*results), strict=True):
            rider.page_table.tree.unlock(rider.locked)
            if not rider.has_left:
                rider.request.stepping -= 1
                self._observe(rider.request, step)

    def _observe(self, request: Request, step: StepResult) -> None:
        if request.audit:
            request.audit.held.append(step)
            return
        self.monitor.observe(step)
        if self.decode_limits.drafts and (rule := request.watch.observe(step)):
            if self.monitor.may_audit():
                return self._audit(request, rule, step)
            self._record(request, rule, "skipped", "the audits' budget is spent")
        self._append(request, step.tokens, len(step.drafts))

    def _audit(self, request: Request, rule: Rule, tripped: StepResult | None) -> None:
        """The fresh pages are compared in staging, so an audit needs no room in the pool."""
        assert request.page_table
        tree = request.page_table.tree
        pages = request.page_table.pages[: self.limits.pages_for(len(request.tokens))]
        tree.lock(pages)
        request.deadline = self._deadline()
        request.audit = Audit(
            rule, self._open(request, PageTable(tree, pages, 0), audit=True), tripped
        )

    def _audited(self, request: Request, outcome: FirstToken | RequestError) -> None:
        audit = request.audit
        request.audit = None
        assert audit
        if isinstance(outcome, RequestError):
            self._record(request, audit.rule, "failed", outcome.message)
            if audit.required:
                return self.cancel(request, corrupt())
        else:
            audit.attempt.page_table.release()
            finding = self.monitor.judge(audit.attempt.row_errors(len(request.tokens) - 1))
            self._record(request, audit.rule, finding.verdict, str(finding))
            if finding.verdict != "healthy":
                return self._drop_bad_pages(request, finding)
        if audit.tripped:
            self._append(request, audit.tripped.tokens, len(audit.tripped.drafts))
        for step in audit.held:
            if not request.ended:
                self._observe(request, step)

    def _record(self, request: Request, rule: Rule, verdict: Verdict, detail: str) -> None:
        self.monitor.record(request.job.id, request.watch, rule, verdict, detail)
        request.watch.rest()

    def _drop_bad_pages(self, request: Request, finding: Finding) -> None:
        """Wrong MTP rows cost a request its pages. Wrong rows of the model's fail whoever runs on that very copy."""
        page_table = request.page_table
        page = finding.model_page
        assert page_table and finding.first_bad_page is not None
        invalidations = bars_from(page_table.lineage, finding.first_bad_page)
        if page is None:
            self._preempt(request)
        else:
            invalidations += bars_for_corruption(page_table, page)
            slot = page_table.pages[page]
            for reader in [other for other in self.running[request.rank] if other.runs_on(slot)]:
                self.cancel(reader, corrupt())
        self._purge(request, invalidations)

    def _purge(self, request: Request, invalidations: list[Invalidation]) -> None:
        """Drops pages here and on the request's prefill worker."""
        request.invalidations = tuple(invalidations)
        self._bar(invalidations)
        self.receiver.purge(
            request.job.prefill, Purge(self.clock.random_id(), request.invalidations)
        )

    def _bar(self, invalidations: Iterable[Invalidation]) -> None:
        news = [
            invalidation for invalidation in invalidations if self.invalidations.add(invalidation)
        ]
        if not news:
            return
        for tree in self.trees:
            tree.drop_invalidated()
        if corruptions := [invalidation for invalidation in news if invalidation.corrupt]:
            for request in [*self.queue, *itertools.chain(*self.running)]:
                self._examine(request, corruptions)

    def _examine(self, request: Request, corruptions: list[Invalidation]) -> None:
        """Another copy of a corrupt page may be good, if the damage came after the two parted. An audit tells."""
        if any(map(request.past.is_under, corruptions)):
            self.cancel(
                request, corrupt()
            )  # It no longer has the pages, so nothing can clear its tokens.
        elif (
            request.page_table
            and request.is_running
            and any(map(request.page_table.lineage.is_under, corruptions))
        ):
            if not request.audit:
                self._audit(request, "bar", None)
            assert request.audit
            request.audit.required = True

    def _append(
        self,
        request: Request,
        given: Sequence[Token],
        proposed: int = 0,
        prompt: tuple[ScoreBlock, ...] = (),
    ) -> None:
        """Every token of `given` but its last was a draft. Those after a stop token are dropped."""
        job = request.job
        assert request.page_table
        stop = next((i + 1 for i, token in enumerate(given) if token.id in job.stop_tokens), None)
        tokens = tuple(given[:stop])
        if not all(math.isfinite(token.logprob) for token in tokens):
            self._purge(request, bars_on_everything(request.page_table.lineage))
            self.cancel(request, not_finite())
            return
        request.tokens += [token.id for token in tokens]
        request.page_table.publish(
            self.keys.extend(request.keys, request.salt, request.tokens), len(request.keys)
        )
        tokens, accepted = tokens[: job.max_tokens], min(len(tokens), len(given) - 1)
        finish: FinishReason | None = (
            "stop" if tokens and stop else "length" if len(request.tokens) >= request.end else None
        )
        self._counts["generation_tokens_total"] += len(tokens)
        if finish:
            self._end(request)
        request.emit(
            EngineOutput(
                tokens, finish, request.cached_tokens, prompt, accepted, proposed - accepted
            )
        )

    def _end(self, request: Request) -> None:
        request.ended = True
        if request in self.running[request.rank]:
            self._unseat(request)
        else:
            self.queue.remove(request)

    def _unseat(self, request: Request) -> None:
        self.running[request.rank].remove(request)
        if request.audit:
            self.receiver.abort(request.audit.attempt)
            self.monitor.record(
                request.job.id,
                request.watch,
                request.audit.rule,
                "failed",
                "the request left its seat",
            )
        if request.attempt:
            self.receiver.abort(request.attempt)
        elif request.page_table:
            request.page_table.release()
        request.page_table = None
        request.attempt = None
        request.audit = None
        request.stepping = 0


def _board(request: Request, riders: list[ScheduledRequest]) -> DecodeRow:
    page_table = request.page_table
    assert page_table
    locked = page_table.pages[
        max(page_table.shared - 1, 0) :
    ]  # A shared page's lock holds those before it.
    page_table.tree.lock(locked)
    riders.append(ScheduledRequest(request, page_table, locked))
    pages = tuple(page_table.pages[request.settled :])
    row = DecodeRow(
        request.request_index,
        request.end,
        request.job.sampling,
        pages,
        request.settled,
        request.start,
    )
    request.start = None
    request.settled = page_table.shared
    request.stepping = request.stepping + 1
    return row
