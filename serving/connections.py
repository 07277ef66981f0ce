"""Closes the connections of clients that have stopped sending or reading, which uvicorn would keep for ever."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

IDLE_SECONDS = (
    75  # With no request in progress. Proxies drop theirs after 60, and should be the first to.
)
UNREAD_SECONDS = 60  # With a reply waiting to be sent, of which the client takes nothing.
TICK = 1.0


@dataclass
class Activity:
    """Seconds are counted in ticks, not read from the clock: a pause of this process is not the client's."""

    request: Any = None  # The latest.
    unsent_bytes: int = 0
    idle_seconds: float = 0
    unread_seconds: float = 0

    def observe(self, connection: Any) -> None:
        """`connection` is uvicorn's protocol object, whose `cycle` is made when a request's headers have come."""
        unsent_bytes = connection.transport.get_write_buffer_size()
        is_read = not unsent_bytes or unsent_bytes < self.unsent_bytes
        self.unread_seconds = 0 if is_read else self.unread_seconds + TICK
        self.unsent_bytes = unsent_bytes

        request = connection.cycle
        in_progress = request is not None and not request.response_complete
        is_busy = in_progress or unsent_bytes or request is not self.request
        self.idle_seconds = 0 if is_busy else self.idle_seconds + TICK
        self.request = request

    @property
    def has_stalled(self) -> bool:
        return self.idle_seconds >= IDLE_SECONDS or self.unread_seconds >= UNREAD_SECONDS


async def close_stalled(connections: Collection[Any]) -> None:
    """Runs until cancelled. Closing a connection aborts its request."""
    activities: dict[Any, Activity] = {}
    while True:
        await asyncio.sleep(TICK)
        activities = {
            connection: activities.get(connection) or Activity() for connection in connections
        }
        for connection, activity in activities.items():
            activity.observe(connection)
            if activity.has_stalled:
                connection.transport.abort()
