"""Watches draft acceptance for signs of a wrong cache, and judges the audits that settle them.

Garbled text has a very short accept length, and loops have a very high accept rate. Healthy text can have either, so a
trip is only a suspicion: the request's rows are computed again with no cache, and compared with those that it has.
"""

import itertools
import logging
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from serving.scheduler.base import Stats
from serving.scheduler.commands import RowErrors, StepResult
from serving.scheduler.interfaces import Clock

log = logging.getLogger(__name__)

type Rule = Literal[
    "short", "loop", "bar"
]  # The last: another copy of one of its pages was found corrupt.
type Verdict = Literal["healthy", "corrupt", "corrupt_drafts", "failed", "skipped"]

PHRASE = 8
PHRASE_REACH = (
    512  # A token repeats if the phrase that it ends was also output at most this far back.
)
FEWEST_ROWS = 16  # In a median. Rounding can send a single token to other experts or keys.
GAUGE_STEPS = 1024


@dataclass(frozen=True)
class MonitorRules:
    """The flags `--monitor_*`."""

    window: int = 128
    min_accept_length: float = 1.4
    max_accept_rate: float = 0.96
    min_repetition: float = 0.5
    tolerance: float = 0.1
    audits_per_minute: int = 6


class Tally(NamedTuple):
    steps: int = 0
    accepted: int = 0
    proposed: int = 0
    repeated: int = 0

    @classmethod
    def of(cls, step: StepResult, repeated: int = 0) -> "Tally":
        return cls(1, len(step.tokens) - 1, len(step.drafts), repeated)

    def plus(self, other: "Tally", sign: int = 1) -> "Tally":
        return Tally(*(own + sign * theirs for own, theirs in zip(self, other, strict=True)))

    @property
    def tokens(self) -> int:
        return self.steps + self.accepted

    @property
    def accept_length(self) -> float:
        return self.tokens / max(self.steps, 1)

    @property
    def accept_rate(self) -> float:
        return self.accepted / max(self.proposed, 1)


class AcceptanceWindow:
    """One request's latest steps: the fewest that gave a window of tokens."""

    def __init__(self, rules: MonitorRules) -> None:
        self._rules = rules
        self._steps = deque[Tally]()
        self.latest = Tally()
        self._phrase = deque[int](maxlen=PHRASE)
        self._last_seen = dict[int, int]()
        self._tokens = 0
        self._quiet_until = rules.window
        self._interval = rules.window

    def observe(self, step: StepResult) -> Rule | None:
        """The rule that it trips, if any."""
        rules = self._rules
        repeated = sum(self._repeats(token.id) for token in step.tokens)
        self._steps.append(Tally.of(step, repeated))
        self.latest = self.latest.plus(self._steps[-1])
        while self.latest.tokens - self._steps[0].tokens >= rules.window:
            self.latest = self.latest.plus(self._steps.popleft(), -1)
        if self._tokens < self._quiet_until or not self.latest.proposed:
            return None
        if self.latest.accept_length < rules.min_accept_length:
            return "short"
        repeats = self.latest.repeated >= rules.min_repetition * self.latest.tokens
        return "loop" if repeats and self.latest.accept_rate > rules.max_accept_rate else None

    def rest(self) -> None:
        """After a trip. Each rest is twice as long as the last, so healthy text costs few audits however long it is."""
        self._interval *= 2
        self._quiet_until = self._tokens + self._interval

    def _repeats(self, token: int) -> bool:
        self._tokens += 1
        self._phrase.append(token)
        phrase = hash(tuple(self._phrase))
        earlier = self._last_seen.get(phrase)
        self._last_seen[phrase] = self._tokens
        return earlier is not None and self._tokens - earlier <= PHRASE_REACH


def page_errors(rows: Sequence[float], page_size: int) -> dict[int, float]:
    """The median of the rows' errors, by page. Small pages are taken together, and missing rows count as right."""
    span = -(-FEWEST_ROWS // page_size) * page_size
    spans = (part + (0.0,) * (span - len(part)) for part in itertools.batched(rows, span))
    return {i * span // page_size: statistics.median_high(part) for i, part in enumerate(spans)}


class Finding(NamedTuple):
    """What an audit found. Each page is the first that is bad, if any is."""

    model_page: int | None
    draft_page: int | None  # In the MTP layer's rows.
    largest_error: float

    @property
    def first_bad_page(self) -> int | None:
        return min(
            (page for page in (self.model_page, self.draft_page) if page is not None), default=None
        )

    @property
    def verdict(self) -> Verdict:
        if self.model_page is not None:
            return "corrupt"
        return "healthy" if self.draft_page is None else "corrupt_drafts"

    def __str__(self) -> str:
        where = (
            ""
            if self.first_bad_page is None
            else f", the first bad one is page {self.first_bad_page}"
        )
        return f"the pages' largest error is {self.largest_error:.3f}{where}"


class Monitor:
    """What all of a worker's requests share: the audits' budget, and the counts."""

    def __init__(self, rules: MonitorRules, page_size: int, clock: Clock) -> None:
        self.rules = rules
        self._page_size = page_size
        self._clock = clock
        self._audits = deque[float](maxlen=rules.audits_per_minute)  # When the latest ones began.
        self._trips = dict.fromkeys(
            itertools.product(get_args(Rule.__value__), get_args(Verdict.__value__)), 0
        )
        self._steps = deque[Tally](maxlen=GAUGE_STEPS)
        self._total = Tally()

    def observe(self, step: StepResult) -> None:
        if step.drafts:
            self._steps.append(Tally.of(step))
            self._total = self._total.plus(self._steps[-1])

    def may_audit(self) -> bool:
        now = self._clock.now()
        if sum(now - began < 60 for began in self._audits) >= self.rules.audits_per_minute:
            return False
        self._audits.append(now)
        return True

    def judge(self, errors: RowErrors) -> Finding:
        model, drafts = (page_errors(rows, self._page_size) for rows in errors)
        largest = max(*model.values(), *drafts.values())
        return Finding(
            self._first_bad(model, errors.model), self._first_bad(drafts, errors.drafts), largest
        )

    def _first_bad(self, by_page: dict[int, float], rows: Sequence[float]) -> int | None:
        tolerance = self.rules.tolerance
        page = next((page for page, error in by_page.items() if error > tolerance), None)
        if page is None:
            return None
        # Small pages were judged together, and readers of only the good ones among them must not fail.
        pages = itertools.batched(rows[page * self._page_size :], self._page_size)
        return next(
            number
            for number, own in enumerate(pages, page)
            if statistics.median_high(own) > tolerance
        )

    def record(
        self, request_id: str, watch: AcceptanceWindow, rule: Rule, verdict: Verdict, detail: str
    ) -> None:
        self._trips[rule, verdict] += 1
        figures = (
            f"accept length {watch.latest.accept_length:.2f}, rate {watch.latest.accept_rate:.2f}"
        )
        level = logging.INFO if verdict == "healthy" else logging.WARNING
        log.log(
            level,
            "[%s] tripped the %s rule (%s): %s, %s",
            request_id,
            rule,
            figures,
            verdict,
            detail,
        )

    def stats(self) -> Stats:
        latest = Tally(*map(sum, zip(*self._steps, strict=True)))
        return {
            "spec_accept_length": latest.accept_length,
            "spec_accept_rate": latest.accept_rate,
            "spec_verify_calls_total": self._total.steps,
            "spec_accepted_drafts_total": self._total.accepted,
            "spec_proposed_drafts_total": self._total.proposed,
            "monitor_trips_total": dict(self._trips),
        }
