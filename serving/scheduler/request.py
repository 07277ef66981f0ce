"""A request on the decode worker, and its state machine. docs/cache.md has the diagram."""

import enum
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from kvstore.lineage import Invalidation, Lineage
from kvstore.prefix_tree import PageTable
from serving.errors import RequestError
from serving.protocol.messages import EngineOutput, EngineRequest, FinishReason
from serving.scheduler.commands import DecodeStart, StepResult
from serving.scheduler.monitor import AcceptanceWindow, Rule
from serving.scheduler.receiver import IncomingAttempt

type Emit = Callable[[EngineOutput | RequestError], None]


class RequestStatus(enum.Enum):
    QUEUED = enum.auto()  # It waits for space, and has no pages.
    RECEIVING = enum.auto()  # It has pages, and an attempt is filling them from prefill.
    RUNNING = enum.auto()  # Every token but its last is in the cache, and it takes steps.
    AUDITING = enum.auto()  # It is paused while its pages are compared with fresh ones.
    ENDED = enum.auto()  # It finished, failed or was cancelled, and has no pages.


TRANSITIONS: dict[RequestStatus, set[RequestStatus]] = {
    RequestStatus.QUEUED: {
        RequestStatus.RECEIVING,  # It is admitted.
        RequestStatus.ENDED,
    },
    RequestStatus.RECEIVING: {
        RequestStatus.RUNNING,  # Its pages and its first token have arrived.
        RequestStatus.QUEUED,  # It is preempted, or the pages that arrived are invalidated.
        RequestStatus.ENDED,
    },
    RequestStatus.RUNNING: {
        RequestStatus.AUDITING,  # It trips the monitor, or a copy of one of its pages is corrupt.
        RequestStatus.QUEUED,  # It is preempted.
        RequestStatus.ENDED,
    },
    RequestStatus.AUDITING: {
        RequestStatus.RUNNING,  # Its pages are healthy, or an audit that was not required failed.
        RequestStatus.QUEUED,  # Only its MTP rows are wrong, so it fetches its pages again.
        RequestStatus.ENDED,
    },
    RequestStatus.ENDED: set(),
}


@dataclass
class Audit:
    rule: Rule
    attempt: IncomingAttempt  # It brings the fresh pages.
    # The client hears of no step until the verdict: neither the one that tripped the rule, nor
    # those that were in flight then.
    tripping_step: StepResult | None
    held_steps: list[StepResult] = field(default_factory=list)
    # Another copy of one of the request's pages was corrupt, so it may not go on without a verdict.
    required: bool = False


@dataclass(eq=False)
class Request:
    engine_request: EngineRequest
    emit: Emit
    arrival: int  # Its number in the order of arrival.
    salt: str
    tokens: list[int]  # The prompt, and the output so far.
    max_length: int  # The most tokens that it may have, with its prompt.
    deadline: float  # For the wait that it is in. A RUNNING request waits for nothing.
    window: AcceptanceWindow
    status: RequestStatus = RequestStatus.QUEUED  # Only `move_to` changes it.
    keys: list[bytes] = field(default_factory=list)  # Of its full pages.

    # What it keeps from one admission to the next.
    preempted: bool = False
    past_lineage: Lineage = field(default_factory=Lineage)  # Of the pages that it ran on before.
    invalidations: tuple[Invalidation, ...] = ()  # On the pages that its last attempt brought.
    cached_tokens: int = sys.maxsize  # The fewest that any attempt found before its first token.

    # What it has from its admission until it is QUEUED again or ENDED.
    rank: int = 0
    request_index: int = 0
    page_table: PageTable | None = None
    attempt: IncomingAttempt | None = None  # While RECEIVING.
    audit: Audit | None = None  # While AUDITING.
    start: DecodeStart | None = None  # Until a step has taken it to the device.
    pages_sent: int = 0  # How many of its pages the executor knows, and will not change.
    steps_in_flight: int = 0

    def move_to(self, status: RequestStatus) -> None:
        if status not in TRANSITIONS[self.status]:
            raise RuntimeError(f"a request cannot go from {self.status.name} to {status.name}")
        self.status = status

    @property
    def has_cache(self) -> bool:
        """Whether its pages have arrived, so that its output depends on them."""
        return self.status in (RequestStatus.RUNNING, RequestStatus.AUDITING)

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.engine_request.prompt)

    def finish_reason(self, hit_stop_token: bool) -> FinishReason | None:
        if hit_stop_token:
            return "stop"
        if len(self.tokens) >= self.max_length:
            return "length"
        return None
