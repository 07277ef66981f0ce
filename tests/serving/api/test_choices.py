"""`n`: several choices for a prompt that is computed once."""

import asyncio

import pytest

from serving.api import openai as choices_api
from serving.errors import invalid
from serving.routing import service
from tests.serving.api.apis import Chat
from tests.serving.api.scripted import Worker, deploy, events_of, ids, until

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]
HI = [{"role": "user", "content": "Hi"}]


async def test_each_choice_has_the_next_seed_and_its_prompt_counts_once(served):
    prompts = [[5, 6, 7], [8, 9]]
    options = {"prompt": prompts, "n": 3, "best_of": 3, "seed": -2, "return_token_ids": True}
    reply = (await served.complete(**options)).json()
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert [choice["prompt_token_ids"] for choice in reply["choices"]] == sorted(prompts * 3)
    assert {(request.prompt, request.sampling.seed) for request in served.decode.requests} == {
        (tuple(prompt), seed) for prompt in prompts for seed in (2**64 - 2, 2**64 - 1, 0)
    }
    usage = reply["usage"]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (5, 2)
    assert usage["completion_tokens"] == 6 * len(served.decode.output)

    response = await served.complete(**options, stream=True, stream_options={"include_usage": True})
    *chunks, last = events_of(response)
    texts = [""] * 6
    for [choice] in (chunk["choices"] for chunk in chunks):
        texts[choice["index"]] += choice["text"]
    assert (texts, last["usage"]) == (["Hello"] * 6, usage)


async def test_the_other_choices_start_at_the_first_output_on_the_same_workers():
    prefills = [Worker("prefill"), Worker("prefill")]
    first_decode, other_decode = Worker("decode"), Worker("decode")
    async with deploy(*prefills, first_decode, other_decode) as served:
        first_decode.hold_at = 0
        running = asyncio.create_task(served.complete(n=20))
        await until(lambda: first_decode.open)
        assert await served.metric("num_running_reqs") == 1

        first_output = first_decode.release
        first_decode.release = asyncio.Event()
        first_decode.hold_at = 1
        first_output.set()
        await until(lambda: first_decode.open + other_decode.open == 20)
        assert len({request.prefill for request in first_decode.requests}) == 1
        assert not other_decode.requests
        first_decode.release.set()
        assert len((await running).json()["choices"]) == 20


async def test_more_choices_than_may_run_at_once_all_end(served):
    reply = (await served.complete(prompt=["a", "b"], n=service.JOBS_AT_ONCE + 1)).json()
    assert len(reply["choices"]) == 2 * service.JOBS_AT_ONCE + 2


async def test_a_failure_of_the_first_choice_ends_the_others(served):
    served.decode.fail_at(0, invalid("no such grammar"))
    response = await served.chat(n=3, stream=True)
    assert (response.status_code, len(served.decode.requests)) == (400, 1)
    assert await served.metric("num_running_reqs") == 0


async def test_the_prompt_is_scored_once_for_all_choices(served):
    options = {"prompt": [5, 6, 7], "echo": True, "logprobs": 1}
    [alone] = (await served.complete(**options)).json()["choices"]
    served.decode.requests.clear()
    choices = (await served.complete(**options, n=3)).json()["choices"]
    assert choices == [alone | {"index": index} for index in range(3)]
    assert [request.scores_prompt for request in served.decode.requests] == [True, False, False]

    scores = [[], [], []]
    for chunk in events_of(await served.complete(**options, n=3, stream=True)):
        [choice] = chunk["choices"]
        scores[choice["index"]] += choice["logprobs"]["token_logprobs"]
    assert scores == [alone["logprobs"]["token_logprobs"]] * 3


async def test_the_sdk_keeps_apart_choices_that_begin_out_of_order(served, monkeypatch):
    outputs = served.decode.outputs
    last_has_ended = asyncio.Event()

    async def with_the_middle_choice_late(request):
        seed = request.sampling.seed
        if seed == 1:
            await last_has_ended.wait()
        served.decode.say(str(seed))
        async for output in outputs(request):
            yield output

    monkeypatch.setattr(served.decode, "outputs", with_the_middle_choice_late)
    options = {"model": "any", "messages": HI, "n": 3, "seed": 0, "reasoning_effort": "none"}
    async with (
        Chat(served.client.base_url).client() as client,
        client.chat.completions.stream(**options) as stream,
    ):
        async for event in stream:
            if event.type == "chunk" and event.chunk.choices[0].delta.content == "2":
                last_has_ended.set()
        choices = (await stream.get_final_completion()).choices
    messages = [(choice.message.role, choice.message.content) for choice in choices]
    assert messages == [("assistant", str(index)) for index in range(3)]


async def test_the_limits_of_a_reply_count_every_choice(roomy, monkeypatch):
    monkeypatch.setattr(choices_api, "MAX_REPEATED_TOKENS", 1000)
    for route, options, cause in [
        (roomy.complete, {"prompt": [[1]] * 513, "n": 128}, "65,664 choices"),
        (roomy.complete, {"prompt": [1] * 501, "n": 2, "echo": True}, "repeat 1,002 tokens"),
        (roomy.complete, {"n": 2, "logprobs": 1, "max_tokens": 250_001}, "1,000,004 log-prob"),
        (roomy.chat, {"n": 2, "logprobs": True, "max_tokens": 500_001}, "1,000,002 log-prob"),
    ]:
        assert cause in (await route(**options)).json()["error"]["message"]
        assert (await route(**options | {"n": 1, "prompt": ids("Hi")})).status_code == 200
