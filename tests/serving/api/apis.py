"""One conversation in each API's words, and each API's reply read through its official SDK."""

import json
from dataclasses import dataclass, field
from types import MappingProxyType

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

WEATHER = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


@dataclass
class Answer:
    reasoning: str
    text: str
    calls: list  # (name, arguments)
    finish: str  # stop, length or calls
    usage: tuple  # prompt, cached, output
    ids: list = field(compare=False)
    history: list = field(compare=False)  # What the client sends back.


def checked(value):
    """The SDKs take whatever comes. This holds it to their types."""
    type(value).model_validate(value.to_dict(warnings=False))
    return value


class Api:
    def __init__(self, url, key="any"):
        self._url = str(url).rstrip("/")
        self._key = key

    def client(self):
        return openai.AsyncOpenAI(
            base_url=f"{self._url}/v1",
            api_key=self._key,
            max_retries=0,
            http_client=self._http(openai),
        )

    def _http(self, sdk):
        return sdk.DefaultAsyncHttpxClient(trust_env=False, verify=False)

    async def ask(self, history, stream=False, tools=(), max_tokens=None, thinking=True, **extra):
        history = [{"role": "user", "content": history}] if isinstance(history, str) else history
        async with self.client() as client:
            body = self.body(history, tools, max_tokens, thinking) | {
                "model": "any",
                "extra_body": extra,
            }
            return await self._ask(client, stream, body)


class Chat(Api):
    path = "/v1/chat/completions"

    @staticmethod
    def body(history, tools=(), max_tokens=None, thinking=True):
        body = {
            "messages": history,
            "tools": [{"type": "function", "function": tool} for tool in tools],
        }
        return (
            body | {"max_tokens": max_tokens} | ({} if thinking else {"reasoning_effort": "none"})
        )

    @staticmethod
    def results(ids, texts):
        return [
            {"role": "tool", "tool_call_id": id, "content": text}
            for id, text in zip(ids, texts, strict=True)
        ]

    async def _ask(self, client, stream, body):
        if stream:
            state = ChatCompletionStreamState()
            usage = {"include_usage": True}
            async for chunk in await client.chat.completions.create(
                **body, stream=True, stream_options=usage
            ):
                state.handle_chunk(checked(chunk))
            reply = state.current_completion_snapshot
        else:
            reply = checked(await client.chat.completions.create(**body))
        message = reply.choices[0].message
        usage = reply.usage
        calls = message.tool_calls or []
        return Answer(
            getattr(message, "reasoning_content", None) or "",
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            reply.choices[0].finish_reason.removeprefix("tool_"),
            (
                usage.prompt_tokens,
                usage.prompt_tokens_details.cached_tokens,
                usage.completion_tokens,
            ),
            [call.id for call in calls],
            [message.to_dict()],
        )


class Responses(Api):
    path = "/v1/responses"

    @staticmethod
    def body(history, tools=(), max_tokens=None, thinking=True):
        body = {
            "input": history,
            "tools": [{"type": "function", "strict": False, **tool} for tool in tools],
        }
        return (
            body
            | {"max_output_tokens": max_tokens}
            | ({} if thinking else {"reasoning": {"effort": "none"}})
        )

    @staticmethod
    def results(ids, texts):
        pairs = zip(ids, texts, strict=True)
        return [
            {"type": "function_call_output", "call_id": id, "output": text} for id, text in pairs
        ]

    async def _ask(self, client, stream, body):
        if stream:
            source = await client.responses.create(**body, stream=True)
            events = [checked(event) async for event in source]
            assert [event.sequence_number for event in events] == list(range(len(events)))
            reply = events[-1].response
            if reply.error:
                raise openai.APIError(reply.error.message, source.response.request, body=None)
            assert [
                event.item for event in events if event.type == "response.output_item.done"
            ] == reply.output
            for index, item in enumerate(reply.output):
                deltas = [
                    e.delta for e in events if e.type.endswith(".delta") and e.output_index == index
                ]
                assert "".join(deltas) == (
                    item.arguments if item.type == "function_call" else item.content[0].text
                )
        else:
            reply = checked(await client.responses.create(**body))
        calls = [item for item in reply.output if item.type == "function_call"]
        usage = reply.usage
        return Answer(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            {"completed": "calls" if calls else "stop", "incomplete": "length"}[reply.status],
            (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
            [call.call_id for call in calls],
            [item.to_dict() for item in reply.output],
        )


class Messages(Api):
    path = "/v1/messages"
    FINISHES = MappingProxyType(
        {
            "end_turn": "stop",
            "stop_sequence": "stop",
            "max_tokens": "length",
            "model_context_window_exceeded": "length",
            "tool_use": "calls",
        }
    )

    def client(self):
        return anthropic.AsyncAnthropic(
            base_url=self._url, api_key=self._key, max_retries=0, http_client=self._http(anthropic)
        )

    @staticmethod
    def body(history, tools=(), max_tokens=None, thinking=True):
        tools = [
            {name.replace("parameters", "input_schema"): value for name, value in tool.items()}
            for tool in tools
        ]
        body = {"messages": history, "tools": tools, "max_tokens": max_tokens or 8000}
        return body | {"thinking": {"type": "adaptive" if thinking else "disabled"}}

    @staticmethod
    def results(ids, texts):
        pairs = zip(ids, texts, strict=True)
        return [
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": i, "content": t} for i, t in pairs
                ],
            }
        ]

    async def _ask(self, client, stream, body):
        if stream:
            async with client.messages.stream(**body) as events:
                reply = await events.get_final_message()
        else:
            reply = checked(await client.messages.create(**body))
        calls = [block for block in reply.content if block.type == "tool_use"]
        usage = reply.usage
        return Answer(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            self.FINISHES[reply.stop_reason],
            (
                usage.input_tokens + usage.cache_read_input_tokens,
                usage.cache_read_input_tokens,
                usage.output_tokens,
            ),
            [call.id for call in calls],
            [{"role": "assistant", "content": [block.to_dict() for block in reply.content]}],
        )


APIS = Chat, Responses, Messages
