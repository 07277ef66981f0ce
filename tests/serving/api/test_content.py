"""What a client sends reaches the model."""

import base64
import hashlib

import pytest

from tests.serving.api.apis import APIS, WEATHER, Messages

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]
HI = [{"role": "user", "content": "Hi"}]
CODE = "The code for otter is 4821."


def encoded(raw):
    return base64.b64encode(raw).decode()


async def prompt_for(served, history, path="/v1/messages", **body):
    field = "input" if path == "/v1/responses" else "messages"
    response = await served.client.post(path, json={field: history, **body})
    assert response.status_code == 200, response.text
    return served.prompt


async def test_search_results_and_documents_are_read_and_set_apart(roomy):
    text = [{"type": "text", "text": CODE}]
    blocks = [
        {"type": "search_result", "source": "wiki", "title": "Otters", "content": text},
        {"type": "document", "context": "old", "source": {"type": "content", "content": text * 2}},
        {"type": "text", "text": "Which code?"},
    ]
    expected = f"title: Otters\nsource: wiki\n{CODE}\n\ncontext: old\n{CODE}\n{CODE}\n\nWhich code?"
    assert f"<|user|>{expected}<|assistant|>" in await prompt_for(
        roomy, [{"role": "user", "content": blocks}]
    )
    assert f"<tool_response>{expected}</tool_response>" in await prompt_for(
        roomy, Messages.results(["id"], [blocks])
    )


async def test_an_inline_file_is_read_if_it_is_text_and_a_note_if_not(roomy):
    note = "[file omitted: this model reads only text]"
    files = {
        f"data:text/plain;base64,{encoded(CODE.encode())}": CODE,
        f"data:application/json;charset=utf-16;base64,{encoded(CODE.encode('utf-16'))}": CODE,
        "data:text/csv,a%2Cb": "a,b",
        encoded("改".encode()): "改",
        f"data:video/mp2t;base64,{encoded(b'let a = 1')}": "let a = 1",
        f"data:text/csv;charset=ISO-8859-1;base64,{encoded('café'.encode('latin-1'))}": "café",
        f"data:image/png;base64,{encoded(b'\x89PNG')}": note,
        encoded(b"%PDF-1.7 plain bytes"): note,
        f"data:application/zip;base64,{encoded(b'PK\x00\xff')}": note,
    }
    for data, expected in files.items():
        file = {"filename": "f", "file_data": data}
        parts = {
            "/v1/responses": {"type": "input_file", **file},
            "/v1/chat/completions": {"type": "file", "file": file},
        }
        for path, part in parts.items():
            assert f"filename: f\n{expected}<" in await prompt_for(
                roomy, [{"role": "user", "content": [part]}], path
            )


async def test_the_model_can_tell_that_a_tool_failed(roomy):
    for flag, expected in ((True, "[error] 3"), (False, "3")):
        result = {"type": "tool_result", "tool_use_id": "id", "content": "3", "is_error": flag}
        assert f"<tool_response>{expected}<" in await prompt_for(
            roomy, [{"role": "user", "content": [result]}]
        )


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"content": "3", "is_error": True}, "[error] 3"),
        ({"content": 42}, "42"),
        ({"content": [1, 2]}, "[1, 2]"),
        (
            {"content": {"type": "order", "id": "A17", "data": {"total": 4821}}},
            "[order]\nid: A17\ntotal: 4821",
        ),
        (
            {"content": [{"type": "json", "json": {"order_id": "A17", "data": "x"}}]},
            "[json]\norder_id: A17\ndata: x",
        ),
        (
            {"content": [{"type": "resource", "resource": {"blob": encoded(CODE.encode() * 2)}}]},
            f"[resource]\n{CODE * 2}",
        ),
        (
            {"content": [{"type": "resource", "resource": {"blob": "/" * 64}}]},
            "[resource]\n[blob omitted",
        ),
    ],
)
async def test_a_tools_data_reaches_the_model_in_whatever_shape_it_comes(roomy, result, expected):
    prompt = await prompt_for(roomy, [*HI, {"role": "tool", **result}], "/v1/chat/completions")
    assert f"<tool_response>{expected}" in prompt


async def test_the_paragraphs_of_a_reasoning_summary_stay_apart(roomy):
    summary = [{"type": "summary_text", "text": text} for text in ("One.", "Two.")]
    history = [*HI, {"type": "reasoning", "summary": summary}, *HI]
    assert "<think>One.\n\nTwo.</think>" in await prompt_for(roomy, history, "/v1/responses")


async def test_past_reasoning_is_read_from_whichever_field_has_it(served):
    for fields in (
        {"reasoning_content": "", "reasoning": "plan"},
        {"reasoning_details": [{"type": "reasoning.text", "text": "plan"}]},
        {"content": [{"type": "thinking", "thinking": "plan"}, {"type": "text", "text": "done"}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "plan"}]},
    ):
        await served.chat(messages=[*HI, {"role": "assistant", "content": "done", **fields}, *HI])
        assert "<think>plan</think>done" in served.prompt


async def test_chat_reads_the_thinking_options_of_other_servers(served):
    for options in (
        {"enable_thinking": False},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
    ):
        await served.chat(**options)
        assert served.prompt.endswith("<think></think>")
    await served.chat(reasoning={"effort": "high"})
    assert "effort high" in served.prompt


@pytest.mark.parametrize("kind", APIS)
async def test_think_tags_that_open_a_past_answer_are_its_reasoning(served, kind):
    for content, expected in (
        ("<think>plan</think>done", "<think>plan</think>done"),
        ("plan</think>done", "<think>plan</think>done"),
        ("Close it with </think> now", "<think></think>Close it with </think> now"),
        ("Use `</think>`.", "<think></think>Use `</think>`."),
        ("Write <think>a</think>", "<think></think>Write <think>a</think>"),
    ):
        await kind(served.client.base_url).ask(
            [*HI, {"role": "assistant", "content": content}, *HI]
        )
        assert f"<|assistant|>{expected}<|user|>" in served.prompt


async def test_a_cache_salt_parts_the_cache_within_the_key_in_every_api(served):
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()

    for salt in ("", "a"):
        await served.complete(cache_salt=salt)
        for kind in APIS:
            await kind(served.client.base_url).ask(HI, cache_salt=salt)
        assert {request.salt for request in served.decode.requests[-4:]} == {
            f"{digest('')}/{digest(salt)}"
        }
    assert (await served.complete(cache_salt="a" * 1025)).json()["error"]["param"] == "cache_salt"


async def test_anthropics_own_client_tools_have_a_schema_that_types_their_arguments(roomy):
    tools = [{"type": "text_editor_20250728", "name": "edit"}]
    roomy.decode.say(
        "<tool_call>edit<arg_key>file_text</arg_key><arg_value>1</arg_value>"
        "<arg_key>insert_line</arg_key><arg_value>1</arg_value></tool_call>"
    )
    reply = await roomy.client.post("/v1/messages", json={"messages": HI, "tools": tools})
    assert reply.json()["content"][0]["input"] == {"file_text": "1", "insert_line": 1}


async def test_a_system_message_of_anthropics_changes_tools_and_effort_in_place(roomy):
    tools = [{"name": "old", "input_schema": {}}]
    first = await prompt_for(roomy, HI, tools=tools)
    changes = [
        {
            "type": "tool_addition",
            "tool": {"type": "tool_definition", "definition": {"name": "new"}},
        },
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    history = [
        *HI,
        {"role": "assistant", "content": "A"},
        *HI,
        {"role": "system", "content": changes},
    ]
    second = await prompt_for(roomy, history, tools=tools)
    assert (
        second.startswith(first)
        and '{"name": "new"}' in second
        and "do not call them: old" in second
    )

    brief = {
        "role": "system",
        "content": "Brief",
        "clear_at": "next_user_message",
        "output_config": {"effort": "low"},
    }
    assert "Brief" in await prompt_for(roomy, [*HI, brief]) and "effort low" in roomy.prompt
    assert "Brief" not in await prompt_for(roomy, [*HI, brief, *HI])


async def test_a_custom_tool_in_chat_takes_free_text_and_its_call_comes_back(roomy):
    tools = [
        {"type": "custom", "custom": {"name": "patch"}},
        {"type": "function", "function": WEATHER},
    ]
    output = "</think><tool_call>patch<arg_key>input</arg_key><arg_value>{}</arg_value></tool_call>"
    roomy.decode.say(output)
    message = (await roomy.chat(tools=tools)).json()["choices"][0]["message"]
    first = roomy.prompt
    assert message["tool_calls"][0]["custom"] == {"name": "patch", "input": "{}"}
    await roomy.chat(messages=[*HI, message, *HI], tools=tools)
    assert roomy.prompt.startswith(first + output)


async def test_references_cannot_multiply_a_tool_without_bound(served):
    tools = [{"name": "big", "description": "x" * 2**20, "defer_loading": True}]
    history = Messages.results(["id"], [[{"type": "tool_reference", "tool_name": "big"}] * 40])
    response = await served.client.post("/v1/messages", json={"messages": history, "tools": tools})
    assert response.status_code == 400 and "refer to" in response.text
