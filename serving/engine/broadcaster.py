"""Takes the schedulers' commands to every host's executor thread, and their results back."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import cast

from serving.engine.command_thread import CommandThread
from serving.engine.hosts import Followers
from serving.engine.progress import Progress
from serving.scheduler.commands import AnyCommand, Command
from serving.scheduler.interfaces import Clock


@dataclass
class _RunningCommand:
    on_done: Callable[[object], None]
    hosts_left: int
    result: object = None  # The leader's.
    # Only a pull or a read of stored pages can fail and leave the engine running.
    succeeded: bool = True


class CommandBroadcaster:
    """The leader's `CommandSink`. A command has ended when every host has reported it."""

    def __init__(
        self,
        run: Callable[[AnyCommand], object],
        followers: Followers,
        clock: Clock,
        then_plan: Callable[[], AbstractContextManager[None]],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        """Every result is given to its scheduler inside `then_plan`."""
        self.thread = CommandThread(run, self._leader_reported, on_failure)
        self.progress = Progress()
        self._followers = followers
        self._clock = clock
        self._then_plan = then_plan
        self._numbers = itertools.count()
        self._running: dict[int, _RunningCommand] = {}

    def submit[Result](self, command: Command[Result], on_done: Callable[[Result], None]) -> None:
        any_command = cast(AnyCommand, command)
        number = next(self._numbers)
        # `ModelRunner.run` gives each kind of command the result that its class declares.
        untyped_on_done = cast(Callable[[object], None], on_done)
        self._running[number] = _RunningCommand(untyped_on_done, 1 + self._followers.count)
        self.progress.issued(number, any_command, self._clock.now())
        self._followers.broadcast(number, any_command)
        self.thread.submit(number, any_command)

    def host_reported(self, number: int, succeeded: bool) -> None:
        running = self._running[number]
        running.hosts_left -= 1
        running.succeeded &= succeeded
        if running.hosts_left:
            return
        del self._running[number]
        self.progress.ended(number, self._clock.now())
        with self._then_plan():
            running.on_done(running.result if running.succeeded else False)

    def _leader_reported(self, number: int, result: object) -> None:
        self._running[number].result = result
        self.host_reported(number, succeeded(result))


def succeeded(result: object) -> bool:
    """A pull or a read that failed gives False. No other command's result is a bool."""
    return result is not False
