"""The outcome of one check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

type Verdict = Literal["passed", "failed", "not judged"]


@dataclass(frozen=True)
class Outcome:
    holds: bool | None  # None if the check could not tell.
    detail: str
    seconds: float | None = None
    roofline_seconds: float | None = None


@dataclass(frozen=True)
class CheckResult:
    name: str
    verdict: Verdict
    detail: str
    seconds: float | None
    roofline_seconds: float | None

    def __str__(self) -> str:
        times = f"; {self.seconds * 1e3:.3f} ms" if self.seconds else ""
        times += f", roofline {self.roofline_seconds * 1e3:.3f} ms" if self.roofline_seconds else ""
        return f"{self.verdict:11}{self.name}: {self.detail}{times}"


def attempt(name: str, check: Callable[[], Outcome]) -> CheckResult:
    """A check that raises has failed. The others still run, because time on a slice is scarce."""
    try:
        outcome = check()
    except Exception as error:
        outcome = Outcome(False, f"{type(error).__name__}: {str(error)[:2000]}")
    verdict: Verdict = (
        "not judged" if outcome.holds is None else "passed" if outcome.holds else "failed"
    )
    return CheckResult(name, verdict, outcome.detail, outcome.seconds, outcome.roofline_seconds)
