"""Decode's checks of checksums: when they run, and which pages they drop.

All ranks wait while one checks, and a long context is gigabytes. So while steps are running, checks
that can wait are gathered, and the ranks run them side by side.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvstore.labels import (
    Damage,
    DamagedSlots,
    LabelledPages,
    Relabel,
    key_label,
    page_labels,
    ticket_label,
)
from kvstore.prefix_tree import PrefixTree
from kvstore.slots import Handle
from serving.scheduler.commands import Check
from serving.scheduler.failures import ChecksumFailures
from serving.scheduler.pending import PendingCommands
from serving.scheduler.request import RequestCache

# The tokens that each rank may check for every step that ends, if the checks can wait.
TOKENS_PER_STEP = 24_000
MOST_STEPS_OWED = 8  # However long the last check's context was, the next waits no longer.
# A long reply is checked this often. That bounds the wrong text that a stream can show, and the
# tokens that go unchecked if its worker dies.
CHECK_INTERVAL = 256
MOST_REFETCHES = 4  # In a row, for damaged pages. Beyond that a link or a device must be faulty.

type OnChecked = Callable[[Damage], None]


@dataclass(eq=False)
class PageCheck:
    """Some of one request's pages, which it keeps locked. The request may leave meanwhile."""

    cache: RequestCache
    pages: range
    slots: tuple[int, ...]
    labels: tuple[int, ...]
    received: frozenset[int]  # The slots that a parcel has just filled.
    on_done: OnChecked | None
    is_hit: bool

    @property
    def awaits_arrival(self) -> bool:
        """Whether nothing needs its result until the request's other pages have arrived."""
        return self.is_hit and bool(self.cache.page_table.slots)

    def is_ready(self, page_size: int) -> bool:
        """Until its steps have ended, only the device knows how many rows a last page has."""
        are_full = self.pages.stop * page_size <= self.cache.num_rows
        return are_full or not self.cache.steps_in_flight

    def labelled_pages(self, page_size: int) -> LabelledPages:
        num_rows = self.cache.num_rows - self.pages.start * page_size
        return LabelledPages(self.slots, self.labels, num_rows)


class Checker:
    def __init__(
        self,
        page_size: int,
        trees: Sequence[PrefixTree],
        commands: PendingCommands,
        failures: ChecksumFailures,
        on_damage: Callable[[int, DamagedSlots], None],
    ) -> None:
        """`on_damage` is given a rank and its damaged slots, once they have been dropped."""
        self._failures = failures
        self._page_size = page_size
        self._trees = trees
        self._commands = commands
        self._on_damage = on_damage
        self._waiting: list[PageCheck] = []
        self._submitted: list[PageCheck] = []
        self._tokens_owed = 0
        # Nothing but a check reads a label, so these wait for the next. By rank, and then by slot.
        self._relabels: list[dict[int, tuple[Handle, Relabel]]] = [{} for _ in trees]

    def __bool__(self) -> bool:
        return bool(self._waiting or self._submitted)

    def has_pages_of(self, rank: int) -> bool:
        checks = (*self._waiting, *self._submitted)
        return any(check.cache.rank == rank and not check.awaits_arrival for check in checks)

    def check_hit(self, cache: RequestCache) -> None:
        """Checks the pages that a request found in the cache, while it waits for the others."""
        if cache.page_table.shared:
            self._add(cache, range(cache.page_table.shared), is_hit=True)

    def check_arrival(self, cache: RequestCache, first_page: int, received: frozenset[int]) -> None:
        """Checks the rest at once. Commands end in order, so it ends before any step on them."""
        cache.checked_rows = cache.num_rows
        self._add(cache, range(first_page, len(cache.page_table.slots)), received)
        checks = [check for check in self._waiting if check.cache is cache]
        if any(check.is_hit for check in checks):
            # Other requests' hits often have the same prefix, which is then read only once.
            checks += [check for check in self._waiting if check.is_hit and check not in checks]
        self._submit(checks)

    def check_running(self, cache: RequestCache) -> None:
        """Checks the shared pages now and then, and does not pause the request."""
        if cache.num_rows >= cache.checked_rows + CHECK_INTERVAL:
            cache.checked_rows = cache.num_rows
            self._add(cache, range(cache.page_table.shared))

    def check_all(self, cache: RequestCache, on_done: OnChecked) -> None:
        """Checks every page, after the steps in flight. No further step may name them meanwhile."""
        self._add(cache, range(len(cache.page_table.slots)), on_done=on_done)

    def relabel(self, cache: RequestCache, pages: range) -> None:
        """For pages that have just been given keys."""
        for page in pages:
            slot = cache.page_table.slots[page]
            relabel = Relabel(slot, ticket_label(cache.ticket, page), key_label(cache.keys[page]))
            self._relabels[cache.rank][slot] = (self._trees[cache.rank].slots.handle(slot), relabel)

    def step_ended(self) -> None:
        self._tokens_owed = max(self._tokens_owed - TOKENS_PER_STEP, 0)

    def plan(self, has_steps_in_flight: bool) -> None:
        if not has_steps_in_flight:
            self._tokens_owed = 0
        if self._tokens_owed >= TOKENS_PER_STEP:
            return
        ready = [check for check in self._waiting if check.is_ready(self._page_size)]
        # With steps running, a hit is checked early, so that the steps are not held up all at once.
        if not ready or (not has_steps_in_flight and all(check.awaits_arrival for check in ready)):
            return
        slots = [set[int]() for _ in self._trees]
        for check in ready:
            slots[check.cache.rank].update(check.slots)
        self._tokens_owed += max(map(len, slots)) * self._page_size
        self._tokens_owed = min(self._tokens_owed, MOST_STEPS_OWED * TOKENS_PER_STEP)
        self._submit(ready)

    def _add(
        self,
        cache: RequestCache,
        pages: range,
        received: frozenset[int] = frozenset(),
        on_done: OnChecked | None = None,
        is_hit: bool = False,
    ) -> None:
        page_table = cache.page_table
        slots = tuple(page_table.slots[pages.start : pages.stop])
        labels = page_labels(cache.keys[: page_table.shared], cache.ticket, pages)
        page_table.tree.lock(slots)
        self._waiting.append(PageCheck(cache, pages, slots, labels, received, on_done, is_hit))

    def _submit(self, checks: list[PageCheck]) -> None:
        self._waiting = [check for check in self._waiting if check not in checks]
        self._submitted += checks
        pages: list[list[LabelledPages]] = [[] for _ in self._trees]
        for check in checks:
            pages[check.cache.rank].append(check.labelled_pages(self._page_size))
        relabels = tuple(self._take_relabels(rank) for rank in range(len(self._trees)))
        command = Check(relabels, pages=tuple(map(tuple, pages)))
        self._commands.submit(command, functools.partial(self._checked, checks))

    def _take_relabels(self, rank: int) -> tuple[Relabel, ...]:
        """A relabel is a write like any other: if its slot has been released, it is dropped."""
        slots = self._trees[rank].slots
        pending = self._relabels[rank].values()
        self._relabels[rank] = {}
        return tuple(relabel for handle, relabel in pending if slots.are_current([handle]))

    def _checked(self, checks: list[PageCheck], damaged: list[DamagedSlots]) -> None:
        self._submitted = [check for check in self._submitted if check not in checks]
        findings = [self._drop_damaged(check, damaged[check.cache.rank]) for check in checks]
        for check, damage in zip(checks, findings, strict=True):
            if check.on_done:
                check.on_done(damage)
        for rank, slots in enumerate(damaged):
            if slots:
                self._on_damage(rank, slots)
        for check in checks:
            check.cache.page_table.tree.unlock(check.slots)

    def _drop_damaged(self, check: PageCheck, damaged: DamagedSlots) -> Damage:
        """The pages after a damaged one go too, because steps may have computed them from it."""
        slots = [slot for slot in check.slots if slot in damaged] if damaged else []
        if not slots:
            return Damage.NONE
        tree = check.cache.page_table.tree
        tree.drop_branch(slots[0])
        for slot in slots:
            self._failures.count_slot(
                "transfer" if slot in check.received else "device", tree, slot
            )
        return max(damaged[slot] for slot in slots)
