"""Pages that were computed wrongly leave every tier, and fail the requests that read any copy."""

from dataclasses import replace

import pytest

from serving.errors import ErrorCode
from serving.scheduler.handoff import Purge
from serving.scheduler.monitor import MonitorRules
from serving.scheduler.request import RequestStatus
from tests.serving.scheduler.rows import DRAFTS, HUGE, MODEL, NAN, PAGE
from tests.serving.scheduler.test_monitor import ALWAYS, BAD_PAGES, audited
from tests.serving.scheduler.test_scenarios import finish, prompt

PROMPT = prompt(0, 61)
NEVER = MonitorRules(window=1000)
purges = pytest.mark.parametrize("lost", [(), (Purge,)], ids=["purge heard", "purge lost"])


def set_rules(decode, rules):
    """For the requests that come from now on."""
    decode.scheduler.decode_limits = replace(decode.scheduler.decode_limits, monitor=rules)


def suspect(sim, decode, **options):
    """Starts a request for PROMPT that will be audited. If it computes BAD_PAGES, it errs."""
    set_rules(decode, ALWAYS)
    call = sim.submit(PROMPT, 100, decode=decode.name, **options).miscompute(MODEL, BAD_PAGES)
    sim.run_until(lambda: call.output)
    set_rules(decode, NEVER)
    return call


def fail(sim, *calls, code=ErrorCode.CORRUPT):
    sim.run_until(lambda: all(call.ending for call in calls))
    assert [getattr(call.ending, "code", call.ending) for call in calls] == [code] * len(calls)


def found_corrupt(sim, decode, before_the_audit=lambda: None, **options):
    call = suspect(sim, decode, **options)
    before_the_audit()
    fail(sim, call)


def cache_wrong_pages(sim, kind=MODEL, **options):
    """The request is too short for the monitor."""
    return finish(sim, sim.submit(PROMPT, 1, **options).miscompute(kind, BAD_PAGES))


def trip(call):
    """Has the request's next step trip the monitor."""
    window = call.request.window

    def observe_and_trip(step):
        del window.observe
        window.observe(step)
        return "short"

    window.observe = observe_and_trip


def stream(sim, decode, tokens=PROMPT, **options):
    """Starts a request that never trips the monitor, and that outlasts the others."""
    set_rules(decode, NEVER)
    call = sim.submit(tokens, 330, decode=decode.name, **options)
    sim.run_until(lambda: call.output)
    return call


def branch(length):
    """A prompt that shares exactly its first `length` tokens with PROMPT."""
    return [*PROMPT[:length], (PROMPT[length] + 1) % 3]


def two_of_each(**changes):
    sim, prefill, decode = audited(workers=2, accept=0, **changes)
    other = sim.workers["Decode1"]
    other.cost = lambda _: 0.05
    set_rules(other, NEVER)
    return sim, prefill, decode, other


@purges
def test_corrupt_pages_leave_every_tier_and_everyone_who_read_them_fails(lost):
    sim, prefill, decode = audited(always_lose=lost, accept=0)
    call = suspect(sim, decode)
    reader, before = (sim.submit(branch(length), 300) for length in (19, 17))
    finish(sim, before)
    sim.settle()
    assert call.ending.code == reader.ending.code == ErrorCode.CORRUPT
    assert decode.verdicts == {"corrupt": 1}
    if not lost:
        keys = prefill.scheduler.keys.extend([], prefill.scheduler.keys.salt(""), PROMPT)
        assert [len(tree._by_key) for tree in prefill.trees] == [8, 8]
        assert [len(tree.match(keys)) for tree in prefill.trees] == [8, 8]
    assert finish(sim, sim.submit(PROMPT, 5)).cached == 8 * PAGE
    assert finish(sim, sim.submit(PROMPT, 5)).cached == 60  # The new copies are cached as usual.


def test_a_reader_of_only_the_good_pages_among_small_ones_that_were_judged_together_lives():
    sim, _, decode = audited(accept=0)
    call = sim.submit(PROMPT, 100).miscompute(MODEL, range(10, 16))
    sim.run_until(lambda: call.output)
    finish(sim, stream(sim, decode, branch(21)))
    assert call.ending.code == ErrorCode.CORRUPT


def test_wrong_mtp_rows_before_a_corrupt_page_fail_nobody():
    sim, _, decode = audited(accept=0)
    call = sim.submit(PROMPT, 100).miscompute(DRAFTS, BAD_PAGES).miscompute(MODEL, range(16, 24))
    sim.run_until(lambda: call.output)
    finish(sim, stream(sim, decode, branch(33)))
    assert call.ending.code == ErrorCode.CORRUPT
    assert finish(sim, sim.submit(PROMPT, 1)).cached == 8 * PAGE


def test_an_old_invalidation_that_returns_after_a_flush_spares_the_readers_of_the_new_copy():
    sim, _, decode = audited(accept=0)
    found_corrupt(sim, decode)
    healthy = stream(sim, decode)
    decode.scheduler.flush()
    finish(sim, sim.submit(PROMPT, 1))
    assert not healthy.ending
    finish(sim, healthy)
    assert decode.verdicts == {"corrupt": 1}


@pytest.mark.parametrize("preempted", [False, True])
def test_one_prefill_workers_invalidation_spares_the_readers_of_anothers_copy(preempted):
    sim, _, decode, other = two_of_each()
    healthy = stream(sim, other, prefill="Prefill1")
    if preempted:
        other.scheduler._preempt(healthy.request)
    found_corrupt(sim, decode)
    finish(sim, sim.submit(PROMPT, 1, decode="Decode1"))
    assert not healthy.ending
    finish(sim, healthy)
    assert not other.verdicts  # Nor was it paused.


def test_a_reader_of_another_workers_copy_fails_with_no_audit_of_its_own():
    sim, _, decode, other = two_of_each()
    cache_wrong_pages(sim)
    reader = stream(sim, other)
    found_corrupt(sim, decode)
    assert not reader.ending
    # Any request's first token brings the invalidation.
    finish(sim, sim.submit(prompt(1, 5), 1, decode="Decode1"))
    assert reader.ending.code == ErrorCode.CORRUPT and not other.verdicts


@pytest.mark.parametrize("is_reader", [False, True], ids=["a bystander's", "the reader's own"])
def test_an_audits_first_token_brings_invalidations_as_any_other_does(is_reader):
    sim, _, decode, other = two_of_each()
    cache_wrong_pages(sim)
    reader = stream(sim, other)
    audited_call = reader if is_reader else stream(sim, other, prompt(1, 5))
    found_corrupt(sim, decode)
    trip(audited_call)
    fail(sim, reader)
    assert len(reader.output) < 100
    sim.settle()
    assert other.verdicts == ({"unsettled": 1} if is_reader else {"healthy": 1})


def test_a_reader_of_another_ranks_copy_fails_too():
    sim, _, decode = audited(ranks=2, accept=0)
    cache_wrong_pages(sim)
    reader = stream(sim, decode)
    call = suspect(sim, decode)
    fail(sim, call, reader)
    assert call.rank != reader.rank and decode.verdicts == {"corrupt": 1}


@pytest.mark.parametrize("leaves_by", ["a stop", "a hang-up"])
def test_a_verdict_stands_if_its_request_leaves_during_the_check_that_follows(leaves_by):
    sim, _, decode = audited(accept=0)
    call = suspect(sim, decode)
    sim.run_until(lambda: call.request.audit and call.request.audit.result)
    if leaves_by == "a stop":
        sim.stop(call)
        fail(sim, call)
    else:
        sim.hang_up(call)
    sim.settle()
    assert decode.verdicts == {"corrupt": 1}
    assert finish(sim, sim.submit(PROMPT, 1)).cached == 8 * PAGE


def test_a_request_that_read_the_page_before_it_was_preempted_fails():
    sim, _, decode = audited(accept=0, running=2)
    cache_wrong_pages(sim)
    reader = stream(sim, decode)

    def preempt():
        decode.scheduler._preempt(reader.request)
        decode.scheduler.decode_limits = replace(decode.scheduler.decode_limits, running=1)

    found_corrupt(sim, decode, preempt)
    assert reader.ending.code == ErrorCode.CORRUPT


def test_wrong_mtp_rows_leave_a_reader_on_another_worker_alone():
    sim, _, decode, other = two_of_each()
    cache_wrong_pages(sim, DRAFTS)
    reader = stream(sim, other)
    sim.submit(PROMPT, 30)
    sim.run_until(lambda: decode.verdicts)
    later = stream(sim, other)
    readers_pages = reader.request.cache.page_table.slots
    assert set(later.request.cache.page_table.slots) & set(readers_pages) == set(readers_pages[:8])
    finish(sim, reader)
    assert not other.verdicts


@pytest.mark.parametrize("scores", [False, True])
def test_another_decode_worker_drops_its_copy_before_it_answers_from_it(scores, monkeypatch):
    # As if so many others had been found since that this one is no longer announced.
    monkeypatch.setattr("serving.scheduler.prefill.ANNOUNCED_CORRUPTIONS", 0)
    sim, _, decode, other = two_of_each()
    keys = cache_wrong_pages(sim, decode="Decode1").request.keys
    found_corrupt(sim, decode)
    assert len(other.trees[0].match(keys)) == len(keys)
    calls = [sim.submit(PROMPT, 5, decode="Decode1", scores_prompt=scores) for _ in range(2)]
    finish(sim, *calls)
    assert not any(MODEL in call.wrongs for call in calls)
    received = other.scheduler.receiver.tokens_received
    assert not finish(sim, sim.submit(PROMPT, 5, decode="Decode1")).request.preempted
    # The new copy is cached as usual.
    assert other.scheduler.receiver.tokens_received == received + 1


def test_prefills_own_copy_of_an_earlier_page_goes_when_what_it_computed_from_it_is_bad():
    sim, _, _, _ = two_of_each()
    finish(
        sim,
        sim.submit(PROMPT[:17], 1, prefill="Prefill1"),
        sim.submit(PROMPT[:17], 1, decode="Decode1").miscompute(MODEL, range(3, 4)),
    )
    fail(sim, sim.submit(PROMPT, 30))
    sim.settle()
    assert MODEL not in finish(sim, sim.submit(PROMPT, 30)).wrongs


def test_a_prompt_whose_page_is_invalidated_while_it_is_prefilled_is_prefilled_again():
    sim, prefill, decode = audited(accept=0)
    longer = []

    def begin_a_longer_prompt():
        sim.run_until(lambda: sim.calls[0].request.audit and sim.counts["Compare"])
        prefill.scheduler.prefill_limits = replace(prefill.scheduler.prefill_limits, step_tokens=2)
        longer.append(sim.submit(PROMPT + prompt(1, 300), 1))

    found_corrupt(sim, decode, begin_a_longer_prompt)
    assert longer[0].request.status is RequestStatus.RECEIVING
    assert finish(sim, *longer).request.preempted and longer[0].cached == 8 * PAGE


def test_a_prefill_worker_that_falls_silent_is_no_corruption():
    sim, prefill, _ = audited()
    prefill.node.frozen_until = sim.time + 60
    lost = sim.submit(prompt(1, 10), 1)
    sim.run_until(lambda: lost.ending)
    assert lost.ending.code == ErrorCode.NO_CACHE


def test_a_lost_purge_is_repeated_for_the_other_decode_workers_sake_and_then_no_more():
    sim, _, decode = audited(workers=2, always_lose=(Purge,))
    found_corrupt(sim, decode)
    sim.setup = replace(sim.setup, always_lose=())
    sim.run_for(5)
    assert finish(sim, sim.submit(PROMPT, 1, decode="Decode1")).cached == 8 * PAGE
    assert sim.counts["Purge"] == 2


def test_a_flush_of_decode_does_not_lose_an_invalidation():
    sim, _, decode = audited(always_lose=(Purge,))
    found_corrupt(sim, decode, decode.scheduler.flush)
    decode.scheduler.flush()
    assert finish(sim, sim.submit(PROMPT, 1)).cached == 8 * PAGE


@purges
@pytest.mark.parametrize("kind", [HUGE, NAN], ids=["found by decode", "found by prefill"])
def test_logits_that_are_not_finite_drop_that_requests_pages_on_both_sides_and_no_others(
    kind, lost
):
    sim, _, _ = audited(always_lose=lost, monitor=NEVER, host_pages=200)
    others = [(PROMPT, "another key"), (prompt(1, 61), "")]
    finish(sim, *(sim.submit(tokens, 1, salt=salt) for tokens, salt in others))
    finish(sim, sim.submit(PROMPT[:9], 1))
    fail(sim, sim.submit(PROMPT, 5).miscompute(kind, range(5, 6)), code=ErrorCode.NOT_FINITE)
    assert finish(sim, sim.submit(PROMPT, 5)).cached == 0
    for tokens, salt in others:
        assert finish(sim, sim.submit(tokens, 1, salt=salt)).cached == 60
