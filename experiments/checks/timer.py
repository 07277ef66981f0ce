"""Times a program on the device."""

import time
from collections.abc import Callable

import jax


def timed(call: Callable[[], object], min_seconds: float) -> float:
    """The seconds that an already compiled call takes, averaged over at least `min_seconds`."""
    count = 1
    while True:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        seconds = time.perf_counter() - start
        if seconds >= min_seconds:
            return seconds / count
        count *= 4
