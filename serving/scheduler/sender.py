"""Prefill's side of the hand-off.

It offers pages in parcels, and tells decode when an aborted attempt's slots are safe to release.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvstore import parcels
from kvstore.prefix_tree import PageTable
from serving.errors import RequestError, unavailable
from serving.scheduler.base import Limits
from serving.scheduler.commands import Export, Source, Withdraw
from serving.scheduler.expiring import ExpiringTable
from serving.scheduler.handoff import (
    Abort,
    Ack,
    Alive,
    AttemptState,
    Closed,
    FirstToken,
    Offer,
    Open,
    ToDecode,
    transition,
)
from serving.scheduler.interfaces import Clock, Link
from serving.scheduler.pending import PendingCommands

DECODE_ABORTED = RequestError(499, "the decode worker aborted the attempt")


@dataclass
class OutgoingParcel:
    offer: Offer
    rank: int  # The one that holds it.
    expires: float | None = None  # None until it has been exported.


@dataclass(eq=False)
class OutgoingAttempt:
    opening: Open
    peer: str
    on_abort: Callable[[RequestError], None]
    next_page: int  # The first that has not been offered.
    last_heard: float
    last_heartbeat: float

    state: AttemptState = AttemptState.OPEN
    # The parcels that decode has not yet reported as landed, by their ids.
    parcels: dict[int, OutgoingParcel] = field(default_factory=dict)
    # Decode may have pulled a parcel just before it expired, and may write it at any later time.
    has_expired_parcel: bool = False
    first_token: FirstToken | None = None
    first_token_arrived: bool = False
    error: RequestError = DECODE_ABORTED

    def closed_message(self) -> Closed:
        return Closed(
            ticket=self.opening.ticket,
            safe=not self.parcels and not self.has_expired_parcel,
            reason=self.error.message,
            status=self.error.status,
            code=self.error.code,
        )


class Sender:
    """Every parcel that it exports is either reported as landed or withdrawn."""

    def __init__(
        self,
        limits: Limits,
        clock: Clock,
        commands: PendingCommands,
        link: Link[ToDecode],
        sources: tuple[Source, ...],
    ) -> None:
        self.limits = limits
        self.clock = clock
        self.commands = commands
        self.link = link
        self.sources = sources
        self.attempts: dict[int, OutgoingAttempt] = {}  # By their tickets.
        # A parcel that nobody pulls counts until it expires.
        self.budget = parcels.PageBudget(limits.transit_pages)
        self._pages_held = [0] * len(sources)  # In parcels, by each rank.
        # The answer to any further message about an attempt that has closed.
        self._tombstones = ExpiringTable[int, Closed](clock, limits.timing.tombstone)

    def open(
        self, peer: str, opening: Open, on_abort: Callable[[RequestError], None]
    ) -> OutgoingAttempt | None:
        """Returns None if the message is a repeat, or if its `Abort` overtook it."""
        ticket = opening.ticket
        if ticket in self.attempts or self._tombstones.get(ticket):
            self.receive(peer, Ack(ticket, landed=(), has_first=False))  # It counts as a heartbeat.
            return None
        now = self.clock.now()
        attempt = OutgoingAttempt(
            opening=opening,
            peer=peer,
            on_abort=on_abort,
            next_page=opening.first_page,
            last_heard=now,
            last_heartbeat=now,
        )
        self.attempts[ticket] = attempt
        self.link.send(peer, Alive(ticket))
        return attempt

    def receive(self, peer: str, message: Ack | Abort) -> None:
        attempt = self.attempts.get(message.ticket)
        if attempt is None:
            self._answer_from_tombstone(peer, message.ticket)
            return
        attempt.last_heard = self.clock.now()
        for parcel_id in message.landed:
            self._forget_parcel(attempt, parcel_id)
        if isinstance(message, Ack) and message.has_first:
            attempt.first_token_arrived = True
        if isinstance(message, Abort) or attempt.state is AttemptState.ABORTED:
            self.abort(attempt, DECODE_ABORTED)
        elif attempt.first_token_arrived and not attempt.parcels and self.offered_all(attempt):
            self._close(attempt)

    def abort(self, attempt: OutgoingAttempt, error: RequestError) -> None:
        """Stops offering. The first call that finds no parcel under way closes the attempt."""
        was_open = attempt.state is AttemptState.OPEN
        if was_open:
            attempt.state = transition(attempt.state, AttemptState.ABORTED)
            attempt.error = error
            attempt.on_abort(error)
        if not attempt.parcels:
            self._close(attempt)
        if was_open or not attempt.parcels:
            self.link.send(attempt.peer, attempt.closed_message())

    def offer(self, attempt: OutgoingAttempt, page_table: PageTable, finished_pages: int) -> None:
        """Exports the finished pages that decode still lacks, as far as the budget allows."""
        largest = attempt.opening.largest_parcel
        common_sizes = [size for size in self.limits.parcel_sizes if size <= largest]
        # Other attempts' parcels might never leave space for a large one, so it is not waited for.
        for sizes in (common_sizes, parcels.SIZES):
            for pages in parcels.cut(attempt.next_page, finished_pages, sizes):
                if not self.budget.take(attempt.opening.worker, len(pages)):
                    break
                attempt.next_page = pages.stop
                self._export(attempt, page_table, pages)

    def offered_all(self, attempt: OutgoingAttempt) -> bool:
        return attempt.next_page == self.limits.pages_for(len(attempt.opening.tokens))

    def send_first_token(self, attempt: OutgoingAttempt, first_token: FirstToken) -> None:
        attempt.first_token = first_token
        self.link.send(attempt.peer, first_token)

    def tick(self) -> None:
        now = self.clock.now()
        timing = self.limits.timing
        for attempt in list(self.attempts.values()):
            expired = [
                parcel_id
                for parcel_id, parcel in attempt.parcels.items()
                if parcel.expires is not None and now >= parcel.expires
            ]
            for parcel_id in expired:
                self._withdraw(attempt, parcel_id)
            is_silent = now - attempt.last_heard >= timing.silence
            if expired or (is_silent and attempt.state is AttemptState.OPEN):
                message = f"decode worker {attempt.peer} did not fetch the cache in time"
                self.abort(attempt, unavailable(message))
            elif now - attempt.last_heartbeat >= timing.heartbeat:
                self._send_state(attempt)

    def _export(self, attempt: OutgoingAttempt, page_table: PageTable, pages: range) -> None:
        slots = tuple(page_table.slots[pages.start : pages.stop])
        seconds = self.limits.timing.offer
        # So no rank holds more than its share of the budget and one parcel.
        rank = self._pages_held.index(min(self._pages_held))
        self._pages_held[rank] += len(pages)
        offer = Offer(
            ticket=attempt.opening.ticket,
            parcel=self.clock.random_id(),
            first_page=pages.start,
            num_pages=len(pages),
            source=self.sources[rank],
            lineage=page_table.lineage,
        )
        parcel = OutgoingParcel(offer, rank)
        attempt.parcels[offer.parcel] = parcel

        def exported(_: None) -> None:
            page_table.tree.unlock(slots)
            parcel.expires = self.clock.now() + seconds
            self.link.send(attempt.peer, offer)

        page_table.tree.lock(slots)
        self.commands.submit(Export(offer.parcel, slots, seconds, rank), exported)

    def _withdraw(self, attempt: OutgoingAttempt, parcel_id: int) -> None:
        """The hosts of a shared mesh must agree, so none frees a parcel by its own clock.

        Decode may have pulled the parcel without reporting it yet. The command then does nothing.
        """
        self._forget_parcel(attempt, parcel_id)
        attempt.has_expired_parcel = True
        self.commands.submit(Withdraw(parcel_id), lambda _: None)

    def _forget_parcel(self, attempt: OutgoingAttempt, parcel_id: int) -> None:
        parcel = attempt.parcels.pop(parcel_id, None)
        if parcel:
            self.budget.give_back(attempt.opening.worker, parcel.offer.num_pages)
            self._pages_held[parcel.rank] -= parcel.offer.num_pages

    def _send_state(self, attempt: OutgoingAttempt) -> None:
        """Repeats everything that decode has not acknowledged."""
        attempt.last_heartbeat = self.clock.now()
        for parcel in attempt.parcels.values():
            if parcel.expires is not None:
                self.link.send(attempt.peer, parcel.offer)
        if attempt.state is not AttemptState.OPEN:
            self.link.send(attempt.peer, attempt.closed_message())
        elif attempt.first_token and not attempt.first_token_arrived:
            self.link.send(attempt.peer, attempt.first_token)
        else:
            self.link.send(attempt.peer, Alive(attempt.opening.ticket))

    def _answer_from_tombstone(self, peer: str, ticket: int) -> None:
        """An unknown ticket gets a tombstone too, in case its `Open` is yet to arrive."""
        answer = self._tombstones.get(ticket)
        if answer is None:
            answer = Closed(ticket, safe=True, reason="the prefill worker has lost the request")
        self._tombstones.put(ticket, answer)
        self.link.send(peer, answer)

    def _close(self, attempt: OutgoingAttempt) -> None:
        attempt.state = transition(attempt.state, AttemptState.CLOSED)
        del self.attempts[attempt.opening.ticket]
        self._tombstones.put(attempt.opening.ticket, attempt.closed_message())
