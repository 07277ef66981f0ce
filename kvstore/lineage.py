"""Which computations a page's contents came from, so that a bad page can be told from good copies of the same tokens.

A *computation* is one run of the model over one request: an attempt on prefill, or a stay on decode. It has a random
id. A page depends on the computation that wrote it, and on those that wrote the pages before it:

    page            0   1   2   3   4   5
    computation A   #   #   #                 an earlier request's, found in the cache
    computation B               #   #   #     this request's, which read A's

A bar on A from page 1 reaches pages 1 to 5 here. It reaches no page of a request that computed these tokens itself.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

REMEMBERED = 65536  # Barred computations. Those barred earlier left this worker's cache long ago.


class Span(NamedTuple):
    """Pages, numbered from the start of a request."""

    start: int
    stop: int


@dataclass(frozen=True)
class Invalidation:
    """A computation's pages from `page` on may not be used again, nor may any page that was computed from them."""

    computation: int
    page: int
    corrupt: bool  # An audit found a copy of `page` wrong. Otherwise the pages are dropped, and nobody fails.

    def covers(self, other: "Invalidation") -> bool:
        """Whether a bar on the same computation adds nothing to this one."""
        return self.page <= other.page and (self.corrupt or not other.corrupt)


@dataclass(frozen=True)
class Lineage:
    """For each computation, those of its pages that were read. It travels with pages through every tier."""

    spans: dict[int, Span] = field(default_factory=dict)

    @classmethod
    def of(cls, computation: int, start: int, stop: int) -> "Lineage":
        return cls({computation: Span(start, stop)})

    def merged(self, other: "Lineage") -> "Lineage":
        if other.spans.items() <= self.spans.items():
            return self
        spans = dict(self.spans)
        for computation, theirs in other.spans.items():
            ours = spans.get(computation, theirs)
            spans[computation] = Span(min(ours.start, theirs.start), max(ours.stop, theirs.stop))
        return Lineage(spans)

    def prefix(self, pages: int) -> "Lineage":
        """Of the first `pages` pages, which cannot depend on later ones."""
        earlier = {
            computation: span for computation, span in self.spans.items() if span.start < pages
        }
        return Lineage(
            {
                computation: Span(span.start, min(span.stop, pages))
                for computation, span in earlier.items()
            }
        )

    def wrote(self, computation: int, page: int) -> bool:
        span = self.spans.get(computation)
        return span is not None and span.start <= page < span.stop

    def first_page_under(self, invalidation: Invalidation) -> int | None:
        """The first page that the bar reaches, if it reaches any."""
        span = self.spans.get(invalidation.computation)
        if span is None or span.stop <= invalidation.page:
            return None
        return max(span.start, invalidation.page)

    def is_under(self, invalidation: Invalidation) -> bool:
        return self.first_page_under(invalidation) is not None


class Invalidations:
    """The bars that one worker has heard of. A flush does not forget them."""

    def __init__(self) -> None:
        self._by_computation = OrderedDict[int, list[Invalidation]]()

    def add(self, invalidation: Invalidation) -> bool:
        """Whether it is news."""
        known = self._by_computation.setdefault(invalidation.computation, [])
        if any(earlier.covers(invalidation) for earlier in known):
            return False
        known.append(invalidation)
        if len(self._by_computation) > REMEMBERED:
            self._by_computation.popitem(last=False)
        return True

    def on(self, lineage: Lineage) -> tuple[Invalidation, ...]:
        """Those that reach any of its pages."""
        known = (
            invalidation
            for computation in lineage.spans
            for invalidation in self._by_computation.get(computation, ())
        )
        return tuple(invalidation for invalidation in known if lineage.is_under(invalidation))

    def first_invalid_page(self, lineage: Lineage) -> int | None:
        pages = (lineage.first_page_under(invalidation) for invalidation in self.on(lineage))
        return min((page for page in pages if page is not None), default=None)
