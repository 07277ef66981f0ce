"""How long prefill will take, so that it can refuse what would only time out."""

import statistics
from collections import deque

from serving.scheduler.interfaces import Clock

MEMORY = 30
STEPS = 64
FEWEST_STEPS = 3  # Seconds without a full step after which they are forgotten, and how many.
MARGIN = 1.5


class Pace:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last = 0.0
        self._seconds_a_token: deque[float] = deque(maxlen=STEPS)

    def observe(self, tokens: int, began: float) -> None:
        """Call it as a full step ends. Smaller ones say little about a long prompt."""
        if began - self._last > MEMORY:
            self._seconds_a_token.clear()
        self._last = self._clock.now()
        self._seconds_a_token.append((self._last - began) / tokens)

    def is_too_slow(self, tokens: int, deadline: float, contended: bool) -> bool:
        """The median ignores a stall. A doubtful request is tried only if it would keep no other waiting."""
        now = self._clock.now()
        if len(self._seconds_a_token) < FEWEST_STEPS or now - self._last > MEMORY:
            return False
        return (
            now + tokens * statistics.median(self._seconds_a_token) * (MARGIN if contended else 1)
            > deadline
        )
