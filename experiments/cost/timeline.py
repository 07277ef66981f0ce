"""When each of a block's operations runs, and so how much of it hides behind the others.

The TensorCore, the SparseCore and the links work beside each other wherever the program's
dependencies allow, which takes XLA to find a good order. A core finishes one operation before it
starts the next. On the links, a collective may give way to a more urgent one.
"""

from collections.abc import Mapping, Sequence

from experiments.cost.fusion import CORE, LINK, SPARSE_CORE, Operation

UNITS = (CORE, SPARSE_CORE, LINK)  # Where two work at once, the time is charged to the first.

type Interval = tuple[float, float]


def exposed_seconds(seconds: Mapping[Operation, float]) -> dict[Operation, float]:
    """The part of each operation's `seconds` that lengthens the block. They add up to its time."""
    if all(operation.units == [CORE] for operation in seconds):
        return dict(seconds)
    intervals = _schedule(seconds)
    exposed = {}
    covered: list[Interval] = []
    for unit in UNITS:
        busy = []
        for operation, own in intervals.items():
            if operation.units[0] == unit:
                exposed[operation] = seconds[operation] - _overlap(own, covered)
                busy += own
        covered = _merged(covered + busy)
    return exposed


def _schedule(seconds: Mapping[Operation, float]) -> dict[Operation, list[Interval]]:
    """Operations with the most still to follow them go first. The others fill the gaps."""
    to_follow = dict(seconds)
    for operation in reversed(list(seconds)):
        for earlier in operation.waits_for:
            to_follow[earlier] = max(to_follow[earlier], seconds[earlier] + to_follow[operation])

    busy: dict[str, list[Interval]] = {unit: [] for unit in UNITS}
    intervals: dict[Operation, list[Interval]] = {}
    for operation in sorted(seconds, key=lambda operation: -to_follow[operation]):
        ready = max((intervals[earlier][-1][1] for earlier in operation.waits_for), default=0)
        taken = _merged([interval for unit in operation.units for interval in busy[unit]])
        may_pause = operation.units == [LINK]
        intervals[operation] = _first_free(taken, ready, seconds[operation], may_pause)
        for unit in operation.units:
            busy[unit] = _merged(busy[unit] + intervals[operation])
    return intervals


def _first_free(
    busy: Sequence[Interval], now: float, seconds: float, may_pause: bool
) -> list[Interval]:
    """The first `seconds` from `now` on that are not `busy`: in one piece, unless `may_pause`."""
    pieces = []
    for start, end in busy:
        if start >= now + seconds:
            break
        if may_pause and start > now:
            pieces.append((now, start))
            seconds -= start - now
        now = max(now, end)
    return [*pieces, (now, now + seconds)]


def _merged(intervals: Sequence[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged


def _overlap(first: Sequence[Interval], second: Sequence[Interval]) -> float:
    return sum(
        max(min(end, other_end) - max(start, other_start), 0)
        for start, end in first
        for other_start, other_end in second
    )
