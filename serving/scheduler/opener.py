"""Opens decode's attempts: what prefill is asked for, on a request's behalf."""

from dataclasses import replace

from kvstore.prefix_tree import PageTable
from serving.scheduler.base import Limits
from serving.scheduler.handoff import Open
from serving.scheduler.interfaces import Clock
from serving.scheduler.receiver import IncomingAttempt, OnAttemptEnd, Receiver
from serving.scheduler.request import Request
from serving.scheduler.steering import penalty_state


class Opener:
    def __init__(self, limits: Limits, clock: Clock, receiver: Receiver) -> None:
        self._limits = limits
        self._clock = clock
        self._receiver = receiver
        self._worker_id = f"{clock.random_id():x}"

    def open(
        self, request: Request, rank: int, page_table: PageTable, on_end: OnAttemptEnd, audit: bool
    ) -> IncomingAttempt:
        """Asks the request's prefill worker for the table's private pages."""
        engine_request = request.engine_request
        # A running request may not yet have a page for its last token, which no step has read.
        tokens = request.tokens[: len(page_table.slots) * self._limits.page_size]
        is_first_attempt = not (request.preempted or audit)
        opening = Open(
            ticket=self._clock.random_id(),
            worker=self._worker_id,
            fingerprint=self._limits.fingerprint,
            room=engine_request.room if is_first_attempt else None,
            tokens=tuple(tokens),
            salt=engine_request.salt,
            sampling=engine_request.sampling,
            scores_prompt=engine_request.scores_prompt and not request.has_output,
            first_page=page_table.shared,
            seconds=request.deadline - self._clock.now(),
            largest_parcel=self._receiver.largest_parcel(),
            audit=audit,
            cached=page_table.lineage,
            invalidations=request.invalidations,
        )
        if not audit:  # An audit throws prefill's token away.
            mask = request.constraint.first_mask if request.constraint else None
            penalties = penalty_state(request, self._limits)
            opening = replace(opening, penalties=penalties, mask=mask or b"")
        attempt = IncomingAttempt(
            opening=opening,
            peer=request.prefills[-1],
            rank=rank,
            page_table=page_table,
            keys=() if audit else tuple(request.keys),
            on_end=on_end,
        )
        self._receiver.open(attempt)
        return attempt
