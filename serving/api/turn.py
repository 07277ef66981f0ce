"""What Chat Completions, Responses and Messages share: a conversation in, and the job of its next turn out."""

import dataclasses
import sys
from abc import abstractmethod
from typing import Any, ClassVar, Literal

from fastapi import Request
from pydantic import Field, model_validator

from serving import http
from serving.api.body import Options
from serving.api.job import Job
from serving.api.model import Model
from serving.errors import invalid
from serving.generate import Body, refuse
from serving.text.conversation import Conversation, Json
from serving.text.parser import opens_reasoning
from serving.text.template import ChatTemplate

# Where Claude Code, Codex and OpenCode name a conversation.
SESSION_HEADERS = (
    "x-claude-code-session-id",
    "thread-id",
    "session-id",
    "x-session-affinity",
    "x-session-id",
)


class TemplateOptions(Body):
    enable_thinking: bool | None = None
    clear_thinking: bool | None = None
    reasoning_effort: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _allow_listed(cls, options: Any) -> Any:
        for name, value in options.items() if isinstance(options, dict) else ():
            if value is not None and name not in cls.model_fields:
                raise refuse(name[:64], f"send only {', '.join(cls.model_fields)}")
        return options


class Thinking(Body):
    """Anthropic's and Z.ai's form of the same options."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"] = "enabled"
    clear_thinking: bool = False

    @property
    def on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class Reasoning(Body):
    """The form that Responses has, and that routers also use in chat."""

    effort: str | None = None
    enabled: bool = True
    context: str = "auto"


class Turn(Options):
    """A subclass reads its API's messages and tools."""

    # Whether a reply may have reasoning that the request turned off, as it does under GLM-5.3's template.
    shows_unwanted_reasoning: ClassVar[bool] = True

    max_tokens: int = Field(sys.maxsize, ge=0)
    thinking: Thinking = Thinking()
    enable_thinking: bool | None = None
    reasoning: Reasoning = Reasoning()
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
            raise invalid(
                f"tools: the chat template of {model.name} has no place for them; leave them out",
                "tools",
            )
        options = self._template_options(model.template, conversation.options)
        conversation = dataclasses.replace(conversation, options=options)
        prompt = model.template.encode(**conversation.variables())
        if not prompt:
            raise invalid("the chat template renders these messages as an empty prompt")
        return prompt, conversation

    def _template_options(self, template: ChatTemplate, api_options: Json) -> Json:
        common = {
            "enable_thinking": self.enable_thinking,
            "reasoning_effort": self.reasoning_effort or self.reasoning.effort,
            "clear_thinking": self.thinking.clear_thinking
            or self.reasoning.context == "current_turn",
        }
        options: Json = {}
        for layer in (common, api_options, self.chat_template_kwargs.model_dump()):
            options |= {name: value for name, value in layer.items() if value is not None}

        effort = options.get("reasoning_effort")
        options.setdefault(
            "enable_thinking", self.thinking.on and self.reasoning.enabled and effort != "none"
        )
        cannot_obey = not options["enable_thinking"] and template.always_thinks
        wants_lowest = effort == "minimal" or (cannot_obey and effort in (None, "none"))
        if wants_lowest and template.lowest_effort:
            options["reasoning_effort"] = template.lowest_effort
        return options

    async def job(self, model: Model, request: Request) -> Job:
        prompt, conversation = await http.off_loop(self.encode, model)
        return Job(
            id=request.state.id,
            key=request.state.key,
            cache_salt=self.cache_salt,
            session=next(
                filter(None, map(request.headers.get, SESSION_HEADERS)), self.prompt_cache_key
            ),
            prompt=prompt,
            sampling=self.sampling(model, self.max_tokens),
            stops=self.stop,
            thinking=opens_reasoning(model.vocabulary, prompt),
            show_reasoning=self.shows_unwanted_reasoning or conversation.options["enable_thinking"],
            tools=conversation.tools,
            parallel_calls=self.parallel_tool_calls,
            skip_special_tokens=self.skip_special_tokens,
            delivery="text" if self.stream else "whole",
        )
