"""Workers in the gateway's own process, and the gateway's parts without HTTP."""

import asyncio

import numpy as np
import pytest

from serving.api.chat import ChatWriter, chat_job
from serving.api.chat_request import ChatRequest
from serving.api.completions import CompletionRequest, CompletionWriter, completion_jobs
from serving.api.openai import usage_json
from serving.errors import RequestError, corrupt, invalid, not_finite, unavailable
from serving.metrics import Metrics
from serving.protocol.messages import LOCAL
from serving.routing.job import Caller
from serving.routing.local import LocalWorkers, local_service
from serving.routing.model import read_model
from serving.text import vocabulary
from serving.validation import validate_dict
from tests.models import SCRIPTED
from tests.serving.api.scripted import Worker, deploy, until

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]
CALLER = Caller("id")


@pytest.fixture
def workers():
    return LocalWorkers(Worker("prefill"), Worker("decode"))


@pytest.fixture
async def service(workers):
    return await local_service(read_model(SCRIPTED), workers, Metrics())


async def test_a_gateway_serves_flushes_and_aborts_on_local_workers():
    async with deploy(local=True) as served:
        assert (await served.complete()).json()["choices"][0]["text"] == "Hello"
        [request] = served.decode.requests
        assert request.prefill == LOCAL
        assert served.prefill.rooms == [request.room]

        await served.client.post("/flush_cache")
        assert (served.prefill.flushes, served.decode.flushes) == (1, 1)

        served.prefill.hold_at = 0
        served.decode.hold_at = 0
        waiting = asyncio.create_task(served.complete())
        await until(lambda: served.prefill.open and served.decode.open)
        waiting.cancel()
        await until(lambda: not served.prefill.open and not served.decode.open)


@pytest.mark.parametrize("local", [False, True])
async def test_a_workers_error_has_the_same_effect_wherever_the_worker_is(local):
    cases = [
        # The step that fails, its error, the caller's status, and how often decode is asked.
        (0, unavailable("full"), 503, 1),
        (2, unavailable("timed out"), 503, 3),
        (0, corrupt(), 503, 3),
        (0, not_finite(), 503, 3),
        (0, KeyError("a bug"), 503, 3),
        (0, invalid("no"), 400, 1),
        (2, invalid("no"), 400, 1),
    ]
    async with deploy(local=local) as served:
        for step, error, status, num_tries in cases:
            served.decode.requests.clear()
            served.decode.fail_at(step, error)
            response = await served.complete()
            assert (response.status_code, len(served.decode.requests)) == (status, num_tries)
            assert response.json()["error"]["code"] == getattr(error, "code", None)


async def test_plain_functions_give_the_choices_and_usage_that_http_does(service, served):
    options = {"prompt": ["Hi", [5, 6]], "echo": True, "logprobs": 2, "return_token_ids": True}
    body = validate_dict(options, CompletionRequest)
    jobs = completion_jobs(service, body, CALLER)
    deltas = await service.complete_all(jobs)
    reply = (await served.complete(**options)).json()
    for index, choice in enumerate(reply["choices"]):
        writer = CompletionWriter(service.model.vocabulary, body, jobs[index])
        assert writer.choice(index, deltas[index]) == choice
    assert usage_json([delta.usage for delta in deltas]) == reply["usage"]

    options = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
    body = validate_dict(options, ChatRequest)
    job = chat_job(service, body, CALLER)
    [delta] = await service.complete_all([job])
    reply = (await served.chat(**options)).json()
    assert [ChatWriter(service.model.vocabulary, body, job).choice(0, delta)] == reply["choices"]


async def test_a_dict_is_refused_in_the_words_of_http(served):
    for options in ({"temperature": -1}, {"n": 0}, {"stop": 5}, {"prompt": [1.5]}):
        with pytest.raises(RequestError) as refusal:
            validate_dict({"prompt": "Hi", **options}, CompletionRequest)
        error = (await served.complete(**options)).json()["error"]
        assert (refusal.value.message, refusal.value.param) == (error["message"], error["param"])


def test_a_dict_may_hold_tuples_and_arrays_but_no_other_objects():
    prompts = ((1, 2), np.array([3, 4]), [np.int32(5)])
    assert validate_dict({"prompt": prompts}, CompletionRequest).prompt == [[1, 2], [3, 4], [5]]
    with pytest.raises(RequestError, match="a value of type object"):
        validate_dict({"prompt": object()}, CompletionRequest)


async def test_a_text_beyond_every_context_is_too_long_without_http_too(service, monkeypatch):
    monkeypatch.setattr(vocabulary, "MOST_TOKENS", 100)
    monkeypatch.setattr(vocabulary, "SLICE", 60)
    body = validate_dict({"prompt": "x" * 1000}, CompletionRequest)
    with pytest.raises(RequestError, match="prompt is too long: 1000 tokens > 255 maximum"):
        completion_jobs(service, body, CALLER)


@pytest.mark.parametrize("jobs_at_once", [2, 40])
async def test_the_caller_says_how_many_jobs_run_at_once(service, workers, jobs_at_once):
    body = validate_dict({"prompt": ["a"] * 50}, CompletionRequest)
    jobs = completion_jobs(service, body, CALLER)

    async def finished_indices():
        return [index async for index, _ in service.stream_all(jobs, jobs_at_once=jobs_at_once)]

    workers.decode.hold_at = 0
    running = asyncio.create_task(finished_indices())
    await until(lambda: workers.decode.open)
    assert workers.decode.open == jobs_at_once
    workers.decode.release.set()
    assert sorted(await running) == list(range(50))


async def test_a_service_is_not_made_over_workers_that_cannot_serve(workers):
    workers.decode.health_error = unavailable("it has hung")
    with pytest.raises(RequestError, match="the decode worker refused: it has hung"):
        await local_service(read_model(SCRIPTED), workers, Metrics())
