"""A store's failures reach no client. They are counted and logged."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator

LOG_EVERY_SECONDS = 60
OPERATIONS = ("read", "write", "sweep", "journal")

logger = logging.getLogger(__name__)


class ErrorLog:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(OPERATIONS, 0)
        self._last_logged = dict.fromkeys(OPERATIONS, -math.inf)
        self._lock = threading.Lock()

    def add(self, operation: str, cause: object) -> None:
        now = time.monotonic()
        with self._lock:
            self.counts[operation] += 1
            if now - self._last_logged[operation] < LOG_EVERY_SECONDS:
                return
            self._last_logged[operation] = now
        logger.warning("the storage tier's %s failed, and serving goes on: %s", operation, cause)

    @contextlib.contextmanager
    def catching(self, operation: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.add(operation, error)
