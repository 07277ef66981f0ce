"""A fake store that all prefill workers share, and that outlives them.

It may be slow, may hang until a command's time limit, and may lose or damage any object.
"""

import itertools
from collections import Counter

from kvstore.lineage import Invalidations
from kvstore.storage.format import StoredPage
from serving.scheduler.commands import (
    DeletePages,
    FlushPages,
    InvalidatePages,
    LookUpPages,
    ReadPages,
    WritePages,
)
from tests.serving.scheduler.pages import CHANGES, UNFINISHED_PAGE, changed

USUAL_SECONDS = 0.02


class Store:
    def __init__(self, sim):
        self.sim = sim
        self.hangs_until = 0
        self.objects = {}  # A `StoredPage` and a `Page` by each name, oldest first.
        self._stamps = itertools.count()
        self._flushes = Counter()  # By namespace, and under None those of all.
        self._invalidations = Invalidations()

    def names(self, run):
        epoch = self._flushes[None] + self._flushes[run.namespace]
        return [f"{epoch}.{key.hex()}" for key in run.keys]

    def change(self, name, how):
        copy, page = self.objects[name]
        _, other = self.sim.random.choice(list(self.objects.values()))
        self.objects[name] = (copy, changed(page, how, other, "storage", self.sim.time))

    def spoil_at_random(self):
        rng = self.sim.random
        if not self.objects:
            return
        # Later requests are the likeliest to want the latest pages.
        name = rng.choice(list(self.objects)[-50:])
        if rng.random() < 0.25:
            del self.objects[name]
        else:
            self.change(name, rng.choice(CHANGES))

    def run(self, prefill, command, on_done):
        """What a command does to the store comes as late as it may, and its names are taken now."""
        seconds, is_in_time = self._duration(command)
        match command:
            case LookUpPages(run):
                names = self.names(run)

                def finish():
                    return [self._find(name) for name in names] if is_in_time else None

            case ReadPages():
                for slot in command.host_slots:
                    prefill.host_pool.put(slot, UNFINISHED_PAGE)

                def finish():
                    return self._read(prefill, command) and is_in_time

            case WritePages(run, slots):
                pages = [prefill.pool.pages[slot] for slot in slots]
                for page, key in zip(pages, run.keys, strict=True):
                    prefill.check_shared(page, key)
                names = self.names(run)

                def finish():
                    self._write(command, names, pages)  # It may land although it has timed out.
                    return len(pages) if is_in_time else None

            case DeletePages(copies):

                def finish():
                    for copy in copies:
                        if is_in_time and self._has(copy):
                            del self.objects[copy.name]

            case FlushPages(namespace):
                self._flushes[namespace] += 1
                finish = _nothing
            case InvalidatePages(invalidations):
                self._invalidations.add_all(invalidations)
                finish = _nothing
        prefill.node.later(seconds, lambda: on_done(finish()))

    def _duration(self, command):
        limit = command.patience if isinstance(command, ReadPages) else command.seconds
        seconds = self.sim.duration(USUAL_SECONDS, self.sim.setup.slow_store, longest=2 * limit)
        seconds += max(self.hangs_until - self.sim.time, 0)
        return min(seconds, limit), seconds < limit

    def _has(self, copy):
        return copy.name in self.objects and self.objects[copy.name][0] == copy

    def _find(self, name):
        copy, _ = self.objects.get(name, (None, None))
        return None if copy is None or self._invalidations.reaching(copy.lineage) else copy

    def _read(self, prefill, command):
        for copy, slot in zip(command.pages, command.host_slots, strict=True):
            if not self._has(copy):
                return False
            prefill.host_pool.pages[slot] = self.objects[copy.name][1]
            prefill.origins[slot] = copy
        return True

    def _write(self, command, names, pages):
        for number, (name, page) in enumerate(zip(names, pages, strict=True)):
            lineage = command.lineage.prefix(command.run.first_page + number + 1)
            self.objects[name] = (StoredPage(name, next(self._stamps), lineage), page)
        while len(self.objects) > self.sim.setup.storage_pages:
            del self.objects[next(iter(self.objects))]


def _nothing():
    return None
