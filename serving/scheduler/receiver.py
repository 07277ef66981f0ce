"""Decode's side of the hand-off.

It pulls each offered parcel into staging, and then commits it to the request's slots or, in an
audit, compares it with them. It keeps an aborted attempt's slots in quarantine.
"""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kvstore import parcels
from kvstore.labels import page_labels
from kvstore.lineage import Invalidation
from kvstore.prefix_tree import PageTable
from kvstore.slots import Handle
from serving.errors import ErrorCode, RequestError, no_cache
from serving.scheduler.base import Limits
from serving.scheduler.commands import Commit, Compare, Discard, Pull, RowErrors
from serving.scheduler.failures import ChecksumFailures
from serving.scheduler.handoff import (
    Abort,
    Ack,
    Alive,
    AttemptState,
    Closed,
    FirstToken,
    Offer,
    Open,
    Purge,
    Purged,
    ToDecode,
    ToPrefill,
    transition,
)
from serving.scheduler.interfaces import Clock, Link
from serving.scheduler.pending import PendingCommands

type OnAttemptEnd = Callable[[FirstToken | RequestError], None]


@dataclass(eq=False)
class IncomingAttempt:
    opening: Open
    peer: str
    rank: int
    # The attempt owns these pages until it succeeds. If it is aborted, it releases them itself.
    page_table: PageTable
    # A copy of the request's keys. After an abort the request may go on in other slots, and get a
    # key for a page that is only partly filled in these.
    keys: tuple[bytes, ...]
    on_end: OnAttemptEnd  # Not called if the scheduler itself aborts the attempt.

    state: AttemptState = AttemptState.OPEN
    last_heard: float = 0
    last_heartbeat: float = 0
    quarantine_ends: float = 0
    reserved_slots: frozenset[int] = frozenset()  # Those that its parcels are for.
    answered: bool = False  # Whether prefill has said anything about it.
    first_token: FirstToken | None = None
    unoffered_pages: dict[int, Handle] = field(default_factory=dict)
    missing_pages: set[int] = field(default_factory=set)  # Those that have not landed.
    offered_parcels: set[int] = field(default_factory=set)
    landed_parcels: list[int] = field(default_factory=list)
    writes_in_flight: int = 0
    errors: dict[int, RowErrors] = field(default_factory=dict)  # By each parcel's first page.
    has_damaged_parcel: bool = False  # In an audit. Other attempts' pages are checked in the pool.

    def row_errors(self, num_rows: int) -> RowErrors:
        """What an audit measured in the request's first `num_rows` rows."""
        model: list[float] = []
        drafts: list[float] = []
        for first_page in sorted(self.errors):
            model += self.errors[first_page].model
            drafts += self.errors[first_page].drafts
        return RowErrors(model[:num_rows], drafts[:num_rows])


@dataclass(frozen=True)
class Write:
    """A parcel on its way into slots.

    A slow pull can outlive its attempt, so the write names the generations of its slots.
    """

    attempt: IncomingAttempt
    offer: Offer
    handles: tuple[Handle, ...]

    @property
    def source(self) -> str:
        """The prefill worker that the parcel comes from. A restarted one counts as another."""
        return self.offer.source.worker


@dataclass
class UnansweredPurge:
    peer: str
    message: Purge
    repeat_at: float
    give_up_at: float


class Receiver:
    def __init__(
        self, limits: Limits, clock: Clock, commands: PendingCommands, link: Link[ToPrefill]
    ) -> None:
        self.limits = limits
        self.clock = clock
        self.commands = commands
        self.link = link
        self.attempts: dict[int, IncomingAttempt] = {}  # By their tickets.
        # A pull that hangs counts for as long as it hangs.
        self.staging = parcels.PageBudget(limits.transit_pages)
        self.stale_writes = 0
        self.tokens_received = 0
        self.checksum_failures = ChecksumFailures("device", "transfer")
        self._waiting_for_staging = deque[Write]()
        self._purges: dict[int, UnansweredPurge] = {}  # By their tickets.

    def open(self, attempt: IncomingAttempt) -> None:
        page_table = attempt.page_table
        for page in range(page_table.shared, len(page_table.slots)):
            attempt.missing_pages.add(page)
            attempt.unoffered_pages[page] = page_table.tree.slots.handle(page_table.slots[page])
        attempt.reserved_slots = frozenset(page_table.slots[page_table.shared :])
        attempt.last_heard = self.clock.now()
        self.attempts[attempt.opening.ticket] = attempt
        self._send_state(attempt)

    def abort(self, attempt: IncomingAttempt) -> None:
        """Puts the attempt's slots in quarantine, until prefill answers or the lease ends."""
        attempt.state = transition(attempt.state, AttemptState.ABORTED)
        attempt.quarantine_ends = self.clock.now() + self.limits.timing.lease
        self._send_state(attempt)

    def purge(self, peer: str, invalidations: tuple[Invalidation, ...]) -> None:
        """Tells a prefill worker to drop pages."""
        now = self.clock.now()
        timing = self.limits.timing
        message = Purge(self.clock.random_id(), invalidations)
        self._purges[message.ticket] = UnansweredPurge(
            peer, message, repeat_at=now + timing.heartbeat, give_up_at=now + timing.tombstone
        )
        self.link.send(peer, message)

    def in_quarantine(self, rank: int) -> bool:
        """Whether any of the rank's slots are."""
        return any(
            attempt.state is AttemptState.ABORTED and attempt.rank == rank
            for attempt in self.attempts.values()
        )

    def receive(self, peer: str, message: ToDecode) -> None:
        if isinstance(message, Purged):
            self._purges.pop(message.ticket, None)
            return
        attempt = self.attempts.get(message.ticket)
        if attempt is None:
            if isinstance(message, Alive):  # Prefill is working on an attempt that has closed here.
                self.link.send(peer, Abort(message.ticket, landed=()))
            return
        attempt.last_heard = self.clock.now()
        attempt.answered = True
        match message:
            case Offer() if message.parcel not in attempt.offered_parcels:
                self._accept_offer(attempt, message)
            case FirstToken() if attempt.state is AttemptState.OPEN:
                attempt.first_token = message
                self._report_progress(attempt)
            case Closed():
                self._fail(attempt, _error_from(message))
                if message.safe and attempt.state is AttemptState.ABORTED:
                    self.end_quarantine(attempt)

    def tick(self) -> None:
        now = self.clock.now()
        timing = self.limits.timing
        for attempt in list(self.attempts.values()):
            if attempt.state is AttemptState.ABORTED and now >= attempt.quarantine_ends:
                self.end_quarantine(attempt)
            elif attempt.state is AttemptState.OPEN and now - attempt.last_heard >= timing.silence:
                self._fail(attempt, no_cache(f"prefill worker {attempt.peer} does not answer"))
            elif now - attempt.last_heartbeat >= timing.heartbeat:
                self._send_state(attempt)
        for ticket, purge in list(self._purges.items()):
            if now >= purge.give_up_at:
                del self._purges[ticket]
            elif now >= purge.repeat_at:
                purge.repeat_at = now + timing.heartbeat
                self.link.send(purge.peer, purge.message)

    def start_pulls(self) -> None:
        """Pulls the offered parcels that staging has space for.

        They go in order, or small parcels could keep a large one waiting for ever. Only a source
        that has used up its own share is passed over.
        """
        sources_at_their_share = set()
        is_full = False
        for _ in range(len(self._waiting_for_staging)):
            write = self._waiting_for_staging.popleft()
            pages = write.offer.num_pages
            if write.attempt.state is AttemptState.CLOSED:
                continue
            if not self.staging.is_within_share(write.source, pages):
                sources_at_their_share.add(write.source)
            if not is_full and write.source not in sources_at_their_share:
                if self.staging.take(write.source, pages):
                    self._pull(write)
                    continue
                is_full = True
            self._waiting_for_staging.append(write)

    def largest_parcel(self) -> int:
        """The most pages to ask for in one parcel.

        Beside a large pull that is stuck, its source's share has space only for smaller parcels.
        """
        if self.commands.has_stuck_pull():
            return max(parcels.SIZES)
        return max(self.limits.parcel_sizes)

    def end_quarantine(self, attempt: IncomingAttempt) -> None:
        self._close(attempt)
        if not attempt.writes_in_flight:  # Otherwise the last write to end releases the pages.
            attempt.page_table.release()

    def may_write(self, write: Write) -> bool:
        """Commands run in order, so slots that are current now are current when the write runs."""
        return write.attempt.page_table.tree.slots.are_current(write.handles)

    def _accept_offer(self, attempt: IncomingAttempt, offer: Offer) -> None:
        attempt.offered_parcels.add(offer.parcel)
        is_well_formed = offer.num_pages in self.limits.parcel_sizes
        # A page is written only once, because it may have been shared since.
        if is_well_formed and all(page in attempt.unoffered_pages for page in offer.page_range):
            handles = tuple(attempt.unoffered_pages.pop(page) for page in offer.page_range)
            self._waiting_for_staging.append(Write(attempt, offer, handles))
        else:
            self._fail(attempt, no_cache("prefill offered pages that were not asked for"))

    def _pull(self, write: Write) -> None:
        pull = Pull(
            parcel=write.offer.parcel,
            num_pages=write.offer.num_pages,
            source=write.offer.source,
            rank=write.attempt.rank,
            seconds=self.limits.timing.offer,
        )
        self.commands.submit(pull, functools.partial(self._pulled, write))

    def _pulled(self, write: Write, arrived: bool) -> None:
        attempt = write.attempt
        if not arrived:
            message = f"the cache could not be fetched from prefill worker {attempt.peer}"
            self._fail(attempt, no_cache(message))
            self._discard(write)
        elif self.may_write(write):
            self._commit_or_compare(write)
        else:
            if not attempt.opening.audit:  # An audit would only have read the slots.
                self.stale_writes += 1
            self._discard(write)

    def _discard(self, write: Write) -> None:
        """Frees the parcel's staging."""
        self.commands.submit(Discard(write.offer.parcel), lambda _: self._free_staging(write))

    def _free_staging(self, write: Write) -> None:
        self.staging.give_back(write.source, write.offer.num_pages)

    def _commit_or_compare(self, write: Write) -> None:
        attempt = write.attempt
        attempt.writes_in_flight += 1
        slots = tuple(handle.slot for handle in write.handles)
        offer = write.offer
        if attempt.opening.audit:
            labels = page_labels(attempt.keys, attempt.opening.ticket, offer.page_range)
            compare = Compare(offer.parcel, attempt.rank, slots, labels, self._num_rows(write))
            self.commands.submit(compare, functools.partial(self._compared, write))
        else:
            commit = Commit(offer.parcel, attempt.rank, slots)
            self.commands.submit(commit, lambda _: self._written(write))

    def _num_rows(self, write: Write) -> int:
        page_size = self.limits.page_size
        pages = write.offer.page_range
        end_token = min(pages.stop * page_size, len(write.attempt.opening.tokens))
        return end_token - pages.start * page_size

    def _compared(self, write: Write, errors: RowErrors | None) -> None:
        if errors is None:
            self.checksum_failures.count("transfer")
            write.attempt.has_damaged_parcel = True
            self._fail(write.attempt, no_cache("the fresh pages failed their checksums"))
        else:
            write.attempt.errors[write.offer.first_page] = errors
        self._written(write)

    def _written(self, write: Write) -> None:
        attempt = write.attempt
        offer = write.offer
        page_table = attempt.page_table
        self._free_staging(write)
        attempt.writes_in_flight -= 1
        if attempt.state is AttemptState.CLOSED:
            if not attempt.writes_in_flight:
                page_table.release()
            return

        self.tokens_received += self._num_rows(write)
        attempt.landed_parcels.append(offer.parcel)
        attempt.missing_pages.difference_update(offer.page_range)
        page_table.add_lineage(offer.lineage)
        first_missing_page = min(attempt.missing_pages, default=len(page_table.slots))
        page_table.publish(attempt.keys, first_missing_page)
        self._report_progress(attempt)

    def _report_progress(self, attempt: IncomingAttempt) -> None:
        """Tells prefill what has arrived. If that is everything, the attempt has succeeded."""
        self._send_state(attempt)
        if attempt.state is AttemptState.OPEN and attempt.first_token and not attempt.missing_pages:
            self._close(attempt)
            attempt.on_end(attempt.first_token)

    def _fail(self, attempt: IncomingAttempt, error: RequestError) -> None:
        if attempt.state is AttemptState.OPEN:
            self.abort(attempt)
            attempt.on_end(error)

    def _close(self, attempt: IncomingAttempt) -> None:
        attempt.state = transition(attempt.state, AttemptState.CLOSED)
        del self.attempts[attempt.opening.ticket]

    def _send_state(self, attempt: IncomingAttempt) -> None:
        """Tells prefill where the attempt stands. Until prefill answers, that is its `Open`."""
        attempt.last_heartbeat = self.clock.now()
        ticket = attempt.opening.ticket
        landed = tuple(attempt.landed_parcels)
        if attempt.state is AttemptState.ABORTED:
            self.link.send(attempt.peer, Abort(ticket, landed))
        elif attempt.answered:
            has_first = attempt.first_token is not None
            self.link.send(attempt.peer, Ack(ticket, landed, has_first))
        else:
            self.link.send(attempt.peer, attempt.opening)


def _error_from(closed: Closed) -> RequestError:
    code = closed.code
    if not code and closed.status >= 500:
        code = ErrorCode.NO_CACHE
    return RequestError(closed.status, closed.reason, code)
