"""The limits that both schedulers have, and the form of their metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvstore import parcels
from serving.errors import invalid
from serving.scheduler.handoff import Timing
from sharding.arithmetic import ceil_div

# A metric's value, or its values by their labels.
type Stats = dict[str, float | dict[tuple[str, ...], int]]


@dataclass(frozen=True)
class Limits:
    fingerprint: str  # Two workers pair only if theirs are equal.
    page_size: int
    pages: int  # In the device pool; on decode, in each rank's.
    context_length: int
    vocab_size: int
    queue: int = 1024  # The most requests that may wait.
    transit_pages: int = 128  # The most pages in prefill's offers, and in decode's staging.
    parcel_sizes: tuple[int, ...] = parcels.SIZES  # Those that the executor has programs for.
    timing: Timing = field(default_factory=Timing)
    eos_tokens: frozenset[int] = frozenset()  # The checkpoint's.

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size)

    def check_vocabulary(self, tokens: Sequence[int], field: str | None = None) -> None:
        largest_id = max(tokens, default=0)
        if largest_id >= self.vocab_size:
            message = f"token id {largest_id} is outside the vocabulary of {self.vocab_size}"
            raise invalid(f"{field}: {message}" if field else message, field)
