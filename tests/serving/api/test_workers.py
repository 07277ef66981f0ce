import asyncio
import contextlib
import logging

import pytest

from serving.errors import invalid, unavailable
from serving.tasks import Tasks
from tests.serving.api.scripted import Worker, deploy, events_of, until

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]


async def test_a_hang_up_closes_both_connections(served):
    started = 0
    for stream in (False, True):
        for served.decode.hold_at in (0, 1):
            served.prefill.hold_at = 0
            request = asyncio.create_task(served.complete(stream=stream, prompt=["a", "b"]))
            await until(lambda: served.decode.open == 2)
            if served.decode.hold_at:
                started += 2
                await served.first_token(started)
            request.cancel()
            await until(lambda: served.decode.open == served.prefill.open == 0)
    assert await served.metric("num_running_reqs") == 0
    assert await served.metric("num_aborted_requests_total") == 8


async def test_hang_ups_at_any_moment_leak_nothing(served, caplog):
    caplog.set_level(logging.INFO, "serving")
    served.prefill.hold_at = 0
    served.decode.hold_at = 0
    for moment in range(40):
        _, writer = await asyncio.open_connection("127.0.0.1", served.client.base_url.port)
        writer.write(
            b'POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 14\r\n\r\n{"prompt":[1]}'
        )
        for _ in range(moment):
            await asyncio.sleep(0)
        writer.close()
    await until(lambda: sum(" POST '/v1/completions' " in line for line in caplog.messages) == 40)
    await until(lambda: served.decode.open == served.prefill.open == 0)
    assert await served.metric("num_running_reqs") == 0


async def test_a_task_that_swallows_its_cancellation_still_ends():
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    async with Tasks() as tasks:
        task = tasks.start(stubborn())
        await asyncio.sleep(0)
    assert task.cancelled()


async def test_prefills_failure_counts_only_before_decodes_first_event(served):
    served.decode.hold_at = 0
    served.prefill.fail_at(0, unavailable("queue is full"))
    response = await served.complete(stream=True)
    assert response.status_code == 503
    assert response.headers["retry-after"] == "1"
    assert "queue is full" in response.text
    await until(lambda: not served.decode.open)

    served.decode.hold_at = 1
    served.prefill.release.clear()
    request = asyncio.create_task(served.complete())
    await served.first_token()
    await served.prefill.stop()
    served.decode.release.set()
    assert (await request).json()["choices"][0]["text"] == "Hello"


async def test_decodes_failure_is_a_status_and_later_an_event(served):
    served.decode.fail_at(0, invalid("no such token"))
    response = await served.complete(stream=True)
    assert (response.status_code, response.json()["error"]["message"]) == (400, "no such token")
    served.decode.fail_at(2, unavailable("timed out"))
    assert (await served.complete()).status_code == 503
    assert events_of(await served.complete(stream=True))[2]["error"]["message"].endswith(
        "timed out"
    )


async def test_a_sole_worker_that_dies_fails_its_streams_and_rejoins_as_what_it_now_is(served):
    served.decode.hold_at = 1
    request = asyncio.create_task(served.complete(stream=True))
    await served.first_token()
    await served.decode.stop()
    assert served.decode.url in events_of(await request)[-1]["error"]["message"]
    await served.health(503, "not reachable")
    served.decode.hold_at = None
    served.decode.settings["context_length"] = 4
    served.decode.start()
    await served.health(200)
    assert (await served.complete()).json()["choices"][0]["text"] == "He"


async def test_a_restart_between_two_requests_goes_unnoticed():
    async with deploy(worker_timeout=100) as served:
        assert (await served.complete()).status_code == 200
        await served.decode.stop()
        served.decode.start()
        await served.health(200)
        assert (await served.complete()).status_code == 200


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_frozen_worker_ends_its_requests_and_is_used_again_when_it_thaws(role):
    async with deploy(worker_timeout=0.5) as served:
        served.prefill.hold_at = 0
        served.decode.hold_at = 0
        getattr(served, role).frozen = True
        response = await served.complete()
        assert response.status_code == 503
        assert f"the {role} worker" in response.text
        await served.health(503, "has not answered")
        getattr(served, role).frozen = False
        served.decode.hold_at = None
        await served.health(200)
        assert (await served.complete()).status_code == 200


async def test_one_slow_health_reply_refuses_nothing():
    async with deploy(worker_timeout=1) as served:
        served.decode.hung_health_checks = 1
        polled = served.decode.polls
        while served.decode.polls < polled + 12:  # Ten polls take as long as the worker's timeout.
            assert (await served.client.get("/health")).status_code == 200


async def test_health_names_why_workers_do_not_pair():
    async with deploy(worker_timeout=1) as served:
        served.decode.settings["fingerprint"] = "other"
        await served.health(503, "fingerprints differ")
        served.decode.settings["disaggregation_mode"] = "prefill"
        await served.health(503, "is a prefill worker")
        assert (await served.complete()).status_code == 503
    async with deploy(worker_key="wrong", ready=False) as served:
        await served.health(503, "--worker_api_key")


async def test_many_streams_run_at_once_spread_over_the_workers_that_match():
    prefill = Worker("prefill")
    decodes = [Worker("decode") for _ in range(3)]
    decodes[0].settings["fingerprint"] = "other"
    async with deploy(prefill, *decodes) as served:
        for decode in decodes:
            decode.hold_at = 1
        requests = [asyncio.create_task(served.complete(prompt=["a"] * 30)) for _ in range(4)]
        await until(lambda: sum(decode.open for decode in decodes) == 120)
        assert [decode.open for decode in decodes] == [0, 60, 60]
        for decode in decodes:
            decode.release.set()
        assert [response.status_code for response in await asyncio.gather(*requests)] == [200] * 4


async def test_calls_to_decode_share_a_few_connections(served):
    connections = set()
    generate = served.decode.generate

    def noting_connections(request):
        connections.update(served.decode.intake.connections)
        return generate(request)

    served.decode.generate = noting_connections
    for _ in range(20):
        assert (await served.complete()).status_code == 200
    assert len(connections) < 10
