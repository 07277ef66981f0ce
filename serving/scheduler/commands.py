"""What a scheduler tells its executor. Commands are plain data, and one thread starts them in the order given."""

from dataclasses import dataclass
from typing import NamedTuple

from kvstore.host_tier import Copy


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    top_logprobs: int = 0


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    state: bytes = b""  # Of prefill's: the final state that it was sampled from, where drafting starts.


@dataclass(frozen=True)
class Chunk:
    """A run of one request's tokens, from position `start`."""

    tokens: tuple[int, ...]
    start: int
    pages: tuple[int, ...]  # The request's, as far as this chunk reaches.
    sampling: Sampling
    next_token: int | None = None  # None if it is to be sampled.
    scores_prompt: bool = False


@dataclass(frozen=True)
class PrefillStep:
    """Gives a list of tokens for each chunk: the prompt's next ones if it `scores_prompt`, then any sampled one."""

    chunks: tuple[Chunk, ...]
    load: Copy  # From the host tier, layer by layer, each before it is read.


@dataclass(frozen=True)
class Start:
    """Where a request stands when it takes its seat. From then on only the device knows, until a step has ended."""

    token: int
    position: int
    state: bytes


@dataclass(frozen=True)
class Row:
    """A request in a step. Whole page tables would make every step's command as long as the context."""

    seat: int
    end: int  # The most tokens that it may have.
    sampling: Sampling
    pages: tuple[int, ...]  # The request's, from `first_page` on. Its seat has those before.
    first_page: int = 0
    start: Start | None = None


@dataclass(frozen=True)
class Verified:
    """What a step gave a request: the accepted drafts and one token more. Nothing, if it had reached its end."""

    tokens: tuple[Token, ...]
    drafts: tuple[Token, ...] = ()  # All that were proposed, with the MTP layer's log-probabilities.


@dataclass(frozen=True)
class DecodeStep:
    """Gives a list of `Verified` for each rank. Steps end in order."""

    ranks: tuple[tuple[Row, ...], ...]


@dataclass(frozen=True)
class WriteBack:
    copy: Copy


@dataclass(frozen=True)
class Export:
    """Makes a copy of pages available to a peer, under the id `parcel`, for `seconds`."""

    parcel: int
    pages: tuple[int, ...]
    seconds: float


@dataclass(frozen=True)
class Source:
    """One prefill host's transfer address, and the layers of a parcel that it has, as places in `PageLayout.layers`."""

    address: str
    layers: tuple[int, ...]


@dataclass(frozen=True)
class Pull:
    """Fetches a parcel into `rank`'s staging, and gives whether it came. With a frozen peer it may never end."""

    parcel: int
    pages: int
    sources: tuple[Source, ...]
    rank: int
    seconds: float


@dataclass(frozen=True)
class Commit:
    """Writes a staged parcel into `pages`. With no pages, drops it."""

    parcel: int
    rank: int
    pages: tuple[int, ...]


@dataclass(frozen=True)
class Compare:
    """Gives the `Errors` of `pages`, taking a staged parcel as right. Drops the parcel."""

    parcel: int
    rank: int
    pages: tuple[int, ...]


class Errors(NamedTuple):
    """For each row, the largest relative error in any layer."""

    model: list[float]
    drafts: list[float]  # In the MTP layer, which cannot change the output.


type Command = PrefillStep | DecodeStep | WriteBack | Export | Pull | Commit | Compare
