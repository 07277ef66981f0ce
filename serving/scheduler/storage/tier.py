"""The storage tier, as prefill's scheduler sees it."""

from collections.abc import Sequence

from kvstore.host_tier import HostTier
from kvstore.lineage import Invalidation
from serving.scheduler.base import Stats
from serving.scheduler.commands import DeletePages, FlushPages, InvalidatePages
from serving.scheduler.interfaces import Clock
from serving.scheduler.keys import PageKeys
from serving.scheduler.pending import PendingCommands
from serving.scheduler.storage.base import Finder, Prompt, StorageLimits
from serving.scheduler.storage.fetch import Fetcher
from serving.scheduler.storage.save import Saver


class StorageTier:
    """If `limits` allows no pages, it submits no command."""

    def __init__(
        self,
        limits: StorageLimits,
        page_size: int,
        host: HostTier,
        keys: PageKeys,
        clock: Clock,
        commands: PendingCommands,
    ) -> None:
        self.limits = limits
        self._page_size = page_size
        self._keys = keys
        self._commands = commands
        self._finder = Finder(clock, commands)
        self.fetcher = Fetcher(limits, host, self._finder, clock, commands)
        self.saver = Saver(limits, host.device, self._finder, clock, commands, self._is_flushed)
        self._removals_in_flight = 0

    @property
    def is_removing(self) -> bool:
        """Whether a flush, an invalidation or a deletion is on its way to the store."""
        return self._removals_in_flight > 0

    @property
    def has_unsaved_work(self) -> bool:
        return self.is_removing or self.saver.is_busy

    def plan(self) -> None:
        self.fetcher.plan()
        self.saver.plan()

    def observe_step(self, num_tokens: int, seconds: float) -> None:
        """A read is worth no more time than it would take to compute its pages."""
        self.fetcher.seconds_to_compute_a_page = seconds * self._page_size / num_tokens

    def end_load(self, host_slots: Sequence[int], damaged: Sequence[int]) -> list[int]:
        """Gives those of the load's `damaged` host slots that the store had filled.

        Their copies in the store are deleted, so that the pages are written again.
        """
        origins = {slot: self.fetcher.take_origin(slot) for slot in set(host_slots)}
        pages = {slot: page for slot in damaged if (page := origins[slot])}
        for page in pages.values():
            self._finder.mark_damaged(page)
        if pages:
            self._remove(DeletePages(tuple(pages.values()), self.limits.write))
        return list(pages)

    def flush(self, namespace: str | None) -> None:
        self._remove(FlushPages(namespace, self.limits.patience))

    def invalidate(self, invalidations: Sequence[Invalidation]) -> None:
        self._remove(InvalidatePages(tuple(invalidations), self.limits.patience))

    def stats(self) -> Stats:
        return {
            "storage_read_tokens_total": self.fetcher.pages_read * self._page_size,
            "storage_written_tokens_total": self.saver.pages_written * self._page_size,
            "storage_dropped_tokens_total": self.saver.pages_dropped * self._page_size,
        }

    def _is_flushed(self, prompt: Prompt) -> bool:
        return self._keys.salt(prompt.request_salt) != prompt.salt

    def _remove(self, command: DeletePages | FlushPages | InvalidatePages) -> None:
        def ended(_: None) -> None:
            self._removals_in_flight -= 1

        if self.limits.pages:
            self._removals_in_flight += 1
            self._commands.submit(command, ended)
