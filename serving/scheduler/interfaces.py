"""A scheduler's only ways to reach the world. No call blocks, or calls back before it returns."""

from collections.abc import Callable
from typing import Protocol

from serving.scheduler.commands import Command


class Clock(Protocol):
    """Time and chance, which a simulation replaces."""

    def now(self) -> float: ...

    def random_id(self) -> int:
        """63 random bits."""


class CommandSink(Protocol):
    """The way to the executor, on this host and on any others."""

    def submit[Result](self, command: Command[Result], on_done: Callable[[Result], None]) -> None:
        """Commands start in order. After any `on_done`, the engine has each scheduler plan."""


class Link[Message](Protocol):
    """The way to the workers of the other role."""

    def send(self, peer: str, message: Message) -> None:
        """The message may be lost, late or repeated."""
