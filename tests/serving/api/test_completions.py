import random

import pytest

from serving.protocol.sampling import Sampling
from tests.serving.api.scripted import (
    EOS,
    TOKENIZER,
    Worker,
    deploy,
    events_of,
    ids,
    logprob_of,
    until,
)

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]


async def test_a_completion_has_its_text_tokens_and_usage(served):
    body = (await served.complete(return_token_ids=True, logprobs=0, max_tokens=6)).json()
    [choice] = body["choices"]
    assert choice["text"] == "Hello"
    assert choice["finish_reason"] == "stop"
    assert choice["token_ids"] == [*ids("Hello"), EOS]
    assert choice["logprobs"]["token_logprobs"] == [
        logprob_of(token) for token in choice["token_ids"]
    ]
    assert (body["model"], body["usage"]["total_tokens"]) == ("scripted", 8)
    assert body["usage"]["prompt_tokens_details"] == {"cached_tokens": 1}


async def test_decode_gets_the_request_and_prefill_only_its_room(served):
    served.decode.output = ids("a b c d e f g h i j")
    await served.complete(seed=7, top_k=5, stop_token_ids=[3], ignore_eos=True, temperature=None)
    await served.complete(temperature=0, top_p=1)
    await until(lambda: len(served.prefill.rooms) == 2)
    first, second = served.decode.requests
    assert served.prefill.rooms == [first.room, second.room]
    assert first.room != second.room
    assert first.sampling == Sampling(temperature=1.0, top_p=0.95, top_k=5, seed=7)
    assert (first.max_tokens, first.stop_tokens, first.ignore_eos) == (16, {3}, True)
    assert (second.sampling.temperature, second.sampling.top_p) == (0, 1)
    assert first.prefill == served.prefill.url


async def test_each_prompt_without_a_seed_gets_one_of_its_own(served):
    await served.complete(prompt=["a", "a"])
    await served.complete(seed=-1)
    first, second, wrapped = (request.sampling.seed for request in served.decode.requests)
    assert first != second
    assert wrapped == 2**64 - 1


async def test_streamed_equals_whole_on_random_bytes(served):
    served.decode.output = random.Random(0).choices(range(384), k=200)
    options = {"max_tokens": 200, "logprobs": 2, "echo": True, "return_token_ids": True}
    whole = (await served.complete(**options)).json()
    [expected] = whole["choices"]
    assert expected["text"] == "Hi" + TOKENIZER.decode(served.decode.output)
    for served.decode.step in (1, 3):
        *chunks, last = events_of(
            await served.complete(**options, stream=True, stream_options={"include_usage": True})
        )
        choices = [chunk["choices"][0] for chunk in chunks]
        assert "".join(choice["text"] for choice in choices) == expected["text"]
        token_ids = [token for choice in choices for token in choice["token_ids"]]
        assert token_ids == expected["token_ids"]
        for name, values in expected["logprobs"].items():
            assert [value for choice in choices for value in choice["logprobs"][name]] == values
        finish_reasons = [choice["finish_reason"] for choice in choices]
        assert finish_reasons == [None] * (len(choices) - 1) + ["length"]
        assert (last["choices"], last["usage"]) == ([], whole["usage"])


async def test_a_stop_string_cuts_everything_at_its_last_token(served):
    served.decode.output = ids("an END and more")
    for served.decode.step in (1, 4, 100):
        body = (await served.complete(stop="END", logprobs=0, return_token_ids=True)).json()
        [choice] = body["choices"]
        assert choice["text"] == "an "
        assert choice["finish_reason"] == "stop"
        assert choice["matched_stop"] == "END"
        assert choice["token_ids"] == ids("an END")
        assert len(choice["logprobs"]["tokens"]) == body["usage"]["completion_tokens"] == 6


async def test_drafts_past_a_stop_string_are_not_counted(served):
    served.decode.output = ids("0123456789")
    served.decode.step = 4
    served.decode.drafts = True
    usage = (await served.complete(stop="4")).json()["usage"]
    assert usage["completion_tokens"] == 5
    assert usage["completion_tokens_details"]["accepted_prediction_tokens"] == 4


async def test_a_stop_string_stops_decode(served):
    served.decode.hold_at = 3
    chunks = events_of(await served.complete(stop=["el"], stream=True))
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["H", "", ""]
    await until(lambda: not served.decode.open)


async def test_prompts_are_scored_as_evaluation_harnesses_ask(served):
    prompts = [[*ids("a改"), n] for n in range(40)]
    body = (await served.complete(prompt=prompts, echo=True, logprobs=1, max_tokens=0)).json()
    for index, (choice, prompt) in enumerate(zip(body["choices"], prompts, strict=True)):
        scores = choice["logprobs"]
        assert choice["index"] == index
        assert choice["text"] == TOKENIZER.decode(prompt)
        assert choice["finish_reason"] == "length"
        assert scores["token_logprobs"] == [None, *map(logprob_of, prompt[1:])]
        assert scores["top_logprobs"][:2] == [None, {"!": 0, "bytes:\\xe6": logprob_of(prompt[1])}]
        assert scores["text_offset"] == [0, 1, 1, 1, 2]
    assert (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]) == (200, 0)


async def test_the_smaller_context_limits_prompt_and_output():
    prefill = Worker("prefill")
    prefill.settings["context_length"] = 10
    async with deploy(prefill, Worker("decode")) as served:
        refused = await served.complete(prompt=[[1], [1] * 10], stream=True)
        assert refused.status_code == 400
        assert refused.json()["error"]["message"].startswith(
            "prompt is too long: 10 tokens > 9 maximum"
        )
        assert not served.decode.requests
        assert (
            "11 tokens > 10 maximum" in (await served.complete(prompt=[1] * 11, max_tokens=0)).text
        )
        await served.complete(prompt=[1] * 10, max_tokens=0)
        await served.complete(prompt=[1] * 9, max_tokens=10**30)
        assert [request.max_tokens for request in served.decode.requests] == [
            0,
            1,
        ]


async def test_a_bad_or_unsupported_option_is_a_400_that_names_it(served):
    bad = {
        "prompt": [None, "", [], [[]], 5, [-1], [1.5], [True], [1, "a"], {"a": 1}, [2**40]],
        "n": [0, 129, 1.5],
        "best_of": [2],
        "suffix": ["x"],
        "logit_bias": [{"1": 101}, {"a": 1}, {"-1": 1}, {"99999": 1}, [[1, 1]]],
        "presence_penalty": [2.5, [[]]],
        "frequency_penalty": [-2.5],
        "repetition_penalty": [0, "nan"],
        "min_p": [1.5],
        "min_tokens": [-1, 17],
        "max_tokens": [-1, "many"],
        "temperature": [-1, "nan"],
        "top_p": [2],
        "logprobs": [21],
        "seed": [2**70],
        "stop": [5, [5], ["x"] * 65],
        "stream_options": [3],
        "response_format": [{"type": "json_schema"}, {"type": "xml"}],
    }
    for name, values in bad.items():
        for value in values:
            response = await served.complete(**{name: value})
            assert response.status_code == 400, (name, value)
            assert name in response.json()["error"]["message"], (name, value)
    neutral = await served.complete(
        n=1, best_of=1, presence_penalty=0.0, logit_bias={}, stop=None, user="u", model="x"
    )
    assert neutral.status_code == 200


async def test_a_model_with_no_template_completes_but_does_not_chat(tmp_path):
    TOKENIZER.save(str(tmp_path / "tokenizer.json"))
    async with deploy(model_path=str(tmp_path)) as served:
        assert (await served.complete()).json()["model"] == tmp_path.name
        assert "no chat template" in (await served.chat()).json()["error"]["message"]
