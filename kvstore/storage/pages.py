"""Finds, reads and writes the pages of one fingerprint. A failure is a miss, and is counted."""

import secrets
from collections.abc import Iterable, Iterator, Sequence

from kvstore.lineage import Invalidation, Lineage
from kvstore.storage import format
from kvstore.storage.errors import ErrorLog
from kvstore.storage.format import PageName, PageRun, StoredPage
from kvstore.storage.journal import ALL, Journal
from kvstore.storage.objects import Contents, Objects
from kvstore.storage.sweeper import Sweeper, headroom_of


def pages_within(capacity: int, body_bytes: int) -> int:
    """How many pages a sweep keeps in a store of `capacity` bytes."""
    page_bytes = body_bytes + format.TRAILER_BYTES
    return max(capacity - headroom_of(capacity, page_bytes), 0) // page_bytes


class PageReader:
    """All that a host needs unless it leads its worker."""

    def __init__(self, location: str, body_bytes: int, errors: ErrorLog) -> None:
        self._objects = Objects(location, "pages")
        self._body_bytes = body_bytes
        self._errors = errors

    def read(
        self, pages: Sequence[StoredPage], seconds: float, patience: float
    ) -> Iterator[tuple[int, memoryview]]:
        """Each page's index and body, as they arrive. It stops early if one does not.

        It takes only the very copies that were found, so all hosts read the same ones.
        """
        indices = {page.name: index for index, page in enumerate(pages)}
        with self._errors.catching("read"):
            for name, contents in self._objects.read(list(indices), seconds, patience):
                if isinstance(contents, OSError):
                    raise contents
                if contents is None:
                    raise FileNotFoundError(f"{name} is gone, or this host has another folder")
                copy = format.decode_trailer(name, contents[self._body_bytes :])
                if copy is None or copy.stamp != pages[indices[name]].stamp:
                    return
                yield indices[name], memoryview(contents)[: self._body_bytes]


class PageStore:
    """The leader's view of the store. Close it to end its threads."""

    def __init__(
        self, location: str, capacity: int, fingerprint: str, body_bytes: int, errors: ErrorLog
    ) -> None:
        self._fingerprint = fingerprint
        self._body_bytes = body_bytes
        self._errors = errors
        self._trailers = Objects(location, "pages")
        self._writes = Objects(location, "pages")
        journal_objects = Objects(location, "journal", durable=True)
        self.journal = Journal(journal_objects, errors, lambda purge: self.sweeper.request(purge))
        page_bytes = body_bytes + format.TRAILER_BYTES
        self.sweeper: Sweeper = Sweeper(location, capacity, page_bytes, self.journal, errors)
        self.journal.start()
        self.sweeper.start()

    def close(self) -> None:
        self.journal.close()
        self.sweeper.close()

    def names(self, run: PageRun) -> list[PageName] | None:
        """What the pages are called until the next flush, or None if that is not known."""
        epoch = self.journal.epoch(format.short_hash(run.namespace))
        if epoch is None:
            return None
        return format.names_of(run, self._fingerprint, epoch, self._body_bytes)

    def look_up(self, names: Sequence[PageName], seconds: float) -> list[StoredPage | None] | None:
        """Each page's copy, if it has a sound one. None if the store did not answer in time."""
        texts = list(map(str, names))
        with self._errors.catching("read"):
            trailers = dict(self._trailers.read(texts, seconds, start=self._body_bytes))
            return [self._sound_copy(name, trailers[name]) for name in texts]
        return None

    def write(
        self, names: Sequence[PageName], bodies: Sequence[bytes], lineage: Lineage, seconds: float
    ) -> bool:
        """`lineage` is that of the last page. Gives whether the store took them all."""
        with self._errors.catching("write"):
            unwritten = list(zip(names, bodies, strict=True))
            while unwritten:
                count = self.sweeper.reserve(len(unwritten), seconds)
                try:
                    self._write(unwritten[:count], lineage, seconds)
                finally:
                    self.sweeper.end_write(count)
                del unwritten[:count]
            return True
        return False

    def delete(self, pages: Sequence[StoredPage], seconds: float) -> None:
        """Deletes those copies, and no later one that has taken the place of one."""
        names = [page.name for page in pages]
        with self._errors.catching("write"):
            unchanged = [
                name
                for name, trailer in self._trailers.read(names, seconds, start=self._body_bytes)
                if isinstance(trailer, bytes) and format.decode_trailer(name, trailer) in pages
            ]
            self._writes.delete(unchanged, seconds)

    def flush(self, namespace: str | None) -> None:
        self.journal.flush(ALL if namespace is None else format.short_hash(namespace))

    def invalidate(self, invalidations: Iterable[Invalidation]) -> None:
        self.journal.invalidate(invalidations)

    def await_journal(self, seconds: float) -> None:
        """Waits until the flushes and invalidations so far would outlive this worker."""
        if not self.journal.wait_until_synced(seconds):
            self._errors.add("journal", "a flush or an invalidation is not recorded yet")

    def _sound_copy(self, name: str, trailer: Contents) -> StoredPage | None:
        """Any other copy counts as missing, so whoever computes the page next replaces it."""
        if trailer is None:
            return None
        if isinstance(trailer, OSError):
            self._errors.add("read", trailer)
            return None
        page = format.decode_trailer(name, trailer)
        if page is None:
            self._errors.add("read", f"{name} is damaged, or has another format")
            return None
        if self.journal.is_invalid(page.lineage):
            self.sweeper.request(purge=True)  # The worker that began the purge may have died.
            return None
        return page

    def _write(
        self, pages: Sequence[tuple[PageName, bytes]], lineage: Lineage, seconds: float
    ) -> None:
        objects = {}
        for name, body in pages:
            page = StoredPage(str(name), secrets.randbits(63), lineage.prefix(name.page + 1))
            if not self.journal.is_invalid(page.lineage):
                objects[page.name] = body + format.encode_trailer(page)
        self._writes.write(objects, seconds)

        # The sweep that followed a flush or an invalidation may have come before these pages did.
        last_name, _ = pages[-1]
        if last_name.epoch < self.journal.recorded_epoch(last_name.namespace):
            self.sweeper.request()
        if objects and self.journal.is_invalid(lineage):
            self.sweeper.request(purge=True)
