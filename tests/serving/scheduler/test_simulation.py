"""Seeded searches for a wrong read, a request that never ends, or a leak."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.unsafe import NoAnswer, NoAnswerNoGeneration, NoGeneration
from serving.scheduler.handoff import Closed, Timing
from serving.scheduler.monitor import Rules
from tests.serving.scheduler.nodes import Violation
from tests.serving.scheduler.simulation import Setup, Simulation

JUMPY = Rules(window=4, min_accept_length=2, audits_per_minute=100)
FAULTS = {"lose": 0.02, "repeat": 0.05, "delay": 0.02, "stall": 0.02, "hang_up": 0.2, "crash": 0.01, "freeze": 0.005}
EVERY_FAULT = Setup(**FAULTS, flush=0.01, alarm=0.1, drafts=3, monitor=JUMPY)
SLOW_COPIES = Setup(stall=0.1, hang_up=0.3, repeat=0.05, delay=0.02)
SEEDS = range(10)


def rate(highest):
    return st.sampled_from([0, highest / 10, highest])


setups = st.builds(
    Setup,
    workers=st.integers(1, 3),
    ranks=st.integers(1, 3),
    prefill_pages=st.integers(24, 80),
    decode_pages=st.integers(24, 60),
    host_pages=st.sampled_from([0, 5, 100]),
    step_tokens=st.sampled_from([1, 3, 8, 64]),
    running=st.integers(1, 12),
    queue=st.sampled_from([2, 16]),
    parcel_pages=st.sampled_from([32, 128]),
    prefill_timeout=st.sampled_from([0.1, 4, 60]),
    drafts=st.sampled_from([0, 1, 3, 5]),
    monitor=st.sampled_from([Rules(), JUMPY]),
    alarm=rate(0.5),
    lose=rate(0.2),
    repeat=rate(0.3),
    delay=rate(0.2),
    stall=rate(0.2),
    hang_up=rate(0.6),
    crash=rate(0.05),
    freeze=rate(0.02),
    flush=rate(0.1),
)


def search(setup, events=4000):
    return [Simulation(seed, setup).load(events) for seed in SEEDS]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), setups)
def test_no_faults_give_a_wrong_read_or_a_leak(seed, setup):
    assert all(call.ending for call in Simulation(seed, setup).load(1500).calls)


def test_nor_does_a_seed_that_bars_pages_again_and_again():
    assert Simulation(23108, EVERY_FAULT).load(10_000).counts["corrupt"]


@pytest.mark.slow
def test_none_do_in_a_million_events():
    counts, thrifty = Counter(), replace(EVERY_FAULT, monitor=replace(JUMPY, audits_per_minute=5))
    for seed in range(50):  # These alone must reach every outcome, whatever Hypothesis draws.
        counts.update(Simulation(seed, EVERY_FAULT if seed % 5 else thrifty).load(10_000).counts)
    for seen in ("finished", "failed", "lost", "loaded", "num_retracted_requests_total", "stale_writes_dropped_total"):
        assert counts[seen] > 50, counts
    assert min(counts[verdict] for verdict in ("healthy", "corrupt", "corrupt_drafts", "skipped")) > 50, counts

    @settings(max_examples=55, deadline=None, derandomize=True)
    @given(st.integers(0, 2**32), setups)
    def run(seed, setup):
        counts.update(Simulation(seed, setup).load(10_000).counts)

    run()
    assert counts["events"] >= 1_000_000


@pytest.mark.parametrize("drafts", [0, 3])
def test_without_faults_every_request_finishes_however_often_it_is_preempted_or_audited(drafts):
    setup = Setup(workers=1, ranks=1, decode_pages=24, prefill_timeout=1000, queue=1000, drafts=drafts, monitor=JUMPY)
    counts = sum((sim.counts for sim in search(setup, 2000)), Counter())
    assert counts["finished"] > 200 and not counts["failed"]
    assert counts["num_retracted_requests_total"] > 10 and counts["loaded"] > 10
    assert not counts["corrupt"] + counts["corrupt_drafts"] and (counts["healthy"] > 10 or not drafts)


def test_it_finds_race_1_with_neither_the_answer_nor_the_generation():
    with pytest.raises(Violation):
        search(replace(SLOW_COPIES, receiver=NoAnswerNoGeneration))


def test_it_finds_race_1_without_the_generation_when_answers_are_lost():
    with pytest.raises(Violation):
        search(replace(SLOW_COPIES, receiver=NoGeneration, always_lose=(Closed,)))


@pytest.mark.parametrize("change", [{"receiver": NoAnswer}, {"always_lose": (Closed,)}], ids=["unasked", "lost"])
def test_the_generation_is_enough_without_an_answer(change):
    assert sum(sim.counts["stale_writes_dropped_total"] for sim in search(replace(SLOW_COPIES, **change), 2000))


def test_the_answer_is_enough_while_it_always_comes():
    patient = Timing(silence=1000, lease=1000, offer=1000, tombstone=2000)
    assert sum(sim.counts["Abort"] for sim in search(replace(SLOW_COPIES, receiver=NoGeneration, timing=patient), 2000))
