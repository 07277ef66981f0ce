"""The commands as users run them."""

import os
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from experiments.client import Client, wait_until
from tests.models import GLM52, ROOT, cases
from tests.ports import free_port
from tests.serving.workers.harness import check_reference

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "seed": 0}


def assert_chats(url):
    reply = Client(url).http.post("/v1/chat/completions", json=CHAT).raise_for_status().json()
    assert reply["choices"][0]["message"]["role"] == "assistant" and reply["usage"]["completion_tokens"] > 0


def assert_stops_cleanly(process, number):
    process.signal(number)
    assert process.popen.wait(10) in (0, 130, -number) and "Traceback" not in process.output
    with pytest.raises(ProcessLookupError):
        os.killpg(process.popen.pid, 0)


def test_the_default_command_serves_a_chat_and_ctrl_c_leaves_nothing_behind(launch):
    process = launch("serving")
    client = Client(url := process.ready())
    assert "toy" in process.output
    assert_chats(url)
    assert all(client.metric("num_requests_total", role) == 1 for role in ("gateway", "prefill", "decode"))
    assert client.metric("compilations_after_ready_total", "decode") == 0
    stream = client.stream([1], 30000)
    next(stream)
    assert_stops_cleanly(process, signal.SIGINT)
    assert process.popen.returncode == 0 and "reachable" not in process.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_start_up_ends_it_at_once(launch, number):
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As a shell leaves it for a background job.
    process = launch("serving", page_size=3)
    signal.signal(signal.SIGINT, previous)
    wait_until(lambda: "Loading weights" in process.output)
    assert_stops_cleanly(process, number)


@pytest.mark.parametrize(
    ("module", "flags", "cause"),
    [
        ("serving", {"tp_size": 3}, "tp size 3 does not divide num_attention_heads"),
        ("serving.decode", {"host": "0.0.0.0"}, "needs --worker_api_key"),
        ("serving.prefill", {"nnodes": 2}, "several hosts need"),
    ],
)
def test_a_bad_setting_is_one_line(launch, module, flags, cause):
    process = launch(module, **flags)
    assert process.popen.wait(60) == 1
    assert cause in process.output and process.output.count("\n") == 1


@pytest.mark.slow
def test_a_cp_4_prefill_process_hands_off_to_a_dp_2_by_tp_2_decode_process(launch):
    key = {"worker_api_key": "secret"}
    workers = (
        launch.worker("serving.prefill", cp_size=4, **key),
        launch.worker("serving.decode", dp_size=2, tp_size=2, **key),
    )
    urls = [worker.ready() for worker in workers]
    client = launch.gateway(*urls, **key)
    for batched in (False, True):
        assert not any(check_reference(client, GLM52, batched))
        client.http.post("/flush_cache").raise_for_status()
    for url in urls:
        assert {Client(url).http.post(path).status_code for path in ("/generate", "/handoff", "/flush_cache")} == {401}
    for worker in workers:
        assert_stops_cleanly(worker, signal.SIGTERM)


@pytest.mark.slow
def test_workers_with_other_settings_do_not_pair(launch):
    workers = launch.worker("serving.prefill"), launch.worker("serving.decode", page_size=32)
    prefill, decode = (worker.ready() for worker in workers)
    launch("serving.gateway", model_path=GLM52, prefill=prefill, decode=decode, port=(port := free_port()))
    client = Client(f"http://127.0.0.1:{port}")
    wait_until(
        lambda: not client.is_healthy() and reachable(port) and "fingerprints differ" in client.complete([1], 1).text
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
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_serves_from_outside_the_checkout(launch, tmp_path, monkeypatch, source):
    def pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"], check=True)

    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
        (target,) = tmp_path.glob("*.whl")
    pip("install", target, "--target", tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    where = [sys.executable, "-c", "from glm_jax.checkpoint import files; print(files.BUNDLED)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(tmp_path / "site"))
    assert_chats(launch("serving", cwd=tmp_path).ready())


@pytest.mark.slow
def test_sglangs_router_can_stand_in_for_the_gateway(launch, tmp_path):
    if not (python := os.environ.get("SGLANG_ROUTER_PYTHON")):
        pytest.skip("needs SGLANG_ROUTER_PYTHON, an interpreter that has sglang-router")
    workers = launch.worker("serving.prefill"), launch.worker("serving.decode")
    (prefill, decode), port = (worker.ready() for worker in workers), free_port()
    command = [python, "-m", "sglang_router.launch_router", "--pd-disaggregation", "--decode", decode]
    command += ["--prefill", prefill, str(httpx.URL(prefill).port), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    client = Client(f"http://127.0.0.1:{port}")

    def generate(case, **options):
        settings = {"max_new_tokens": 32, "temperature": 0, "ignore_eos": True}
        return client.http.post("/generate", json={"input_ids": case["prompt"], "sampling_params": settings} | options)

    with (tmp_path / "router.log").open("wb") as log:
        router = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    try:
        wait_until(lambda: reachable(port) and client.http.get("/readiness").status_code == 200)
        for case in cases(GLM52).values():
            reply = generate(case, return_logprob=True).raise_for_status().json()
            assert reply["output_ids"] == case["tokens"]
            assert [s for s, _, _ in reply["meta_info"]["output_token_logprobs"]] == pytest.approx(
                case["logprobs"], abs=1e-3
            )
        assert f'"output_ids": {case["tokens"]}' in generate(case, stream=True).text
    finally:
        router.kill()
        router.wait()
