"""What the two schedulers have in common: their limits, and the commands that they wait for."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from serving.errors import WorkerError
from serving.scheduler.commands import Command, Pull
from serving.scheduler.handoff import Timing
from serving.scheduler.interfaces import Clock, Executor

# A metric's value, or its values by their labels.
type Stats = dict[str, float | dict[tuple[str, ...], int]]


@dataclass(frozen=True)
class Limits:
    fingerprint: str
    page_size: int
    pages: int  # In the device pool; on decode, in each rank's.
    context_length: int
    vocab_size: int
    queue: int = 1024
    parcel_pages: int = 128  # The budget for offers, and for staging.
    timing: Timing = field(default_factory=Timing)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class Recent[Key, Value]:
    """A table whose entries expire, and that never has more than `LIMIT` of them."""

    LIMIT = 65536

    def __init__(self, clock: Clock, seconds: float) -> None:
        self._clock = clock
        self._seconds = seconds
        self._entries: OrderedDict[Key, tuple[float, Value]] = OrderedDict()

    def put(self, key: Key, value: Value) -> None:
        now = self._clock.now()
        self._entries.pop(key, None)
        self._entries[key] = now + self._seconds, value
        while len(self._entries) > self.LIMIT or next(iter(self._entries.values()))[0] < now:
            self._entries.popitem(last=False)

    def get(self, key: Key, remove: bool = False) -> Value | None:
        entry = self._entries.pop(key, None) if remove else self._entries.get(key)
        return entry[1] if entry and entry[0] >= self._clock.now() else None


class Pending(NamedTuple):
    command: Command
    issued: float


class Commands:
    """The commands that a scheduler has submitted, and that have not ended."""

    def __init__(self, limits: Limits, clock: Clock, executor: Executor) -> None:
        self._limits = limits
        self._clock = clock
        self._executor = executor
        self._numbers = itertools.count()
        self._pending: dict[int, Pending] = {}

    def __len__(self) -> int:
        """Pulls do not count: they hold no page, and one may never end."""
        return sum(not isinstance(pending.command, Pull) for pending in self._pending.values())

    def issue[Result](self, command: Command[Result], on_done: Callable[[Result], None]) -> None:
        number = next(self._numbers)

        def ended(result: Result) -> None:
            del self._pending[number]
            on_done(result)

        self._pending[number] = Pending(command, self._clock.now())
        self._executor.submit(command, ended)

    def check_progress(self) -> None:
        """Neither a program nor a pull can be cancelled, so only a restart frees what a hung one holds."""
        now = self._clock.now()
        timing = self._limits.timing
        lost = 0
        for command, issued in self._pending.values():
            if isinstance(command, Pull):
                lost += command.pages * (now - issued > timing.hung_pull)
            elif now - issued > timing.command:
                raise WorkerError(
                    f"a {type(command).__name__} has not ended in {timing.command:g} s"
                )
        if 2 * lost > self._limits.parcel_pages:  # More than one peer can hold.
            raise WorkerError(
                "most of the staging memory is held by pulls from prefill workers that have vanished"
            )
