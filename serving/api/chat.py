"""POST /v1/chat/completions."""

import asyncio
import sys
from typing import Any, Literal

from fastapi import Request, Response
from pydantic import AliasChoices, ConfigDict, Field, field_validator

from glm_jax.limits import TOP_LOGPROBS
from serving import http
from serving.api.job import Delta, Job, Token
from serving.api.model import Model
from serving.api.openai import UNSUPPORTED, Body, Json, Options, Reply
from serving.api.service import Service
from serving.errors import invalid
from serving.text.parser import opens_reasoning


class Message(Body):
    unsupported = dict.fromkeys(["tool_calls", "function_call", "audio"], ())

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        """Joined here, not by the template, so that two parts cannot spell a control token between them."""
        return "".join(map(_text_of, content)) if isinstance(content, list) else content

    def for_template(self) -> Json:
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


def _text_of(part: Any) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"parts of type {kind} are not supported")
    raise ValueError('a part must look like {"type": "text", "text": "..."}')


class TemplateOptions(Body):
    model_config = ConfigDict(extra="forbid")

    enable_thinking: bool | None = None
    clear_thinking: bool | None = None
    reasoning_effort: str | None = None


class Thinking(Body):
    """Z.ai's form of the same options."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    clear_thinking: bool = False  # Earlier reasoning stays, so that each turn's prompt extends the last.


class Conversation(Body):
    messages: list[Message] = Field(min_length=1)
    add_generation_prompt: bool = True
    reasoning_effort: str | None = None
    thinking: Thinking = Thinking()
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    async def encode(self, model: Model) -> list[int]:
        if model.template is None:
            raise invalid(f"{model.name} has no chat template; use /v1/completions")
        options: Json = {
            "add_generation_prompt": self.add_generation_prompt,
            "enable_thinking": self.thinking.type != "disabled" and self.reasoning_effort != "none",
            "clear_thinking": self.thinking.clear_thinking,
            **self.model_dump(include={"reasoning_effort"}, exclude_none=True),
            **self.chat_template_kwargs.model_dump(exclude_none=True),
        }
        messages = [message.for_template() for message in self.messages]
        return await asyncio.to_thread(model.template.encode, messages, **options)


CHAT_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["tools", "functions", "audio", "web_search_options", "documents", "chat_template"], ()),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["continue_final_message", "echo"], (False,)),
    "separate_reasoning": (True,),
    "modalities": (["text"],),
}


class ChatRequest(Options, Conversation):
    unsupported = UNSUPPORTED | CHAT_UNSUPPORTED

    max_tokens: int = Field(sys.maxsize, ge=0, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=TOP_LOGPROBS)


async def chat(service: Service, request: Request) -> Response:
    body = await http.parse(request, ChatRequest)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs needs logprobs: true")
    if not (prompt := await body.encode(service.model)):
        raise invalid("the chat template renders these messages as an empty prompt")
    reply = _Chat(service, body)
    job = Job(
        id=reply.id,
        key=request.state.key,
        prompt=prompt,
        sampling=body.sampling(service.model, body.max_tokens),
        stops=body.stop,
        thinking=opens_reasoning(service.model.vocabulary, prompt),
        skip_special_tokens=body.skip_special_tokens,
        top_logprobs=body.top_logprobs if body.logprobs else None,
    )
    return await reply.send(request, [job])


class _Chat(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatRequest) -> None:
        super().__init__(service, body)
        self._vocabulary, self._body = service.model.vocabulary, body

    def content(self, index: int, delta: Delta, first: bool) -> Json:
        logprobs = {"content": [self._scores(token) for token in delta.tokens]} if self._body.logprobs else None
        if not self._body.stream:
            message = {"role": "assistant", "content": delta.text, "reasoning_content": delta.reasoning or None}
            return {"message": message, "logprobs": logprobs}
        new = {"role": "assistant" if first else None, "reasoning_content": delta.reasoning, "content": delta.text}
        return {"delta": {name: text for name, text in new.items() if text}, "logprobs": logprobs}

    def _scores(self, token: Token) -> Json:
        return self._score(token.id, token.logprob) | {"top_logprobs": [self._score(*other) for other in token.top]}

    def _score(self, token: int, logprob: float | None) -> Json:
        return {"token": self._vocabulary.name(token), "logprob": logprob, "bytes": [*self._vocabulary.to_bytes(token)]}
