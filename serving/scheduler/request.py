"""A request on the decode worker: what it asks for, where it stands, and what it is told."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from kvstore.lineage import Bar, Lineage
from kvstore.prefix_tree import Chain
from serving.errors import RequestError
from serving.scheduler.commands import Sampling, Start, Token, Verified
from serving.scheduler.monitor import Rule, Watch
from serving.scheduler.receiver import Attempt
from serving.scheduler.scores import ScoreBlock


@dataclass(frozen=True)
class Job:
    prompt: tuple[int, ...]
    max_tokens: int
    prefill: str
    room: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    salt: str = ""
    scores_prompt: bool = False
    id: str = ""  # For logs.


@dataclass(frozen=True)
class Output:
    tokens: tuple[Token, ...]
    finish: str | None  # "stop" or "length"
    cached_tokens: int
    prompt: tuple[ScoreBlock, ...] = ()
    accepted: int = 0  # How many of `tokens`, from the first, were drafts.
    rejected: int = 0


@dataclass
class Audit:
    rule: Rule
    attempt: Attempt
    tripped: Verified | None  # The step that tripped the rule. It waits for the verdict.
    held: list[Verified] = field(default_factory=list)  # So do the steps that were under way.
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

    job: Job
    emit: Callable[[Output | RequestError], None]
    age: int  # Lower is older.
    salt: str
    tokens: list[int]
    end: int  # The most tokens that it may have.
    deadline: float  # For its cache to arrive.
    watch: Watch
    keys: list[bytes] = field(default_factory=list)
    chain: Chain | None = None
    past: Lineage = field(default_factory=Lineage)  # Of the pages that gave it tokens before it was preempted.
    bars: tuple[Bar, ...] = ()  # On the pages that its last attempt brought.
    attempt: Attempt | None = None
    audit: Audit | None = None
    rank: int = 0
    seat: int = 0
    start: Start | None = None  # Until a step has taken it to the device.
    settled: int = 0  # How many of its pages the executor knows, and will not change.
    stepping: int = 0  # Its steps that have not ended.
    preempted: bool = False
    cached_tokens: int = sys.maxsize  # The fewest that any attempt found before its first token.
    ended: bool = False

    @property
    def is_running(self) -> bool:
        """Audited requests count."""
        return self.chain is not None and self.attempt is None

    def runs_on(self, slot: int) -> bool:
        return self.is_running and self.chain is not None and slot in self.chain.pages

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.job.prompt)
