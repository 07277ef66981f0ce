"""POST /v1/chat/completions."""

import dataclasses
import sys
import uuid
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from fastapi import Request, Response
from pydantic import AliasChoices, Field, model_validator

from glm_jax.limits import TOP_LOGPROBS
from serving import http
from serving.api.body import UNSUPPORTED, Items
from serving.api.content import Content, failed, omitted
from serving.api.job import Delta, Token
from serving.api.openai import ChoiceOptions, Reply
from serving.api.service import Service
from serving.api.tools import Function, arguments_json, custom_input, read_arguments
from serving.api.turn import Turn
from serving.errors import invalid
from serving.generate import Body
from serving.text.conversation import Call, Conversation, Json, Message, Tool


class CalledTool(Body):
    name: str = ""
    arguments: Any = None  # A function's.
    input: Any = ""  # A custom tool's.


class InputCall(Body):
    id: str = ""
    function: CalledTool | None = None
    custom: CalledTool | None = None

    @model_validator(mode="after")
    def _calls_something(self) -> Self:
        if not (self.function or self.custom):
            raise ValueError("a call needs a function")
        return self

    def call(self) -> Call:
        if self.custom:
            return Call(self.custom.name, {"input": self.custom.input}, self.id)
        assert self.function
        return Call(self.function.name, read_arguments(self.function.arguments), self.id)


class InputMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    name: str = ""
    content: Content = []
    refusal: str = ""
    audio: Any = None
    # Servers and routers each have their own field for reasoning, and a client may send several.
    reasoning_content: Any = None
    reasoning: Any = None
    thinking: Any = None
    reasoning_details: Any = None
    thinking_blocks: Any = None
    tool_calls: Items[InputCall] = []
    function_call: CalledTool | None = None  # With the role `function`, the older form of a call.
    tool_call_id: str = ""
    is_error: bool = False

    @model_validator(mode="before")
    @classmethod
    def _move_reasoning_out_of_content(cls, message: Any) -> Any:
        """Frameworks that serve several APIs keep it among the parts."""
        match message:
            case {"role": "assistant", "content": list(parts)} if any(map(_is_reasoning, parts)):
                thoughts = [part for part in parts if _is_reasoning(part)]
                rest = [part for part in parts if not _is_reasoning(part)]
                return message | {"content": rest, "thinking_blocks": thoughts}
        return message

    def message(self) -> Message:
        if self.role in (
            "tool",
            "function",
        ):  # Its `name` is the tool's, which the call has already.
            return Message(
                "tool",
                failed(self.content) if self.is_error else self.content,
                answers=self.tool_call_id,
            )
        content = [*self.content, self.refusal]
        if self.audio:
            content.append(omitted("audio"))
        calls = [call.call() for call in self.tool_calls]
        if self.function_call and not calls:
            calls = [InputCall(function=self.function_call).call()]
        fields = (
            self.reasoning_content,
            self.reasoning,
            self.thinking,
            self.reasoning_details,
            self.thinking_blocks,
        )
        reasoning = next(filter(None, map(_read_reasoning, fields)), "")
        return Message(self.role, content, reasoning, calls, author=self.name)


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in (
        "thinking",
        "reasoning",
        "redacted_thinking",
    )


def _read_reasoning(value: Any) -> str:
    match value:
        case str():
            return value
        case dict():
            texts = (
                _read_reasoning(value.get(field))
                for field in ("text", "thinking", "reasoning", "summary")
            )
            return next(filter(None, texts), "")
        case list():
            return "".join(map(_read_reasoning, value))
    return ""


class InputTool(Body):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Function | None = None

    @model_validator(mode="after")
    def _is_defined(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f'a {self.type} tool needs its definition under "{self.type}"')
        return self

    def tool(self) -> Tool:
        definition: Function = getattr(self, self.type)
        return definition.custom_tool() if self.type == "custom" else definition.tool()


CHAT_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ["functions", "audio", "web_search_options", "documents", "chat_template", "moderation"], ()
    ),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["continue_final_message", "echo"], (False,)),
    "separate_reasoning": (True,),
    "modalities": (["text"],),
}


class ChatRequest(Turn, ChoiceOptions):
    unsupported = UNSUPPORTED | CHAT_UNSUPPORTED

    messages: Items[InputMessage] = Field(min_length=1)
    tools: Items[InputTool] = []
    tool_choice: Any = "auto"
    add_generation_prompt: bool = True
    max_tokens: int = Field(
        sys.maxsize, ge=0, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=TOP_LOGPROBS)

    def conversation(self) -> Conversation:
        tools = [tool.tool() for tool in self.tools if self.tool_choice != "none"]
        options = {"add_generation_prompt": self.add_generation_prompt}
        return Conversation([message.message() for message in self.messages], tools, options)


async def chat(service: Service, request: Request) -> Response:
    body = await http.parse(request, ChatRequest)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs needs logprobs; send logprobs: true with it", "top_logprobs")
    job = await body.job(service.model, request)
    if body.logprobs:
        job = dataclasses.replace(job, top_logprobs=body.top_logprobs)
    if body.stream and (body.logprobs or body.return_token_ids):
        job = dataclasses.replace(job, delivery="tokens")
    return await _Chat(service, body, job.tools).send(request, [job])


class _Chat(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    idle_choice: ClassVar[Json] = {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}

    def __init__(self, service: Service, body: ChatRequest, tools: Sequence[Tool]) -> None:
        super().__init__(service, body)
        self._vocabulary = service.model.vocabulary
        self._body = body
        self._custom_tools = {tool.name for tool in tools if tool.kind == "custom"}

    def content(self, index: int, delta: Delta, first: bool) -> Json:
        logprobs = (
            {"content": [self._scores(token) for token in delta.tokens]}
            if self._body.logprobs
            else None
        )
        calls = [self._call(call) for call in delta.calls]
        if not self._body.stream:
            message: Json = {
                "role": "assistant",
                "content": delta.text,
                "reasoning_content": delta.reasoning or None,
            }
            if calls:
                message |= {"content": delta.text or None, "tool_calls": calls}
            return {"message": message, "logprobs": logprobs}
        new = {
            "role": "assistant" if first else None,
            "reasoning_content": delta.reasoning,
            "content": delta.text,
            "tool_calls": [{"index": number, **call} for number, call in enumerate(calls)],
        }
        return {
            "delta": {name: value for name, value in new.items() if value},
            "logprobs": logprobs,
        }

    def _scores(self, token: Token) -> Json:
        return self._score(token.id, token.logprob) | {
            "top_logprobs": [self._score(*other) for other in token.top]
        }

    def _score(self, token: int, logprob: float | None) -> Json:
        return {
            "token": self._vocabulary.name(token),
            "logprob": logprob,
            "bytes": [*self._vocabulary.to_bytes(token)],
        }

    def _call(self, call: Call) -> Json:
        id = f"call_{uuid.uuid4().hex}"
        if call.name in self._custom_tools:
            return {
                "id": id,
                "type": "custom",
                "custom": {"name": call.name, "input": custom_input(call)},
            }
        return {
            "id": id,
            "type": "function",
            "function": {"name": call.name, "arguments": arguments_json(call)},
        }
