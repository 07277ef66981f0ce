"""Single scenarios on the simulated workers: deadlines, bounds and what is cached."""

import itertools
import random
from dataclasses import replace

import pytest

from kvstore.lineage import Lineage
from kvstore.parcels import PageBudget, sizes_within
from serving.errors import WorkerError
from serving.protocol.messages import PrefillResult
from serving.scheduler.commands import DecodeStep, Export, PrefillStep, Pull, RunLayers, Source
from serving.scheduler.handoff import (
    Abort,
    Ack,
    AttemptState,
    Closed,
    FirstToken,
    Offer,
    Open,
    Timing,
)
from serving.scheduler.request import RequestStatus
from tests.serving.scheduler.nodes import NUM_LAYERS
from tests.serving.scheduler.rows import PAGE
from tests.serving.scheduler.simulation import Setup, Simulation

ROOMY = Setup(
    workers=1,
    ranks=1,
    prefill_pages=400,
    decode_pages=400,
    context_length=400,
    queue=256,
    prefill_timeout=300,
)


def start(**changes):
    sim = Simulation(0, replace(ROOMY, **changes))
    return sim, sim.workers["Prefill0"], sim.workers["Decode0"]


def prompt(seed, length):
    return random.Random(seed).choices(range(3), k=length)


def finish(sim, *calls):
    """Runs until the calls have ended, which they must do without an error. Returns the first."""
    sim.run_until(lambda: all(call.ending for call in calls))
    assert [call.ending for call in calls] == ["finished"] * len(calls)
    return calls[0]


def in_use(*workers):
    return [worker.scheduler.stats()["kv_pages_in_use"] for worker in workers]


def test_when_most_of_a_backlog_times_out_both_sides_are_free_within_a_second():
    sim, prefill, decode = start(prefill_timeout=1, running=200, decode_pages=8000)
    calls = [sim.submit(prompt(i, 60), 1) for i in range(200)]
    sim.run_until(lambda: all(call.ending for call in calls))
    assert sim.counts["failed"] >= 180 and max(call.ended_at for call in calls) < 1.3
    sim.run_for(0.5)
    assert in_use(prefill, decode) == [0, 0] and prefill.is_idle() and decode.is_idle()
    finish(sim, sim.submit(prompt(-1, 60), 5))


def test_an_abort_on_prefill_reaches_decode_at_once():
    sim, prefill, decode = start(step_tokens=1)
    call = sim.submit(prompt(0, 300), 5)
    sim.run_for(0.2)
    sim.hang_up(call, on_decode=False)
    sim.run_for(0.2)
    assert call.ending.status == 503 and in_use(prefill, decode) == [0, 0]


STATES = {
    "before it hears of the attempt": lambda sim: sim.counts["Open"],
    "queued": lambda sim: sim.counts["Alive"],
    "computing": lambda sim: sim.counts["PrefillStep"] == 2,
    "exporting": lambda sim: sim.counts["Export"],
    "offered": lambda sim: sim.counts["Offer"],
    "being pulled": lambda sim: sim.counts["Pull"] == 2,
    "partly landed": lambda sim: sim.counts["Commit"] == 2,
    "first token sent": lambda sim: sim.counts["FirstToken"],
}


@pytest.mark.parametrize("restarts", [True, False], ids=["restarted", "gone"])
@pytest.mark.parametrize("state", STATES)
def test_prefill_dying_in_any_state_ends_the_request_in_time_and_leaks_nothing(state, restarts):
    sim, prefill, decode = start()
    call = sim.submit(prompt(0, 60), 5)
    sim.run_until(lambda: STATES[state](sim))
    died = sim.time
    prefill.node.dead = True
    timing = ROOMY.timing
    if restarts:
        sim.crash("Prefill0")
    sim.run_until(lambda: call.ending, timing.silence + 1)
    if restarts and state == "before it hears of the attempt":
        assert call.ending == "finished"  # Decode repeats its `Open`, and the new process gets it.
    else:
        assert call.ending.status == 503
    sim.run_until(lambda: in_use(decode) == [0], timing.lease + 1)
    assert sim.time - died < 30
    sim.crash("Prefill0")
    finish(sim, sim.submit(prompt(0, 60), 5))
    sim.settle()


def test_aborted_slots_stay_in_quarantine_until_the_lease_ends_if_no_answer_comes():
    sim, _, decode = start(always_lose=(Closed,), step_tokens=1)
    call = sim.submit(prompt(0, 300), 5)
    sim.run_for(0.1)
    sim.hang_up(call, on_prefill=False)
    sim.run_for(ROOMY.timing.lease - 0.5)
    assert in_use(decode) == [300 // PAGE] and ROOMY.timing.lease <= 30
    sim.run_for(1)
    assert in_use(decode) == [0]


def test_an_abort_that_overtakes_its_attempt_leaves_a_tombstone():
    sim, prefill, decode = start(always_lose=(Open,))
    call = sim.submit(prompt(0, 20), 5)
    sim.run_for(0.1)
    opening = call.request.attempt.opening
    sim.hang_up(call, on_prefill=False)
    sim.run_for(0.1)
    prefill.node.later(0, lambda: prefill.scheduler.receive(decode.name, opening))
    sim.run_for(0.1)
    assert not sim.counts["PrefillStep"] and in_use(prefill, decode) == [0, 0]


def test_a_hang_up_on_prefill_that_overtakes_the_attempt_refuses_it():
    sim, _, _ = start(always_lose=(Open,))
    call = sim.submit(prompt(0, 20), 5)
    sim.run_for(0.1)
    sim.hang_up(call, on_decode=False)
    sim.setup = ROOMY
    sim.run_until(lambda: call.ending)
    assert call.ending.status == 503 and not sim.counts["PrefillStep"]


@pytest.mark.parametrize("kind", [Open, Offer, FirstToken, Ack, Abort])
def test_a_lost_message_is_repeated(kind):
    sim, prefill, decode = start(always_lose=(kind,), step_tokens=1)
    calls = [sim.submit(prompt(i, 40), 5) for i in range(2)]
    sim.run_for(0.1)
    sim.hang_up(calls[1], on_prefill=False)
    sim.run_for(2)
    sim.setup = ROOMY
    finish(sim, calls[0])
    sim.run_until(lambda: in_use(prefill, decode) == [0, 0])
    assert sim.time < 5
    sim.settle()


def test_prefill_holds_nothing_for_a_job_until_decode_asks():
    sim, prefill, _ = start(always_lose=(Open,))
    sim.submit(prompt(0, 40), 5)
    sim.run_for(5)
    assert in_use(prefill) == [0] and not sim.counts["PrefillStep"]


def test_workers_that_differ_do_not_pair():
    sim, prefill, _ = start()
    prefill.scheduler.limits = replace(prefill.limits, fingerprint="other weights")
    call = sim.submit(prompt(0, 40), 5)
    sim.settle()
    assert "differ" in call.ending.message and not sim.counts["PrefillStep"]


def test_an_offer_of_pages_that_have_already_come_ends_the_attempt():
    sim, _, decode = start(step_tokens=1)
    call = sim.submit(prompt(0, 300), 5)
    sim.run_until(lambda: sim.counts["Commit"])
    attempt = call.request.attempt
    source = sim.workers["Prefill0"].scheduler.sender.sources[0]
    call.provoked = True
    decode.scheduler.receive("Prefill0", Offer(attempt.opening.ticket, 1, 0, 1, source, Lineage()))
    assert attempt.state is AttemptState.ABORTED and "not asked for" in call.ending.message


def test_parcels_from_before_and_after_a_restart_of_prefill_that_do_not_fit_are_refused():
    sim, _, _ = start()
    call = sim.submit(prompt(0, 300), 5)
    sim.run_until(lambda: sim.counts["Commit"])
    sim.setup = replace(sim.setup, always_lose=(Closed,))
    sim.crash("Prefill0")
    late_open = call.request.attempt.opening
    sim.workers["Prefill0"].scheduler.receive("Decode0", late_open)
    sim.settle()
    assert "were not asked for" in call.ending.message


def test_requests_that_arrive_together_compute_their_prefix_once():
    sim, prefill, _ = start(step_tokens=12)  # Two of them would fit in one step.
    prefill.cost = lambda _: 0.1
    blocker = sim.submit(prompt(1, 12), 1)
    sim.run_for(0.05)
    calls = [sim.submit([*prompt(0, 5), i % 3], 2) for i in range(6)]
    finish(sim, blocker, *calls)
    assert sorted(call.cached for call in calls) == [0] + [4] * 5


def test_pages_move_while_prefill_goes_on():
    sim, prefill, _ = start()
    sim.submit(prompt(0, 300), 1)
    sim.run_until(lambda: sim.counts["Commit"])
    assert prefill.scheduler.running[0].remaining > 150


def test_finished_pages_outlive_an_abort():
    sim, _, _ = start()
    call = sim.submit(prompt(0, 300), 1)
    sim.run_until(lambda: sim.counts["PrefillStep"] == 10)
    sim.hang_up(call)
    sim.settle()
    assert 80 <= finish(sim, sim.submit(prompt(0, 300), 1)).cached < 200


def test_a_salt_shares_nothing_with_another():
    sim, _, _ = start()
    calls = [finish(sim, sim.submit(prompt(0, 41), 1, salt=salt)) for salt in "aba"]
    assert [call.cached for call in calls] == [0, 0, 40]


def test_decode_takes_pages_as_it_grows():
    sim, _, decode = start()
    call = sim.submit(prompt(0, 10), 380)
    sim.run_until(lambda: len(call.output) == 10)
    # One page is for the step that is queued behind the running one.
    assert in_use(decode) == [20 // PAGE + 1]


def test_the_youngest_is_preempted_and_resumes_before_new_work():
    sim, _, decode = start(decode_pages=30, context_length=60)
    old = sim.submit(prompt(0, 10), 45)
    sim.run_for(0.02)
    young = sim.submit(prompt(1, 10), 45)
    sim.run_until(lambda: decode.scheduler.stats()["num_retracted_requests_total"])
    new = sim.submit(prompt(2, 2), 1)
    sim.run_until(lambda: new.request)
    assert decode.scheduler.queue == [young.request, new.request] and not old.request.preempted
    finish(sim, old, young, new)


def test_a_preempted_request_that_hangs_up_leaks_nothing():
    sim, _, decode = start(decode_pages=30, context_length=60)
    calls = [sim.submit(prompt(i, 10), 45) for i in range(2)]
    sim.run_until(lambda: decode.scheduler.stats()["num_retracted_requests_total"])
    sim.hang_up(next(call for call in calls if call.request.preempted))
    sim.settle()
    assert sorted(call.ending for call in calls) == ["finished", "hung up"]


@pytest.mark.parametrize("running", [1, 50], ids=["decode", "prefill"])
def test_a_full_queue_refuses_at_once(running):
    sim, _, _ = start(queue=4, running=running, decode_pages=4000)
    calls = [sim.submit(prompt(i, 100), 5) for i in range(20)]
    sim.run_for(0.05)
    refused = [call for call in calls if call.ending and "overloaded" in call.ending.message]
    assert len(refused) >= 14
    sim.settle()


def test_work_that_cannot_meet_its_deadline_is_refused_before_it_reserves():
    sim, prefill, decode = start(step_tokens=1)
    prefill.cost = lambda _: 0.1
    finish(sim, sim.submit(prompt(0, 4), 1))
    steps = sim.counts["PrefillStep"]
    decode.scheduler.decode_limits = replace(decode.scheduler.decode_limits, prefill_timeout=20)
    call = sim.submit(prompt(1, 300), 1)
    sim.run_for(0.5)
    assert "cannot be prefilled" in call.ending.message and sim.counts["PrefillStep"] == steps
    del prefill.cost
    sim.run_for(60)
    finish(sim, sim.submit(prompt(1, 300), 1))  # Those slow steps are not held against it for good.


def test_one_stalled_step_refuses_nobody():
    sim, prefill, _ = start(decode_pages=4000, prefill_timeout=60)
    prefill.cost = lambda command: (
        8 if sim.counts["PrefillStep"] == 2 and isinstance(command, PrefillStep) else 0.01
    )
    finish(sim, *(sim.submit(prompt(i, 100), 1) for i in range(8)))


def slow_prefill(running=256):
    """80 tokens take 7.25 s, and their last step costs twice their first."""
    sim, prefill, _ = start(prefill_timeout=60, decode_pages=4000, running=running, host_pages=0)

    def cost(command):
        if isinstance(command, PrefillStep):
            return 0.5 * (1 + command.chunks[0].start / 80)
        return 1e-4

    prefill.cost = cost
    return sim


@pytest.mark.slow
@pytest.mark.parametrize("running", [256, 2], ids=["waiting on prefill", "waiting on decode"])
def test_three_times_the_load_keeps_prefill_busy_with_requests_that_finish(running):
    sim = slow_prefill(running=running)
    while sim.time < 600:
        sim.submit(prompt(len(sim.calls), 80), 1)
        sim.run_for(2.4)
    late = [call for call in sim.calls if call.ending and call.ended_at > 200]
    refused = [call for call in late if call.ending != "finished"]
    assert len(late) - len(refused) >= 0.9 * 400 / 7.25
    if running == 256:
        assert all(call.ended_at - call.sent_at < 1 for call in refused)


def test_a_prefix_that_many_wait_for_counts_once_against_their_deadline():
    sim = slow_prefill()
    finish(sim, sim.submit(prompt(0, 80), 1))
    finish(sim, *(sim.submit([*prompt(1, 81), *prompt(i, 2)], 1) for i in range(30)))


@pytest.mark.parametrize("seed", range(3))
def test_an_aborted_attempt_never_shares_the_partial_page_that_its_request_filled_elsewhere(seed):
    setup = replace(ROOMY, ranks=2, decode_pages=100, context_length=200, step_tokens=64)
    sim = Simulation(seed, setup)
    prefill = sim.workers["Prefill0"]
    lost = []
    older = [sim.submit(prompt(1, 90), 80), sim.submit(prompt(2, 150), 40)]
    sim.run_until(lambda: all(call.output for call in older))

    def lose_the_last_offer_once(peer, message, send=prefill.send):
        if isinstance(message, Offer) and message.first_page + message.num_pages == 26 and not lost:
            lost.append(message)
        else:
            send(peer, message)

    prefill.send = lose_the_last_offer_once
    moved = finish(sim, sim.submit(prompt(3, 51), 6))
    assert lost and moved.request.preempted
    sim.hang_up(older[0])
    sim.run_for(3)
    finish(sim, *(sim.submit(moved.truth[:53], 20) for _ in range(2)))


def test_a_flush_also_forgets_pages_that_are_in_use():
    sim, prefill, decode = start()
    running = sim.submit(prompt(0, 41), 300)
    sim.run_until(lambda: running.output)
    for worker in (prefill, decode):
        worker.scheduler.flush()
    assert finish(sim, sim.submit(prompt(0, 41), 1)).cached == 0
    assert decode.scheduler.stats()["kv_transfer_tokens_total"] == 82
    finish(sim, running)


def test_a_flush_of_one_namespace_leaves_the_others_cached_in_every_tier():
    sim, prefill, decode = start()
    salts = ["a/1", "a/2", "ab/1", "b/a"]
    finish(sim, *(sim.submit(prompt(0, 41), 1, salt=salt) for salt in salts))
    for worker in (prefill, decode):
        worker.scheduler.flush("a")
    received = decode.scheduler.receiver.tokens_received
    calls = [finish(sim, sim.submit(prompt(0, 41), 1, salt=salt)) for salt in salts]
    assert [call.cached for call in calls] == [0, 0, 40, 40]
    assert decode.scheduler.receiver.tokens_received == received + 41 + 41 + 1 + 1


@pytest.mark.parametrize("role", ["Prefill0", "Decode0"])
def test_a_step_that_hangs_ends_its_worker(role):
    sim, _, _ = start()
    sim.workers[role].cost = lambda command: (
        1e9 if isinstance(command, PrefillStep | DecodeStep) else 0.01
    )
    sim.submit(prompt(0, 10), 5)
    with pytest.raises(WorkerError, match="Step has not ended"):
        sim.run_for(ROOMY.timing.command + 5)


def test_decode_survives_hung_pulls_from_one_peer_and_exits_before_more_fill_its_staging():
    sim, _, decode = start(step_tokens=400)

    def run_all_but_pulls(command, on_done):
        if not isinstance(command, Pull):
            type(decode).run(decode, command, on_done)

    def vanish(seed):
        decode.run = run_all_but_pulls
        sim.submit(prompt(seed, 300), 1)
        sim.run_for(1)
        sim.crash("Prefill0")
        del decode.run
        sim.run_for(200)

    vanish(0)
    finish(sim, sim.submit(prompt(1, 300), 1))
    with pytest.raises(WorkerError, match="vanished"):
        vanish(2)


def test_the_first_token_is_not_repeated_once_it_has_arrived():
    sim, _, _ = start(always_lose=(Offer,))
    sim.submit(prompt(0, 10), 1)
    sim.run_for(5)
    assert sim.counts["FirstToken"] == 1


def test_a_frozen_peer_keeps_at_most_half_of_the_staging_budget():
    sim, frozen, decode = start(workers=2, timing=Timing(silence=100), transit_pages=32)
    frozen.scheduler.sender.budget = PageBudget(1000)
    sim.submit(prompt(0, 300), 1)
    sim.run_until(lambda: sim.counts["Open"])
    decode.node.frozen_until = 2  # Offers pile up, and their source freezes before any is pulled.
    sim.run_for(1.5)
    frozen.node.frozen_until = 50
    finish(sim, sim.submit(prompt(1, 300), 20, prefill="Prefill1"))
    assert sim.time < 5 and 0 < decode.budget.used <= 16


def test_an_offer_that_nobody_pulls_is_withdrawn_when_it_expires():
    sim, prefill, _ = start(always_lose=(Offer,))
    call = sim.submit(prompt(0, 10), 1)
    sim.run_for(ROOMY.timing.offer - 1)
    assert prefill.exported and not sim.counts["Withdraw"]
    sim.run_for(2)
    assert not prefill.exported and sim.counts["Withdraw"] == sim.counts["Export"]
    assert call.ending.status == 503


def test_a_shared_mesh_withdraws_the_parcels_of_an_attempt_that_decode_has_closed():
    sim, prefill, _ = start(colocated=True)
    prefill.cost = lambda command: 15 if isinstance(command, Export) else 0.001
    call = sim.submit(prompt(0, 2), 1)
    sim.run_until(lambda: sim.counts["Export"])
    sim.hang_up(call)  # The lease ends before the parcel is offered.
    sim.settle()
    assert sim.counts["Withdraw"] == 1 and not sim.counts["Pull"]


def test_on_a_shared_mesh_a_stream_pauses_for_one_layer_of_another_requests_prefill():
    sim, prefill, decode = start(colocated=True, step_tokens=12)
    stream = sim.submit(prompt(0, 4), 390)
    sim.run_until(lambda: stream.output)
    layer_seconds = 0.05
    decode.cost = lambda command: 0.007 if isinstance(command, DecodeStep) else 1e-4
    prefill.cost = lambda command: (
        command.count * layer_seconds if isinstance(command, RunLayers) else 1e-4
    )
    other = sim.submit(prompt(1, 60), 1)
    token_times = {}
    while not other.ending:
        sim.run_for(0.001)
        token_times.setdefault(len(stream.output), sim.time)
    assert sim.time > 5 * NUM_LAYERS * layer_seconds and not stream.ending
    gaps = [later - earlier for earlier, later in itertools.pairwise(token_times.values())]
    assert max(gaps) < 1.5 * layer_seconds
    finish(sim, stream, other)


@pytest.mark.parametrize("role", ["Prefill0", "Decode0"])
def test_a_step_that_hangs_ends_a_colocated_worker(role):
    sim, _, _ = start(colocated=True)
    sim.workers[role].cost = lambda command: (
        1e9 if isinstance(command, RunLayers | DecodeStep) else 0.01
    )
    sim.submit(prompt(0, 10), 5)
    with pytest.raises(WorkerError, match=f"{role[:-1]}Step has not ended"):
        sim.run_for(ROOMY.timing.command + 5)


def test_prefills_caller_gets_the_first_token_or_none_if_decode_aborted():
    sim, _, _ = start()
    finished = finish(sim, sim.submit(prompt(0, 10), 5))
    assert finished.prefill_outcome.token.id == finished.output[0]
    aborted = sim.submit(prompt(1, 300), 5)
    sim.run_for(0.05)
    sim.hang_up(aborted, on_prefill=False)
    sim.settle()
    assert aborted.prefill_outcome == PrefillResult(token=None)


def test_a_request_that_has_ended_cannot_run_again():
    sim, _, _ = start()
    request = finish(sim, sim.submit(prompt(0, 10), 5)).request
    with pytest.raises(RuntimeError, match="cannot go from ENDED to RUNNING"):
        request.move_to(RequestStatus.RUNNING)


def test_a_leak_stops_an_idle_worker():
    _, _, decode = start()
    decode.trees[0].allocate()
    with pytest.raises(RuntimeError, match="leaked"):
        decode.scheduler.plan()


def record_commands(worker, kind):
    commands = []
    submit = worker.submit

    def record(command, on_done):
        if isinstance(command, kind):
            commands.append(command)
        submit(command, on_done)

    worker.submit = record
    return commands


@pytest.mark.parametrize(("decode_budget", "largest"), [(128, 64), (127, 16)])
def test_large_parcels_go_only_to_a_decode_worker_that_can_stage_them(decode_budget, largest):
    sim, prefill, decode = start(transit_pages=128, step_tokens=400, context_length=400)
    finish(sim, sim.submit(prompt(0, 300), 1))  # Now prefill has every page at once.
    decode.scheduler.flush(None)
    limits = replace(decode.limits, parcel_sizes=sizes_within(decode_budget))
    decode.scheduler.receiver.limits = limits
    exports = record_commands(prefill, Export)
    finish(sim, sim.submit(prompt(0, 300), 1))
    assert max(len(export.slots) for export in exports) == largest


def test_offered_parcels_are_spread_evenly_over_prefills_ranks():
    sim, prefill, _ = start(always_lose=(Offer,))
    exports = record_commands(prefill, Export)
    sim.submit(prompt(0, 300), 1)
    sim.run_for(5)
    held = [sum(len(export.slots) for export in exports if export.rank == rank) for rank in (0, 1)]
    assert abs(held[0] - held[1]) <= max(len(export.slots) for export in exports) < sum(held)


def test_small_parcels_do_not_overtake_a_large_one_that_waits_for_staging():
    sim, _, decode = start(transit_pages=128, always_lose=(Offer,))
    call = sim.submit(prompt(0, 300), 1)
    sim.run_until(lambda: sim.counts["Open"])
    source = sim.workers["Prefill0"].scheduler.sender.sources[0]
    ticket = call.request.attempt.opening.ticket
    receiver = decode.scheduler.receiver
    for first_page, pages in [(0, 1), (1, 64), (65, 1)]:
        offer = Offer(ticket, first_page, first_page, pages, source, Lineage())
        receiver.receive("Prefill0", offer)
    receiver.start_pulls()
    assert receiver.staging.used == 1


def test_other_sources_parcels_do_not_overtake_a_large_one_that_waits_for_staging():
    sim, _, decode = start(transit_pages=128, always_lose=(Offer,))
    call = sim.submit(prompt(0, 300), 1)
    sim.run_until(lambda: sim.counts["Open"])
    ticket = call.request.attempt.opening.ticket
    receiver = decode.scheduler.receiver
    pulls = []
    decode.submit = lambda pull, _: pulls.append(pull)
    assert receiver.staging.take("B", 40) and receiver.staging.take("C", 40)
    for first_page, pages, worker in [(0, 64, "A"), (64, 1, "B")]:
        offer = Offer(ticket, first_page, first_page, pages, Source(worker, worker), Lineage())
        receiver.receive("Prefill0", offer)

    receiver.start_pulls()
    assert not pulls
    receiver.staging.give_back("C", 40)
    receiver.start_pulls()
    assert [pull.num_pages for pull in pulls] == [64, 1]


def test_a_worker_whose_large_pull_has_hung_goes_on_with_smaller_parcels():
    sim, prefill, decode = start(transit_pages=164, step_tokens=400, context_length=400)
    finish(sim, sim.submit(prompt(0, 300), 1))  # Now prefill has every page at once.
    decode.scheduler.flush(None)

    def run_all_but_large_pulls(command, on_done):
        if not (isinstance(command, Pull) and command.num_pages == 64):
            type(decode).run(decode, command, on_done)

    decode.run = run_all_but_large_pulls
    decode.stalled_until = sim.time + 60  # The request that waits for the pull may fail.
    sim.submit(prompt(0, 300), 1)
    sim.run_for(60)
    decode.scheduler.flush(None)
    exports = record_commands(prefill, Export)
    call = sim.submit(prompt(0, 300), 1)
    finish(sim, call)
    assert call.ending == "finished"
    assert max(len(export.slots) for export in exports) == 16
