"""When each of a block's operations runs, and so how much of it hides behind the others.

The TensorCore, the SparseCore and the links work beside each other wherever the program's
dependencies allow. A core finishes one operation before it starts the next. On the links, a
collective gives way to a more urgent one.
"""

from collections.abc import Mapping, Sequence

from experiments.cost.fusion import CORE, LINK, SPARSE_CORE, Operation

type Seconds = Mapping[Operation, float]


def exposed_seconds(seconds: Seconds) -> dict[Operation, float]:
    """The part of each operation's `seconds` that lengthens the block. They add up to its time.

    XLA is taken to find the better of two orders: the program's, or the most urgent first.
    """
    if all(operation.units == [CORE] for operation in seconds):
        return dict(seconds)
    by_urgency = _by_urgency(seconds)
    runs = [_simulate(seconds, order, by_urgency) for order in (list(seconds), by_urgency)]
    return min(runs, key=lambda exposed: sum(exposed.values()))


def _by_urgency(seconds: Seconds) -> list[Operation]:
    """Those with the longest chain of operations still to follow them come first."""
    to_follow = dict(seconds)
    for operation in reversed(list(seconds)):
        for earlier in operation.waits_for:
            to_follow[earlier] = max(to_follow[earlier], seconds[earlier] + to_follow[operation])
    return sorted(seconds, key=lambda operation: -to_follow[operation])


def _simulate(
    seconds: Seconds, core_order: Sequence[Operation], link_order: Sequence[Operation]
) -> dict[Operation, float]:
    """Where several units work at once, the time is charged to the first of them."""
    remaining = dict(seconds)
    exposed = dict.fromkeys(seconds, 0.0)

    def first_ready(unit: str, order: Sequence[Operation]) -> Operation | None:
        for operation in order:
            is_waiting = operation in remaining and operation.units[0] == unit
            if is_waiting and remaining.keys().isdisjoint(operation.waits_for):
                return operation
        return None

    on_core = None
    on_sparse_core = None
    while remaining:
        if on_core not in remaining:
            on_core = first_ready(CORE, core_order)
        if on_sparse_core not in remaining:
            on_sparse_core = first_ready(SPARSE_CORE, core_order)
        core_holds_links = on_core is not None and LINK in on_core.units
        on_links = None if core_holds_links else first_ready(LINK, link_order)

        running = [operation for operation in (on_core, on_sparse_core, on_links) if operation]
        elapsed = min(remaining[operation] for operation in running)
        exposed[running[0]] += elapsed
        for operation in running:
            remaining[operation] -= elapsed
            if not remaining[operation]:
                del remaining[operation]
    return exposed
