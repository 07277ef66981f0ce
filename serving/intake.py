"""How many requests a server takes at once, and how it stops taking any."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from serving.errors import DRAINING, unavailable

log = logging.getLogger(__name__)


class Intake:
    def __init__(self, limit: float = math.inf) -> None:
        self._limit = limit
        self.in_progress = self.refused = 0
        self.draining = False
        self.connections: Collection[Any] = ()  # The HTTP server's.

    def check_open(self) -> None:
        if self.draining:
            raise unavailable(DRAINING)

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        if self.draining or self.in_progress >= self._limit:
            self.refused += 1
            raise unavailable(
                DRAINING
                if self.draining
                else f"overloaded: {self.in_progress} requests are in progress"
            )
        self.in_progress += 1
        try:
            yield
        finally:
            self.in_progress -= 1

    async def drain(self, seconds: float, needed: Callable[[], bool] = bool) -> bool:
        """Refuses new requests, and waits until every reply has left and it is not `needed`. False if time ran out."""
        if not self.draining:
            log.info(
                "draining %d requests, for up to %g s; another signal stops at once",
                self.in_progress,
                seconds,
            )
        self.draining = True
        deadline = time.monotonic() + seconds
        while (
            self.in_progress
            or needed()
            or any(c.transport.get_write_buffer_size() for c in self.connections)
        ):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(0.02)
        return True
