import json

import pytest

from tests.serving.api.apis import Messages
from tests.serving.api.scripted import ids

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]
HI = [{"role": "user", "content": "Hi"}]
THINKING = {"type": "adaptive"}


async def post(served, path="", **body):
    return await served.client.post(
        f"/v1/messages{path}?beta=true", json={"messages": HI, "thinking": THINKING, **body}
    )


def named_events(response):
    events = [block.partition("\ndata: ")[::2] for block in response.text.strip().split("\n\n")]
    assert all(name == f"event: {json.loads(data)['type']}" for name, data in events)
    return [json.loads(data) for _, data in events]


async def test_usage_leaves_the_cached_tokens_out_from_the_first_event_on(roomy):
    roomy.decode.cached = 960
    start, *_, end, stop = named_events(
        await post(roomy, messages=[{"role": "user", "content": "x" * 995}], stream=True)
    )
    for usage in (start["message"]["usage"], end["usage"]):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (40, 960)
    assert start["message"]["content"] == []
    assert start["message"]["stop_reason"] is None
    assert stop["type"] == "message_stop"


async def test_a_stop_sequence_stops_only_the_answer_and_is_reported(served):
    served.decode.say("say END</think>ok END more")
    whole = (await post(served, stop_sequences=["END"])).json()
    assert [block.get("thinking", block.get("text")) for block in whole["content"]] == [
        "say END",
        "ok ",
    ]
    for ending in (
        whole,
        named_events(await post(served, stop_sequences=["END"], stream=True))[-2]["delta"],
    ):
        assert (ending["stop_reason"], ending["stop_sequence"]) == ("stop_sequence", "END")


async def test_the_billing_block_never_reaches_the_prompt(served):
    billing = "x-anthropic-billing-header: nonce="
    blocks = [
        [{"type": "text", "text": text} for text in (f"{billing}{nonce};", "S")] for nonce in (1, 2)
    ]
    for system in (*blocks, f"{billing}3;\nS", "S"):
        await post(served, system=system)
        assert served.prompt == "[gMASK]<sop><|system|>S<|user|>Hi<|assistant|><think>"


async def test_a_deferred_tool_is_declared_where_it_is_found_and_not_in_the_head(roomy):
    search = {"name": "search", "input_schema": {}}
    late = {"name": "late", "input_schema": {"properties": {"n": {}}}}
    tools = [
        late | {"defer_loading": True},
        search,
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    roomy.decode.say("</think><tool_call>search</tool_call>")
    first = (await post(roomy, tools=[search])).json()
    prompt = roomy.prompt
    found = [{"type": "tool_reference", "tool_name": "late"}]
    history = [
        *HI,
        {"role": "assistant", "content": first["content"]},
        *Messages.results(["id"], [found]),
    ]
    roomy.decode.say(
        "</think><tool_call>late<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>"
    )
    assert (await post(roomy, tools=tools, messages=history)).json()["content"][0]["input"] == {
        "n": 1
    }
    declared = '<tools>\n{"name": "late", "parameters": {"properties": {"n": {}}}}\n</tools>'
    assert roomy.prompt.startswith(prompt)
    assert f"<tool_response>{declared}</tool_response>" in roomy.prompt
    await post(roomy, tools=[*tools, {"type": "tool_search_tool_regex", "name": "hosted"}])
    assert "late" in roomy.prompt


async def test_unknown_blocks_become_a_note_and_text_documents_are_read(roomy):
    document = {"type": "document", "source": {"type": "text", "data": "D"}}
    result = {"type": "tool_result", "tool_use_id": "id", "content": [{"type": "image"}]}
    hidden = [{"type": "redacted_thinking", "data": "?"}, {"type": "text", "text": "A"}]
    history = [
        *HI,
        {"role": "assistant", "content": hidden},
        {"role": "user", "content": [result, document]},
    ]
    await post(roomy, messages=history)
    note = "<tool_response>[image omitted: this model reads only text]</tool_response>"
    assert roomy.prompt.endswith(
        f"<think></think>A<|observation|>{note}<|user|>D<|assistant|><think>"
    )


async def test_a_last_message_of_the_assistants_is_continued(served):
    reply = (await post(served, messages=[*HI, {"role": "assistant", "content": "So"}])).json()
    assert served.prompt.endswith("<think></think>So")
    assert reply["content"] == [{"type": "text", "text": "Hello"}]


async def test_tokens_are_counted_without_a_worker(served):
    body = {
        "messages": HI,
        "thinking": THINKING,
        "system": "S",
        "tools": [{"name": "f", "input_schema": {}}],
    }
    await post(served, **body)
    await served.decode.stop()
    async with Messages(served.client.base_url).client() as client:
        assert (await client.messages.count_tokens(model="any", **body)).input_tokens == len(
            ids(served.prompt)
        )


async def test_what_it_cannot_do_is_a_400_that_names_it(served):
    cases = {
        "format": {"output_config": {"format": {"type": "json_schema"}}},
        "mcp_servers": {"mcp_servers": [{}]},
        "tool_use": {
            "messages": [{"role": "assistant", "content": [{"type": "tool_use", "name": "f"}]}]
        },
        "stop_sequences": {"stop_sequences": [5]},
        "name": {"tools": [{"input_schema": {}}]},
    }
    for name, body in cases.items():
        response = await post(served, **body)
        assert response.status_code == 400 and name in response.json()["error"]["message"], name
