"""The tools that a client of the Responses API runs, out and back in."""

import pytest

from tests.serving.api.apis import WEATHER, Responses, checked

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]
HI = [{"role": "user", "content": "Hi"}]
REPLIED = [*HI, {"role": "assistant", "content": "A"}]
FUNCTION = {"type": "function", **WEATHER}


def call(name, **arguments):
    pairs = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
        for key, value in arguments.items()
    )
    return f"</think><tool_call>{name}{pairs}</tool_call>"


async def ask(served, history, tools, output):
    """The reply's one item, which is the same streamed and whole."""
    served.decode.say(output)
    served.decode.step = 1000
    async with Responses(served.client.base_url).client() as client:
        [whole] = checked(
            await client.responses.create(model="any", input=history, tools=tools)
        ).output
        async with client.responses.stream(model="any", input=history, tools=tools) as stream:
            [streamed] = (await stream.get_final_response()).output
        events = await client.responses.create(model="any", input=history, tools=tools, stream=True)
        [done] = [checked(event) async for event in events][-1].response.output
    ids = {"id", "call_id"}
    assert streamed.type == whole.type
    assert done.model_dump(exclude=ids) == whole.model_dump(exclude=ids)
    return whole.model_dump()


@pytest.mark.parametrize(
    ("tool", "arguments", "result", "seen"),
    [
        (
            "shell",
            {"commands": '["ls"]'},
            {
                "output": [
                    {"stdout": "a\nb", "stderr": "", "outcome": {"type": "exit", "exit_code": 2}}
                ]
            },
            "stdout: a\nb\ntype: exit\nexit_code: 2",
        ),
        ("local_shell", {"command": '["ls"]'}, {"output": "a"}, "a"),
        (
            "apply_patch",
            {"diff": "+1", "path": "5", "type": "create_file"},
            {"status": "failed"},
            "status: failed",
        ),
    ],
)
async def test_a_tool_that_openai_defines_is_called_in_its_own_items(
    roomy, tool, arguments, result, seen
):
    output = call(tool, **arguments)
    item = await ask(roomy, HI, [{"type": tool}], output)
    first = roomy.prompt
    assert item["type"] == f"{tool}_call"
    result = {"type": f"{tool}_call_output", "call_id": item["call_id"], **result}
    await ask(roomy, [*HI, item, result], [{"type": tool}], "</think>Done")
    assert roomy.prompt.startswith(
        f"{first}{output}<|observation|><tool_response>{seen}</tool_response>"
    )


async def test_arguments_that_a_tools_item_cannot_hold_are_repaired_or_passed_on(roomy):
    tools = [{"type": "shell"}]
    assert (await ask(roomy, HI, tools, call("shell", commands="ls")))["action"]["commands"] == [
        "ls"
    ]
    item = await ask(roomy, HI, tools, call("shell", cmd="ls"))
    assert item["type"] == "function_call"
    assert item["name"] == "shell"
    assert item["arguments"] == '{"cmd": "ls"}'


async def test_a_clients_tool_search_is_declared_and_what_it_finds_is_declared_in_place(roomy):
    sky = {
        "type": "namespace",
        "name": "sky",
        "description": "Forecasts.",
        "tools": [FUNCTION | {"defer_loading": True}],
    }
    tools = [{"type": "tool_search", "execution": "client", "description": "Finds."}, sky]
    output = call("tool_search", query="5")
    search = await ask(roomy, HI, tools, output)
    first = roomy.prompt
    assert search["type"] == "tool_search_call"
    assert search["execution"] == "client"
    assert search["arguments"] == {"query": "5"}
    assert "Finds." in first
    assert "get_weather" not in first

    found = {
        "type": "tool_search_output",
        "call_id": search["call_id"],
        "execution": "client",
        "tools": [sky],
    }
    item = await ask(roomy, [*HI, search, found], tools[:1], call("sky.get_weather", city="5"))
    assert item["namespace"] == "sky"
    assert item["name"] == "get_weather"
    assert item["arguments"] == '{"city": "5"}'
    assert roomy.prompt.startswith(
        f'{first}{output}<|observation|><tool_response><tools>\n{{"name": "sky.get_weather"'
    )
    assert "Forecasts." in roomy.prompt


async def test_tools_that_come_later_keep_the_prompts_head(roomy):
    tools = [{"type": "function", "name": "old"}]
    await ask(roomy, HI, tools, "</think>A")
    first = roomy.prompt
    for change in (
        {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]},
        {"type": "configuration_update", "tools": {"add": [{"definition": FUNCTION}]}},
        {"type": "configuration_update", "tools": {"replace": [{"definition": FUNCTION}]}},
    ):
        item = await ask(roomy, [*REPLIED, change, *HI], tools, call("get_weather", city="5"))
        assert roomy.prompt.startswith(f"{first}</think>A<|system|>")
        assert WEATHER["description"] in roomy.prompt
        assert item["arguments"] == '{"city": "5"}'


async def test_a_configuration_update_is_applied_or_refused(roomy):
    async def post(**update):
        body = {
            "input": [*REPLIED, {"type": "configuration_update", **update}, *HI],
            "reasoning": {"effort": "low"},
        }
        return await roomy.client.post("/v1/responses", json=body)

    await post(reasoning={"effort": "high"})
    assert "effort high" in roomy.prompt
    assert roomy.prompt.count("<|user|>") == 2
    await post(tools={"remove": [{"type": "function", "name": "old"}]})
    assert "do not call them: old" in roomy.prompt
    refused = await post(text={"format": {"type": "json_schema"}})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "input.2.text.format")


async def test_the_tools_that_a_response_repeats_are_those_that_were_sent(roomy):
    tools = [{"type": "file_search", "vector_store_ids": ["1"]}, FUNCTION | {"strict": True}]
    response = await roomy.client.post("/v1/responses", json={"input": "Hi", "tools": tools})
    assert response.json()["tools"] == tools
    not_finite = '{"input": "Hi", "tools": [{"name": "f", "parameters": {"maximum": Infinity}}]}'
    assert (await roomy.client.post("/v1/responses", content=not_finite)).status_code == 200
