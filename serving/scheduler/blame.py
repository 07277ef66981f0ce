"""Which pages to bar, once a request's cache has been found wrong."""

from kvstore.lineage import Bar, Lineage
from kvstore.prefix_tree import Chain


def bars_on_everything(lineage: Lineage) -> list[Bar]:
    """For logits that are not finite. Any page that was read may be the cause, and would fail every retry."""
    return bars_from(lineage, 0)


def bars_from(lineage: Lineage, page: int) -> list[Bar]:
    """Drops whatever a request read from that page on."""
    later = {computation: span for computation, span in lineage.spans.items() if span.stop > page}
    return [Bar(computation, max(page, span.start), corrupt=False) for computation, span in later.items()]


def bars_for_corruption(chain: Chain, page: int) -> list[Bar]:
    """For the first of the chain's pages in which an audit found the model's rows wrong.

    Prefill may have computed that page from copies of its own of the earlier ones. The audit saw only decode's, so
    the fault may lie in prefill's, and they are dropped too.
    """
    lineage = chain.tree.lineage(chain.pages[page]) if page < chain.shared else chain.lineage
    bars = []
    for computation, span in lineage.spans.items():
        if chain.wrote(computation, page):
            bars.append(Bar(computation, page, corrupt=True))
        earlier = range(span.start, min(span.stop, page))
        unseen = next((each for each in earlier if not chain.wrote(computation, each)), None)
        if unseen is not None:
            bars.append(Bar(computation, unseen, corrupt=False))
    return bars
