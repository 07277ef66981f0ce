"""The result of one check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

type Verdict = Literal["passed", "failed", "not judged"]


@dataclass(frozen=True)
class Outcome:
    """What a check returns."""

    holds: bool | None  # None if the check could not tell.
    detail: str
    seconds: float | None = None
    roofline_seconds: float | None = None

    @property
    def verdict(self) -> Verdict:
        if self.holds is None:
            return "not judged"
        return "passed" if self.holds else "failed"


@dataclass(frozen=True)
class CheckResult:
    """An outcome as it is reported, under its check's name."""

    name: str
    verdict: Verdict
    detail: str
    seconds: float | None
    roofline_seconds: float | None

    def __str__(self) -> str:
        line = f"{self.verdict:11}{self.name}: {self.detail}"
        if self.seconds:
            line += f"; {self.seconds * 1e3:.3f} ms"
        if self.roofline_seconds:
            line += f", roofline {self.roofline_seconds * 1e3:.3f} ms"
        return line


def run_check(name: str, check: Callable[[], Outcome]) -> CheckResult:
    """A check that raises has failed. The others still run, because time on a slice is scarce."""
    try:
        outcome = check()
    except Exception as error:
        outcome = Outcome(False, f"{type(error).__name__}: {str(error)[:2000]}")
    return CheckResult(
        name, outcome.verdict, outcome.detail, outcome.seconds, outcome.roofline_seconds
    )
