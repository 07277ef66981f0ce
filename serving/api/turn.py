"""What Chat Completions, Responses and Messages share: a conversation in, and the job of its next turn out."""

import dataclasses
import sys
from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

import pydantic_core
from fastapi import Request
from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from serving import http
from serving.api.body import Options
from serving.api.job import Job
from serving.api.model import Model
from serving.errors import invalid
from serving.generate import Body
from serving.text.conversation import Conversation, Json, Message, Tool
from serving.text.parser import opens_reasoning

# Where Claude Code, Codex and OpenCode name a conversation.
SESSION_HEADERS = ("x-claude-code-session-id", "thread-id", "session-id", "x-session-affinity", "x-session-id")


def _read_arguments(arguments: Any) -> Any:
    return pydantic_core.from_json(arguments.strip() or "{}") or {} if isinstance(arguments, str) else arguments


Arguments = Annotated[Json, BeforeValidator(_read_arguments)]


class Function(Body):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    defer_loading: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.defer_loading)


class TypedFunction(Function):
    """A tool in an API that also has hosted ones, which need no name."""

    name: str = ""
    type: str = "custom"

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.type in ("function", "custom", "namespace") and not self.name:
            raise ValueError("a tool needs a name")
        return self


class TemplateOptions(Body):
    enable_thinking: bool | None = None
    clear_thinking: bool | None = None
    reasoning_effort: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _allow_listed(cls, options: Any) -> Any:
        for name, value in options.items() if isinstance(options, dict) else ():
            if value is not None and name not in cls.model_fields:
                raise ValueError(f"{name} is not one of {', '.join(cls.model_fields)}")
        return options


class Thinking(Body):
    """Anthropic's and Z.ai's form of the same options."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"] = "enabled"
    clear_thinking: bool = False

    @property
    def on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class Turn(Options):
    """A subclass reads its API's messages and tools."""

    max_tokens: int = Field(sys.maxsize, ge=0)
    thinking: Thinking = Thinking()
    reasoning_effort: str | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    parallel_tool_calls: bool = True
    prompt_cache_key: str = ""

    @abstractmethod
    def conversation(self) -> Conversation:
        """Its options are those that only this API has."""

    def encode(self, model: Model) -> tuple[list[int], Conversation]:
        """Slow for a long conversation, so not for the event loop."""
        if model.template is None:
            raise invalid(f"{model.name} has no chat template; use /v1/completions")
        conversation = self.conversation()
        if conversation.tools and not model.template.takes_tools:
            raise invalid(f"tools: the chat template of {model.name} has no place for them")
        options = self.model_dump(include={"reasoning_effort"}) | {"clear_thinking": self.thinking.clear_thinking}
        options = {
            name: value for name, value in [*options.items(), *conversation.options.items()] if value is not None
        }
        options |= self.chat_template_kwargs.model_dump(exclude_none=True)
        options.setdefault("enable_thinking", self.thinking.on and options.get("reasoning_effort") != "none")
        if not (prompt := model.template.encode(**dataclasses.replace(conversation, options=options).variables())):
            raise invalid("the chat template renders these messages as an empty prompt")
        return prompt, conversation

    async def job(self, model: Model, request: Request) -> Job:
        prompt, conversation = await http.off_loop(self.encode, model)
        return Job(
            id=request.state.id,
            key=request.state.key,
            session=next(filter(None, map(request.headers.get, SESSION_HEADERS)), self.prompt_cache_key),
            prompt=prompt,
            sampling=self.sampling(model, self.max_tokens),
            stops=self.stop,
            thinking=opens_reasoning(model.vocabulary, prompt),
            tools=conversation.tools,
            parallel_calls=self.parallel_tool_calls,
            skip_special_tokens=self.skip_special_tokens,
            delivery="text" if self.stream else "whole",
        )


def merged(messages: list[Message]) -> list[Message]:
    """Joins the pieces of each assistant turn, for the APIs that send reasoning, text and calls one by one."""
    turns: list[Message] = []
    for message in messages:
        if turns and turns[-1].role == message.role == "assistant":
            last = turns.pop()
            content, calls = [*last.content, *message.content], [*last.calls, *message.calls]
            message = Message("assistant", content, last.reasoning + message.reasoning, calls)
        turns.append(message)
    return turns
