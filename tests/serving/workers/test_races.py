"""Z.ai's two races on the real model: each guard is needed, and each is enough.

Checksums catch both races too, so a test that looks for wrong text takes them out.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from experiments.client import wait_until
from experiments.unsafe import (
    NoAnswer,
    NoAnswerNoGeneration,
    NoGeneration,
    NoIndexWait,
    without_checks,
    without_checksums,
)
from glm_jax.config import INDEX, LATENT
from kvstore.host_pool import LayerwiseLoad
from serving.scheduler.commands import DecodeStep, Pull
from serving.scheduler.handoff import Closed, Timing
from serving.scheduler.receiver import Receiver
from tests.models import GLM52, assert_matches, cases, random_prompt
from tests.serving.workers.harness import (
    PAGE,
    PATIENT,
    Stall,
    as_case,
    cached_tokens,
    decode_runner,
    deploy,
    hang_up_when,
    limited,
    prefill_runner,
)

CASE = cases(GLM52)[300]


def lose_answers(link):
    send = link.send
    link.send = lambda peer, message: None if isinstance(message, Closed) else send(peer, message)


def race_1(receiver, answer_is_lost, has_damage=False):
    """A's copy stalls, A is aborted, and B wants its slots. A's copy lands as late as it can."""
    prefill = prefill_runner()
    pages = -(-332 // PAGE)
    decode = limited(
        decode_runner(),
        pages=pages,
        timing=replace(PATIENT, lease=0.5) if answer_is_lost else PATIENT,
    )
    stall = Stall(decode, Pull)
    run = decode.run
    landed = threading.Event()

    def land_during_first_step(command):
        if isinstance(command, DecodeStep) and not landed.is_set():
            landed.set()
            stall.resume()
        return run(command)

    decode.run = land_during_first_step
    with (
        deploy(prefill, decode, has_damage, receiver_type=receiver) as server,
        ThreadPoolExecutor(1) as thread,
    ):
        if answer_is_lost:
            lose_answers(server.servers[0].link)

        def all_of_a_is_under_way():
            return sum(command.num_pages for command in stall.commands) == 19

        hang_up_when(server, random_prompt(0, 19 * PAGE), all_of_a_is_under_way)
        wait_until(lambda: server.metric("num_aborted_requests_total", "decode"))
        stall.pass_new()
        b = thread.submit(server.complete, CASE["prompt"], 32)
        wait_until(lambda: server.metric("num_requests_total", "decode") == 2)
        if not answer_is_lost and server.metric("num_queue_reqs", "decode"):
            # The quarantine holds B back, and prefill will not answer before A's writes have ended.
            time.sleep(2 * Timing.heartbeat)
            assert server.metric("num_queue_reqs", "decode") == 1
            landed.set()
            stall.resume()
        response = b.result()
        assert bool(server.checksum_failures()) == has_damage
        return response, server.metric("stale_writes_dropped_total", "decode")


@pytest.mark.parametrize(
    ("receiver", "answer_is_lost", "drops"),
    [
        pytest.param(Receiver, False, False, id="both guards"),
        pytest.param(NoGeneration, False, False, id="the answer alone, while prefill lives"),
        pytest.param(Receiver, True, True, id="the generation alone, the answer lost"),
        pytest.param(NoAnswer, False, True, id="the generation alone, no answer awaited"),
    ],
)
def test_a_late_write_never_reaches_the_next_owner(receiver, answer_is_lost, drops):
    response, dropped = race_1(receiver, answer_is_lost)
    assert_matches(response, CASE)
    assert bool(dropped) == drops


@pytest.mark.parametrize(
    ("receiver", "answer_is_lost"), [(NoAnswerNoGeneration, False), (NoGeneration, True)]
)
def test_without_its_guards_it_does(receiver, answer_is_lost):
    with without_checksums():
        response, _ = race_1(receiver, answer_is_lost)
    assert as_case(response)["tokens"] != CASE["tokens"]


def test_checksums_alone_turn_a_late_write_into_a_retry():
    response, _ = race_1(NoAnswerNoGeneration, answer_is_lost=False, has_damage=True)
    assert_matches(response, CASE)


def race_2(load_type, slow_part, has_damage=False, prefill=None, case=CASE):
    """A hit on the host tier, in slots that another prompt has just left. One part loads slowly."""
    prefill = limited(prefill or prefill_runner(), pages=21)
    reusable = (len(case["prompt"]) - 1) // PAGE * PAGE
    with deploy(prefill, has_damage=has_damage) as server, pytest.MonkeyPatch.context() as patch:
        server.complete(case["prompt"], 1)
        server.complete(random_prompt(0, 21 * PAGE - 1), 1)
        server.on_loop(server.decode.scheduler.flush)
        host_pool = prefill.prefill_executor.host_pool

        class Held:
            """A copy that never ends before somebody waits for it."""

            def __init__(self, *arguments):
                self.done = lambda: False
                self.result = lambda: host_pool.fetch(*arguments)

        submit = host_pool.loader.submit
        patch.setattr(
            host_pool.loader,
            "submit",
            lambda f, *a: Held(*a) if a[0].name == slow_part else submit(f, *a),
        )
        patch.setattr(prefill.prefill_executor, "load_type", load_type)
        response = server.complete(case["prompt"], 32)
        assert server.metric("load_back_tokens_total", "prefill") == reusable
        assert cached_tokens(response) == (0 if has_damage else reusable)
        return response


@pytest.mark.parametrize("slow_part", [INDEX, LATENT])
def test_a_layer_waits_for_its_load(slow_part):
    assert_matches(race_2(LayerwiseLoad, slow_part), CASE)


def test_without_the_wait_and_the_loads_check_the_indexer_reads_foreign_keys():
    """The keys have arrived by the end of the step, so every later check passes."""
    with without_checks("load"):
        assert as_case(race_2(NoIndexWait, INDEX))["tokens"] != CASE["tokens"]


def test_checksums_alone_have_a_late_load_computed_again():
    assert_matches(race_2(NoIndexWait, INDEX, has_damage=True), CASE)
