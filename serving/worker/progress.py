"""Whether a worker's commands still end."""

from serving.scheduler.commands import Command, Pull


class Progress:
    """A long prefill is many short steps, and a backlog keeps moving. Only a hang leaves one command first in line."""

    def __init__(self) -> None:
        self._pending: dict[int, str] = {}  # Oldest first.
        self._first_since = 0.0

    def issued(self, number: int, command: Command, now: float) -> None:
        if isinstance(command, Pull):  # It waits for another worker, and holds nothing up.
            return
        if not self._pending:
            self._first_since = now
        self._pending[number] = type(command).__name__

    def ended(self, number: int, now: float) -> None:
        if number == next(iter(self._pending), None):
            self._first_since = now
        self._pending.pop(number, None)

    def hung(self, now: float, seconds: float) -> str | None:
        """The kind of command that has been first in line for longer than that, if one has."""
        return (
            next(iter(self._pending.values()), None) if now - self._first_since > seconds else None
        )
