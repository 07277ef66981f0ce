"""Bounds the work of building one grammar."""

import time

MAX_STEPS = 1_500_000  # A step is a few microseconds.
MAX_CPU_SECONDS = 10.0  # For what steps count badly, such as llguidance's own work.
_STEPS_PER_TURN = 100


class Unsupported(Exception):
    """Something that no grammar of ours can enforce. The message names its keyword."""


class Budget:
    """Waiting for a core costs nothing, so a busy machine accepts what an idle one does."""

    def __init__(self) -> None:
        self._spent = 0
        self._turn_end = _STEPS_PER_TURN
        self._start = time.thread_time()
        self.share = 1.0  # How much of the whole may be spent for now.

    def spend(self, steps: int = 1) -> None:
        self._spent += steps
        if self._spent <= self._turn_end:
            return
        seconds = time.thread_time() - self._start
        if self._spent > self.share * MAX_STEPS or seconds > self.share * MAX_CPU_SECONDS:
            # Steps are paid for in advance, and these will not be taken.
            self._spent = min(self._spent, int(self.share * MAX_STEPS))
            raise Unsupported(
                "it is too large or too complex to enforce; use fewer properties and patterns, "
                "or fewer combinations of allOf, anyOf and oneOf"
            )
        self._turn_end = self._spent + _STEPS_PER_TURN
        # Hands over the GIL. Otherwise the event loop waits 5 ms for it after each system call.
        time.sleep(0)
