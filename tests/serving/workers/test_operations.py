"""Health and draining, on real workers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from experiments.client import Client, wait_until
from experiments.deployment import Deployment
from serving.engine.clocks import SystemClock
from serving.engine.roles import LINGER_SECONDS
from serving.scheduler.commands import DecodeStep, PrefillStep
from tests.models import GLM52, assert_matches, cases
from tests.serving.workers.harness import (
    decode_runner,
    deploy,
    is_idle,
    limited,
    prefill_runner,
)


class ManualClock(SystemClock):
    """It moves only when the test says."""

    seconds = 0

    def now(self):
        return self.seconds


def before_each(runner, kind, action):
    run = runner.run

    def delayed(command):
        if isinstance(command, kind):
            action()
        return run(command)

    runner.run = delayed


def test_a_long_prefill_is_healthy_and_a_hung_step_is_not():
    prefill = prefill_runner()
    healthy = []
    hanging = threading.Event()
    prefill.config = replace(prefill.config, step_timeout=60)
    clock = ManualClock()

    def take_long():
        clock.seconds += 61 if hanging.is_set() else 59
        healthy.append(Client(server.prefill_url).is_healthy())
        wait_until(lambda: not hanging.is_set())

    before_each(prefill, PrefillStep, take_long)
    with deploy(prefill, prefill_clock=clock) as server, ThreadPoolExecutor(1) as thread:
        long = cases(GLM52)[300]
        short = cases(GLM52)[65]
        assert_matches(server.complete(long["prompt"], 2), long)
        assert healthy == [True] * 3
        wait_until(lambda: is_idle(server))

        hanging.set()
        reply = thread.submit(server.complete, short["prompt"], 2)
        wait_until(lambda: "has hung: a PrefillStep" in server.http.get("/health").text)
        hanging.clear()
        assert_matches(reply.result(), short)
        wait_until(server.is_healthy)


def test_a_draining_prefill_stays_for_the_requests_that_may_yet_be_preempted():
    prefill = prefill_runner()
    decode = limited(decode_runner(), pages=11)
    moving = threading.Event()
    clock = ManualClock()

    def both_are_generating():
        return sum(not request.attempt for request in server.decode.scheduler.running[0]) == 2

    def after_the_next_poll():
        clock.seconds += 0.9 * LINGER_SECONDS
        wait_until(lambda: server.prefill._relied_on_until == clock.seconds + LINGER_SECONDS)

    def has_stopped():
        clock.seconds += LINGER_SECONDS
        return not server._thread.is_alive()

    def step_when_moving(command, run=decode.run):
        """Holds back the step's end, but not the thread, which must commit other pages."""
        result = run(command)
        return (
            held.submit(lambda: moving.wait(600) and result.result())
            if isinstance(command, DecodeStep)
            else result
        )

    held = ThreadPoolExecutor(1)
    decode.run = step_when_moving
    both = [cases(GLM52)[length] for length in (63, 64)]
    with (
        Deployment(prefill, decode, prefill_clock=clock) as server,
        ThreadPoolExecutor(2) as threads,
    ):
        replies = [threads.submit(server.complete, case["prompt"], 32) for case in both]
        wait_until(both_are_generating)
        server.on_loop(server.engines[0].drain_requested.set)
        for _ in range(3):
            after_the_next_poll()
        assert "is draining" in server.complete([1], 1).text
        moving.set()
        for reply, case in zip(replies, both, strict=True):
            assert_matches(reply.result(), case)
        assert server.decode.scheduler.stats()[
            "num_retracted_requests_total"
        ] and not server.metric("num_retries_total", "gateway")
        wait_until(has_stopped)
