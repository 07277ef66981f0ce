"""The flushes and invalidations that every worker on a store obeys, also after a restart.

Each entry is an empty object, so one listing reads the whole journal:

    flush.<namespace, or "all">.<epoch>
    invalid.<computation>.<page>.<time>

A page's name has its namespace's *epoch*, and a flush raises that. So a flush hides every page at
once, even one whose write is still in flight. Deleting them can wait for the sweeper.
"""

import math
import re
import threading
import time
from collections.abc import Callable, Iterable

from kvstore.lineage import Invalidation, Invalidations, Lineage
from kvstore.storage.errors import ErrorLog
from kvstore.storage.objects import Objects

ALL = "all"
SYNC_EVERY_SECONDS = 2
SYNC_SECONDS = 30  # For each call to the store.
# A worker that has not read the journal for this long may have missed a flush, and uses no page.
STALE_SECONDS = 30
KEPT_INVALIDATIONS = 4096  # Older ones go, once the pages that they reach have been deleted.

_FLUSH = re.compile(r"flush\.(all|[0-9a-f]{32})\.(\d+)", re.ASCII)
_INVALID = re.compile(r"invalid\.(\d+)\.(\d+)\.(\d+)", re.ASCII)


class Journal:
    """An entry holds on this worker at once. A thread records it, and retries until it has."""

    def __init__(
        self, objects: Objects, errors: ErrorLog, on_recorded: Callable[[bool], None]
    ) -> None:
        """`on_recorded` follows this worker's new entries, with whether any is an invalidation."""
        self._objects = objects
        self._errors = errors
        self._on_recorded = on_recorded
        self._changed = threading.Condition()
        self._epochs: dict[str, int] = {}  # By the hash of a namespace, or ALL.
        self._invalidations = Invalidations()
        self._invalid_entries: list[str] = []  # Those in the store, oldest first.
        self._new_flushes: list[str] = []
        self._new_invalidations: list[Invalidation] = []
        self._synced_at = -math.inf
        self._is_due = threading.Event()
        self._is_closed = False

    def start(self) -> None:
        threading.Thread(target=self._work, name="storage-journal", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        self._is_due.set()

    @property
    def num_unrecorded(self) -> int:
        return len(self._new_flushes) + len(self._new_invalidations)

    def epoch(self, namespace: str) -> int | None:
        """None while it is not known. No page of the namespace may be read or written then."""
        with self._changed:
            is_stale = time.monotonic() - self._synced_at > STALE_SECONDS
            if is_stale or ALL in self._new_flushes or namespace in self._new_flushes:
                return None
            return self.recorded_epoch(namespace)

    def recorded_epoch(self, namespace: str) -> int:
        epochs = self._epochs
        return max(epochs.get(ALL, 0), epochs.get(namespace, 0))

    def is_invalid(self, lineage: Lineage) -> bool:
        with self._changed:
            return bool(self._invalidations.reaching(lineage))

    def flush(self, namespace: str) -> None:
        with self._changed:
            # The first of two may be the one that is being recorded. A third would add nothing.
            if self._new_flushes.count(namespace) < 2:
                self._new_flushes.append(namespace)
        self._is_due.set()

    def invalidate(self, invalidations: Iterable[Invalidation]) -> None:
        with self._changed:
            self._new_invalidations += self._invalidations.add_all(invalidations)
            if len(self._new_invalidations) > KEPT_INVALIDATIONS:
                # The store has long been taking no writes. One flush covers them all.
                self._new_invalidations = []
                self.flush(ALL)
        self._is_due.set()

    def wait_until_synced(self, seconds: float) -> bool:
        """Until the journal has been read once, and has this worker's entries."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self._synced_at > -math.inf and not self.num_unrecorded, seconds
            )

    def surplus_entries(self) -> list[str]:
        """The invalidations that may be forgotten once their pages have been deleted."""
        return self._invalid_entries[:-KEPT_INVALIDATIONS]

    def forget(self, entries: Iterable[str]) -> None:
        self._objects.delete(entries, SYNC_SECONDS)

    def _work(self) -> None:
        while not self._is_closed:
            self._is_due.clear()
            with self._errors.catching("journal"):
                self.sync()
            self._is_due.wait(SYNC_EVERY_SECONDS)

    def sync(self) -> None:
        """Reads the other workers' entries, and then records this one's."""
        with self._changed:
            flushes = list(self._new_flushes)
            invalidations = list(self._new_invalidations)
        began = time.monotonic()
        listed = set(self._objects.names(SYNC_SECONDS))
        self._learn(listed, began)

        epochs = dict(self._epochs)
        # It is above every epoch so far, whatever the other hosts' clocks say.
        new_epoch = max(time.time_ns() // 1000, max(epochs.values(), default=0) + 1)
        epochs.update(dict.fromkeys(flushes, new_epoch))
        # This also restores the flushes that the store has lost, so that all workers agree.
        flush_entries = _flush_entries(epochs)
        entries = flush_entries - listed
        entries.update(f"invalid.{new.computation}.{new.page}.{new_epoch}" for new in invalidations)
        self._objects.write(dict.fromkeys(entries, b""), SYNC_SECONDS)

        with self._changed:
            self._epochs = epochs
            del self._new_flushes[: len(flushes)]
            recorded = set(invalidations)
            self._new_invalidations = [
                new for new in self._new_invalidations if new not in recorded
            ]
            self._changed.notify_all()
        if flushes or invalidations:
            self._on_recorded(bool(invalidations))
            self.forget(set(filter(_FLUSH.fullmatch, listed)) - flush_entries)

    def _learn(self, listed: set[str], listed_at: float) -> None:
        epochs = dict(self._epochs)
        for match in filter(None, map(_FLUSH.fullmatch, listed)):
            epochs[match[1]] = max(epochs.get(match[1], 0), int(match[2]))
        invalid = list(filter(None, map(_INVALID.fullmatch, listed)))
        invalid.sort(key=lambda match: int(match[3]))
        known = set(self._invalid_entries)
        with self._changed:
            self._epochs = epochs
            self._invalidations.add_all(
                Invalidation(int(match[1]), int(match[2]), corrupt=False)
                for match in invalid
                if match[0] not in known
            )
            self._invalid_entries = [match[0] for match in invalid]
            self._synced_at = listed_at
            self._changed.notify_all()


def _flush_entries(epochs: dict[str, int]) -> set[str]:
    """The entries that give these epochs. A flush of all supersedes the earlier ones."""
    return {
        f"flush.{namespace}.{epoch}"
        for namespace, epoch in epochs.items()
        if namespace == ALL or epoch > epochs.get(ALL, 0)
    }
