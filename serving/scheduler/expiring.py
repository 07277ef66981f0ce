"""A table that forgets, for what a scheduler must remember about requests that have ended."""

from collections import OrderedDict
from typing import NamedTuple

from serving.scheduler.interfaces import Clock

MAX_ENTRIES = 65536


class ExpiringValue[Value](NamedTuple):
    value: Value
    expires: float


class ExpiringTable[Key, Value]:
    """An entry lasts for `seconds`. When the table is full, the oldest goes sooner."""

    def __init__(self, clock: Clock, seconds: float) -> None:
        self._clock = clock
        self._seconds = seconds
        self._entries = OrderedDict[Key, ExpiringValue[Value]]()  # Oldest first.

    def put(self, key: Key, value: Value) -> None:
        now = self._clock.now()
        self._entries[key] = ExpiringValue(value, expires=now + self._seconds)
        self._entries.move_to_end(key)
        while len(self._entries) > MAX_ENTRIES or self._oldest().expires < now:
            self._entries.popitem(last=False)

    def get(self, key: Key) -> Value | None:
        entry = self._entries.get(key)
        if entry is None or entry.expires < self._clock.now():
            return None
        return entry.value

    def pop(self, key: Key) -> Value | None:
        value = self.get(key)
        self._entries.pop(key, None)
        return value

    def _oldest(self) -> ExpiringValue[Value]:
        return next(iter(self._entries.values()))
