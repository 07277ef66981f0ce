"""Which pages to bar, once a request's cache has been found wrong."""

from kvstore.lineage import Invalidation, Lineage
from kvstore.prefix_tree import PageTable


def bars_on_everything(lineage: Lineage) -> list[Invalidation]:
    """For logits that are not finite. Any page that was read may be the cause, and would fail every retry."""
    return bars_from(lineage, 0)


def bars_from(lineage: Lineage, page: int) -> list[Invalidation]:
    """Drops whatever a request read from that page on."""
    later = {computation: span for computation, span in lineage.spans.items() if span.stop > page}
    return [
        Invalidation(computation, max(page, span.start), corrupt=False)
        for computation, span in later.items()
    ]


def bars_for_corruption(page_table: PageTable, page: int) -> list[Invalidation]:
    """For the first of the chain's pages in which an audit found the model's rows wrong.

    Prefill may have computed that page from copies of its own of the earlier ones. The audit saw only decode's, so
    the fault may lie in prefill's, and they are dropped too.
    """
    lineage = (
        page_table.tree.lineage(page_table.pages[page])
        if page < page_table.shared
        else page_table.lineage
    )
    invalidations = []
    for computation, span in lineage.spans.items():
        if page_table.wrote(computation, page):
            invalidations.append(Invalidation(computation, page, corrupt=True))
        earlier = range(span.start, min(span.stop, page))
        unseen = next((each for each in earlier if not page_table.wrote(computation, each)), None)
        if unseen is not None:
            invalidations.append(Invalidation(computation, unseen, corrupt=False))
    return invalidations
