"""The real clocks that an engine gives its schedulers."""

import secrets
import time

LONGEST_GAP = 2  # Seconds. An engine that is running reads its clock many times a second.


class SystemClock:
    def now(self) -> float:
        return time.monotonic()

    def random_id(self) -> int:
        return secrets.randbits(63)


class RunningClock(SystemClock):
    """It stands still while the process does, as under Ctrl-Z or in a debugger.

    Two roles in one process stop together, so neither may take the other's silence for a failure.
    """

    def __init__(self) -> None:
        self._last_reading = time.monotonic()
        self._now = 0.0

    def now(self) -> float:
        reading = time.monotonic()
        self._now += min(reading - self._last_reading, LONGEST_GAP)
        self._last_reading = reading
        return self._now
