"""What the two schedulers have in common: their limits, their commands, and their only ways to reach the world."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from serving.errors import WorkerError
from serving.scheduler.commands import Command, Pull
from serving.scheduler.handoff import Timing, ToDecode, ToPrefill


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


class World(Protocol):
    """None of these calls may block, or call back into the scheduler."""

    def now(self) -> float: ...

    def random_id(self) -> int: ...

    def execute(self, number: int, command: Command) -> None:
        """The result comes back through `Commands.complete`."""

    def send(self, peer: str, message: ToPrefill | ToDecode) -> None: ...


class Recent[Key, Value]:
    """A table whose entries expire, and that never has more than `LIMIT` of them."""

    LIMIT = 65536

    def __init__(self, world: World, seconds: float) -> None:
        self._world = world
        self._seconds = seconds
        self._entries: OrderedDict[Key, tuple[float, Value]] = OrderedDict()

    def put(self, key: Key, value: Value) -> None:
        now = self._world.now()
        self._entries.pop(key, None)
        self._entries[key] = now + self._seconds, value
        while len(self._entries) > self.LIMIT or next(iter(self._entries.values()))[0] < now:
            self._entries.popitem(last=False)

    def get(self, key: Key, remove: bool = False) -> Value | None:
        entry = self._entries.pop(key, None) if remove else self._entries.get(key)
        return entry[1] if entry and entry[0] >= self._world.now() else None


class Pending(NamedTuple):
    command: Command
    issued: float
    then: Callable[[Any], None]


class Commands:
    """The commands that have not ended, each with what to do when it does."""

    def __init__(self, limits: Limits, world: World) -> None:
        self._limits = limits
        self._world = world
        self._numbers = itertools.count()
        self._pending: dict[int, Pending] = {}

    def __len__(self) -> int:
        """Pulls do not count: they hold no page, and one may never end."""
        return sum(not isinstance(pending.command, Pull) for pending in self._pending.values())

    def issue(self, command: Command, then: Callable[[Any], None]) -> None:
        self._pending[number := next(self._numbers)] = Pending(command, self._world.now(), then)
        self._world.execute(number, command)

    def complete(self, number: int, result: Any) -> None:
        self._pending.pop(number).then(result)

    def check_progress(self) -> None:
        """Neither a program nor a pull can be cancelled, so only a restart frees what a hung one holds."""
        now = self._world.now()
        timing = self._limits.timing
        lost = 0
        for command, issued, _ in self._pending.values():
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
