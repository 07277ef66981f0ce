"""kill -9 and SIGSTOP, under load, of a worker that has no other to take its place."""

import signal

import pytest

from experiments.client import Client, wait_until
from tests.serving.processes.conftest import PATIENCE
from tests.serving.processes.load import Load

BOTH_ROLES = ("prefill", "decode")


@pytest.mark.soak
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_requests_end_right_or_retryably_and_the_worker_rejoins(launch, victim):
    # The pools cannot keep every prompt and its output, so pages are always on the move.
    workers = {role: launch.worker(f"serving.{role}", max_total_tokens=400) for role in BOTH_ROLES}
    direct = {role: Client(worker.ready()) for role, worker in workers.items()}
    client = launch.gateway(*(c.url for c in direct.values()))
    other = BOTH_ROLES[victim == "prefill"]

    def pages_in_use(role):
        return direct[role].metric("kv_pages_in_use", role)

    for number in (signal.SIGKILL, signal.SIGSTOP):
        with Load(client) as load:
            wait_until(
                lambda: load.right >= 8 and pages_in_use("prefill") and pages_in_use("decode"),
                PATIENCE,
            )
            assert not load.failed
            workers[victim].signal(number)
            wait_until(lambda: load.failed >= 4 and not client.is_healthy(), PATIENCE)
            wait_until(lambda: not pages_in_use(other), PATIENCE)
            if number == signal.SIGKILL:
                workers[victim].popen.wait()
                workers[victim].start()
                workers[victim].ready()
            else:
                workers[victim].signal(signal.SIGCONT)
            enough = load.right + 8
            wait_until(lambda enough=enough: load.right >= enough, PATIENCE)
        assert load.slowest < PATIENCE  # A lost peer is noticed by its silence, before any timeout.
        wait_until(lambda: not any(map(pages_in_use, BOTH_ROLES)), PATIENCE)
