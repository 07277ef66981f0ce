"""Prefill's side of the hand-off: offers pages, and says when an aborted attempt's slots are safe to release."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvstore import parcels
from kvstore.prefix_tree import PageTable
from serving.errors import RequestError, unavailable
from serving.scheduler.base import Commands, Limits, Recent
from serving.scheduler.commands import Export, Source, Withdraw
from serving.scheduler.handoff import (
    Abort,
    Ack,
    Alive,
    Closed,
    FirstToken,
    Offer,
    Open,
    State,
    ToDecode,
    move,
)
from serving.scheduler.interfaces import Clock, Link

DECODE_ABORTED = RequestError(499, "the decode worker aborted the attempt")


@dataclass
class Parcel:
    offer: Offer
    expires: float | None = None  # None until it has been exported.


@dataclass(eq=False)
class OutgoingAttempt:
    opening: Open
    peer: str
    on_abort: Callable[[RequestError], None]
    next_page: int  # The first that has not been offered.
    heard: float
    spoke: float

    state: State = State.OPEN
    parcels: dict[int, Parcel] = field(
        default_factory=dict
    )  # Those that decode has not said have landed.
    unaccounted: bool = False  # A parcel expired: its write may yet happen.
    first: FirstToken | None = None
    first_arrived: bool = False
    error: RequestError = DECODE_ABORTED

    @property
    def answer(self) -> Closed:
        safe = not self.parcels and not self.unaccounted
        return Closed(
            self.opening.ticket, safe, self.error.message, self.error.status, self.error.code
        )


class Sender:
    def __init__(
        self,
        limits: Limits,
        clock: Clock,
        commands: Commands,
        link: Link[ToDecode],
        sources: tuple[Source, ...],
    ) -> None:
        self.limits = limits
        self.clock = clock
        self.link = link
        self.commands = commands
        self.sources = sources
        self.attempts: dict[int, OutgoingAttempt] = {}
        self.budget = parcels.PageBudget(
            limits.parcel_pages
        )  # A parcel that nobody pulls counts until it expires.
        self._tombstones = Recent[int, Closed](clock, limits.timing.tombstone)

    def open(
        self, peer: str, opening: Open, on_abort: Callable[[RequestError], None]
    ) -> OutgoingAttempt | None:
        """None if the message is a repeat, or its abort overtook it."""
        ticket = opening.ticket
        now = self.clock.now()
        if ticket in self.attempts or self._tombstones.get(ticket):
            self.receive(peer, Ack(ticket, (), has_first=False))
            return None
        attempt = self.attempts[ticket] = OutgoingAttempt(
            opening, peer, on_abort, opening.first_page, now, now
        )
        self.link.send(peer, Alive(ticket))
        return attempt

    def receive(self, peer: str, message: Ack | Abort) -> None:
        ticket = message.ticket
        if (attempt := self.attempts.get(ticket)) is None:
            answer = self._tombstones.get(ticket) or Closed(
                ticket, True, "the prefill worker has lost the request"
            )
            self._tombstones.put(ticket, answer)
            self.link.send(peer, answer)
            return
        attempt.heard = self.clock.now()
        for parcel in message.landed:
            self._forget(attempt, parcel)
        attempt.first_arrived |= isinstance(message, Ack) and message.has_first
        if isinstance(message, Abort) or attempt.state is State.ABORTED:
            self.abort(attempt, DECODE_ABORTED)
        elif attempt.first_arrived and not attempt.parcels and self.offered_all(attempt):
            self._close(attempt)

    def abort(self, attempt: OutgoingAttempt, error: RequestError) -> None:
        """Stops offering. Called again, it closes the attempt once no parcel is under way."""
        newly = attempt.state is State.OPEN
        if newly:
            attempt.state = move(attempt.state, State.ABORTED)
            attempt.error = error
            attempt.on_abort(error)
        if not attempt.parcels:
            self._close(attempt)
        if newly or not attempt.parcels:
            self.link.send(attempt.peer, attempt.answer)

    def offer(self, attempt: OutgoingAttempt, page_table: PageTable, finished: int) -> None:
        """Exports those of the first `finished` pages that decode lacks, as far as the budget allows."""
        for part in parcels.cut(attempt.next_page, finished):
            if not self.budget.take(attempt.opening.worker, len(part)):
                return
            attempt.next_page = part.stop
            self._export(attempt, page_table, part)

    def offered_all(self, attempt: OutgoingAttempt) -> bool:
        return attempt.next_page == self.limits.pages_for(len(attempt.opening.tokens))

    def hand_over(self, attempt: OutgoingAttempt, first: FirstToken) -> None:
        attempt.first = first
        self.link.send(attempt.peer, first)

    def tick(self) -> None:
        now = self.clock.now()
        timing = self.limits.timing
        for attempt in list(self.attempts.values()):
            expired = [
                id
                for id, parcel in attempt.parcels.items()
                if parcel.expires and now >= parcel.expires
            ]
            for parcel in expired:
                self._forget(attempt, parcel)
                attempt.unaccounted = True
                # The hosts of a shared mesh must agree, so none frees a parcel by its own clock.
                self.commands.issue(Withdraw(parcel), lambda _: None)
            if expired or (attempt.state is State.OPEN and now - attempt.heard >= timing.silence):
                self.abort(
                    attempt,
                    unavailable(f"decode worker {attempt.peer} did not fetch the cache in time"),
                )
            elif now - attempt.spoke >= timing.heartbeat:
                self._repeat(attempt)

    def _export(self, attempt: OutgoingAttempt, page_table: PageTable, part: range) -> None:
        pages = tuple(page_table.pages[part.start : part.stop])
        ticket = attempt.opening.ticket
        offer = Offer(
            ticket, self.clock.random_id(), part.start, len(pages), self.sources, page_table.lineage
        )
        parcel = attempt.parcels[offer.parcel] = Parcel(offer)

        def exported(_: None) -> None:
            page_table.tree.unlock(pages)
            parcel.expires = self.clock.now() + self.limits.timing.offer
            self.link.send(attempt.peer, offer)

        page_table.tree.lock(pages)
        self.commands.issue(Export(offer.parcel, pages, self.limits.timing.offer), exported)

    def _repeat(self, attempt: OutgoingAttempt) -> None:
        attempt.spoke = self.clock.now()
        for parcel in attempt.parcels.values():
            if parcel.expires:
                self.link.send(attempt.peer, parcel.offer)
        standing = (
            attempt.first
            if attempt.first and not attempt.first_arrived
            else Alive(attempt.opening.ticket)
        )
        self.link.send(attempt.peer, standing if attempt.state is State.OPEN else attempt.answer)

    def _forget(self, attempt: OutgoingAttempt, parcel: int) -> None:
        if gone := attempt.parcels.pop(parcel, None):
            self.budget.give_back(attempt.opening.worker, gone.offer.pages)

    def _close(self, attempt: OutgoingAttempt) -> None:
        attempt.state = move(attempt.state, State.CLOSED)
        del self.attempts[attempt.opening.ticket]
        self._tombstones.put(attempt.opening.ticket, attempt.answer)
