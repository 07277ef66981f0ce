"""The official SDKs against `python -m serving`, with the bundled model."""

import asyncio
import contextlib

import pytest

from tests.serving.api.apis import APIS, WEATHER
from tests.serving.processes.conftest import Launcher

pytestmark = pytest.mark.slow
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Launcher(tmp_path_factory.mktemp("logs"), stack)(
            "serving", api_key=["one", "two"]
        ).ready()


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


def test_two_keys_never_share_a_cached_prefix(url):
    def cached(kind, key):
        return asyncio.run(kind(url, key).ask("a b c d e f g h " * 20, max_tokens=1)).usage[1]

    first, other_key, again = (
        cached(kind, key) for kind, key in zip(APIS, ("one", "two", "one"), strict=True)
    )
    assert (first, other_key) == (0, 0) and again >= 64
