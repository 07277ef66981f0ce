"""What fetches and saves have in common."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from kvstore.prefix_tree import content_key
from kvstore.storage.format import PageRun, StoredPage
from serving.scheduler.commands import LookUpPages, LookUpResult
from serving.scheduler.expiring import ExpiringTable
from serving.scheduler.interfaces import Clock
from serving.scheduler.keys import namespace_of
from serving.scheduler.pending import PendingCommands

BATCH_PAGES = 64  # In one look-up, and in one read.
SHORTEST_PAUSE = 5  # Seconds.
LONGEST_PAUSE = 60
DAMAGE_REMEMBERED = 3600  # Seconds. A store that takes no writes keeps its damaged copies.


@dataclass(frozen=True)
class StorageLimits:
    """Times are in seconds. The executor ends a command at its limit, whatever the store does."""

    pages: int = 0  # How many the store holds. With none, there is no storage tier.
    first_look_up: float = 0.5  # The most that a miss can cost.
    patience: float = 2  # For anything else that a request waits for, if nothing arrives.
    read: float = 10  # For a batch. It gets less if computing the pages would take less.
    write: float = 10


@dataclass(frozen=True, eq=False)
class Prompt:
    """One task's pages."""

    request_salt: str
    salt: str  # With the counts of flushes when the task arrived.
    keys: list[bytes]

    def run(self, pages: range) -> PageRun:
        parent = content_key(self.keys[pages.start - 1]) if pages.start else b""
        keys = tuple(content_key(self.keys[page]) for page in pages)
        return PageRun(namespace_of(self.request_salt), pages.start, parent, keys)


class Pause:
    """Leaves a failing store alone, for twice as long after each further failure."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._ends = -math.inf
        self._seconds = SHORTEST_PAUSE

    @property
    def is_on(self) -> bool:
        return self._clock.now() < self._ends

    def failed(self) -> None:
        if not self.is_on:
            self._ends = self._clock.now() + self._seconds
            self._seconds = min(2 * self._seconds, LONGEST_PAUSE)

    def succeeded(self) -> None:
        self._seconds = SHORTEST_PAUSE


class Finder:
    """Looks pages up. A copy that has failed its checksums counts as missing."""

    def __init__(self, clock: Clock, commands: PendingCommands) -> None:
        self._commands = commands
        self._damaged = ExpiringTable[int, bool](clock, DAMAGE_REMEMBERED)  # By stamp.

    def mark_damaged(self, page: StoredPage) -> None:
        self._damaged.put(page.stamp, True)

    def look_up(self, command: LookUpPages, on_done: Callable[[LookUpResult], None]) -> None:
        def ended(pages: LookUpResult) -> None:
            on_done(None if pages is None else [self._unless_damaged(page) for page in pages])

        self._commands.submit(command, ended)

    def _unless_damaged(self, page: StoredPage | None) -> StoredPage | None:
        return None if page is None or self._damaged.get(page.stamp) else page
