"""How many requests a server takes at once, and how it stops taking any."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator

from serving.connections import Connection
from serving.errors import draining, unavailable

log = logging.getLogger(__name__)

DRAIN_POLL_SECONDS = 0.02


class Intake:
    def __init__(self, limit: float = math.inf) -> None:
        self._limit = limit
        self.in_progress = 0
        self.refused = 0
        self.draining = False
        self.connections: Collection[Connection] = ()  # `http.serve` sets it to the server's.

    def check_open(self) -> None:
        if self.draining:
            raise draining()

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        """Spans one request, or refuses it."""
        if self.draining:
            self.refused += 1
            raise draining()
        if self.in_progress >= self._limit:
            self.refused += 1
            raise unavailable(f"overloaded: {self.in_progress} requests are in progress")
        self.in_progress += 1
        try:
            yield
        finally:
            self.in_progress -= 1

    async def drain(self, seconds: float, needed: Callable[[], bool] = lambda: False) -> bool:
        """Refuses new requests, and waits until every reply has been sent and `needed` is false.

        Returns False if the time ran out first.
        """
        if not self.draining:
            log.info(
                "draining %d requests, for up to %g s; another signal stops at once",
                self.in_progress,
                seconds,
            )
        self.draining = True
        deadline = time.monotonic() + seconds
        while self.in_progress or needed() or self._has_unsent_replies():
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(DRAIN_POLL_SECONDS)
        return True

    def _has_unsent_replies(self) -> bool:
        return any(connection.transport.get_write_buffer_size() for connection in self.connections)
