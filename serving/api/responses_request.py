"""A request of the Responses API, read into a conversation.

Nothing is stored, so each request brings its whole history.
"""

import sys
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, field_validator

from serving.api.body import API_UNSUPPORTED, ONE_CHOICE, Items
from serving.api.formats import ResponseFormat, read_format
from serving.api.responses_items import InputItem, TextOptions, read_item
from serving.api.responses_tools import ResponsesTool, tools_for_model
from serving.api.tool_choice import OpenAIToolChoice, ToolChoice, read_openai_choice
from serving.api.turn import TurnRequest
from serving.errors import invalid
from serving.output_format import OutputFormat
from serving.text.conversation import (
    Conversation,
    Json,
    Message,
    Tool,
    merge_assistant_turns,
    tools_declared_in,
)

LOGPROBS = "message.output_text.logprobs"


def _text_as_items(value: Any) -> Any:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    return value


ParsedItem = Annotated[InputItem, PlainValidator(read_item)]


class ResponsesRequest(TurnRequest):
    unsupported = API_UNSUPPORTED | {
        **ONE_CHOICE,
        **dict.fromkeys(["previous_response_id", "conversation", "prompt", "moderation"], ()),
        "background": (False,),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    instructions: str = ""
    input: Annotated[Items[ParsedItem], BeforeValidator(_text_as_items)] = Field(min_length=1)
    tools: Items[ResponsesTool] = []
    tool_choice: OpenAIToolChoice = "auto"
    max_tokens: int = Field(sys.maxsize, ge=0, validation_alias="max_output_tokens")
    text: TextOptions = TextOptions()
    include: Items[str] = []
    metadata: Json = {}

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        if LOGPROBS in include:
            raise ValueError(
                f"{LOGPROBS} is not supported; "
                "leave it out, or use logprobs in /v1/chat/completions"
            )
        return include

    @field_validator("input")
    @classmethod
    def _no_compaction(cls, items: list[InputItem]) -> list[InputItem]:
        if items and items[-1].asks_for_compaction:
            raise ValueError("compaction_trigger is not supported; ask for a summary in a message")
        return items

    def read_tool_choice(self) -> ToolChoice:
        return read_openai_choice(self.tool_choice)

    def formats(self) -> list[OutputFormat | None]:
        return [read_format(*self._latest_format()), *super().formats()]

    def _latest_format(self) -> tuple[str, ResponseFormat | None]:
        """The format that is in effect, after the field that has it."""
        for index, item in reversed(list(enumerate(self.input))):
            if item.text_format:
                return f"input.{index}.text.format", item.text_format
        return "text.format", self.text.format

    def conversation(self) -> Conversation:
        messages, opening_tools = self._history()
        head_tools = _head_tools([*tools_for_model(self.tools), *opening_tools])
        tools = [*head_tools, *tools_declared_in(messages)]
        options = {"reasoning_effort": self._latest_effort()}
        return Conversation(merge_assistant_turns(messages), tools, options)

    def _history(self) -> tuple[list[Message], list[Tool]]:
        """Returns the messages, and apart from them the tools added before the first reply.

        No earlier prompt exists that this one should extend, so those tools can go in its head.
        """
        messages = [Message("system", [self.instructions])] if self.instructions else []
        opening_tools: list[Tool] = []
        has_replied = False
        for item in self.input:
            for message in item.messages:
                if message.role == "assistant":
                    has_replied = True
                tools = [part for part in message.content if isinstance(part, Tool)]
                has_only_tools = bool(tools) and len(tools) == len(message.content)
                if message.role == "system" and has_only_tools and not has_replied:
                    opening_tools += tools
                else:
                    messages.append(message)
        return messages, opening_tools

    def _latest_effort(self) -> str | None:
        for item in reversed(self.input):
            if item.effort:
                return item.effort
        return None

    def echoed_options(self) -> Json:
        """The options that a response repeats."""
        unchanged = {"tool_choice", "parallel_tool_calls", "metadata"}
        _, text_format = self._latest_format()
        return {
            "text": {"format": text_format.echo() if text_format else {"type": "text"}},
            "instructions": self.instructions or None,
            "tools": [tool.echo() for tool in self.tools],
            "max_output_tokens": None if self.max_tokens == sys.maxsize else self.max_tokens,
            **self.model_dump(mode="json", include=unchanged),
        }


def _head_tools(tools: list[Tool]) -> list[Tool]:
    """Keeps the last tool of each name. A tool stays deferred only if a search can find it."""
    by_name: dict[str, Tool] = {}
    for tool in tools:
        if by_name.get(tool.name, tool).kind != tool.kind:
            raise invalid(
                f"tools: two of different types are both called {tool.name:.64}; rename one",
                "tools",
            )
        by_name[tool.name] = tool
    searchable = any(tool.kind == "tool_search" for tool in tools)
    return [replace(tool, deferred=tool.deferred and searchable) for tool in by_name.values()]
