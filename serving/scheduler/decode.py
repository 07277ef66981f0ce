"""Decode's scheduler: admission, continuous batching and preemption.

A request waits in the queue until a dp rank has space for it. An attempt then fills its pages from
prefill (`receiver.py`), and it takes steps until it finishes. Each step's result goes through the
auditor (`audits.py`) to the client. `request.py` has the states.
"""

import bisect
import functools
import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

from kvstore.lineage import Lineage
from kvstore.prefix_tree import PageTable, PrefixTree
from serving.errors import RequestError, no_cache, not_finite, too_long, unavailable
from serving.protocol.messages import EngineOutput, EngineRequest
from serving.protocol.sampling import Token
from serving.protocol.scores import ScoreBlock
from serving.scheduler.audits import Auditor, SchedulerActions
from serving.scheduler.base import Limits, Stats
from serving.scheduler.blame import invalidations_of_all_pages
from serving.scheduler.commands import DecodeRow, DecodeStart, DecodeStep, StepResult
from serving.scheduler.handoff import FirstToken, Open, ToDecode, ToPrefill
from serving.scheduler.interfaces import Clock, CommandSink, Link
from serving.scheduler.keys import PageKeys
from serving.scheduler.monitor import AcceptanceWindow, Monitor, MonitorRules
from serving.scheduler.pending import PendingCommands
from serving.scheduler.receiver import IncomingAttempt, OnAttemptEnd, Receiver
from serving.scheduler.request import Emit, Request, RequestStatus
from sharding.arithmetic import ceil_div

STEPS_AT_ONCE = 2  # The host prepares one while the device runs the other.


@dataclass(frozen=True)
class DecodeLimits:
    ranks: int  # The dp size.
    running: int  # The most requests in the batch, over all ranks.
    prefill_timeout: float
    drafts: int = 0  # In each step.
    monitor: MonitorRules = field(default_factory=MonitorRules)

    @property
    def running_per_rank(self) -> int:
        return ceil_div(self.running, self.ranks)


@dataclass
class DecodeTotals:
    """The fields are the metrics' names."""

    num_requests_total: int = 0
    num_aborted_requests_total: int = 0
    num_retracted_requests_total: int = 0  # SGLang's word for preempted.
    generation_tokens_total: int = 0


class Placement(NamedTuple):
    """A rank that has space for a request."""

    rank: int
    cached: list[int]  # The slots of the prefix that the rank has.


class ScheduledRequest(NamedTuple):
    """A request in a step. The step locks the pages that it names, so the request may leave."""

    request: Request
    page_table: PageTable
    locked: list[int]

    @property
    def has_left(self) -> bool:
        """The status cannot tell, because a preempted request may be running again by now."""
        return self.request.page_table is not self.page_table


class DecodeScheduler:
    """Call `plan` after any other method, and after any command has ended."""

    def __init__(
        self,
        limits: Limits,
        decode_limits: DecodeLimits,
        trees: Sequence[PrefixTree],
        clock: Clock,
        sink: CommandSink,
        link: Link[ToPrefill],
        receiver_type: type[Receiver] = Receiver,
    ) -> None:
        """`trees` has one tree for each dp rank, and they all share one `Invalidations`."""
        self.limits = limits
        self.decode_limits = decode_limits
        self.trees = list(trees)
        self.clock = clock
        self.commands = PendingCommands(limits, clock, sink)
        self.keys = PageKeys(limits.page_size, self.trees)
        self.receiver = receiver_type(limits, clock, self.commands, link)
        self.monitor = Monitor(decode_limits.monitor, limits.page_size, clock)
        self.auditor = Auditor(
            limits,
            has_drafts=decode_limits.drafts > 0,
            trees=self.trees,
            monitor=self.monitor,
            receiver=self.receiver,
            scheduler=SchedulerActions(
                live_requests=self._live_requests,
                open_audit=self._open_audit,
                accept_step=self._accept_step,
                preempt=self._preempt,
                cancel=self.cancel,
            ),
        )
        # The QUEUED requests, oldest first, which puts preempted ones before new work.
        self.queue: list[Request] = []
        # The batch: each rank's RECEIVING, RUNNING and AUDITING requests, oldest first.
        self.running: list[list[Request]] = [[] for _ in self.trees]
        self._steps_in_flight = deque[list[ScheduledRequest]]()
        self._worker_id = f"{clock.random_id():x}"
        self._arrivals = itertools.count()
        self._totals = DecodeTotals()

    def submit(self, engine_request: EngineRequest, emit: Emit) -> Request:
        """Queues a request, or raises if it is refused.

        `emit` then gets outputs until one has a finish reason, or until an error.
        """
        self._totals.num_requests_total += 1
        self._check_acceptable(engine_request)
        request = Request(
            engine_request=engine_request,
            emit=emit,
            arrival=next(self._arrivals),
            salt=self.keys.salt(engine_request.salt),
            tokens=list(engine_request.prompt),
            max_length=min(
                len(engine_request.prompt) + engine_request.max_tokens, self.limits.context_length
            ),
            deadline=self._new_deadline(),
            window=AcceptanceWindow(self.decode_limits.monitor),
        )
        self.keys.extend(request.keys, request.salt, request.tokens)
        self.queue.append(request)
        return request

    def cancel(self, request: Request, error: RequestError | None = None) -> None:
        """Ends a request in any state. Its client hears of that only if there is an `error`."""
        if request.status is RequestStatus.ENDED:
            return
        self._totals.num_aborted_requests_total += 1
        self._end(request)
        if error:
            request.emit(error)

    def receive(self, peer: str, message: ToDecode) -> None:
        self.receiver.receive(peer, message)

    def tick(self) -> None:
        """Enforces deadlines and sends heartbeats. Call it several times a second."""
        self.commands.check_progress()
        self.receiver.tick()
        now = self.clock.now()
        for request in self._live_requests():
            if now >= request.deadline:
                self._time_out(request)

    def plan(self) -> None:
        """Starts whatever can start now."""
        self.receiver.start_pulls()
        if any(self.running):
            for _ in range(STEPS_AT_ONCE - len(self._steps_in_flight)):
                self._step()
        while self.queue:
            placement = self._place(self.queue[0])
            if placement is None:
                break
            self._admit(self.queue.pop(0), placement)
        is_busy = any(self.running) or self.receiver.attempts or self.commands
        if not is_busy:
            for tree in self.trees:
                tree.check_idle()

    def flush(self, namespace: str | None = None) -> None:
        self.keys.flush(namespace)

    def stats(self) -> Stats:
        pages_in_use = sum(tree.in_use for tree in self.trees)
        return {
            **asdict(self._totals),
            "num_running_reqs": self._batch_size(),
            "num_queue_reqs": len(self.queue),
            "kv_pages_in_use": pages_in_use,
            "token_usage": pages_in_use / (self.limits.pages * self.decode_limits.ranks),
            "kv_transfer_tokens_total": self.receiver.tokens_received,
            "stale_writes_dropped_total": self.receiver.stale_writes,
            **self.monitor.stats(),
        }

    def _live_requests(self) -> list[Request]:
        return [*self.queue, *itertools.chain(*self.running)]

    def _batch_size(self) -> int:
        return sum(len(requests) for requests in self.running)

    def _new_deadline(self) -> float:
        return self.clock.now() + self.decode_limits.prefill_timeout

    def _time_out(self, request: Request) -> None:
        timed_out = f"timed out after {self.decode_limits.prefill_timeout:g} s waiting for"
        match request.status:
            case RequestStatus.QUEUED:
                self.cancel(request, unavailable(f"{timed_out} space on the decode worker"))
            case RequestStatus.RECEIVING:
                self.cancel(request, no_cache(f"{timed_out} the prompt's cache"))
            case RequestStatus.AUDITING:
                self.auditor.time_out(request, unavailable(f"{timed_out} fresh pages"))

    # Admission: from QUEUED through RECEIVING to RUNNING.

    def _check_acceptable(self, engine_request: EngineRequest) -> None:
        longest_prompt = self.limits.context_length
        if engine_request.max_tokens > 0:
            longest_prompt -= 1
        if len(engine_request.prompt) > longest_prompt:
            raise too_long(len(engine_request.prompt), longest_prompt)
        self.limits.check_vocabulary(engine_request.prompt)
        if len(self.queue) >= self.limits.queue:
            raise unavailable(f"overloaded: {len(self.queue)} requests are waiting")

    def _place(self, request: Request) -> Placement | None:
        """The best rank that has space for all of the request's tokens, if any has."""
        if self._batch_size() >= self.decode_limits.running:
            return None
        num_pages = self.limits.pages_for(len(request.tokens))
        placements = []
        for rank, tree in enumerate(self.trees):
            num_running = len(self.running[rank])
            if num_running >= self.decode_limits.running_per_rank:
                continue
            cached = tree.match(request.keys)
            # Each request that is already there must be left a page to grow into.
            if tree.fits(cached, fresh=num_pages - len(cached) + num_running):
                placements.append(Placement(rank, cached))
        return max(placements, key=self._preference, default=None)

    def _preference(self, placement: Placement) -> tuple[int, int, int]:
        """Prefers the rank with this conversation's cache, then the least busy, then more hits."""
        rank, cached = placement
        # A prefix that running requests hold is a common one, such as a system prompt. It must not
        # draw every request to one rank.
        conversation_pages = 0
        if cached and self.trees[rank].is_idle(cached[-1]):
            conversation_pages = len(cached)
        return conversation_pages, -len(self.running[rank]), len(cached)

    def _admit(self, request: Request, placement: Placement) -> None:
        request.move_to(RequestStatus.RECEIVING)
        rank, cached = placement
        indices_in_use = {other.request_index for other in self.running[rank]}
        free_indices = set(range(self.decode_limits.running_per_rank)) - indices_in_use
        num_pages = self.limits.pages_for(len(request.tokens))
        request.rank = rank
        request.request_index = min(free_indices)
        request.page_table = PageTable.reserve(self.trees[rank], cached, num_pages)
        _insert_by_arrival(self.running[rank], request)
        on_end = functools.partial(self._attempt_ended, request)
        request.attempt = self._open_attempt(request, request.page_table, on_end, audit=False)

    def _open_audit(
        self, request: Request, page_table: PageTable, on_end: OnAttemptEnd
    ) -> IncomingAttempt:
        request.deadline = self._new_deadline()
        return self._open_attempt(request, page_table, on_end, audit=True)

    def _open_attempt(
        self, request: Request, page_table: PageTable, on_end: OnAttemptEnd, audit: bool
    ) -> IncomingAttempt:
        engine_request = request.engine_request
        # A running request may not yet have a page for its last token, which no step has read.
        tokens = request.tokens[: len(page_table.slots) * self.limits.page_size]
        is_first_attempt = not (request.preempted or audit)
        opening = Open(
            ticket=self.clock.random_id(),
            worker=self._worker_id,
            fingerprint=self.limits.fingerprint,
            room=engine_request.room if is_first_attempt else None,
            tokens=tuple(tokens),
            salt=engine_request.salt,
            sampling=engine_request.sampling,
            scores_prompt=engine_request.scores_prompt and not request.has_output,
            first_page=page_table.shared,
            seconds=request.deadline - self.clock.now(),
            largest_parcel=self.receiver.largest_parcel(),
            audit=audit,
            cached=page_table.lineage,
            invalidations=request.invalidations,
        )
        attempt = IncomingAttempt(
            opening=opening,
            peer=engine_request.prefill,
            rank=request.rank,
            page_table=page_table,
            keys=() if audit else tuple(request.keys),
            on_end=on_end,
        )
        self.receiver.open(attempt)
        return attempt

    def _attempt_ended(self, request: Request, outcome: FirstToken | RequestError) -> None:
        request.attempt = None
        if isinstance(outcome, RequestError):
            request.page_table = None  # The receiver releases the pages, after their quarantine.
            self.cancel(request, outcome)
            return
        if not request.has_output:
            # The client is told the fewest cached tokens of any attempt.
            request.cached_tokens = min(request.cached_tokens, outcome.cached_tokens)
        self.auditor.invalidate(outcome.invalidations)
        if request.status is RequestStatus.ENDED:
            return  # One of the invalidations showed that its earlier output is suspect.
        page_table = request.page_table
        assert page_table
        request.invalidations = page_table.tree.invalidations.reaching(page_table.lineage)
        if request.invalidations:
            self._requeue(request)
        else:
            self._start_running(request, outcome)

    def _start_running(self, request: Request, first: FirstToken) -> None:
        assert request.page_table
        request.move_to(RequestStatus.RUNNING)
        # The rows that decode writes from here on are a computation of their own.
        first_page = len(request.tokens) // self.limits.page_size
        end_page = self.limits.pages_for(request.max_length)
        request.page_table.add_lineage(Lineage.of(self.clock.random_id(), first_page, end_page))
        request.start = DecodeStart(first.token.id, len(request.tokens), first.token.state)
        request.pages_sent = 0
        token = replace(first.token, state=b"")  # The draft state is for the device alone.
        self._append_tokens(request, [token], prompt_scores=first.prompt)

    # Stepping.

    def _step(self) -> None:
        batch = [self._select_requests(rank) for rank in range(len(self.trees))]
        if not any(batch):
            return
        self._steps_in_flight.append([_lock_pages(request) for request in itertools.chain(*batch)])
        rows = [tuple(_next_row(request) for request in requests) for requests in batch]
        self.commands.submit(DecodeStep(tuple(rows)), self._stepped)

    def _select_requests(self, rank: int) -> list[Request]:
        """The rank's requests that take the next step. It may preempt others to make space."""
        selected = []
        for request in list(self.running[rank]):
            if request.status is not RequestStatus.RUNNING:
                continue
            # Every step in flight gives at least one token.
            if len(request.tokens) + request.steps_in_flight >= request.max_length:
                continue
            if self._allocate_for_step(request):
                selected.append(request)
        return selected

    def _stepped(self, results: list[list[StepResult]]) -> None:
        scheduled_requests = self._steps_in_flight.popleft()
        for scheduled, result in zip(scheduled_requests, itertools.chain(*results), strict=True):
            scheduled.page_table.tree.unlock(scheduled.locked)
            if not scheduled.has_left:
                scheduled.request.steps_in_flight -= 1
                self.auditor.observe(scheduled.request, result)

    def _accept_step(self, request: Request, step: StepResult) -> None:
        self._append_tokens(request, step.tokens, num_drafts=len(step.drafts))

    def _append_tokens(
        self,
        request: Request,
        new_tokens: Sequence[Token],
        num_drafts: int = 0,
        prompt_scores: tuple[ScoreBlock, ...] = (),
    ) -> None:
        """Every one of `new_tokens` but the last is a draft that was accepted."""
        engine_request = request.engine_request
        assert request.page_table
        tokens = _through_first_stop(new_tokens, engine_request.stop_tokens)
        if not all(math.isfinite(token.logprob) for token in tokens):
            self.auditor.purge(request, invalidations_of_all_pages(request.page_table.lineage))
            self.cancel(request, not_finite())
            return

        request.tokens += [token.id for token in tokens]
        self.keys.extend(request.keys, request.salt, request.tokens)
        request.page_table.publish(request.keys, len(request.keys))

        num_accepted = min(len(tokens), len(new_tokens) - 1)
        if engine_request.max_tokens == 0:
            tokens = ()  # Prefill samples a token even for a request that wants none.
        hit_stop_token = any(token.id in engine_request.stop_tokens for token in tokens)
        finish_reason = request.finish_reason(hit_stop_token)
        self._totals.generation_tokens_total += len(tokens)
        if finish_reason:
            self._end(request)
        request.emit(
            EngineOutput(
                tokens=tokens,
                finish=finish_reason,
                cached_tokens=request.cached_tokens,
                prompt=prompt_scores,
                accepted=num_accepted,
                rejected=num_drafts - num_accepted,
            )
        )

    # Preemption, and leaving the batch.

    def _allocate_for_step(self, request: Request) -> bool:
        """Gives the request pages for every row that its next step may write, if that is possible.

        When the pool is full the rank's youngest request is preempted, which may be this one.
        """
        page_table = request.page_table
        assert page_table
        drafts = self.decode_limits.drafts
        # The steps in flight may accept all of their drafts.
        longest_length = len(request.tokens) + request.steps_in_flight * (1 + drafts)
        num_rows = min(longest_length + drafts, request.max_length - 1)
        while len(page_table.slots) < self.limits.pages_for(num_rows):
            if page_table.tree.available:
                page_table.slots.append(page_table.tree.allocate())
                continue
            if self._should_wait_for_pages(request):
                return False
            youngest = self.running[request.rank][-1]
            self._preempt(youngest)
            if youngest is request:
                return False
        return True

    def _should_wait_for_pages(self, request: Request) -> bool:
        """Whether a request that finds the pool full should skip a step rather than preempt."""
        rank = request.rank
        if request.steps_in_flight:
            return True  # If those steps reject drafts or finish it, it needs no more pages.
        if self.running[rank][-1].status is RequestStatus.AUDITING:
            return True  # To preempt that request would leave its suspect tokens without a verdict.
        # Pages come back by themselves from a quarantine, and from steps whose request has left.
        if self.receiver.in_quarantine(rank):
            return True
        return any(
            scheduled.has_left and scheduled.page_table.tree is self.trees[rank]
            for scheduled in itertools.chain(*self._steps_in_flight)
        )

    def _preempt(self, request: Request) -> None:
        if request.has_cache:
            assert request.page_table
            request.deadline = self._new_deadline()
            request.past_lineage = request.past_lineage.merged(request.page_table.lineage)
        self._requeue(request)

    def _requeue(self, request: Request) -> None:
        self._totals.num_retracted_requests_total += 1
        self._leave_batch(request)
        request.move_to(RequestStatus.QUEUED)
        request.preempted = True
        _insert_by_arrival(self.queue, request)

    def _end(self, request: Request) -> None:
        if request.status is RequestStatus.QUEUED:
            self.queue.remove(request)
        else:
            self._leave_batch(request)
        request.move_to(RequestStatus.ENDED)

    def _leave_batch(self, request: Request) -> None:
        """Gives back whatever the request holds."""
        self.running[request.rank].remove(request)
        if request.audit:
            self.auditor.abandon(request)
        if request.attempt:
            self.receiver.abort(request.attempt)  # It releases the pages, after their quarantine.
        elif request.page_table:
            request.page_table.release()
        request.page_table = None
        request.attempt = None
        request.steps_in_flight = 0


def _insert_by_arrival(requests: list[Request], request: Request) -> None:
    bisect.insort(requests, request, key=lambda other: other.arrival)


def _lock_pages(request: Request) -> ScheduledRequest:
    """Locks the request's pages for a step."""
    page_table = request.page_table
    assert page_table
    # A lock on a shared page holds all the pages before it, so the last shared one is enough.
    locked = page_table.slots[max(page_table.shared - 1, 0) :]
    page_table.tree.lock(locked)
    return ScheduledRequest(request, page_table, locked)


def _next_row(request: Request) -> DecodeRow:
    """The request's row in its next step. Notes on the request what the executor then knows."""
    page_table = request.page_table
    assert page_table
    row = DecodeRow(
        request_index=request.request_index,
        max_length=request.max_length,
        sampling=request.engine_request.sampling,
        slots=tuple(page_table.slots[request.pages_sent :]),
        first_page=request.pages_sent,
        start=request.start,
    )
    request.start = None
    # A private page is sent again, because publishing may replace it with an earlier copy.
    request.pages_sent = page_table.shared
    request.steps_in_flight += 1
    return row


def _through_first_stop(tokens: Sequence[Token], stop_tokens: frozenset[int]) -> tuple[Token, ...]:
    for index, token in enumerate(tokens):
        if token.id in stop_tokens:
            return tuple(tokens[: index + 1])
    return tuple(tokens)
