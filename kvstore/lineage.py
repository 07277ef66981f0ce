"""Where a page's contents came from, which tells a bad page from good copies of the same tokens.

A *computation* is one run of the model over one request: an attempt on prefill, or the steps on
decode from an admission until the request leaves the batch. It has a random id. A page depends on
the computation that wrote it, and on those that wrote the pages before it:

    page            0   1   2   3   4   5
    computation A   #   #   #                 an earlier request's, found in the cache
    computation B               #   #   #     this request's, which read A's

An invalidation of A from page 1 reaches pages 1 to 5 here. It reaches no page of a request that
computed the same tokens itself.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

# How many invalidated computations a worker remembers. Older ones left its cache long ago.
MAX_REMEMBERED = 65536


class Span(NamedTuple):
    """Pages, numbered from the start of a request."""

    start: int
    stop: int


@dataclass(frozen=True)
class Invalidation:
    """A computation's pages from `page` on may not be used again, nor any computed from them."""

    computation: int
    page: int
    # Whether an audit found a copy of `page` wrong. If not, the pages go but no request fails.
    corrupt: bool

    def covers(self, other: "Invalidation") -> bool:
        """Whether `other`, which is on the same computation, adds nothing to this one."""
        return self.page <= other.page and (self.corrupt or not other.corrupt)


@dataclass(frozen=True)
class Lineage:
    """For each computation, which of its pages were read. It goes with pages to every tier."""

    spans: dict[int, Span] = field(default_factory=dict)

    @classmethod
    def of(cls, computation: int, start: int, stop: int) -> "Lineage":
        return cls({computation: Span(start, stop)})

    def merged(self, other: "Lineage") -> "Lineage":
        if other.spans.items() <= self.spans.items():
            return self
        spans = dict(self.spans)
        for computation, added in other.spans.items():
            known = spans.get(computation, added)
            spans[computation] = Span(min(known.start, added.start), max(known.stop, added.stop))
        return Lineage(spans)

    def prefix(self, num_pages: int) -> "Lineage":
        """The lineage of the first pages alone, which cannot depend on later ones."""
        spans = {
            computation: Span(span.start, min(span.stop, num_pages))
            for computation, span in self.spans.items()
            if span.start < num_pages
        }
        return Lineage(spans)

    def wrote(self, computation: int, page: int) -> bool:
        span = self.spans.get(computation)
        return span is not None and span.start <= page < span.stop

    def is_reached_by(self, invalidation: Invalidation) -> bool:
        span = self.spans.get(invalidation.computation)
        return span is not None and invalidation.page < span.stop


class Invalidations:
    """The invalidations that one worker has heard of. A flush does not forget them."""

    def __init__(self) -> None:
        self._by_computation = OrderedDict[int, list[Invalidation]]()

    def add_all(self, invalidations: Iterable[Invalidation]) -> list[Invalidation]:
        """Returns those that were new."""
        new_invalidations = []
        for invalidation in invalidations:
            known = self._by_computation.setdefault(invalidation.computation, [])
            if not any(earlier.covers(invalidation) for earlier in known):
                known.append(invalidation)
                new_invalidations.append(invalidation)
            if len(self._by_computation) > MAX_REMEMBERED:
                self._by_computation.popitem(last=False)
        return new_invalidations

    def reaching(self, lineage: Lineage) -> tuple[Invalidation, ...]:
        """Those that reach any of the lineage's pages."""
        reaching: list[Invalidation] = []
        for computation in lineage.spans:
            known = self._by_computation.get(computation, ())
            reaching += filter(lineage.is_reached_by, known)
        return tuple(reaching)

    def first_invalid_page(self, lineage: Lineage) -> int | None:
        first_pages = [
            max(invalidation.page, lineage.spans[invalidation.computation].start)
            for invalidation in self.reaching(lineage)
        ]
        return min(first_pages, default=None)
