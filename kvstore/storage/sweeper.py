"""Keeps a store within its size, and deletes the pages that are flushed or invalid.

A *sweep* lists the store, and evicts until some *headroom* is free. The worker may then write that
much before it must sweep again. No count is kept anywhere, so neither a restart nor another worker
can make one wrong.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterable

from kvstore.storage.errors import ErrorLog
from kvstore.storage.eviction import Use, plan_eviction
from kvstore.storage.format import TRAILER_BYTES, VERSION, PageName, decode_trailer
from kvstore.storage.journal import Journal
from kvstore.storage.objects import Objects

HEADROOM_SHARE = 1 / 16
USES_PER_SWEEP = 4096  # Only a sweep deletes the uses that later ones supersede.
BATCH = 256  # Objects in one call to the store.
CALL_SECONDS = 60
LIST_SECONDS = 600
# The headroom of several workers adds up, so a worker that has written sweeps after a pause too.
# The pause is at least this many seconds, and this many times as long as its last sweep took.
PAUSE_SECONDS = 5
PAUSE_FACTOR = 100


def headroom_of(capacity: int, page_bytes: int) -> int:
    return max(int(HEADROOM_SHARE * capacity), page_bytes)


class Sweeper:
    def __init__(
        self, location: str, capacity: int, page_bytes: int, journal: Journal, errors: ErrorLog
    ) -> None:
        self._pages = Objects(location, "pages")
        self._uses = Objects(location, "uses")
        # Reading every trailer takes long, and must not hold up the sweeps that writes wait for.
        self._purged_pages = Objects(location, "pages")
        self._capacity = capacity
        self._page_bytes = page_bytes
        self._headroom = headroom_of(capacity, page_bytes)
        self._journal = journal
        self._errors = errors
        self._changed = threading.Condition()
        # Running totals of this worker's bytes: allowed, written, and counted by a sweep.
        self._reserved = 0
        self._written = 0
        self._swept: int | None = None
        self._kept_bytes = 0
        self._new_uses = deque[Use](maxlen=USES_PER_SWEEP)
        self._unswept_uses = 0
        self._is_sweep_due = True
        self._is_purge_due = threading.Event()
        self._is_closed = False

    def start(self) -> None:
        for work in (self._keep_sweeping, self._keep_purging):
            threading.Thread(target=work, name="storage-sweeper", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        self.request(purge=True)

    @property
    def stored_bytes(self) -> int:
        """What the last sweep kept, and what this worker has written since."""
        return self._kept_bytes + self._written - (self._swept or 0)

    def request(self, purge: bool = False) -> None:
        """Asks for a sweep, and with `purge` for a search for invalid pages too."""
        with self._changed:
            self._is_sweep_due = True
            self._changed.notify_all()
        if purge:
            self._is_purge_due.set()

    def note_use(self, page: PageName) -> None:
        with self._changed:
            self._new_uses.append(Use(page.id, _now()))
            self._changed.notify_all()

    def reserve(self, num_pages: int, seconds: float) -> int:
        """Waits until a page may be written, and gives how many may. Then call `end_write`."""
        with self._changed:
            if not self._allowed_pages():
                self.request()
            if not self._changed.wait_for(self._allowed_pages, seconds):
                raise TimeoutError("no sweep has made space in time")
            allowed = min(num_pages, self._allowed_pages())
            self._reserved += allowed * self._page_bytes
            return allowed

    def end_write(self, num_pages: int) -> None:
        with self._changed:
            self._written += num_pages * self._page_bytes
            if self._written - (self._swept or 0) >= self._headroom / 2:
                self.request()  # Early, so that it ends before a write has to wait for it.

    def _allowed_pages(self) -> int:
        if self._swept is None:
            return 0
        return (self._headroom - (self._reserved - self._swept)) // self._page_bytes

    def _keep_sweeping(self) -> None:
        pause_ends = 0.0
        while not self._is_closed:
            with self._changed:
                self._changed.wait_for(lambda: self._is_sweep_due or self._new_uses, PAUSE_SECONDS)
                has_paused = self._written != self._swept and time.monotonic() > pause_ends
                is_due = self._is_sweep_due or has_paused or self._unswept_uses > USES_PER_SWEEP
                self._is_sweep_due = False
                uses = list(self._new_uses)
                self._new_uses.clear()
            self._unswept_uses += len(uses)
            with self._errors.catching("write"):
                self._write_uses(uses)
            if is_due and not self._is_closed:
                began = time.monotonic()
                with self._errors.catching("sweep"):
                    self.sweep()
                ended = time.monotonic()
                pause_ends = ended + max(PAUSE_SECONDS, PAUSE_FACTOR * (ended - began))

    def sweep(self) -> None:
        written = self._written
        self._unswept_uses = 0
        pages: list[PageName] = []
        flushed: list[PageName] = []
        for page in _list_pages(self._pages):
            is_flushed = page.epoch < self._journal.recorded_epoch(page.namespace)
            (flushed if is_flushed else pages).append(page)
        uses = set(filter(None, map(Use.parse, self._uses.names(LIST_SECONDS))))
        eviction = plan_eviction(pages, uses, self._capacity - self._headroom, _now())
        _delete(self._pages, [*flushed, *eviction.evicted])
        with self._changed:
            self._swept = written
            self._kept_bytes = eviction.kept_bytes
            self._changed.notify_all()
        self._write_uses(eviction.uses - uses)
        _delete(self._uses, uses - eviction.uses)
        self._pages.delete_abandoned_writes(PageName.parse, LIST_SECONDS)

    def _write_uses(self, uses: Iterable[Use]) -> None:
        for batch in itertools.batched(map(str, uses), BATCH):
            self._uses.write(dict.fromkeys(batch, b""), CALL_SECONDS)

    def _keep_purging(self) -> None:
        while self._is_purge_due.wait() and not self._is_closed:
            self._is_purge_due.clear()
            with self._errors.catching("sweep"):
                self.purge()

    def purge(self) -> None:
        """Deletes every page that an invalidation reaches. Only its trailer can tell."""
        objects = self._purged_pages
        surplus = self._journal.surplus_entries()
        pages = [page for page in _list_pages(objects) if page.version == VERSION]
        pages.sort(key=lambda page: page.size)
        errors: list[OSError] = []
        for size, same_size in itertools.groupby(pages, key=lambda page: page.size):
            for names in itertools.batched(map(str, same_size), BATCH):
                if self._is_closed:
                    return
                start = max(size - TRAILER_BYTES, 0)
                trailers = dict(objects.read(names, CALL_SECONDS, start=start))
                errors += [error for error in trailers.values() if isinstance(error, OSError)]
                _delete(objects, [name for name in names if self._is_bad(name, trailers[name])])
        if errors:
            raise errors[0]  # The journal must go on hiding any of those pages that is bad.
        self._journal.forget(surplus)

    def _is_bad(self, name: str, trailer: bytes | OSError | None) -> bool:
        if not isinstance(trailer, bytes):
            return False
        page = decode_trailer(name, trailer)
        return page is None or self._journal.is_invalid(page.lineage)


def _list_pages(objects: Objects) -> list[PageName]:
    """An object with any other form of name is not the tier's, and is left alone."""
    return list(filter(None, map(PageName.parse, objects.names(LIST_SECONDS))))


def _delete(objects: Objects, names: Iterable[object]) -> None:
    for batch in itertools.batched(map(str, names), BATCH):
        objects.delete(batch, CALL_SECONDS)


def _now() -> int:
    return time.time_ns() // 1000
