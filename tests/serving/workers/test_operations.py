"""Health and draining, on real workers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from experiments.client import Client, wait_until
from experiments.deployment import Deployment
from serving.scheduler.commands import DecodeStep, PrefillStep
from serving.worker import base
from tests.models import GLM52, assert_matches, cases
from tests.serving.workers.harness import Wrapped, decode_worker, deploy, limited, prefill_worker

pytestmark = pytest.mark.slow


def before_each(worker, kind, action):
    run = worker.executor.run

    def delayed(command):
        if isinstance(command, kind):
            action()
        return run(command)

    worker.executor = Wrapped(worker.executor, delayed)


def test_a_long_prefill_is_healthy_and_a_hung_step_is_not():
    prefill, moving = prefill_worker(), threading.Event()
    prefill.config = replace(prefill.config, step_timeout=6)
    before_each(prefill, PrefillStep, lambda: moving.wait(30) and time.sleep(0.8))
    moving.set()
    with deploy(prefill) as server, ThreadPoolExecutor(1) as thread:
        direct, long, short = Client(server.prefill_url), cases(GLM52)[1100], cases(GLM52)[65]
        reply = thread.submit(server.complete, long["prompt"], 2)  # Nine steps.
        while not reply.done():
            assert direct.is_healthy()
            time.sleep(0.05)
        assert_matches(reply.result(), long)

        moving.clear()
        reply = thread.submit(server.complete, short["prompt"], 2)
        wait_until(lambda: "has hung: a PrefillStep" in server.http.get("/health").text, 20)
        moving.set()
        assert_matches(reply.result(), short)
        wait_until(server.is_healthy, 5)


def test_a_draining_prefill_stays_for_the_requests_that_may_yet_be_preempted(monkeypatch):
    monkeypatch.setattr(base, "LINGER", 1.5)
    prefill, decode, moving = prefill_worker(), limited(decode_worker(), pages=11), threading.Event()

    def both_are_generating():
        return sum(not request.attempt for request in decode.scheduler.seated[0]) == 2

    before_each(decode, DecodeStep, lambda: moving.wait(30 if both_are_generating() else 0.1))
    both = [cases(GLM52)[length] for length in (63, 64)]
    with Deployment(prefill, decode) as server, ThreadPoolExecutor(2) as threads:
        replies = [threads.submit(server.complete, case["prompt"], 32) for case in both]
        wait_until(both_are_generating)
        server.on_loop(prefill._leaving.set)
        time.sleep(2 * base.LINGER)
        assert "is draining" in server.complete([1], 1).text
        moving.set()
        for reply, case in zip(replies, both, strict=True):
            assert_matches(reply.result(), case)
        assert decode.scheduler.stats()["num_retracted_requests_total"] and not server.metric(
            "num_retries_total", "gateway"
        )
        wait_until(lambda: not server._thread.is_alive(), 10)
