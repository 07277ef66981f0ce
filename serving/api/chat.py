"""POST /v1/chat/completions."""

import dataclasses
import json
import sys
import uuid
from typing import Any, ClassVar, Literal

from fastapi import Request, Response
from pydantic import AliasChoices, Field

from glm_jax.limits import TOP_LOGPROBS
from serving import http
from serving.api.body import UNSUPPORTED, Content, Items
from serving.api.job import Delta, Token
from serving.api.openai import ChoiceOptions, Reply
from serving.api.service import Service
from serving.api.turn import Arguments, Function, Turn
from serving.errors import invalid
from serving.generate import Body
from serving.text.conversation import Call, Conversation, Json, Message


class CalledFunction(Body):
    name: str
    arguments: Arguments = {}


class InputCall(Body):
    id: str = ""
    function: CalledFunction


class InputMessage(Body):
    unsupported = dict.fromkeys(["function_call", "audio"], ())

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = []
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Items[InputCall] = []
    tool_call_id: str = ""

    def message(self) -> Message:
        calls = [Call(call.function.name, call.function.arguments, call.id) for call in self.tool_calls]
        return Message(self.role, self.content, self.reasoning, calls, self.tool_call_id)


class InputTool(Body):
    type: Literal["function"] = "function"
    function: Function


CHAT_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["functions", "audio", "web_search_options", "documents", "chat_template"], ()),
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
    max_tokens: int = Field(sys.maxsize, ge=0, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=TOP_LOGPROBS)

    def conversation(self) -> Conversation:
        tools = [tool.function.tool() for tool in self.tools if self.tool_choice != "none"]
        options = {"add_generation_prompt": self.add_generation_prompt}
        return Conversation([message.message() for message in self.messages], tools, options)


async def chat(service: Service, request: Request) -> Response:
    body = await http.parse(request, ChatRequest)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs needs logprobs: true")
    job = await body.job(service.model, request)
    if body.logprobs:
        job = dataclasses.replace(job, top_logprobs=body.top_logprobs)
    if body.stream and (body.logprobs or body.return_token_ids):
        job = dataclasses.replace(job, delivery="tokens")
    return await _Chat(service, body).send(request, [job])


class _Chat(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    idle_choice: ClassVar[Json] = {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}

    def __init__(self, service: Service, body: ChatRequest) -> None:
        super().__init__(service, body)
        self._vocabulary, self._body = service.model.vocabulary, body

    def content(self, index: int, delta: Delta, first: bool) -> Json:
        logprobs = {"content": [self._scores(token) for token in delta.tokens]} if self._body.logprobs else None
        calls = [*map(_call, delta.calls)]
        if not self._body.stream:
            message: Json = {"role": "assistant", "content": delta.text, "reasoning_content": delta.reasoning or None}
            if calls:
                message |= {"content": delta.text or None, "tool_calls": calls}
            return {"message": message, "logprobs": logprobs}
        new = {
            "role": "assistant" if first else None,
            "reasoning_content": delta.reasoning,
            "content": delta.text,
            "tool_calls": [{"index": number, **call} for number, call in enumerate(calls)],
        }
        return {"delta": {name: value for name, value in new.items() if value}, "logprobs": logprobs}

    def _scores(self, token: Token) -> Json:
        return self._score(token.id, token.logprob) | {"top_logprobs": [self._score(*other) for other in token.top]}

    def _score(self, token: int, logprob: float | None) -> Json:
        return {"token": self._vocabulary.name(token), "logprob": logprob, "bytes": [*self._vocabulary.to_bytes(token)]}


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
