"""SIGTERM under load."""

import signal

import pytest

from experiments.client import Client, wait_until
from tests.models import GLM52
from tests.serving.processes.conftest import PATIENCE
from tests.serving.processes.load import Load


@pytest.mark.slow
def test_draining_each_role_under_load_loses_no_request(launch):
    workers = {"prefill": [], "decode": []}
    for _ in range(2):  # The second pair finds its programs compiled.
        for role, of_role in workers.items():
            of_role.append(launch.worker(f"serving.{role}"))
        urls = {role: [worker.ready() for worker in of_role] for role, of_role in workers.items()}
    # It makes no retries, so that no loss can hide.
    gateway = launch("serving.gateway", model_path=GLM52, max_retries=0, **urls)
    client = Client(gateway.ready())
    with Load(client) as load:
        for role, (leaving, _) in workers.items():
            direct = Client(leaving.ready())
            wait_until(
                lambda direct=direct, role=role: direct.metric("num_running_reqs", role), PATIENCE
            )
            leaving.signal(signal.SIGTERM)
            assert leaving.popen.wait(PATIENCE) == 0
            wait_until(lambda enough=load.right + 4: load.right >= enough, PATIENCE)
    assert not load.failed

    events = client.stream([1], 300)
    next(events)
    gateway.signal(signal.SIGTERM)
    assert [*events][-1]["usage"]["completion_tokens"] == 300
    assert gateway.popen.wait(PATIENCE) == 0 and "draining 1 requests" in gateway.output
