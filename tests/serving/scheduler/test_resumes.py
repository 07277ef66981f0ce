"""Replies that outlive their workers. The simulation checks every reply's tokens as it ends."""

import pytest

from serving.errors import ErrorCode, drained
from tests.serving.scheduler.gateway import WORKER_TIMEOUT
from tests.serving.scheduler.test_bad_pages import PROMPT
from tests.serving.scheduler.test_checksums import change_running
from tests.serving.scheduler.test_scenarios import STATES, prompt, start

LENGTH = 100


def under_way(sim, **options):
    reply = sim.request(PROMPT, LENGTH, **options)
    sim.run_until(lambda: len(reply.calls[0].output) > 10)
    return reply, reply.calls[0]


def ending_of(sim, reply):
    sim.run_until(lambda: reply.ending)
    return getattr(reply.ending, "code", reply.ending)


def damage(sim, call):
    change_running(call, 5)
    sim.run_until(lambda: call.is_tainted)


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("fault", ["crash", "freeze", "drain"])
def test_a_stream_goes_on_from_its_tokens_on_another_decode_worker(fault, drafts):
    sim, _, _ = start(workers=2, drafts=drafts)
    reply, first = under_way(sim)
    if fault == "crash":
        sim.crash(first.decode.name)
    elif fault == "freeze":
        first.decode.node.frozen_until = sim.time + 100
    else:
        sim.stop(first, drained())
    assert ending_of(sim, reply) == "finished" and len(reply.output) == LENGTH
    _, second = reply.calls
    assert second.decode.name != first.decode.name and sim.time < WORKER_TIMEOUT + 3
    assert second.engine_request.prompt == (*PROMPT, *first.output)
    sim.settle()


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("state", STATES)
def test_a_worker_may_die_at_any_point_of_the_hand_off(state, role):
    sim, _, _ = start(workers=2)
    reply = sim.request(PROMPT, 5)
    sim.run_until(lambda: STATES[state](sim))
    sim.crash(getattr(reply.calls[0], role).name)
    assert ending_of(sim, reply) == "finished"
    sim.settle()


def test_a_long_stream_outlives_more_crashes_than_it_has_retries():
    sim, _, _ = start(workers=2, retries=1)
    reply = sim.request(PROMPT, 300)
    for _ in range(5):
        sim.run_until(lambda: len(reply.calls[-1].output) > 40)
        sim.crash(reply.calls[-1].decode.name)
    assert ending_of(sim, reply) == "finished" and len(reply.calls) == 6


def test_no_client_sees_an_error_while_workers_of_both_roles_crash_in_turn():
    sim, _, _ = start(workers=2, retries=10, storage_pages=400, slow_store=0.05, drafts=1)
    replies = []
    for name in list(sim.workers) * 3:
        for _ in range(2):
            replies.append(sim.request([*PROMPT[:20], *prompt(len(replies), 5)], 60))
        sim.run_until(lambda: replies[-1].sent)
        sim.crash(name)
    sim.settle()
    assert {reply.ending for reply in replies} == {"finished"} and sim.counts["resumed"] > 5


def test_a_preempted_stream_needs_no_new_try_when_its_prefill_worker_is_lost():
    sim, _, _ = start(workers=2)
    reply, call = under_way(sim)
    call.prefill.node.frozen_until = sim.time + 100
    call.decode.scheduler._preempt(call.request)
    assert ending_of(sim, reply) == "finished" and reply.calls == [call]


@pytest.mark.parametrize("cause", ["its last token", "a stop string", "a drain"])
@pytest.mark.parametrize("delivery", ["tokens", "whole"])
def test_damage_fails_a_stream_and_has_a_whole_reply_begun_again(cause, delivery):
    sim, _, _ = start(workers=2)
    stop_after = 30 if cause == "a stop string" else None
    reply, call = under_way(sim, delivery=delivery, stop_after=stop_after)
    damage(sim, call)
    if cause == "a drain":
        sim.stop(call, drained())
    if delivery == "whole":
        assert ending_of(sim, reply) == "finished"
        assert reply.calls[1].engine_request.prompt == tuple(PROMPT)
    else:
        assert ending_of(sim, reply) == ErrorCode.CORRUPT and reply.calls == [call]


def test_a_whole_reply_keeps_nothing_from_a_worker_that_died_with_damage():
    sim, _, _ = start(workers=2)
    reply, call = under_way(sim, delivery="whole")
    damage(sim, call)
    sim.crash(call.decode.name)
    assert ending_of(sim, reply) == "finished" and not any(token.taint for token in reply.sent)
