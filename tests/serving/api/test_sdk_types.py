"""Walks the official SDKs' request types, so that a block, an item or a tool that the gateway loses fails a test."""

import collections.abc
import itertools
import re
import types
import typing

import anthropic.types.beta.message_create_params
import anthropic.types.message_create_params
import openai.types.beta.response_create_params
import openai.types.chat.completion_create_params
import openai.types.responses.response_create_params
import pytest
import typing_extensions
from openai.types.responses import Response

from tests.serving.api.scripted import text_of

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]
HI = {"role": "user", "content": "Hi"}
MESSAGES = [anthropic.types.message_create_params, anthropic.types.beta.message_create_params]
RESPONSES = [
    openai.types.responses.response_create_params,
    openai.types.beta.response_create_params,
]
# Fields that hold no text for the model: handles, ciphertext, media, and settings of hosted tools.
NOT_FOR_THE_MODEL = re.compile(
    r"(^|\.)(id|\w+_ids?|encrypted_\w+|signature|fingerprint|cache_control|citations|annotations|logprobs|caller|agent"
    r"|image_url|audio_url|audio|input_audio|file_data|environment|toolset_name|media_type|format|model|trigger)(\.|$)"
)
MEDIA = re.compile(r"image|base64|audio|video_reference|screenshot|redacted_thinking")
HOSTED = re.compile(
    r"web_(search|fetch)|code_(execution|interpreter)|advisor|tool_search_tool|mcp|file_search|image_generation|clock"
    r"|programmatic_tool_calling"
)


def fields(kind):
    return typing_extensions.get_type_hints(kind)


def samples(kind, path=""):
    """Values of a type, in which every member of every union occurs. A string names its own field."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return samples(arguments[0], path)
    if origin in (typing.Union, types.UnionType):
        return [value for member in arguments for value in samples(member, path)]
    if origin is typing.Literal:
        return list(arguments[:2])
    if origin in (dict, collections.abc.Mapping) or kind is object:
        return [{"key": f"<{path}>"}]
    if typing_extensions.is_typeddict(kind):
        # A definition of a tool has its own test, and filters are a recursive type.
        skipped = ["filters"] if path.startswith("tools") else ["filters", "definition"]
        wanted = {name: each for name, each in fields(kind).items() if name not in skipped}
        columns = {name: samples(each, f"{path}.{name}") for name, each in wanted.items()}
        columns = {name: values for name, values in columns.items() if values}
        rows = range(max(map(len, columns.values()), default=1))
        return [
            {name: values[row % len(values)] for name, values in columns.items()} for row in rows
        ]
    if arguments and origin is not typing.IO and getattr(origin, "__name__", "") != "PathLike":
        return [[value] for value in samples(arguments[-1], path)]
    return {str: [f"<{path}>"], int: [1], float: [1.0], bool: [False]}.get(kind, [])


def request_samples(module, field):
    [base] = [
        value
        for name, value in vars(module).items()
        if re.fullmatch("[A-Z][a-z]+CreateParamsBase", name)
    ]
    return [value[0] for value in samples(fields(base)[field], field) if isinstance(value, list)]


def texts(value):
    """The strings in a sample that the model must see."""
    match value:
        case str() if value.startswith("<") and not NOT_FOR_THE_MODEL.search(value.strip("<>")):
            return [value]
        case {"type": str(kind)} if MEDIA.search(kind) or kind in (
            "url",
            "mcp_tool_reference",
            "mcp_toolset_reference",
        ):
            return []
        case {"file_type": "image" | "pdf"}:
            return []
        case dict():
            return texts(list(value.values()))
        case list():
            return [text for item in value for text in texts(item)]
    return []


def without(value, *names):
    return {name: item for name, item in value.items() if name not in names}


async def assert_all_text_arrives(served, path, field, cases):
    """Each case is what is sent, and the part of it that must arrive."""
    assert len(cases) > 10
    lost = set()
    for sent, expected in cases:
        response = await served.client.post(path, json={field: [HI, sent, HI], "max_tokens": 1})
        assert response.status_code == 200, (sent, response.text)
        lost |= {(sent.get("type"), text) for text in texts(expected) if text not in served.prompt}
    assert not lost


@pytest.mark.parametrize("module", MESSAGES, ids=["stable", "beta"])
async def test_the_text_of_every_anthropic_block_reaches_the_model(roomy, module):
    messages = [each for each in request_samples(module, "messages") if each["role"] != "user"]
    cases = [(without(message, "clear_at"),) * 2 for message in messages]
    await assert_all_text_arrives(roomy, "/v1/messages", "messages", cases)


async def test_the_text_of_every_chat_message_reaches_the_model(roomy):
    cases = []
    for message in request_samples(openai.types.chat.completion_create_params, "messages"):
        # The older form of a call counts only where the newer is absent.
        for sent in (without(message, "function_call"), without(message, "tool_calls")):
            cases.append((sent, without(sent, "name") if sent["role"] == "function" else sent))
    await assert_all_text_arrives(roomy, "/v1/chat/completions", "messages", cases)


@pytest.mark.parametrize("module", RESPONSES, ids=["stable", "beta"])
async def test_the_text_of_every_responses_item_reaches_the_model(roomy, module):
    repeated = {"reasoning": ["summary"], "function_call_output": ["name", "namespace"]}
    own_tests = ("item_reference", "configuration_update", "additional_tools", "tool_search_output")
    items = [item for item in request_samples(module, "input") if item["type"] not in own_tests]
    cases = [(item, without(item, *repeated.get(item["type"], []))) for item in items]
    await assert_all_text_arrives(roomy, "/v1/responses", "input", cases)


def is_hosted(tool):
    if tool["type"] == "shell":
        return tool["environment"]["type"] != "local"
    return tool.get("execution") == "server" or bool(HOSTED.match(tool["type"]))


@pytest.mark.parametrize(
    ("module", "path", "field"),
    [
        *itertools.product(MESSAGES, ["/v1/messages"], ["messages"]),
        *itertools.product(RESPONSES, ["/v1/responses"], ["input"]),
        (openai.types.chat.completion_create_params, "/v1/chat/completions", "messages"),
    ],
    ids=["messages", "beta messages", "responses", "beta responses", "chat"],
)
async def test_every_tool_is_declared_or_refused_by_name_unless_its_maker_hosts_it(
    roomy, module, path, field
):
    roomy.decode.step = 1000
    tools = request_samples(module, "tools")
    assert tools
    for tool in tools:
        response = await roomy.client.post(path, json={field: [HI], "tools": [tool]})
        if re.match("computer|browser|video", tool["type"]) and not is_hosted(
            tool
        ):  # They answer in images.
            assert (
                response.status_code == 400 and tool["type"] in response.json()["error"]["message"]
            )
            continue
        assert response.status_code == 200, (tool, response.text)
        prompt = text_of(roomy.decode.requests[-1].prompt)
        assert ('"name"' in prompt) != is_hosted(tool), tool
        if not is_hosted(tool):
            assert [text for text in texts(tool) if text not in prompt] == []
        if field == "input" and "beta" not in module.__name__:
            Response.model_validate(response.json())
