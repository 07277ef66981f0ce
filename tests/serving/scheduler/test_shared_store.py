"""The storage tier behind whole workers, which share a store that outlives them."""

import pytest

from serving.scheduler.storage.base import StorageLimits
from tests.serving.scheduler.pages import FLIPPED
from tests.serving.scheduler.rows import MODEL, PAGE
from tests.serving.scheduler.test_bad_pages import PROMPT, found_corrupt
from tests.serving.scheduler.test_checksums import (
    CACHED,
    HOST,
    change_cached,
    every_change,
    failures,
    warm,
)
from tests.serving.scheduler.test_monitor import audited
from tests.serving.scheduler.test_scenarios import finish

STORE = {"storage_pages": 400, "workers": 2}


def after_restart(sim, **options):
    """Serves PROMPT from new workers, whose memory is empty."""
    sim.crash("Prefill0")
    sim.crash("Decode0")
    call = finish(sim, sim.submit(PROMPT, 5, **options))
    sim.settle()
    return call


def name_of(sim, page):
    keys = sim.calls[0].request.keys
    return next(name for name in sim.store.objects if keys[page].hex().startswith(name[2:]))


@pytest.mark.parametrize("colocated", [False, True])
def test_stored_pages_outlive_their_worker_and_serve_another(colocated):
    sim, _, _ = warm(**STORE, colocated=colocated)
    assert after_restart(sim).cached == CACHED
    assert finish(sim, sim.submit(PROMPT, 5, "Prefill1", "Decode1")).cached == CACHED
    assert after_restart(sim, salt="another").cached == 0


@every_change
def test_a_damaged_object_is_computed_again_and_replaced_and_the_others_stay(how):
    sim, _, _ = warm(**STORE)
    before = dict(sim.store.objects)
    damaged = name_of(sim, 5)
    sim.store.change(damaged, how)
    assert after_restart(sim).cached == 5 * PAGE
    assert failures(sim.workers["Prefill0"]) == {"storage": 1}
    assert [name for name in before if sim.store.objects[name] != before[name]] == [damaged]
    assert after_restart(sim).cached == CACHED


def test_a_missing_object_is_a_miss_from_there_on_and_is_written_again():
    sim, _, _ = warm(**STORE)
    del sim.store.objects[name_of(sim, 5)]
    assert after_restart(sim).cached == 5 * PAGE
    assert after_restart(sim).cached == CACHED


def test_a_page_that_is_damaged_on_the_device_and_on_the_host_comes_from_the_store():
    sim, prefill, _ = warm(**STORE)
    change_cached(prefill, 5)
    change_cached(prefill, 5, tier=HOST)
    assert finish(sim, sim.submit(PROMPT, 5)).cached == CACHED
    assert failures(prefill) == {"device": 1, "host": 1} and not sim.counts["DeletePages"]


def test_every_object_may_be_damaged_at_once():
    sim, _, _ = warm(**STORE)
    for name in list(sim.store.objects):
        sim.store.change(name, FLIPPED)
    assert after_restart(sim).cached == 0
    assert after_restart(sim).cached == CACHED


@pytest.mark.parametrize("first_hung", ["LookUpPages", "ReadPages"])
def test_a_store_that_hangs_delays_one_request_a_little_and_is_used_again_later(first_hung):
    sim, _, _ = warm(**STORE)
    limits = StorageLimits()
    most_delay = limits.first_look_up if first_hung == "LookUpPages" else limits.patience
    before = sim.counts[first_hung]
    call = sim.submit(PROMPT, 5, "Prefill1", "Decode1")
    sim.run_until(lambda: sim.counts[first_hung] > before)
    sim.store.hangs_until = sim.time + 100
    assert finish(sim, call).cached == 0 and call.ended_at - call.sent_at < most_delay + 0.5
    call = finish(sim, sim.submit(PROMPT, 5, "Prefill1", "Decode1", salt="another"))
    assert call.ended_at - call.sent_at < limits.first_look_up
    sim.run_for(200)
    sim.workers["Prefill1"].trees[0].flush()
    sim.workers["Prefill1"].trees[HOST].flush()
    assert finish(sim, sim.submit(PROMPT, 5, "Prefill1", "Decode1")).cached == CACHED


@pytest.mark.parametrize("namespace", [None, ""])
def test_a_flush_outlives_its_worker_and_covers_a_prompt_that_is_being_computed(namespace):
    sim, prefill, _ = warm(**STORE)
    call = sim.submit([*PROMPT, *PROMPT], 1)
    sim.run_until(lambda: prefill.scheduler.running)
    prefill.scheduler.flush(namespace)
    finish(sim, call)
    sim.settle()
    assert after_restart(sim).cached == 0


def test_pages_that_were_computed_wrongly_do_not_come_back_from_the_store():
    sim, _, decode = audited(**STORE)
    found_corrupt(sim, decode)
    sim.settle()
    call = after_restart(sim)
    assert call.cached == 8 * PAGE and MODEL not in call.wrongs
    assert after_restart(sim).cached == CACHED
