"""The storage tier's scheduling, with a store whose every answer the test gives."""

import pytest

from kvstore.host_tier import HostTier
from kvstore.lineage import Invalidations, Lineage
from kvstore.prefix_tree import PageTable, PrefixTree
from kvstore.slots import Slots
from kvstore.storage.format import StoredPage
from serving.scheduler.base import Limits
from serving.scheduler.commands import DeletePages, LookUpPages, ReadPages, WritePages
from serving.scheduler.keys import PageKeys
from serving.scheduler.pending import PendingCommands
from serving.scheduler.storage import save
from serving.scheduler.storage.base import BATCH_PAGES, SHORTEST_PAUSE, Prompt, StorageLimits
from serving.scheduler.storage.tier import StorageTier

LIMITS = StorageLimits(pages=1000)
HOST_PAGES = 100


class Worker:
    """It is the tier's clock and its sink too. A page has one token."""

    def __init__(self, host_pages=HOST_PAGES):
        self.time = 0
        self.in_flight = []
        self.device = PrefixTree(Slots(100), Invalidations())
        self.host = HostTier(self.device, host_pages)
        self.keys = PageKeys(1, [self.device, self.host.tree])
        self.commands = PendingCommands(Limits("", 1, 100, 100, 100), self, self)
        self.tier = StorageTier(LIMITS, 1, self.host, self.keys, self, self.commands)

    def now(self):
        return self.time

    def submit(self, command, on_done):
        self.in_flight.append((command, on_done))

    def pending(self, kind):
        return [command for command, _ in self.in_flight if isinstance(command, kind)]

    def answer(self, kind, result):
        """Ends the oldest command of that kind. `result` may be a function of the command."""
        entry = next(entry for entry in self.in_flight if isinstance(entry[0], kind))
        self.in_flight.remove(entry)
        command, on_done = entry
        on_done(result(command) if callable(result) else result)
        self.tier.plan()
        return command

    def answer_all(self, kind, result):
        answered = []
        while self.pending(kind):
            answered.append(self.answer(kind, result))
        return answered

    def wait(self, seconds):
        self.time += seconds
        self.tier.plan()

    def prompt(self, salt, num_pages):
        keys = self.keys.extend([], self.keys.salt(salt), range(num_pages + 1))
        return Prompt(salt, self.keys.salt(salt), keys)

    def fetch(self, salt, num_pages, deadline=1000):
        fetch = self.tier.fetcher.begin(self.prompt(salt, num_pages), deadline, lambda: None)
        self.tier.plan()
        return fetch

    def compute(self, salt, num_pages, first_new_page=0):
        prompt = self.prompt(salt, num_pages)
        table = PageTable.reserve(self.device, [], num_pages)
        table.publish(prompt.keys, num_pages)
        table.release()
        self.tier.saver.save(prompt, range(first_new_page, num_pages))
        self.tier.plan()


def hits(command):
    return [StoredPage(key.hex(), hash(key), Lineage()) for key in command.run.keys]


def misses(command):
    return [None] * len(command.run.keys)


def written(command):
    return len(command.slots)


@pytest.fixture
def worker():
    return Worker()


def test_a_miss_costs_one_look_up_of_one_page(worker):
    fetch = worker.fetch("a", 50)
    assert len(worker.answer(LookUpPages, misses).run.keys) == 1
    assert fetch.has_ended and not worker.in_flight
    assert worker.host.tree.slots.free == HOST_PAGES


@pytest.mark.parametrize("cause", ["abort", "deadline"])
def test_a_reads_slots_are_not_reused_until_it_has_ended(worker, cause):
    fetch = worker.fetch("a", BATCH_PAGES + 10, deadline=5)
    worker.answer_all(LookUpPages, hits)
    if cause == "deadline":
        worker.wait(5)
        assert fetch.has_ended
    worker.tier.fetcher.release(fetch)
    assert worker.host.tree.available == HOST_PAGES - BATCH_PAGES - 10
    worker.answer(ReadPages, True)
    assert not worker.in_flight and not worker.tier.fetcher.fetches
    assert worker.host.count_cached(fetch.prompt.keys) == BATCH_PAGES
    worker.host.tree.check_idle()


def test_fetches_of_one_prefix_read_each_page_once(worker):
    fetches = [worker.fetch("a", num_pages) for num_pages in (10, 10, 15)]
    worker.answer_all(LookUpPages, hits)
    assert [len(read.pages) for read in worker.answer_all(ReadPages, True)] == [10, 5]
    assert all(fetch.has_ended for fetch in fetches)


def test_a_failed_read_shares_none_of_its_pages_and_keeps_the_earlier_ones(worker):
    fetch = worker.fetch("a", BATCH_PAGES + 10)
    worker.answer_all(LookUpPages, hits)
    worker.answer(ReadPages, True)
    worker.answer(ReadPages, False)
    assert fetch.has_ended
    assert worker.host.count_cached(fetch.prompt.keys) == worker.host.tree.in_use == BATCH_PAGES


def test_a_read_gets_no_longer_than_computing_its_pages_would_take(worker):
    worker.tier.observe_step(num_tokens=10, seconds=1)
    worker.fetch("a", 30)
    worker.answer_all(LookUpPages, hits)
    assert worker.answer(ReadPages, True).seconds == pytest.approx(3)


def test_after_a_timeout_requests_skip_the_store_for_ever_longer(worker):
    for pause in (SHORTEST_PAUSE, 2 * SHORTEST_PAUSE):
        fetch = worker.fetch("a", 5)
        worker.answer(LookUpPages, None)
        assert fetch.has_ended
        worker.wait(pause - 1)
        assert worker.fetch("a", 5) is None
        worker.wait(1)


def test_a_fetch_waits_for_the_slots_of_an_earlier_one_but_not_long_for_others(worker):
    first = worker.fetch("a", 60)
    second = worker.fetch("b", 60)
    worker.answer_all(LookUpPages, hits)
    assert len(worker.answer_all(ReadPages, True)) == 1
    worker.wait(100)
    worker.tier.fetcher.release(first)
    worker.wait(0)
    assert len(worker.answer_all(ReadPages, True)) == 1

    worker.host.tree.lock(second.host_table.slots)  # As a load does.
    worker.tier.fetcher.release(second)
    third = worker.fetch("c", 60)
    worker.answer_all(LookUpPages, hits)
    assert not third.has_ended
    worker.wait(LIMITS.patience + 1)
    assert third.has_ended


def test_a_damaged_copy_is_not_read_again_even_if_the_store_cannot_delete_it(worker):
    fetch = worker.fetch("a", 5)
    worker.answer_all(LookUpPages, hits)
    read = worker.answer(ReadPages, True)
    worker.tier.fetcher.release(fetch)
    damaged = read.host_slots[2]
    assert worker.tier.end_load(read.host_slots * 2, [damaged]) == [damaged]
    assert worker.answer(DeletePages, None).pages == (read.pages[2],)
    # A copy that has passed one load can only have been damaged in the host tier.
    assert worker.tier.end_load(read.host_slots, [read.host_slots[1]]) == []

    worker.host.tree.drop_damaged(damaged)
    again = worker.fetch("a", 5)
    worker.answer(LookUpPages, hits)
    assert again.has_ended


def test_a_save_holds_no_page_and_drops_those_that_are_evicted_before_their_turn(worker):
    worker.compute("a", 48)
    worker.answer(LookUpPages, misses)
    assert len(worker.pending(WritePages)) == save.WRITES_AT_ONCE
    worker.device.check_idle()
    worker.device.flush()
    assert len(worker.answer_all(WritePages, written)) == save.WRITES_AT_ONCE
    assert worker.tier.stats()["storage_dropped_tokens_total"] == 16
    assert not worker.tier.has_unsaved_work


def test_pages_that_are_being_written_are_not_written_again(worker):
    worker.compute("a", 4)
    worker.compute("a", 5, first_new_page=4)
    worker.answer_all(LookUpPages, misses)
    assert [written(command) for command in worker.pending(WritePages)] == [4, 1]


def test_the_queue_of_saves_is_bounded_and_a_failure_empties_it(worker, monkeypatch):
    monkeypatch.setattr(save, "MAX_SAVES", 3)
    for salt in "abcde":
        worker.compute(salt, 1)
    assert worker.tier.stats()["storage_dropped_tokens_total"] == 2
    worker.answer(LookUpPages, misses)
    worker.answer(WritePages, None)
    worker.answer(LookUpPages, misses)
    worker.compute("f", 1)
    assert worker.tier.stats()["storage_dropped_tokens_total"] == 6
    assert not worker.in_flight and not worker.tier.has_unsaved_work


def test_a_slow_store_does_not_end_the_worker(worker):
    worker.compute("a", 1)
    worker.wait(1e6)
    worker.commands.check_progress()
    assert worker.commands


def test_a_short_fetch_does_not_wait_for_other_keys_long_reads():
    worker = Worker(host_pages=3000)
    worker.tier.observe_step(num_tokens=100, seconds=1)
    long_fetches = [worker.fetch(salt, 900) for salt in ("a/1", "a/2")]
    worker.answer_all(LookUpPages, hits)
    short = worker.fetch("b", 1)
    worker.answer_all(LookUpPages, hits)
    worker.wait(LIMITS.patience / 2)
    assert not short.has_ended
    worker.wait(LIMITS.patience)
    assert short.has_ended and not any(fetch.has_ended for fetch in long_fetches)


def test_the_answer_to_a_save_that_was_given_up_does_not_move_a_later_one():
    worker = Worker()
    prompt = worker.prompt("a", 90)
    table = PageTable.reserve(worker.device, [], 90)
    table.publish(prompt.keys, 90)
    worker.tier.saver.save(prompt, range(90))
    worker.tier.plan()
    worker.answer(LookUpPages, misses)
    while not worker.pending(LookUpPages):
        worker.answer(WritePages, written)
    worker.answer(WritePages, None)
    worker.wait(SHORTEST_PAUSE + 1)
    worker.tier.saver.save(prompt, range(5, 10))
    worker.answer(LookUpPages, hits)
    assert [len(command.run.keys) for command in worker.pending(LookUpPages)] == [6]
