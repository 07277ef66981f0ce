"""A request on the decode worker: what it asks for, where it stands, and what it is told."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvstore.prefix_tree import Chain
from serving.errors import RequestError
from serving.scheduler.commands import Sampling, Start, Token, Verified
from serving.scheduler.monitor import Rule, Watch
from serving.scheduler.receiver import Attempt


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
    prompt: tuple[Token, ...] = ()
    accepted: int = 0  # How many of `tokens`, from the first, were drafts.
    rejected: int = 0


@dataclass(frozen=True)
class Audit:
    rule: Rule
    attempt: Attempt
    held: list[Verified]  # The step that tripped, and any that was under way. They wait for the verdict.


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
    attempt: Attempt | None = None
    audit: Audit | None = None
    rank: int = 0
    seat: int = 0
    start: Start | None = None  # Until a step has taken it to the device.
    settled: int = 0  # How many of its pages the executor knows, and will not change.
    stepping: int = 0  # Its steps that have not ended.
    preempted: bool = False
    cached_tokens: int | None = None
    ended: bool = False

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.job.prompt)
