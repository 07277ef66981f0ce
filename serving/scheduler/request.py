"""A request on the decode worker: what it asks for, where it stands, and what it is told."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from kvstore.lineage import Invalidation, Lineage
from kvstore.prefix_tree import PageTable
from serving.errors import RequestError
from serving.protocol.messages import EngineOutput, EngineRequest
from serving.scheduler.commands import DecodeStart, StepResult
from serving.scheduler.monitor import AcceptanceWindow, Rule
from serving.scheduler.receiver import IncomingAttempt


@dataclass
class Audit:
    rule: Rule
    attempt: IncomingAttempt
    tripped: StepResult | None  # The step that tripped the rule. It waits for the verdict.
    held: list[StepResult] = field(default_factory=list)  # So do the steps that were under way.
    required: bool = False  # Another copy of one of its pages was corrupt, so it may not go on without a verdict.


@dataclass(eq=False)
class Request:
    """
    state        has
    queued       no chain
    receiving    an attempt
    running      every token but its last in the cache
    audited      that too, and an audit. It takes no step
    """

    job: EngineRequest
    emit: Callable[[EngineOutput | RequestError], None]
    age: int  # Lower is older.
    salt: str
    tokens: list[int]
    end: int  # The most tokens that it may have.
    deadline: float  # For its cache to arrive.
    watch: AcceptanceWindow
    keys: list[bytes] = field(default_factory=list)
    page_table: PageTable | None = None
    past: Lineage = field(
        default_factory=Lineage
    )  # Of the pages that gave it tokens before it was preempted.
    invalidations: tuple[Invalidation, ...] = ()  # On the pages that its last attempt brought.
    attempt: IncomingAttempt | None = None
    audit: Audit | None = None
    rank: int = 0
    request_index: int = 0
    start: DecodeStart | None = None  # Until a step has taken it to the device.
    settled: int = 0  # How many of its pages the executor knows, and will not change.
    stepping: int = 0  # Its steps that have not ended.
    preempted: bool = False
    cached_tokens: int = sys.maxsize  # The fewest that any attempt found before its first token.
    ended: bool = False

    @property
    def is_running(self) -> bool:
        """Audited requests count."""
        return self.page_table is not None and self.attempt is None

    def runs_on(self, slot: int) -> bool:
        return self.is_running and self.page_table is not None and slot in self.page_table.pages

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.job.prompt)
