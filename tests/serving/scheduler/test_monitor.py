"""The monitor's rules, and its audits on the simulated workers."""

import itertools
import logging
from dataclasses import replace

import pytest

from serving.errors import ErrorCode
from serving.protocol.sampling import Token
from serving.scheduler.commands import DecodeStep, StepResult
from serving.scheduler.handoff import Open
from serving.scheduler.monitor import AcceptanceWindow, MonitorRules, page_errors
from tests.serving.scheduler.rows import DRAFTS, MODEL, PAGE
from tests.serving.scheduler.test_scenarios import finish, in_use, prompt, start

# Every request trips these rules, once it has a window of tokens.
ALWAYS = MonitorRules(window=16, min_accept_length=9, audits_per_minute=100)
BAD_PAGES = range(8, 16)


def first_trip(tokens, kept, rules=None):
    """The first rule to trip, and at which token. Steps have 3 drafts, and keep `kept` in turn."""
    window = AcceptanceWindow(rules or MonitorRules())
    tokens = iter(tokens)
    count = 0
    for size in itertools.cycle(kept):
        step = tuple(Token(token, 0) for token in itertools.islice(tokens, size))
        if not step:
            return None
        count += len(step)
        rule = window.observe(StepResult(step, (Token(0, 0),) * 3))
        if rule:
            return rule, count


def test_a_short_accept_length_trips_once_there_is_a_window_of_tokens():
    assert first_trip(range(1000), [1, 1, 2]) == ("short", 128)
    assert first_trip(range(1000), [1, 2]) is None


def test_only_the_latest_tokens_count():
    rule, count = first_trip(range(9000), [4] * 1000 + [1] * 1000)
    assert rule == "short" and 4000 + 70 < count < 4000 + 128


def test_copying_trips_only_the_bare_rule_and_a_loop_trips_both():
    assert first_trip(range(1000), [4]) is None
    assert first_trip(range(1000), [4], MonitorRules(min_repetition=0)) == ("loop", 128)
    for period in (1, 7, 300):
        assert first_trip((i % period for i in range(1000)), [4])[0] == "loop"
    assert first_trip((i % 7 for i in range(1000)), [4, 3]) is None


def test_a_few_wrong_rows_do_not_condemn_a_page_whatever_its_size():
    rows = [1.0] * 3 + [0.0] * 61 + [1.0] * 64 + [1.0]
    assert page_errors(rows, 64) == {0: 0, 1: 1, 2: 0}
    assert [page for page, error in page_errors(rows, 1).items() if error] == [64, 80, 96, 112]


def audited(**changes):
    return start(**{"drafts": 3, "monitor": ALWAYS} | changes)


def test_a_false_alarm_is_only_a_pause_and_the_next_comes_twice_as_late(caplog):
    caplog.set_level(logging.INFO)
    sim, prefill, decode = audited(accept=0)
    lengths = []

    def note_audits(peer, message, send=decode.send):
        if isinstance(message, Open) and message.audit:
            lengths.append(len(message.tokens))
        send(peer, message)

    decode.send = note_audits
    finish(sim, sim.submit(prompt(0, 10), 300))
    assert [later - earlier for earlier, later in itertools.pairwise(lengths)] == [32, 64, 128]
    assert decode.verdicts == {"healthy": 4}
    assert caplog.text.count("tripped the short rule (accept length 1.00, rate 0.00): healthy") == 4
    assert prefill.scheduler.stats()["monitor_audit_tokens_total"] == sum(lengths)
    assert len(prefill.scheduler.tree._by_key) == 4  # An audit leaves nothing in the cache.


def test_an_audit_needs_no_room_in_decodes_pool():
    sim, _, decode = audited(decode_pages=50, context_length=100)
    finish(sim, sim.submit(prompt(0, 80), 20))
    assert decode.verdicts == {"healthy": 1}


def test_a_generation_that_trips_on_its_last_step_does_not_end_before_the_verdict():
    sim, _, _ = audited(accept=1)
    call = sim.submit(prompt(0, 60), 17).miscompute(MODEL, BAD_PAGES)
    sim.settle()
    assert call.ending.code == ErrorCode.CORRUPT and len(call.output) == 13


def test_if_only_the_mtp_rows_differ_the_pages_go_and_the_request_lives():
    sim, prefill, decode = audited()
    call = sim.submit(prompt(0, 61), 30).miscompute(DRAFTS, BAD_PAGES)
    finish(sim, call)
    assert decode.verdicts == {"corrupt_drafts": 1} and call.request.preempted
    assert prefill.scheduler.stats()["cached_tokens_total"] == 8 * PAGE


@pytest.mark.parametrize("cause", ["prefill is gone", "it takes too long"])
def test_an_audit_that_fails_purges_nothing(cause):
    sim, prefill, decode = audited(prefill_timeout=3 if cause == "it takes too long" else 300)
    call = sim.submit(prompt(0, 61), 30).miscompute(MODEL, BAD_PAGES)
    sim.run_until(lambda: call.output)
    prefill.node.frozen_until = sim.time + 15
    finish(sim, call)
    sim.settle()
    assert decode.verdicts == {"unsettled": 1}
    assert finish(sim, sim.submit(prompt(0, 61), 1)).cached == 60


def test_past_the_budget_trips_are_only_counted():
    sim, _, decode = audited(monitor=replace(ALWAYS, audits_per_minute=2))
    finish(sim, *(sim.submit(prompt(i, 10), 30) for i in range(5)))
    assert decode.verdicts == {"healthy": 2, "skipped": 3}
    sim.run_for(60)
    finish(sim, sim.submit(prompt(0, 10), 30))
    assert decode.verdicts["healthy"] == 3


def test_a_hang_up_during_an_audit_leaks_nothing():
    sim, prefill, decode = audited(step_tokens=1)
    call = sim.submit(prompt(0, 200), 100)
    sim.run_until(lambda: call.request and call.request.audit)
    sim.run_for(0.4)
    sim.hang_up(call)
    sim.run_for(1)
    assert in_use(prefill, decode) == [0, 0] and decode.verdicts == {"unsettled": 1}


def test_the_next_step_is_issued_before_the_last_has_ended():
    sim, _, decode = audited(monitor=MonitorRules())
    call = sim.submit(prompt(0, 10), 100)
    sim.run_until(lambda: len(call.output) > 10)
    commands = [pending.command for pending in decode.scheduler.commands._pending.values()]
    assert [type(command) for command in commands] == [DecodeStep, DecodeStep]


def test_a_request_that_leaves_keeps_its_pages_held_until_the_steps_that_name_them_end():
    sim, _, decode = audited(monitor=MonitorRules())
    call = sim.submit(prompt(0, 10), 100)
    sim.run_until(lambda: len(call.output) > 10)
    pages = len(call.request.cache.page_table.slots)
    decode.scheduler.cancel(call.request)
    assert in_use(decode) == [pages]
    sim.run_for(1)
    assert in_use(decode) == [0]


def test_a_full_pool_does_not_cut_an_audit_short():
    sim, prefill, decode = audited(
        decode_pages=60, context_length=120, accept=0, monitor=MonitorRules(window=1000)
    )
    old = sim.submit(prompt(1, 4), 110)
    sim.run_until(lambda: old.output)
    decode.scheduler.decode_limits = replace(decode.scheduler.decode_limits, monitor=ALWAYS)
    young = sim.submit(prompt(0, 40), 17).miscompute(MODEL, BAD_PAGES)
    sim.run_until(lambda: young.output)
    prefill.node.frozen_until = sim.time + 5
    finish(sim, old)
    assert young.ending.code == ErrorCode.CORRUPT and not young.request.preempted
