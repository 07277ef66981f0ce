"""The hand-off protocol: its messages, states and deadlines. docs/cache.md has the diagram.

Any message may be lost, late or repeated. So each side repeats where it stands at every heartbeat, and a message that
was seen before changes nothing. Messages name an attempt by its random ticket, and never name a slot.
"""

import enum
from dataclasses import dataclass, field

from kvstore.lineage import Invalidation, Lineage
from serving.protocol.sampling import Sampling, Token
from serving.protocol.scores import ScoreBlock
from serving.scheduler.commands import Source

VERSION = 4


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    heartbeat: float = 1
    silence: float = 10  # A peer that says nothing of an attempt for this long is given up.
    lease: float = 10  # The longest quarantine.
    offer: float = 20  # How long a parcel waits to be pulled.
    tombstone: float = 120  # How long prefill remembers an attempt that has ended.
    hung_pull: float = 120  # After this, a pull's staging is taken to be lost for good.
    command: float = 600  # Any other command that takes this long has hung.


class State(enum.Enum):
    OPEN = enum.auto()  # Pages are being computed and moved.
    ABORTED = (
        enum.auto()
    )  # Nothing more is offered, and what was offered is still pulled. On decode: the quarantine.
    CLOSED = enum.auto()  # The ticket means nothing any more.


TRANSITIONS = {
    State.OPEN: {State.ABORTED, State.CLOSED},
    State.ABORTED: {State.CLOSED},
    State.CLOSED: set(),
}


def move(state: State, to: State) -> State:
    if to not in TRANSITIONS[state]:
        raise RuntimeError(f"an attempt cannot go from {state.name} to {to.name}")
    return to


@dataclass(frozen=True)
class Open:
    """Decode has reserved its slots. It lacks the pages from `first_page` on."""

    ticket: int
    worker: str  # Decode's process: a restarted one is another.
    fingerprint: str
    room: (
        int | None
    )  # The /generate call that waits on prefill. None after a preemption, and in an audit.
    tokens: tuple[int, ...]
    salt: str
    sampling: Sampling
    scores_prompt: bool
    first_page: int
    seconds: float  # How much longer decode will wait.
    audit: bool = False  # Every page is to be computed afresh, and none cached.
    cached: Lineage = field(default_factory=Lineage)  # Of the pages that decode has.
    invalidations: tuple[
        Invalidation, ...
    ] = ()  # On the pages of this request's last attempt, so that they are not offered again.


@dataclass(frozen=True)
class Purge:
    """Repeated until prefill answers, or for as long as it keeps a tombstone."""

    ticket: int  # Its own.
    invalidations: tuple[Invalidation, ...]


@dataclass(frozen=True)
class Ack:
    """Decode's heartbeat."""

    ticket: int
    landed: tuple[int, ...]  # The parcels whose write has ended.
    has_first: bool


@dataclass(frozen=True)
class Abort:
    ticket: int
    landed: tuple[int, ...]


@dataclass(frozen=True)
class Alive:
    """Prefill's heartbeat."""

    ticket: int


@dataclass(frozen=True)
class Offer:
    ticket: int
    parcel: int
    first_page: int
    pages: int
    sources: tuple[Source, ...]
    lineage: Lineage


@dataclass(frozen=True)
class FirstToken:
    """The token after the attempt's, and the scores of the prompt from its second token on, if they were asked for."""

    ticket: int
    token: Token
    prompt: tuple[ScoreBlock, ...]
    cached_tokens: int
    invalidations: tuple[
        Invalidation, ...
    ] = ()  # On either side's pages of this attempt, and the latest that any audit found.


@dataclass(frozen=True)
class Closed:
    """Prefill's abort, and its answer to decode's. It is `safe` to release if no write began, or all have ended."""

    ticket: int
    safe: bool
    reason: str
    status: int = 503
    code: str | None = None


@dataclass(frozen=True)
class Purged:
    ticket: int


type ToPrefill = Open | Ack | Abort | Purge
type ToDecode = Alive | Offer | FirstToken | Closed | Purged
