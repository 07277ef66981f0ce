"""The calls that wait on prefill for a request's outcome.

The gateway calls both workers with one random id, the request's *room*. Prefill's work comes from
decode's attempt, which names the room. The call and the attempt may arrive in either order.
"""

from collections.abc import Callable
from typing import NamedTuple

from serving.errors import RequestError, invalid, unavailable
from serving.protocol.messages import PrefillResult
from serving.scheduler.expiring import ExpiringTable
from serving.scheduler.interfaces import Clock

type Outcome = PrefillResult | RequestError


class WaitingCall(NamedTuple):
    answer: Callable[[Outcome], None]
    deadline: float  # For its attempt to arrive.


class Rooms:
    def __init__(self, clock: Clock, limit: int, seconds: float) -> None:
        self._clock = clock
        self._limit = limit
        self._seconds = seconds
        self._waiting: dict[int, WaitingCall] = {}
        # Outcomes whose call has not arrived yet.
        self._unclaimed = ExpiringTable[int, Outcome](clock, seconds)
        # Rooms whose caller hung up, in case their attempt is yet to arrive.
        self._abandoned = ExpiringTable[int, bool](clock, seconds)

    def wait(self, room: int, answer: Callable[[Outcome], None]) -> None:
        """Calls `answer` with the room's outcome: at once, if the attempt has already ended."""
        if room in self._waiting:
            raise invalid(f"bootstrap_room {room} is in use")
        if len(self._waiting) >= self._limit:
            raise unavailable(f"overloaded: {len(self._waiting)} requests are waiting")
        self._abandoned.pop(room)
        outcome = self._unclaimed.pop(room)
        if outcome is None:
            self._waiting[room] = WaitingCall(answer, self._clock.now() + self._seconds)
        else:
            answer(outcome)

    def settle(self, room: int, outcome: Outcome) -> None:
        if room in self._waiting:
            self._waiting.pop(room).answer(outcome)
        elif not self.is_abandoned(room):
            self._unclaimed.put(room, outcome)

    def abandon(self, room: int) -> bool:
        """For a caller that hung up. Returns whether its call was still waiting."""
        if room not in self._waiting:
            return False
        del self._waiting[room]
        self._abandoned.put(room, True)
        return True

    def is_abandoned(self, room: int) -> bool:
        return self._abandoned.get(room) is not None

    def expire(self, rooms_with_attempts: set[int | None]) -> None:
        """Fails the calls whose attempt has not arrived in time."""
        now = self._clock.now()
        for room, call in list(self._waiting.items()):
            if now >= call.deadline and room not in rooms_with_attempts:
                message = f"no decode worker asked for this request in {self._seconds:g} s"
                self.settle(room, unavailable(message))
