"""The commands as users run them."""

import itertools
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from experiments.client import Client, wait_until
from serving.scheduler.handoff import Timing
from tests.models import GLM52, cases, random_prompt
from tests.ports import free_port
from tests.serving.processes.conftest import LONGEST, PATIENCE
from tests.serving.processes.examples import check_examples
from tests.serving.workers.harness import check_reference


def assert_stops_cleanly(process, number):
    process.signal(number)
    assert process.popen.wait(PATIENCE) in (0, 130, -number) and "Traceback" not in process.output
    with pytest.raises(ProcessLookupError):
        os.killpg(process.popen.pid, 0)


@pytest.mark.slow
def test_the_default_command_answers_the_docs_examples_and_ctrl_c_leaves_nothing_behind(launch):
    process = launch("serving")
    client = Client(process.ready())
    assert "toy" in process.output
    count = check_examples(client)
    assert all(
        client.metric("num_requests_total", role) == count
        for role in ("gateway", "prefill", "decode")
    )
    assert client.metric("compilations_after_ready_total", "decode") == 0
    stream = client.stream([1], 30000)
    next(stream)
    assert_stops_cleanly(process, signal.SIGINT)
    assert process.popen.returncode == 0 and "reachable" not in process.output


@pytest.mark.soak
def test_a_pause_of_the_whole_command_fails_no_hand_off(launch):
    process = launch.worker("serving")
    client = Client(process.ready())
    prompts = [random_prompt(seed, LONGEST) for seed in range(8)]
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(client.complete, prompts, 1)
        wait_until(lambda: reply.done() or client.metric("kv_pages_in_use", "prefill"))
        process.signal(signal.SIGSTOP)
        time.sleep(Timing().silence + 1)
        process.signal(signal.SIGCONT)
        assert reply.result().status_code == 200
    assert client.metric("num_retries_total", "gateway") == 0


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_start_up_ends_it_at_once(launch, number):
    # As a shell leaves it for a background job.
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    process = launch("serving", page_size=3)
    signal.signal(signal.SIGINT, previous)
    wait_until(lambda: "Loading weights" in process.output)
    assert_stops_cleanly(process, number)
    assert "is ready" not in process.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "flags", "cause"),
    [
        ("serving", {"tp_size": 3}, "tp size 3 does not divide num_attention_heads"),
        ("serving.decode", {"host": "0.0.0.0"}, "needs --worker_api_key"),
        ("serving.prefill", {"nnodes": 2}, "several hosts need"),
        ("serving.decode", {"colocate": True}, "use python -m serving --colocate"),
    ],
)
def test_a_bad_setting_is_one_line(launch, module, flags, cause):
    process = launch(module, **flags)
    assert process.popen.wait(PATIENCE) == 1
    assert cause in process.output and process.output.count("\n") == 1


@pytest.mark.parametrize(
    ("prefill_mesh", "decode_mesh"),
    [
        pytest.param({}, {}, marks=pytest.mark.slow, id="one device each"),
        pytest.param(
            {"cp_size": 4},
            {"dp_size": 2, "tp_size": 2},
            marks=pytest.mark.soak,
            id="cp4 to dp2 x tp2",
        ),
    ],
)
def test_a_prefill_process_hands_off_to_a_decode_process_behind_their_key(
    launch, prefill_mesh, decode_mesh
):
    keys = {"worker_api_key": "secret", "api_key": "caller"}
    workers = [
        launch.worker("serving.prefill", **prefill_mesh, **keys),
        launch.worker("serving.decode", **decode_mesh, **keys),
    ]
    urls = [worker.ready() for worker in workers]
    client = launch.gateway(*urls, worker_api_key="secret")
    for batched in (False, True):
        assert not any(check_reference(client, GLM52, batched, LONGEST))
        client.http.post("/flush_cache").raise_for_status()
    for url, path in itertools.product(urls, ("/generate", "/handoff", "/flush_cache")):
        assert Client(url).http.post(path).status_code == 401
        assert (
            Client(url).http.post(path, headers={"Authorization": "Bearer caller"}).status_code
            == 401
        )
    for worker in workers:
        assert_stops_cleanly(worker, signal.SIGTERM)


@pytest.mark.slow
def test_workers_with_other_settings_do_not_pair(launch):
    workers = (
        launch.worker("serving.prefill", speculative_num_steps=0),
        launch.worker("serving.decode"),
    )
    prefill, decode = (worker.ready() for worker in workers)
    launch(
        "serving.gateway",
        model_path=GLM52,
        prefill=prefill,
        decode=decode,
        port=(port := free_port()),
    )
    client = Client(f"http://127.0.0.1:{port}")
    wait_until(
        lambda: (
            not client.is_healthy()
            and reachable(port)
            and "fingerprints differ" in client.complete([1], 1).text
        )
    )
    job = {
        "input_ids": [1],
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": httpx.URL(prefill).port,
        "bootstrap_room": 1,
    }
    assert "workers differ" in Client(decode).http.post("/generate", json=job).text


def reachable(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.slow
def test_sglangs_router_can_stand_in_for_the_gateway(launch, tmp_path):
    if not (python := os.environ.get("SGLANG_ROUTER_PYTHON")):
        pytest.skip("needs SGLANG_ROUTER_PYTHON, an interpreter that has sglang-router")
    workers = launch.worker("serving.prefill"), launch.worker("serving.decode")
    (prefill, decode) = (worker.ready() for worker in workers)
    port = free_port()
    command = [
        python,
        "-m",
        "sglang_router.launch_router",
        "--pd-disaggregation",
        "--decode",
        decode,
    ]
    command += [
        "--prefill",
        prefill,
        str(httpx.URL(prefill).port),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    client = Client(f"http://127.0.0.1:{port}")

    def generate(case, **options):
        settings = {"max_new_tokens": 32, "temperature": 0, "ignore_eos": True}
        return client.http.post(
            "/generate", json={"input_ids": case["prompt"], "sampling_params": settings} | options
        )

    with (tmp_path / "router.log").open("wb") as log:
        router = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | {"HF_HUB_OFFLINE": "1"}
        )
    try:
        wait_until(lambda: reachable(port) and client.http.get("/readiness").status_code == 200)
        for case in cases(GLM52, LONGEST).values():
            reply = generate(case, return_logprob=True).raise_for_status().json()
            assert reply["output_ids"] == case["tokens"]
            assert [s for s, _, _ in reply["meta_info"]["output_token_logprobs"]] == pytest.approx(
                case["logprobs"], abs=1e-3
            )
        assert f'"output_ids": {case["tokens"]}' in generate(case, stream=True).text
    finally:
        router.kill()
        router.wait()
