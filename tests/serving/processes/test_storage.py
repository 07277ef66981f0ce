"""Pages outlive real processes, and pass between all the ways to run the server."""

import signal

import pytest

from experiments.client import Client
from serving.llm import LLM
from tests.models import GLM52, assert_matches, cases
from tests.serving.processes.conftest import LONGEST, PATIENCE, WORKER
from tests.serving.processes.test_hosts import two_hosts
from tests.serving.workers.harness import cached_tokens
from tests.serving.workers.test_storage import complete_after_restart

CASE = cases(GLM52)[LONGEST]
REUSABLE = (LONGEST - 1) // WORKER["page_size"] * WORKER["page_size"]


def serve_until_stopped(leader, salts):
    """Each salt's cached tokens. The server is stopped as soon as it has replied."""
    client = Client(leader.ready())
    responses = [client.complete(CASE["prompt"], 4, cache_salt=salt) for salt in salts]
    leader.signal(signal.SIGTERM)
    assert leader.popen.wait(PATIENCE) == 0
    for response in responses:
        assert_matches(response, CASE)
    return list(map(cached_tokens, responses))


def serve_on_two_hosts(launch, salts, **flags):
    leader, _ = two_hosts(launch, ["serving"], colocate=True, cp_size=2, **flags)
    return serve_until_stopped(leader, salts)


@pytest.mark.soak
def test_two_hosts_that_split_the_layers_share_a_store_with_one_device(launch, tmp_path):
    store = tmp_path / "store"
    assert complete_after_restart(store) == 0
    assert serve_on_two_hosts(launch, ["", "hosts"], hicache_storage_dir=store) == [REUSABLE, 0]
    assert complete_after_restart(store, cache_salt="hosts") * WORKER["page_size"] == REUSABLE


@pytest.mark.soak
def test_pages_pass_from_python_to_two_hosts_to_separate_meshes(launch, tmp_path):
    flags = {"hicache_storage_dir": tmp_path / "store", "hicache_ratio": 0}
    with LLM(GLM52, **WORKER, **flags) as llm:
        llm.generate(CASE["prompt"], max_tokens=1, cache_salt="python")
    assert serve_on_two_hosts(launch, ["python", "hosts"], **flags) == [REUSABLE, 0]
    assert serve_until_stopped(launch.worker("serving", **flags), ["hosts"]) == [REUSABLE]
