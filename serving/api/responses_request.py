"""A request of the Responses API, read into a conversation. Nothing is stored, so each brings its whole history."""

import sys
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainValidator, field_validator

from serving.api.body import UNSUPPORTED, Items
from serving.api.responses_items import Item, Text, read_item
from serving.api.responses_tools import ResponsesTool, tools_for_model
from serving.api.turn import TurnRequest
from serving.errors import invalid
from serving.text.conversation import (
    Conversation,
    Json,
    Message,
    Tool,
    merge_assistant_turns,
    tools_declared_in,
)

LOGPROBS = "message.output_text.logprobs"


class ResponsesRequest(TurnRequest):
    unsupported = UNSUPPORTED | {
        **dict.fromkeys(["previous_response_id", "conversation", "prompt", "moderation"], ()),
        "background": (False,),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    instructions: str = ""
    input: Annotated[
        Items[Annotated[Item, PlainValidator(read_item)]],
        BeforeValidator(
            lambda text: [{"role": "user", "content": text}] if isinstance(text, str) else text
        ),
    ] = Field(min_length=1)
    tools: Items[ResponsesTool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    max_tokens: int = Field(sys.maxsize, ge=0, validation_alias="max_output_tokens")
    text: Text = Text()
    include: Items[str] = []
    metadata: Json = {}

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        if LOGPROBS in include:
            raise ValueError(
                f"{LOGPROBS} is not supported; leave it out, or use logprobs in /v1/chat/completions"
            )
        return include

    @field_validator("input")
    @classmethod
    def _no_compaction(cls, items: list[Item]) -> list[Item]:
        if items and items[-1].asks_for_compaction:
            raise ValueError("compaction_trigger is not supported; ask for a summary in a message")
        return items

    def conversation(self) -> Conversation:
        messages = [Message("system", [self.instructions])] if self.instructions else []
        first_tools = tools_for_model(self.tools)
        replied = False
        for message in (message for item in self.input for message in item.messages):
            replied = replied or message.role == "assistant"
            added = [part for part in message.content if isinstance(part, Tool)]
            if (
                message.role == "system"
                and not replied
                and added
                and len(added) == len(message.content)
            ):
                first_tools += (
                    added  # No earlier prompt is there to extend, so they can join its head.
                )
            else:
                messages.append(message)
        tools = (
            []
            if self.tool_choice == "none"
            else [*_head_tools(first_tools), *tools_declared_in(messages)]
        )
        effort = next((item.effort for item in reversed(self.input) if item.effort), None)
        return Conversation(merge_assistant_turns(messages), tools, {"reasoning_effort": effort})

    def echo(self) -> Json:
        """The options that a response repeats."""
        return {
            "instructions": self.instructions or None,
            "tools": [tool.echo() for tool in self.tools],
            "max_output_tokens": None if self.max_tokens == sys.maxsize else self.max_tokens,
            **self.model_dump(
                mode="json", include={"tool_choice", "parallel_tool_calls", "metadata"}
            ),
        }


def _head_tools(tools: list[Tool]) -> list[Tool]:
    """The last of each name. None is deferred unless the client has a search that can find it."""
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
