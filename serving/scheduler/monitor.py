"""Watches draft acceptance for signs of a wrong cache, and judges what an audit measured.

Garbled text has a very short accept length, and loops have a very high accept rate. Healthy text
can have either, so a request that trips a rule is only suspect. `audits.py` settles it.
"""

import functools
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
from sharding.arithmetic import ceil_div

log = logging.getLogger(__name__)

type Rule = Literal["short", "loop"]
type Verdict = Literal["healthy", "damaged", "corrupt", "corrupt_drafts", "failed", "skipped"]

# A token is a repeat if the phrase that it ends was also output at most this many tokens before.
PHRASE_LENGTH = 8
PHRASE_REACH = 512
# The fewest rows in a median. Rounding can send a single token to other experts or keys.
MIN_ROWS = 16
GAUGE_STEPS = 1024  # The gauges of acceptance cover this many of the latest steps.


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
    """Sums over some steps."""

    steps: int = 0
    accepted: int = 0  # Drafts.
    proposed: int = 0  # Drafts.
    repeated: int = 0  # Tokens.

    @classmethod
    def of(cls, step: StepResult, repeated: int = 0) -> "Tally":
        accepted = len(step.tokens) - 1
        return cls(steps=1, accepted=accepted, proposed=len(step.drafts), repeated=repeated)

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*(total + count for total, count in zip(self, other, strict=True)))

    def minus(self, other: "Tally") -> "Tally":
        return Tally(*(total - count for total, count in zip(self, other, strict=True)))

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
    """One request's latest steps: the fewest that together gave `rules.window` tokens."""

    def __init__(self, rules: MonitorRules) -> None:
        self._rules = rules
        self._steps = deque[Tally]()
        self.total = Tally()  # Of those steps.
        self._phrase = deque[int](maxlen=PHRASE_LENGTH)
        self._phrase_last_seen: dict[int, int] = {}  # Positions in the output, by a phrase's hash.
        self._num_tokens = 0
        self._quiet_until = rules.window  # No rule trips until the output is this long.
        self._quiet_tokens = rules.window

    def observe(self, step: StepResult) -> Rule | None:
        """Adds a step, and returns the rule that it trips, if any."""
        num_repeats = 0
        for token in step.tokens:
            is_repeat = self._add_token(token.id)
            if is_repeat:
                num_repeats += 1
        tally = Tally.of(step, num_repeats)
        self._steps.append(tally)
        self.total = self.total.plus(tally)
        while self.total.tokens - self._steps[0].tokens >= self._rules.window:
            self.total = self.total.minus(self._steps.popleft())
        return self._tripped_rule()

    def back_off(self) -> None:
        """Call it after a trip.

        Each quiet time is twice as long as the last, so long healthy text costs few audits.
        """
        self._quiet_tokens *= 2
        self._quiet_until = self._num_tokens + self._quiet_tokens

    def _tripped_rule(self) -> Rule | None:
        rules = self._rules
        total = self.total
        if self._num_tokens < self._quiet_until or not total.proposed:
            return None
        if total.accept_length < rules.min_accept_length:
            return "short"
        is_repetitive = total.repeated >= rules.min_repetition * total.tokens
        if is_repetitive and total.accept_rate > rules.max_accept_rate:
            return "loop"
        return None

    def _add_token(self, token: int) -> bool:
        """Returns whether the token is a repeat."""
        self._num_tokens += 1
        self._phrase.append(token)
        phrase = hash(tuple(self._phrase))
        last_seen = self._phrase_last_seen.get(phrase)
        self._phrase_last_seen[phrase] = self._num_tokens
        return last_seen is not None and self._num_tokens - last_seen <= PHRASE_REACH


def page_errors(row_errors: Sequence[float], page_size: int) -> dict[int, float]:
    """The median of the rows' errors, by page.

    Pages of fewer than `MIN_ROWS` rows are judged in groups, each under its first page. The rows
    that the last group lacks count as having no error.
    """
    pages_per_group = ceil_div(MIN_ROWS, page_size)
    rows_per_group = pages_per_group * page_size
    medians = {}
    for index, group in enumerate(itertools.batched(row_errors, rows_per_group)):
        padding = (0.0,) * (rows_per_group - len(group))
        medians[index * pages_per_group] = statistics.median_high(group + padding)
    return medians


class AuditResult(NamedTuple):
    model_page: int | None  # The first page whose rows are wrong in the model's own layers.
    draft_page: int | None  # The first whose rows are wrong in the MTP layer.
    largest_error: float

    @property
    def first_bad_page(self) -> int | None:
        bad_pages = [page for page in (self.model_page, self.draft_page) if page is not None]
        return min(bad_pages, default=None)

    @property
    def verdict(self) -> Verdict:
        if self.model_page is not None:
            return "corrupt"
        if self.draft_page is not None:
            return "corrupt_drafts"
        return "healthy"

    def __str__(self) -> str:
        text = f"the pages' largest error is {self.largest_error:.3f}"
        if self.first_bad_page is not None:
            text += f", the first bad one is page {self.first_bad_page}"
        return text


class Monitor:
    """What all of a worker's requests share: the budget for audits, and the metrics."""

    def __init__(self, rules: MonitorRules, page_size: int, clock: Clock) -> None:
        self.rules = rules
        self._page_size = page_size
        self._clock = clock
        self._audit_starts = deque[float](maxlen=rules.audits_per_minute)
        labels = itertools.product(get_args(Rule.__value__), get_args(Verdict.__value__))
        self._trips = dict.fromkeys(labels, 0)
        self._latest_steps = deque[Tally](maxlen=GAUGE_STEPS)
        self._total = Tally()

    def observe(self, step: StepResult) -> None:
        if step.drafts:
            tally = Tally.of(step)
            self._latest_steps.append(tally)
            self._total = self._total.plus(tally)

    def take_audit_from_budget(self) -> bool:
        """Returns False if the last minute has had all the audits that it may."""
        now = self._clock.now()
        in_last_minute = [began for began in self._audit_starts if now - began < 60]
        if len(in_last_minute) >= self.rules.audits_per_minute:
            return False
        self._audit_starts.append(now)
        return True

    def judge(self, errors: RowErrors) -> AuditResult:
        model_errors = page_errors(errors.model, self._page_size)
        draft_errors = page_errors(errors.drafts, self._page_size)
        return AuditResult(
            model_page=self._first_bad_page(model_errors, errors.model),
            draft_page=self._first_bad_page(draft_errors, errors.drafts),
            largest_error=max(*model_errors.values(), *draft_errors.values()),
        )

    def _first_bad_page(
        self, group_errors: dict[int, float], row_errors: Sequence[float]
    ) -> int | None:
        tolerance = self.rules.tolerance
        bad_groups = [page for page, error in group_errors.items() if error > tolerance]
        if not bad_groups:
            return None
        # A group may begin with good pages, and a request that read only those must not fail.
        first_page = bad_groups[0]
        pages = itertools.batched(row_errors[first_page * self._page_size :], self._page_size)
        return next(
            page
            for page, rows in enumerate(pages, first_page)
            if statistics.median_high(rows) > tolerance
        )

    def record(
        self, request_id: str, window: AcceptanceWindow, rule: Rule, verdict: Verdict, detail: str
    ) -> None:
        """Counts and logs a trip."""
        self._trips[rule, verdict] += 1
        log.log(
            logging.INFO if verdict == "healthy" else logging.WARNING,
            "[%s] tripped the %s rule (accept length %.2f, rate %.2f): %s, %s",
            request_id,
            rule,
            window.total.accept_length,
            window.total.accept_rate,
            verdict,
            detail,
        )

    def stats(self) -> Stats:
        latest = functools.reduce(Tally.plus, self._latest_steps, Tally())
        return {
            "spec_accept_length": latest.accept_length,
            "spec_accept_rate": latest.accept_rate,
            "spec_verify_calls_total": self._total.steps,
            "spec_accepted_drafts_total": self._total.accepted,
            "spec_proposed_drafts_total": self._total.proposed,
            "monitor_trips_total": dict(self._trips),
        }
