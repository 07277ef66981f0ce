"""Prefill's /generate calls. Each waits for the attempt that names its room, whichever of the two comes first."""

from collections.abc import Callable

from serving.errors import RequestError, invalid, unavailable
from serving.protocol.messages import PrefillResult
from serving.scheduler.base import Recent
from serving.scheduler.interfaces import Clock

type Outcome = PrefillResult | RequestError


class Rooms:
    def __init__(self, clock: Clock, limit: int, seconds: float) -> None:
        self._clock = clock
        self._limit = limit
        self._seconds = seconds
        self._waiting: dict[int, tuple[float, Callable[[Outcome], None]]] = {}
        self._early = Recent[int, Outcome](clock, seconds)
        self._abandoned = Recent[int, bool](clock, seconds)

    def wait(self, room: int, answer: Callable[[Outcome], None]) -> None:
        if room in self._waiting:
            raise invalid(f"bootstrap_room {room} is in use")
        if len(self._waiting) >= self._limit:
            raise unavailable(f"overloaded: {len(self._waiting)} requests are waiting")
        self._abandoned.get(room, remove=True)
        if outcome := self._early.get(room, remove=True):
            answer(outcome)
        else:
            self._waiting[room] = self._clock.now() + self._seconds, answer

    def settle(self, room: int | None, outcome: Outcome) -> None:
        if room in self._waiting:
            self._waiting.pop(room)[1](outcome)
        elif room is not None and not self.is_abandoned(room):
            self._early.put(room, outcome)

    def abandon(self, room: int) -> bool:
        """Whether the call was still waiting. It then leaves a tombstone, in case its attempt is yet to come."""
        if waiting := self._waiting.pop(room, None):
            self._abandoned.put(room, True)
        return bool(waiting)

    def is_abandoned(self, room: int | None) -> bool:
        return room is not None and bool(self._abandoned.get(room))

    def expire(self, opened: set[int | None]) -> None:
        now = self._clock.now()
        for room in [
            room
            for room, (deadline, _) in self._waiting.items()
            if now >= deadline and room not in opened
        ]:
            self.settle(
                room, unavailable(f"no decode worker asked for this request in {self._seconds:g} s")
            )
