"""Whether an engine's commands still end."""

from serving.scheduler.commands import AnyCommand, Pull, StartConstraint, StorageCommand


class Progress:
    """Only a hang leaves one command first in line for long.

    A long prefill is many short steps, and a backlog keeps moving.
    """

    def __init__(self) -> None:
        self._pending: dict[int, str] = {}  # Each command's kind, by its number. Oldest first.
        self._first_since = 0.0

    def issued(self, number: int, command: AnyCommand, now: float) -> None:
        if isinstance(command, Pull | StorageCommand | StartConstraint):
            return  # It waits for another worker, the store or a compiler, and holds nothing up.
        if not self._pending:
            self._first_since = now
        self._pending[number] = type(command).__name__

    def ended(self, number: int, now: float) -> None:
        if number == next(iter(self._pending), None):
            self._first_since = now
        self._pending.pop(number, None)

    def hung(self, now: float, seconds: float) -> str | None:
        """The kind of command that has been first in line for longer than `seconds`, if any has."""
        if now - self._first_since <= seconds:
            return None
        return next(iter(self._pending.values()), None)
