"""Which pages to invalidate, once a request's cache has been found wrong."""

from kvstore.lineage import Invalidation, Lineage
from kvstore.prefix_tree import PageTable


def invalidations_of_all_pages(lineage: Lineage) -> list[Invalidation]:
    """For logits that are not finite.

    Any page that the request read may be the cause, and if it stayed cached every retry would fail.
    """
    return invalidations_from_page(lineage, 0)


def invalidations_from_page(lineage: Lineage, page: int) -> list[Invalidation]:
    """They drop whatever a request read from `page` on, and fail no other request."""
    return [
        Invalidation(computation, max(page, span.start), corrupt=False)
        for computation, span in lineage.spans.items()
        if span.stop > page
    ]


def invalidations_for_corruption(page_table: PageTable, bad_page: int) -> list[Invalidation]:
    """`bad_page` is the request's first page in which an audit found the model's rows wrong.

    Prefill may have computed that page from its own copies of the earlier pages. The audit saw only
    decode's copies, so the fault may lie in prefill's, and those are dropped too.
    """
    if bad_page < page_table.shared:
        lineage = page_table.tree.lineage(page_table.slots[bad_page])
    else:
        lineage = page_table.lineage
    invalidations = []
    for computation, span in lineage.spans.items():
        if page_table.wrote(computation, bad_page):
            invalidations.append(Invalidation(computation, bad_page, corrupt=True))
        for page in range(span.start, min(span.stop, bad_page)):
            was_audited = page_table.wrote(computation, page)
            if not was_audited:
                invalidations.append(Invalidation(computation, page, corrupt=False))
                break
    return invalidations
