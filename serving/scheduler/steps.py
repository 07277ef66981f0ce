"""A request's part in one decode step."""

from typing import NamedTuple

from serving.scheduler.commands import DecodeRow, StepResult
from serving.scheduler.request import Request, RequestCache


class ScheduledRequest(NamedTuple):
    """A request in a step. The step locks the pages that it names, so the request may leave."""

    request: Request
    cache: RequestCache
    locked: list[int]
    row: DecodeRow

    @property
    def has_left(self) -> bool:
        """The status cannot tell, because a preempted request may be running again by now."""
        return self.request.cache is not self.cache

    def end(self, result: StepResult) -> None:
        self.cache.page_table.tree.unlock(self.locked)
        self.cache.steps_in_flight -= 1
        self.cache.num_rows += len(result.tokens)


def schedule(request: Request) -> ScheduledRequest:
    """Makes the request's row in its next step, and notes what the executor then knows."""
    cache = request.cache
    assert cache
    page_table = cache.page_table
    # A lock on a shared page holds all the pages before it, so the last shared one is enough.
    locked = page_table.slots[max(page_table.shared - 1, 0) :]
    page_table.tree.lock(locked)
    row = DecodeRow(
        request_index=cache.request_index,
        max_length=request.max_length,
        sampling=request.engine_request.sampling,
        slots=tuple(page_table.slots[cache.pages_sent :]),
        first_page=cache.pages_sent,
        start=cache.start,
        ticket=cache.ticket,
        is_penalized=cache.is_penalized,
        constraint_id=request.constraint.id if request.constraint else None,
    )
    cache.start = None
    cache.pages_sent = len(page_table.slots)
    cache.steps_in_flight += 1
    return ScheduledRequest(request, cache, locked, row)
