"""The APIs under templates that treat thinking as each release of GLM does."""

import contextlib
import itertools
import json
import shutil

import pytest

from tests.models import ROOT, SCRIPTED, shared
from tests.serving.api.apis import APIS, WEATHER, Chat, Messages, Responses
from tests.serving.api.scripted import Worker, deploy

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]
HI = [{"role": "user", "content": "Hi"}]
CALL = "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"


@contextlib.asynccontextmanager
async def release(name, folder):
    ours = ROOT / f"tests/reference/templates/{name}.jinja"
    shutil.copy(
        shared("glm5/GLM-5.2/chat_template.jinja") if name == "real" else ours,
        folder / "chat_template.jinja",
    )
    shutil.copy(f"{SCRIPTED}/tokenizer.json", folder)
    async with deploy(
        Worker("prefill", 2**20), Worker("decode", 2**20), model_path=str(folder)
    ) as served:
        served.decode.step = 1000
        yield served


@pytest.mark.parametrize("name", ["glm47", "glm5", "glm51", "glm52", "glm53", "real"])
async def test_each_prompt_extends_the_last_prompt_and_its_output(name, tmp_path):
    async with release(name, tmp_path) as served:
        for kind, (thinking, reasoning) in itertools.product(
            APIS, [(True, "why"), (True, ""), (False, "")]
        ):
            api = kind(served.client.base_url)
            thought = f"{reasoning}</think>" if thinking or name == "glm53" else ""
            history = list(HI)
            expected = ""
            for output in (f"{thought}So{CALL}", f"{thought}Fine", f"{thought}Bye"):
                served.decode.say(output)
                answer = await api.ask(history, tools=[WEATHER], thinking=thinking)
                assert served.prompt.startswith(expected), (kind, thinking, reasoning)
                expected = served.prompt + output
                history += answer.history + (
                    api.results(answer.ids, ["sunny"]) if answer.ids else HI
                )


@pytest.mark.parametrize(("name", "lowest"), [("glm52", "high"), ("glm53", "low")])
async def test_the_least_effort_is_the_lowest_that_the_template_knows(name, lowest, tmp_path):
    async with release(name, tmp_path) as served:
        for effort, expected in (("minimal", lowest), ("high", "high"), (None, "max")):
            await served.chat(reasoning_effort=effort)
            assert f"effort {expected}<" in served.prompt


async def test_a_template_that_cannot_stop_thinking_thinks_least_when_asked_not_to(tmp_path):
    async with release("glm53", tmp_path) as served:
        served.decode.say("why</think>Hello")
        for kind in APIS:
            answer = await kind(served.client.base_url).ask(HI, thinking=False)
            assert "effort low<" in served.prompt
            assert (answer.reasoning, answer.text) == (
                "why" if kind in (Chat, Responses) else "",
                "Hello",
            )


@pytest.mark.parametrize(("name", "output"), [("glm52", "Hello"), ("glm53", "why</think>Hello")])
async def test_messages_has_no_thinking_block_unless_it_was_asked_for(name, output, tmp_path):
    async with (
        release(name, tmp_path) as served,
        Messages(served.client.base_url).client() as client,
    ):
        served.decode.say(output)
        served.decode.step = 1
        for options in ({}, {"thinking": {"type": "disabled"}}):
            body = {"model": "any", "max_tokens": 100, "messages": HI, **options}
            async with client.messages.stream(**body) as stream:
                streamed = await stream.get_final_message()
            for reply in (streamed, await client.messages.create(**body)):
                assert [(block.type, block.text) for block in reply.content] == [("text", "Hello")]


@pytest.mark.parametrize("kind", APIS)
async def test_a_turn_with_tools_has_glm_47_flashs_format(kind, tmp_path):
    """The turn has no text, which Chat sends back as null and the template would print."""
    async with release("glm47", tmp_path) as served:
        api = kind(served.client.base_url)
        served.decode.say(f"why</think>{CALL}{CALL}")
        answer = await api.ask(HI, tools=[WEATHER], reasoning_effort="minimal")
        assert (answer.reasoning, answer.text) == ("why", "")
        assert answer.calls == 2 * [("get_weather", {"city": "Oslo"})]

        history = HI + answer.history + api.results(answer.ids, ["sunny", ""]) + HI
        declaration = json.dumps({"type": "function", "function": WEATHER})
        start = f"[gMASK]<sop><|system|><tools>\n{declaration}\n</tools><|user|>Hi<|assistant|>"
        rest = (
            f"</think>{CALL}{CALL}<|observation|><tool_response>sunny</tool_response>"
            "<tool_response></tool_response><|user|>Hi<|assistant|>"
        )
        await api.ask(history, tools=[WEATHER])
        assert served.prompt == f"{start}<think>why{rest}<think>"

        served.decode.say("Fine")
        cleared = {"chat_template_kwargs": {"clear_thinking": True}}
        answer = await api.ask(history, tools=[WEATHER], thinking=False, **cleared)
        assert served.prompt == f"{start}{rest}</think>"
        assert (answer.reasoning, answer.text) == ("", "Fine")
