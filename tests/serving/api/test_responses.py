import pytest

from tests.serving.api.apis import WEATHER, Responses, checked

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]


async def post(served, **body):
    return await served.client.post("/v1/responses", json={"input": "Hi", **body})


async def test_namespaced_and_custom_tools_can_be_called_and_hosted_ones_are_ignored(roomy):
    inner = {"type": "function", **WEATHER}
    tools = [
        {"type": "namespace", "name": "sky", "description": "d", "tools": [inner]},
        {"type": "custom", "name": "patch"},
        {"type": "web_search"},
    ]
    output = (
        "</think><tool_call>sky.get_weather<arg_key>city</arg_key><arg_value>5</arg_value>"
        "</tool_call><tool_call>patch<arg_key>input</arg_key><arg_value>{}</arg_value></tool_call>"
    )
    roomy.decode.say(output)
    async with Responses(roomy.client.base_url).client() as client:
        events = await client.responses.create(model="any", input="Hi", tools=tools, stream=True)
        weather, patch = [checked(event) async for event in events][-1].response.output
        async with client.responses.stream(model="any", input="Hi", tools=tools) as helper:
            assert len((await helper.get_final_response()).output) == 2
    assert weather.namespace == "sky"
    assert weather.name == "get_weather"
    assert weather.arguments == '{"city": "5"}'
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "{}")
    first = roomy.prompt
    assert "web_search" not in first
    assert '"sky.get_weather"' in first
    result = {
        "type": "custom_tool_call_output",
        "call_id": patch.call_id,
        "output": [{"type": "input_text", "text": "r"}],
    }
    await post(
        roomy,
        input=[{"role": "user", "content": "Hi"}, weather.to_dict(), patch.to_dict(), result],
        tools=tools,
    )
    assert roomy.prompt.startswith(
        f"{first}{output}<|observation|><tool_response>r</tool_response>"
    )


async def test_a_custom_tools_grammar_reaches_the_model_and_a_misnamed_input_is_not_lost(roomy):
    tool = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "definition": "start: hunk+"},
    }
    roomy.decode.say(
        "</think><tool_call>patch<arg_key>text</arg_key><arg_value>@@</arg_value></tool_call>"
    )
    (call,) = (await post(roomy, tools=[tool])).json()["output"]
    assert "start: hunk+" in roomy.prompt
    assert call["input"] == '{"text": "@@"}'


async def test_tools_may_come_as_an_input_item(roomy):
    tools = [{"type": "function", **WEATHER}]
    await post(roomy, tools=tools)
    await post(
        roomy,
        input=[{"type": "additional_tools", "tools": tools}, {"role": "user", "content": "Hi"}],
    )
    first, second = roomy.decode.requests
    assert first.prompt == second.prompt


async def test_the_sdks_stream_helper_follows_reasoning_and_text(served):
    served.decode.say("why</think>Hello")
    async with (
        Responses(served.client.base_url).client() as client,
        client.responses.stream(model="any", input="Hi", instructions="S") as helper,
    ):
        snapshots = [
            event.snapshot async for event in helper if event.type == "response.output_text.delta"
        ]
    assert snapshots[-1] == "Hello"
    assert served.prompt.startswith("[gMASK]<sop><|system|>S<|user|>Hi")


async def test_a_summary_stands_in_for_reasoning_and_unreadable_items_become_a_note(served):
    thought = {
        "type": "reasoning",
        "summary": [{"type": "summary_text", "text": "R"}],
        "content": None,
    }
    items = [thought, {"type": "compaction", "encrypted_content": "?"}]
    await post(served, input=items)
    assert "<think>R</think><|user|>[compaction omitted" in served.prompt
    await post(served, input=items, reasoning={"context": "current_turn"})
    assert "<think></think>" in served.prompt


async def test_what_it_cannot_do_is_a_400_that_names_it(served):
    cases = {
        "previous_response_id": {"previous_response_id": "resp_1"},
        "background": {"background": True},
        "format": {"text": {"format": {"type": "json_schema"}}},
        "item_reference": {"input": [{"type": "item_reference", "id": "1"}]},
        "truncation": {"truncation": "auto"},
        "logprobs": {"include": ["message.output_text.logprobs"]},
        "role": {"input": [{"content": "Hi"}]},
        "input": {"input": []},
        "name": {"tools": [{"type": "function"}]},
    }
    for name, body in cases.items():
        response = await post(served, **body)
        assert response.status_code == 400 and name in response.json()["error"]["message"], name
    assert (
        await post(served, store=True, text={"verbosity": "low"}, include=["x"])
    ).status_code == 200
