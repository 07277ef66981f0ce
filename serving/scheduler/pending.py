"""Keeps track of a scheduler's commands until they end, to tell when it is idle or has hung."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from serving.errors import WorkerError
from serving.scheduler.base import Limits
from serving.scheduler.commands import Command, Pull, StartConstraint, StorageCommand
from serving.scheduler.interfaces import Clock, CommandSink


class PendingCommand(NamedTuple):
    command: Command
    submitted: float


class PendingCommands:
    """The commands that a scheduler has submitted, and that have not ended."""

    def __init__(self, limits: Limits, clock: Clock, sink: CommandSink) -> None:
        self._limits = limits
        self._clock = clock
        self._sink = sink
        self._numbers = itertools.count()
        self._pending: dict[int, PendingCommand] = {}

    def __bool__(self) -> bool:
        """Whether any is pending. Pulls do not count: they lock no page, and may never end."""
        return any(not isinstance(pending.command, Pull) for pending in self._pending.values())

    def submit[Result](self, command: Command[Result], on_done: Callable[[Result], None]) -> None:
        number = next(self._numbers)

        def ended(result: Result) -> None:
            del self._pending[number]
            on_done(result)

        self._pending[number] = PendingCommand(command, self._clock.now())
        self._sink.submit(command, ended)

    def has_stuck_pull(self) -> bool:
        """Whether a pull has taken longer than an offer would wait behind it."""
        oldest_allowed = self._clock.now() - self._limits.timing.offer
        return any(
            isinstance(command, Pull) and submitted < oldest_allowed
            for command, submitted in self._pending.values()
        )

    def check_progress(self) -> None:
        """Raises if the worker has hung.

        Neither a program nor a pull can be cancelled, so only a restart frees what it holds.
        However slow the store is, or however many grammars wait, that is no reason to restart.
        """
        now = self._clock.now()
        timing = self._limits.timing
        lost_pages = 0
        for command, submitted in self._pending.values():
            age = now - submitted
            if isinstance(command, Pull):
                if age > timing.hung_pull:
                    lost_pages += command.num_pages
            elif isinstance(command, StorageCommand | StartConstraint):
                continue
            elif age > timing.command:
                name = type(command).__name__
                raise WorkerError(f"a {name} has not ended in {timing.command:g} s")
        # One peer may hold half of the staging, so the loss of one never ends the worker.
        if lost_pages > self._limits.transit_pages / 2:
            raise WorkerError(
                "most of the staging memory is held by pulls "
                "from prefill workers that have vanished"
            )
