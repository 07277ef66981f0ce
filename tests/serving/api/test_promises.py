"""Routes, stop reasons and refusals are what each API's own documentation promises."""

import json
import shutil

import pytest

from glm_jax.errors import SetupError
from serving.routing.model import read_model
from tests.models import SCRIPTED, shared
from tests.serving.api.apis import WEATHER, Chat, Messages, Responses, checked
from tests.serving.api.scripted import ids

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]
HI = [{"role": "user", "content": "Hi"}]


async def test_messages_says_whether_the_context_or_the_limit_cut_a_reply(served):
    served.decode.say("x" * 300)
    served.decode.step = 1000
    room = 256 - len(ids("[gMASK]<sop><|user|>Hi<|assistant|><think></think>"))
    async with Messages(served.client.base_url).client() as client:
        for limit, reason in ((room + 1, "model_context_window_exceeded"), (room, "max_tokens")):
            body = {"model": "any", "messages": HI, "max_tokens": limit}
            async with client.messages.stream(**body) as stream:
                assert (await stream.get_final_message()).stop_reason == reason
            assert (await client.messages.create(**body)).stop_reason == reason


async def test_both_sdks_list_and_retrieve_the_model(served):
    for kind in (Chat, Messages):
        async with kind(served.client.base_url).client() as client:
            [listed] = [checked(model) async for model in client.models.list()]
            assert checked(await client.models.retrieve("owner/any")).id == listed.id == "scripted"
    assert (listed.display_name, listed.max_input_tokens) == ("scripted", 255)


async def test_responses_counts_its_input_tokens(served):
    async with Responses(served.client.base_url).client() as client:
        counted = checked(await client.responses.input_tokens.count(input="Hi", instructions="S"))
        reply = await client.responses.create(model="any", input="Hi", instructions="S")
    assert counted.input_tokens == reply.usage.input_tokens


async def test_a_refusal_names_its_field_and_what_to_send_instead(served):
    cases = [
        (
            Responses,
            {"n": 2},
            "n",
            "n is not supported; leave it out or send 1, and send a request for each sample",
        ),
        (Chat, {"guided_grammar": "a"}, "guided_grammar", "send a JSON schema or a regex"),
        (Chat, {"n": 2, "best_of": 3}, "best_of", "send the value of n"),
        (
            Chat,
            {"temperature": -1},
            "temperature",
            "temperature must be greater than or equal to 0",
        ),
        (Chat, {"top_logprobs": 1}, "top_logprobs", "send logprobs: true"),
        (
            Chat,
            {"chat_template_kwargs": {"x": 1}},
            "chat_template_kwargs.x",
            "send only enable_thinking",
        ),
        (
            Responses,
            {"previous_response_id": "1"},
            "previous_response_id",
            "send the whole history",
        ),
        (Responses, {"tools": [{"type": "computer"}]}, "tools.0.type", "declare it as a function"),
        (Responses, {"input": [{"id": "1"}]}, "input.0", "send the item itself"),
        (Responses, {"input": [{"type": "compaction_trigger"}]}, "input", "ask for a summary"),
        (Messages, {"thread": {"type": "continue"}}, None, "send the whole history"),
    ]
    for api, options, param, advice in cases:
        error = (await served.client.post(api.path, json=api.body(HI) | options)).json()["error"]
        assert error.get("param") == param and advice in error["message"], error
        assert "Value error" not in error["message"]
        assert "body" not in error["message"]


async def test_a_stop_token_of_the_requests_in_the_middle_of_a_call_gives_no_call(roomy):
    unclosed = "<tool_call>get_weather<arg_key>city</arg_key><arg_value>a</arg_value>"
    api = Chat(roomy.client.base_url)
    for stop, calls in (
        ("<|observation|>", [("get_weather", {"city": "a"})]),
        ("<arg_key>", []),
        ("x", []),
    ):
        roomy.decode.output = ids(unclosed + stop)
        assert (
            await api.ask(HI, tools=[WEATHER], thinking=False, stop_token_ids=ids(stop))
        ).calls == calls


def defaults_with(folder, config):
    shutil.copy(f"{SCRIPTED}/tokenizer.json", folder)
    (folder / "generation_config.json").write_text(json.dumps(config))
    return read_model(str(folder)).sampling_defaults.model_dump(exclude_unset=True)


@pytest.mark.parametrize(
    "field",
    [
        {"typical_p": 0.9},
        {"num_beams": 2},
        {"no_repeat_ngram_size": 3},
        {"suppress_tokens": [1]},
        {"forced_eos_token_id": 0},
    ],
    ids=str,
)
def test_a_generation_config_that_cannot_be_applied_is_refused_in_one_line(tmp_path, field):
    with pytest.raises(
        SetupError, match=f"sets {next(iter(field))}=.*remove it from the file"
    ) as refusal:
        defaults_with(tmp_path, field)
    assert "\n" not in str(refusal.value)


def test_a_generation_config_may_be_greedy_or_spell_out_neutral_values(tmp_path):
    assert defaults_with(tmp_path, {"do_sample": False, "temperature": 0.7}) == {"temperature": 0}
    neutral = {
        "do_sample": True,
        "num_beams": 1,
        "min_p": None,
        "bad_words_ids": [],
        "max_length": 20,
    }
    assert defaults_with(tmp_path, neutral | {"top_k": 5}) == {"top_k": 5}


def test_the_released_generation_config_loads(tmp_path):
    released = json.loads(shared("glm5/GLM-5.2/generation_config.json").read_text())
    assert defaults_with(tmp_path, released) == {"temperature": 1.0, "top_p": 0.95}
