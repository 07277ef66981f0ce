"""Whatever a client has in its history, its next turn is served."""

import json

import pytest

from tests.serving.api.apis import APIS, WEATHER, Chat, Messages, Responses

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]
HI = [{"role": "user", "content": "Hi"}]
DEEP = '{"a": ' + "[" * 300 + "]" * 300 + "}"


def past_call(api, name, arguments):
    if api is Chat:
        return {
            "role": "assistant",
            "tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}],
        }
    if api is Responses:
        return {"type": "function_call", "call_id": "1", "name": name, "arguments": arguments}
    return {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "1", "name": name, "input": arguments}],
    }


def body_with(api, name, arguments):
    return json.dumps(api.body([*HI, past_call(api, name, arguments), *api.results(["1"], ["r"])]))


@pytest.mark.parametrize("api", APIS)
async def test_a_past_call_is_shown_as_it_was_written_however_broken(roomy, api):
    cases = [
        *(
            ("f", text, f"<arg_value>{text}</arg_value>")
            for text in ('{"path": "sr', "[1]", "0", '"a"', "{}{}", DEEP)
        ),
        *(("f", nothing, "<tool_call>f</tool_call>") for nothing in ("", " ", "null", None)),
        ("f", [1], "<arg_value>[1]</arg_value>"),
        ("f", '{"a": "cut \\ud83d"}', "<arg_key>a</arg_key><arg_value>cut \ufffd</arg_value>"),
        ("f", '{"a": NaN}', "<arg_value>NaN</arg_value>"),
        ("f", {"a": float("inf")}, "<arg_value>Infinity</arg_value>"),
        ("f", json.loads(DEEP), DEEP),
        *((name, "{}", "<tool_call></tool_call>") for name in ("", None)),
    ]
    roomy.decode.step = 1000
    for name, arguments, expected in cases:
        response = await roomy.client.post(api.path, content=body_with(api, name, arguments))
        assert response.status_code == 200 and expected in roomy.prompt, (arguments, response.text)


async def test_a_deep_value_of_the_models_can_be_sent_back(roomy):
    api = Messages(roomy.client.base_url)
    value = "[" * 198 + "]" * 198
    output = f"<tool_call>get_weather<arg_key>a</arg_key><arg_value>{value}</arg_value></tool_call>"
    roomy.decode.say(output)
    roomy.decode.step = 1000
    answer = await api.ask(HI, tools=[WEATHER], thinking=False)
    first = roomy.prompt
    await api.ask(
        HI + answer.history + api.results(answer.ids, ["r"]), tools=[WEATHER], thinking=False
    )
    assert roomy.prompt.startswith(first + output)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_thinking_is_signed_and_extends_the_next_prompt(served, display):
    served.decode.say("why</think>Hello")
    body = {"model": "any", "max_tokens": 50, "thinking": {"type": "adaptive", "display": display}}
    async with Messages(served.client.base_url).client() as client:
        whole = await client.messages.create(**body, messages=HI)
        async with client.messages.stream(**body, messages=HI) as stream:
            streamed = await stream.get_final_message()
        first = served.prompt
        assert whole.content[0].signature == streamed.content[0].signature != ""
        await client.messages.create(
            **body, messages=[*HI, {"role": "assistant", "content": whole.content}, *HI]
        )
    assert served.prompt.startswith(f"{first}why</think>Hello")
