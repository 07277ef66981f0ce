import pytest

from serving.errors import corrupt, invalid, no_cache, not_finite, unavailable
from serving.routing import retries
from tests.serving.api.scripted import Worker, deploy, events_of

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]
CORRUPT = corrupt()


async def test_a_whole_reply_starts_again_however_far_it_had_got(served):
    served.decode.fail_at(4, CORRUPT, times=2)
    body = (await served.complete(return_token_ids=True)).json()
    assert body["choices"][0]["text"] == "Hello"
    assert body["choices"][0]["token_ids"] == served.decode.output
    assert body["usage"]["completion_tokens"] == len(served.decode.output)
    assert len({request.room for request in served.decode.requests}) == 3
    assert await served.metric("num_requests_total") == 1
    assert await served.metric("num_aborted_requests_total") == 0
    assert await served.metric("num_retries_total") == 2


@pytest.mark.parametrize("error", [CORRUPT, not_finite()])
async def test_after_corruption_a_stream_starts_again_only_if_it_has_shown_nothing(served, error):
    served.decode.say("</think>Hello")
    served.decode.fail_at(1, error, times=1)
    chunks = events_of(await served.chat(stream=True))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "Hello"
    served.decode.fail_at(2, error, times=1)
    _, last = events_of(await served.chat(stream=True))
    assert last["error"]["code"] == error.code
    assert len(served.decode.requests) == 3


@pytest.mark.parametrize(
    ("step", "error", "status", "tries"),
    [
        (2, CORRUPT, 503, 3),
        (0, not_finite(), 503, 3),
        (0, corrupt(), 503, 3),
        (0, unavailable("full"), 503, 1),
        (2, invalid("no"), 400, 1),
    ],
)
async def test_the_same_workers_are_asked_again_only_if_that_may_help(
    served, step, error, status, tries
):
    served.decode.fail_at(step, error)
    assert ((await served.complete()).status_code, len(served.decode.requests)) == (status, tries)


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_retry_replaces_the_worker_that_failed_and_keeps_the_other(role):
    workers = {role: [Worker(role), Worker(role)] for role in ("prefill", "decode")}
    async with deploy(*workers["prefill"], *workers["decode"]) as served:
        workers[role][0].fail_at(0, unavailable("full"))
        if role == "prefill":
            workers["decode"][0].stalls_for = workers["prefill"][0]
        assert (await served.complete(prompt=[1] * 64)).json()["choices"][0]["text"] == "Hello"
        last = [worker.requests[-1] for worker in workers["decode"] if worker.requests][-1]
        assert last.prefill == workers["prefill"][1 if role == "prefill" else 0].url
        assert bool(workers["decode"][1].requests) == (role == "decode")


async def test_a_cache_that_does_not_arrive_sends_the_job_to_another_prefill_worker():
    prefills = [Worker("prefill") for _ in range(2)]
    decodes = [Worker("decode") for _ in range(3)]
    async with deploy(*prefills, *decodes) as served:
        decodes[0].fail_at(0, no_cache("the cache could not be fetched"), times=1)
        assert (await served.complete(prompt=[1] * 64)).status_code == 200
        assert [request.prefill for request in decodes[0].requests] == [
            worker.url for worker in prefills
        ]


async def test_a_full_worker_is_not_asked_again_beside_another_partner():
    async with deploy(*(Worker("prefill") for _ in range(3)), Worker("decode")) as served:
        served.decode.fail_at(0, unavailable("full"))
        assert ((await served.complete()).status_code, len(served.decode.requests)) == (503, 1)


async def test_a_fault_of_the_whole_fleet_runs_out_of_retries_and_earns_them_back(monkeypatch):
    monkeypatch.setattr(retries, "RESERVE", 2)
    async with deploy() as served:
        served.decode.fail_at(1, CORRUPT)
        tries = []
        for _ in range(7):
            served.decode.requests.clear()
            assert (await served.complete()).status_code == 503
            tries.append(len(served.decode.requests))
        assert tries == [3, 1, 1, 1, 1, 2, 1]
