"""Estimates how long prefill will take, so that it can refuse what would only time out."""

import statistics
from collections import deque

from serving.scheduler.interfaces import Clock

FORGET_AFTER = 30  # Seconds without a full step, after which the samples are out of date.
MAX_SAMPLES = 64
MIN_SAMPLES = 3
MARGIN = 1.5  # On the estimate, while other requests wait.


class Pace:
    """A step is timed from its submission to its end.

    On a shared mesh that includes the decode steps that ran between its layers, as it should:
    they will delay the next prompt too.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last_end = 0.0
        self._seconds_per_token = deque[float](maxlen=MAX_SAMPLES)

    def observe(self, tokens: int, began: float) -> None:
        """Call it as a full step ends. Smaller steps say little about a long prompt."""
        if began - self._last_end > FORGET_AFTER:
            self._seconds_per_token.clear()
        self._last_end = self._clock.now()
        self._seconds_per_token.append((self._last_end - began) / tokens)

    def is_too_slow(self, tokens: int, deadline: float, contended: bool) -> bool:
        """Whether `tokens` would end too late. `contended` says that other requests wait."""
        now = self._clock.now()
        if len(self._seconds_per_token) < MIN_SAMPLES or now - self._last_end > FORGET_AFTER:
            return False
        seconds = tokens * statistics.median(self._seconds_per_token)  # It ignores a single stall.
        if contended:
            # A request that may just miss its deadline is tried only if it delays no other.
            seconds *= MARGIN
        return now + seconds > deadline
