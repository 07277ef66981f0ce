"""The official SDKs against `python -m serving`, with the bundled model."""

import asyncio
import contextlib
import json
import os
import subprocess

import pytest

from tests.models import ROOT
from tests.serving.api.apis import APIS, WEATHER, Chat, Messages
from tests.serving.processes.conftest import Launcher
from tests.serving.processes.forecast import Forecast

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Launcher(tmp_path_factory.mktemp("logs"), stack)(
            "serving", api_key=["one", "two"]
        ).ready()


@pytest.mark.slow
@pytest.mark.parametrize("thinking", [True, False], ids=["thinking", "plain"])
@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("kind", APIS)
def test_a_tool_loop(url, kind, stream, thinking):
    api = kind(url, "one")

    def ask(history):
        return asyncio.run(api.ask(history, stream, [WEATHER], thinking=thinking, temperature=0))

    first = ask(QUESTION)
    assert (first.calls, first.finish) == ([("get_weather", {"city": "Paris"})], "calls")
    second = ask(QUESTION + first.history + api.results(first.ids, ["sunny, 21 C"]))
    assert "sunny, 21 C" in second.text and (second.calls, second.finish) == ([], "stop")
    assert bool(first.reasoning) == thinking
    assert second.usage[1] >= (first.usage[0] - 1) // 64 * 64  # The first prompt's whole pages.


@pytest.mark.slow
def test_two_keys_never_share_a_cached_prefix(url):
    def cached(kind, key):
        return asyncio.run(kind(url, key).ask("a b c d e f g h " * 20, max_tokens=1)).usage[1]

    first, other_key, again = (
        cached(kind, key) for kind, key in zip(APIS, ("one", "two", "one"), strict=True)
    )
    assert (first, other_key) == (0, 0) and again >= 64


@pytest.mark.slow
def test_each_sdk_parses_a_typed_object_with_its_default_call(url):
    async def forecasts():
        async with Chat(url, "one").client() as client:
            chat = await client.chat.completions.parse(
                model="any", messages=QUESTION, response_format=Forecast
            )
            response = await client.responses.parse(
                model="any", input=QUESTION, text_format=Forecast
            )
        async with Messages(url, "one").client() as client:
            message = await client.messages.parse(
                model="any", messages=QUESTION, max_tokens=2048, output_format=Forecast
            )
        return chat.choices[0].message.parsed, response.output_parsed, message.parsed_output

    assert [type(forecast) for forecast in asyncio.run(forecasts())] == [Forecast] * 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", APIS)
def test_a_call_can_be_forced_and_banned_and_thinking_cut_short(url, kind):
    def ask(mode, **options):
        choice = {"type": mode.replace("required", "any")} if kind is Messages else mode
        options |= {"tools": [WEATHER], "tool_choice": choice, "temperature": 0, "max_tokens": 200}
        return asyncio.run(kind(url, "one").ask(QUESTION, **options))

    free = ask("auto")
    forced = ask("required", thinking_token_budget=1)
    assert free.reasoning.startswith(forced.reasoning) and free.reasoning != forced.reasoning
    assert forced.calls == free.calls
    assert not ask("none").calls


@pytest.mark.soak
@pytest.mark.skipif("FRAMEWORKS_PYTHON" not in os.environ, reason="needs FRAMEWORKS_PYTHON")
def test_each_agent_framework_gets_a_typed_object_with_its_default_call(url):
    environment = {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "one",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "one",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
    }
    python = os.environ["FRAMEWORKS_PYTHON"]
    command = [python, "-m", "tests.serving.processes.frameworks", QUESTION[0]["content"]]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len([Forecast(**fields) for fields in json.loads(result.stdout).values()]) == 6
