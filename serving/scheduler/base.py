"""What the two schedulers have in common: their limits, and their only ways to reach the world."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from serving.scheduler.commands import Command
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


class Commands:
    """The commands that have not ended, each with what to do when it does."""

    def __init__(self, world: World) -> None:
        self._world, self._numbers = world, itertools.count()
        self._pending: dict[int, Callable[[Any], None]] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def issue(self, command: Command, then: Callable[[Any], None]) -> None:
        self._pending[number := next(self._numbers)] = then
        self._world.execute(number, command)

    def complete(self, number: int, result: Any) -> None:
        self._pending.pop(number)(result)
