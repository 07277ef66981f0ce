"""Decode's side of the hand-off: pulls parcels, commits or compares them, and keeps aborted slots in quarantine."""

import functools
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kvstore.parcels import SIZES, PageBudget
from kvstore.prefix_tree import PageTable
from kvstore.slots import Handle
from serving.errors import ErrorCode, RequestError, no_cache
from serving.scheduler.base import Commands, Limits
from serving.scheduler.commands import Commit, Compare, Pull, RowErrors
from serving.scheduler.handoff import (
    Abort,
    Ack,
    Alive,
    Closed,
    FirstToken,
    Offer,
    Open,
    Purge,
    Purged,
    State,
    ToDecode,
    ToPrefill,
    move,
)
from serving.scheduler.interfaces import Clock, Link


@dataclass(eq=False)
class IncomingAttempt:
    opening: Open
    peer: str
    rank: int
    page_table: PageTable  # The attempt's until it succeeds. One that is aborted releases it.
    keys: tuple[
        bytes, ...
    ]  # Of its own tokens. Its request may go on elsewhere, and fill what is here a partial page.
    on_end: Callable[[FirstToken | RequestError], None]  # Not called after the caller's own abort.

    state: State = State.OPEN
    heard: float = 0
    spoke: float = 0
    lease: float = 0
    answered: bool = False
    first: FirstToken | None = None
    unoffered: dict[int, Handle] = field(default_factory=dict)
    missing: set[int] = field(default_factory=set)
    offered: set[int] = field(default_factory=set)
    landed: list[int] = field(default_factory=list)
    writing: int = 0  # Commits that the executor has not finished.
    errors: dict[int, RowErrors] = field(
        default_factory=dict
    )  # An audit's, by each parcel's first page.

    def row_errors(self, rows: int) -> RowErrors:
        sides = zip(*(self.errors[page] for page in sorted(self.errors)), strict=True)
        return RowErrors(*(list(itertools.chain(*side))[:rows] for side in sides))


@dataclass(frozen=True)
class Write:
    """A parcel on its way into slots. It outlives its attempt if the copy is slow, and so names their generations."""

    attempt: IncomingAttempt
    offer: Offer
    handles: tuple[Handle, ...]

    @property
    def source(self) -> str:
        return self.offer.sources[0].address


class Receiver:
    def __init__(
        self, limits: Limits, clock: Clock, commands: Commands, link: Link[ToPrefill]
    ) -> None:
        self.limits = limits
        self.clock = clock
        self.link = link
        self.commands = commands
        self.attempts: dict[int, IncomingAttempt] = {}
        self.staging = PageBudget(
            limits.parcel_pages
        )  # A pull that hangs counts for as long as it does.
        self.stale_writes = self.tokens_received = 0
        self._waiting: deque[Write] = deque()
        self._purges: dict[
            int, tuple[str, Purge, float, float]
        ] = {}  # Unanswered: to whom, what, next, until.

    def open(self, attempt: IncomingAttempt) -> None:
        page_table = attempt.page_table
        attempt.missing = set(range(page_table.shared, len(page_table.pages)))
        attempt.unoffered = {
            i: page_table.tree.slots.handle(page_table.pages[i]) for i in attempt.missing
        }
        attempt.heard = self.clock.now()
        self.attempts[attempt.opening.ticket] = attempt
        self._speak(attempt)

    def abort(self, attempt: IncomingAttempt) -> None:
        attempt.state = move(attempt.state, State.ABORTED)
        attempt.lease = self.clock.now() + self.limits.timing.lease
        self._speak(attempt)

    def purge(self, peer: str, message: Purge, until: float | None = None) -> None:
        now = self.clock.now()
        timing = self.limits.timing
        self._purges[message.ticket] = (
            peer,
            message,
            now + timing.heartbeat,
            until or now + timing.tombstone,
        )
        self.link.send(peer, message)

    def in_quarantine(self, rank: int) -> bool:
        return any(a.state is State.ABORTED and a.rank == rank for a in self.attempts.values())

    def receive(self, peer: str, message: ToDecode) -> None:
        if isinstance(message, Purged):
            self._purges.pop(message.ticket, None)
        if (attempt := self.attempts.get(message.ticket)) is None:
            if isinstance(message, Alive):  # Prefill is working for nobody.
                self.link.send(peer, Abort(message.ticket, ()))
            return
        attempt.heard = self.clock.now()
        attempt.answered = True
        match message:
            case Offer() if message.parcel not in attempt.offered:
                self._accept(attempt, message)
            case FirstToken() if attempt.state is State.OPEN:
                attempt.first = message
                self._advance(attempt)
            case Closed():
                code = message.code or (ErrorCode.NO_CACHE if message.status >= 500 else None)
                self._fail(attempt, RequestError(message.status, message.reason, code))
                if message.safe and attempt.state is State.ABORTED:
                    self.end_quarantine(attempt)

    def tick(self) -> None:
        now = self.clock.now()
        timing = self.limits.timing
        for attempt in list(self.attempts.values()):
            if attempt.state is State.ABORTED and now >= attempt.lease:
                self.end_quarantine(attempt)
            elif attempt.state is State.OPEN and now - attempt.heard >= timing.silence:
                self._fail(attempt, no_cache(f"prefill worker {attempt.peer} does not answer"))
            elif now - attempt.spoke >= timing.heartbeat:
                self._speak(attempt)
        for peer, purge, due, until in list(self._purges.values()):
            if now >= until:
                del self._purges[purge.ticket]
            elif now >= due:
                self.purge(peer, purge, until)

    def start_pulls(self) -> None:
        for _ in range(len(self._waiting)):
            write = self._waiting.popleft()
            offer = write.offer
            attempt = write.attempt
            if attempt.state is State.CLOSED:
                continue
            if self.staging.take(write.source, offer.pages):
                pull = Pull(
                    offer.parcel, offer.pages, offer.sources, attempt.rank, self.limits.timing.offer
                )
                self.commands.issue(pull, functools.partial(self._pulled, write))
            else:
                self._waiting.append(write)

    def end_quarantine(self, attempt: IncomingAttempt) -> None:
        self._close(attempt)
        if not attempt.writing:
            attempt.page_table.release()

    def may_write(self, write: Write) -> bool:
        """Commits run in the order issued, so what holds here still holds when the write happens."""
        return write.attempt.page_table.tree.slots.are_current(write.handles)

    def _accept(self, attempt: IncomingAttempt, offer: Offer) -> None:
        attempt.offered.add(offer.parcel)
        pages = range(offer.first_page, offer.first_page + offer.pages)
        if offer.pages in SIZES and offer.sources and all(i in attempt.unoffered for i in pages):
            self._waiting.append(
                Write(attempt, offer, tuple(attempt.unoffered.pop(i) for i in pages))
            )
        else:  # A page is written once: it may be shared by now.
            self._fail(attempt, no_cache("prefill offered pages that were not asked for"))

    def _pulled(self, write: Write, arrived: bool) -> None:
        attempt = write.attempt
        allowed = arrived and self.may_write(write)
        if not arrived:
            self._fail(
                attempt,
                no_cache(f"the cache could not be fetched from prefill worker {attempt.peer}"),
            )
        self.stale_writes += arrived and not allowed and not attempt.opening.audit
        attempt.writing += allowed
        kind = Compare if attempt.opening.audit and allowed else Commit
        command = kind(
            write.offer.parcel,
            attempt.rank,
            tuple(h.slot for h in write.handles) if allowed else (),
        )
        self.commands.issue(command, functools.partial(self._committed, write, allowed))

    def _committed(self, write: Write, written: bool, errors: RowErrors | None) -> None:
        attempt = write.attempt
        offer = write.offer
        size = self.limits.page_size
        self.staging.give_back(write.source, offer.pages)
        attempt.writing -= written
        if attempt.state is State.CLOSED and not attempt.writing:
            attempt.page_table.release()
        elif attempt.state is not State.CLOSED and written:
            self.tokens_received += min(
                offer.pages * size, len(attempt.opening.tokens) - offer.first_page * size
            )
            attempt.landed.append(offer.parcel)
            attempt.errors |= {offer.first_page: errors} if errors else {}
            attempt.missing -= set(range(offer.first_page, offer.first_page + offer.pages))
            attempt.page_table.add_lineage(offer.lineage)
            attempt.page_table.publish(
                attempt.keys, min(attempt.missing, default=len(attempt.page_table.pages))
            )
            self._advance(attempt)

    def _advance(self, attempt: IncomingAttempt) -> None:
        self._speak(attempt)
        if attempt.state is State.OPEN and attempt.first and not attempt.missing:
            self._close(attempt)
            attempt.on_end(attempt.first)

    def _fail(self, attempt: IncomingAttempt, error: RequestError) -> None:
        if attempt.state is State.OPEN:
            self.abort(attempt)
            attempt.on_end(error)

    def _close(self, attempt: IncomingAttempt) -> None:
        attempt.state = move(attempt.state, State.CLOSED)
        del self.attempts[attempt.opening.ticket]

    def _speak(self, attempt: IncomingAttempt) -> None:
        ticket = attempt.opening.ticket
        landed = tuple(attempt.landed)
        attempt.spoke = self.clock.now()
        if attempt.state is State.ABORTED:
            self.link.send(attempt.peer, Abort(ticket, landed))
        else:
            self.link.send(
                attempt.peer,
                Ack(ticket, landed, bool(attempt.first)) if attempt.answered else attempt.opening,
            )
