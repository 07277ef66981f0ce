"""Seeded searches for wrong reads, errors with no cause, requests that never end, and leaks."""

import secrets
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from experiments.unsafe import NoAnswer, NoAnswerNoGeneration, NoGeneration
from kvstore.lineage import Lineage
from serving.scheduler.checks import Checker
from serving.scheduler.decode import DecodeScheduler
from serving.scheduler.handoff import Closed, Timing
from serving.scheduler.monitor import MonitorRules
from serving.scheduler.request import Request
from tests.serving.scheduler.rows import Violation
from tests.serving.scheduler.simulation import Setup, Simulation

# Rules that healthy requests trip often.
JUMPY = MonitorRules(window=4, min_accept_length=2, audits_per_minute=100)
FAULTS = {
    "lose": 0.02,
    "repeat": 0.05,
    "delay": 0.02,
    "stall": 0.02,
    "hang_up": 0.2,
    "stop": 0.1,
    "change_at_rest": 0.5,
    "change_in_flight": 0.02,
    "slow_store": 0.01,
    "crash": 0.01,
    "freeze": 0.005,
}
EVERY_FAULT = Setup(
    **FAULTS,
    storage_pages=400,
    gateway=0.5,
    steered=0.3,
    flush=0.01,
    miscompute=0.2,
    drafts=3,
    monitor=JUMPY,
)
# Its workers stay up, so that damage can spread.
STEADY = replace(
    EVERY_FAULT, crash=0, freeze=0, stall=0, delay=0.002, decode_pages=64, prefill_timeout=60
)
SLOW_COPIES = Setup(stall=0.1, hang_up=0.3, repeat=0.05, delay=0.02)
SEEDS = range(10)

both_arrangements = pytest.mark.parametrize(
    "colocated", [False, True], ids=["separate", "colocated"]
)


@pytest.fixture(autouse=True, scope="module")
def checks_lag_behind_steps():
    """At the real pace, no check of these short contexts would ever wait."""
    with mock.patch("serving.scheduler.checks.TOKENS_PER_STEP", 8):
        yield


@pytest.fixture(autouse=True, scope="module")
def short_check_interval():
    """These replies are too short for the real one."""
    with mock.patch("serving.scheduler.checks.CHECK_INTERVAL", 12):
        yield


def rate(highest):
    return st.sampled_from([0, highest / 10, highest])


setups = st.builds(
    Setup,
    workers=st.integers(1, 3),
    colocated=st.booleans(),
    ranks=st.integers(1, 3),
    prefill_pages=st.integers(24, 80),
    decode_pages=st.integers(24, 60),
    host_pages=st.sampled_from([0, 5, 100]),
    storage_pages=st.sampled_from([0, 10, 400]),
    gateway=st.sampled_from([0, 0.5, 1]),
    steered=rate(1),
    step_tokens=st.sampled_from([1, 3, 8, 64]),
    running=st.integers(1, 12),
    queue=st.sampled_from([2, 16]),
    transit_pages=st.sampled_from([32, 128]),
    prefill_timeout=st.sampled_from([0.1, 4, 60]),
    drafts=st.sampled_from([0, 1, 3, 5]),
    monitor=st.sampled_from([MonitorRules(), JUMPY]),
    miscompute=rate(0.5),
    change_at_rest=rate(0.9),
    change_in_flight=rate(0.3),
    stop=rate(0.5),
    slow_store=rate(0.3),
    lose=rate(0.2),
    repeat=rate(0.3),
    delay=rate(0.2),
    stall=rate(0.2),
    hang_up=rate(0.6),
    crash=rate(0.05),
    freeze=rate(0.02),
    flush=rate(0.1),
)


def search(setup, events=4000, seeds=SEEDS):
    """The counts of all the seeds' runs together."""
    counts = Counter()
    for number in seeds:
        counts.update(Simulation(number, setup).load(events).counts)
    return counts


@settings(max_examples=40)
@given(st.integers(0, 2**32), setups)
def test_random_faults_give_no_wrong_read_no_error_without_a_cause_and_no_leak(number, setup):
    assert all(call.ending for call in Simulation(number, setup).load(1500).calls)


def with_every_fault(seeds):
    """The seeds take turns at each kind of setup, and every third one is colocated."""
    few_audits = replace(EVERY_FAULT, monitor=replace(JUMPY, audits_per_minute=5))
    kinds = [EVERY_FAULT, STEADY, EVERY_FAULT, STEADY, few_audits]
    counts = Counter()
    for number in seeds:
        print("seed", number)
        setup = replace(kinds[number % len(kinds)], colocated=number % 3 == 1)
        counts.update(Simulation(number, setup).load(10_000).counts)
    return counts


@pytest.mark.slow
def test_the_faults_reach_every_outcome():
    counts = with_every_fault(range(20))
    endings = ("stop", "length", "lost", "no_cache", "corrupt_cache", "not_finite", "draining")
    verdicts = ("healthy", "damaged", "corrupt", "corrupt_drafts", "skipped")
    commands = (
        "PrefillStep",
        "RunLayers",
        "Withdraw",
        "ReadPages",
        "DeletePages",
        "StartConstraint",
    )
    tiers = (
        "prefill device",
        "prefill host",
        "prefill storage",
        "decode device",
        "decode transfer",
    )
    replies = ("replies finished", "retried", "resumed", "tainted tokens")
    others = ("loaded", "num_retracted_requests_total", "stale_writes_dropped_total")
    for seen in (*endings, *verdicts, *commands, *tiers, *replies, *others):
        assert counts[seen] >= 10, (seen, counts)


@pytest.mark.soak
def test_faults_do_no_harm_in_a_million_events_from_fresh_seeds():
    """A failure prints its seed and its setup. Make a test of them."""
    first = secrets.randbits(32)
    counts = with_every_fault(range(first, first + 50))

    @seed(first)
    @settings(max_examples=55, derandomize=False)
    @given(st.integers(0, 2**32), setups)
    def run(number, setup):
        counts.update(Simulation(number, setup).load(10_000).counts)

    run()
    assert counts["events"] >= 1_000_000


class ReachedByAll(Lineage):
    def is_reached_by(self, invalidation):
        return True


@both_arrangements
def test_it_finds_a_victim_that_read_no_bad_page(colocated, monkeypatch):
    monkeypatch.setattr(Request, "lineage_read", ReachedByAll())
    with pytest.raises(AssertionError, match="no cause: the request's cache was found corrupt"):
        search(replace(STEADY, colocated=colocated))


@pytest.mark.parametrize(
    ("owner", "check", "complaint"),
    [
        (Checker, "check_hit", "damaged before its first check"),
        (Checker, "check_arrival", "damaged before its first check"),
        (DecodeScheduler, "_check_before_leaving", "a reply from changed bytes ended"),
        (Checker, "relabel", "its bytes had not changed"),
    ],
    ids=["hit", "arrival", "last", "relabel"],
)
def test_it_finds_what_a_missing_check_lets_through(owner, check, complaint, monkeypatch):
    monkeypatch.setattr(owner, check, lambda *_: None)
    with pytest.raises(Violation, match=complaint):
        search(Setup(change_at_rest=1, change_in_flight=0.02), seeds=range(10, 20))


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [0, 3])
def test_without_faults_every_request_finishes_however_often_it_is_preempted_or_audited(drafts):
    setup = Setup(
        workers=1,
        ranks=1,
        decode_pages=24,
        prefill_timeout=1000,
        queue=1000,
        drafts=drafts,
        monitor=JUMPY,
    )
    counts = search(setup, 2000, seeds=range(5))
    counts += search(replace(setup, colocated=True), 2000, seeds=range(5, 9))
    assert counts["finished"] > 200 and not counts["failed"]
    assert counts["num_retracted_requests_total"] > 10 and counts["loaded"] > 10
    assert not counts["corrupt"] and not counts["corrupt_drafts"]
    if drafts:
        assert counts["healthy"] > 10


def test_it_finds_race_1_with_neither_the_answer_nor_the_generation():
    with pytest.raises(Violation):
        search(replace(SLOW_COPIES, receiver=NoAnswerNoGeneration))


def test_it_finds_race_1_without_the_generation_when_answers_are_lost():
    with pytest.raises(Violation):
        search(replace(SLOW_COPIES, receiver=NoGeneration, always_lose=(Closed,)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"receiver": NoAnswer}, {"always_lose": (Closed,)}], ids=["unasked", "lost"]
)
def test_the_generation_is_enough_without_an_answer(change):
    counts = search(replace(SLOW_COPIES, **change), 2000)
    assert counts["stale_writes_dropped_total"]


def test_the_answer_is_enough_while_it_always_comes():
    patient = Timing(silence=1000, lease=1000, offer=1000, tombstone=2000)
    counts = search(replace(SLOW_COPIES, receiver=NoGeneration, timing=patient), 2000)
    assert counts["Abort"]
