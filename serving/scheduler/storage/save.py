"""Writes the pages that the device shares to the store, unless it has them.

A save locks no page, so a slow store cannot keep one from a request. It names a page's slot only
in the command that copies it, and every command that could reuse the slot comes after that one.
A page that is evicted before its turn is not stored.
"""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from kvstore import parcels
from kvstore.prefix_tree import PrefixTree
from serving.scheduler.commands import LookUpPages, LookUpResult, WritePages
from serving.scheduler.interfaces import Clock
from serving.scheduler.pending import PendingCommands
from serving.scheduler.storage.base import BATCH_PAGES, Finder, Pause, Prompt, StorageLimits

MAX_SAVES = 1024
WRITES_AT_ONCE = 2  # Each takes a whole parcel's memory on every device until it ends.


@dataclass
class Save:
    """The pages of a prompt that have yet to be looked up."""

    start: int
    stop: int
    is_from_first_page: bool = False


class Saver:
    def __init__(
        self,
        limits: StorageLimits,
        device: PrefixTree,
        finder: Finder,
        clock: Clock,
        commands: PendingCommands,
        is_flushed: Callable[[Prompt], bool],
    ) -> None:
        self.pages_written = 0
        self.pages_dropped = 0
        self._limits = limits
        self._device = device
        self._finder = finder
        self._commands = commands
        self._is_flushed = is_flushed
        self._pause = Pause(clock)
        self._saves: dict[Prompt, Save] = {}  # Oldest first.
        self._is_looking_up = False
        self._missing = deque[tuple[Prompt, range]]()  # Parcels that the store lacks.
        self._writing: list[list[bytes]] = []  # The keys of each write in flight.

    @property
    def is_busy(self) -> bool:
        return bool(self._saves or self._is_looking_up or self._missing or self._writing)

    def save(self, prompt: Prompt, pages: range) -> None:
        """Even with no pages, it tells the store that those before them were used."""
        stop = min(pages.stop, self._limits.pages)
        start = min(pages.start, stop)
        if not stop:
            return
        if prompt in self._saves:
            save = self._saves[prompt]
            save.stop = max(save.stop, stop)
        elif self._pause.is_on or len(self._saves) == MAX_SAVES:
            self.pages_dropped += stop - start
        else:
            self._saves[prompt] = Save(start, stop)

    def plan(self) -> None:
        while self._missing and len(self._writing) < WRITES_AT_ONCE:
            self._write(*self._missing.popleft())
        if self._saves and not self._missing and not self._is_looking_up:
            self._look_up(next(iter(self._saves)))

    def _look_up(self, prompt: Prompt) -> None:
        """It starts a page early, to see whether the store has what the pages build on."""
        save = self._saves[prompt]
        start = max(save.start - 1, 0)
        pages = range(start, min(save.start + BATCH_PAGES, save.stop))
        being_written = {key for keys in self._writing for key in keys}
        self._is_looking_up = True
        command = LookUpPages(prompt.run(pages), self._limits.write, is_use=True)
        on_done = functools.partial(self._looked_up, prompt, save, pages, being_written)
        self._finder.look_up(command, on_done)

    def _looked_up(
        self,
        prompt: Prompt,
        save: Save,
        pages: range,
        being_written: set[bytes],
        found: LookUpResult,
    ) -> None:
        self._is_looking_up = False
        if found is None:
            self._give_up()
        if found is None or self._saves.get(prompt) is not save:
            return
        missing = [
            page
            for page, copy in zip(pages, found, strict=True)
            if copy is None and prompt.keys[page] not in being_written
        ]
        if save.start - 1 in missing and not save.is_from_first_page:
            # The store evicts a prompt from its end, so only then can earlier pages be missing.
            save.start = 0
            save.is_from_first_page = True
            return
        for run in _runs(missing):
            self._missing.extend((prompt, parcel) for parcel in parcels.cut(run.start, run.stop))
        save.start = pages.stop
        if save.start == save.stop:
            del self._saves[prompt]

    def _write(self, prompt: Prompt, pages: range) -> None:
        slots = self._device.match(prompt.keys[: pages.stop])[pages.start :]
        if len(slots) < len(pages) or self._is_flushed(prompt):
            self.pages_dropped += len(pages)
            return
        keys = prompt.keys[pages.start : pages.stop]
        lineage = self._device.lineage(slots[-1])
        self._writing.append(keys)
        command = WritePages(prompt.run(pages), tuple(slots), lineage, self._limits.write)
        self._commands.submit(command, functools.partial(self._written, keys))

    def _written(self, keys: list[bytes], num_written: int | None) -> None:
        self._writing.remove(keys)
        self.pages_written += num_written or 0
        self.pages_dropped += len(keys) - (num_written or 0)
        if num_written is None:
            self._give_up()
        else:
            self._pause.succeeded()

    def _give_up(self) -> None:
        self._pause.failed()
        self.pages_dropped += sum(len(pages) for _, pages in self._missing)
        self.pages_dropped += sum(save.stop - save.start for save in self._saves.values())
        self._missing.clear()
        self._saves.clear()


def _runs(pages: list[int]) -> list[range]:
    """Ascending page numbers, as runs of consecutive ones."""
    runs: list[range] = []
    for page in pages:
        start = runs.pop().start if runs and runs[-1].stop == page else page
        runs.append(range(start, page + 1))
    return runs
