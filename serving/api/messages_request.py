"""A request of Anthropic's Messages API, read into a conversation."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from serving.api.body import ASK_FOR_A_FORMAT, UNSUPPORTED, Items, StopStrings
from serving.api.content import Content, as_list, failed, read_content, read_fields, read_part
from serving.api.messages_tools import AnthropicTool
from serving.api.tools import read_arguments, tools_withdrawn
from serving.api.turn import Thinking, TurnRequest
from serving.text.conversation import (
    Call,
    Conversation,
    Json,
    Message,
    Part,
    Passage,
    Reference,
    Tool,
    merge_assistant_turns,
    tools_declared_in,
)
from serving.validation import Body

# Claude Code starts its system prompt with this line. It may differ in every request, and then nothing is cached.
BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def _read_block(block: Any) -> Message | Part:
    """Content, or a message for what is more than that. A hosted tool's call and result read like any other's."""
    match block:
        case {"type": "thinking"} if isinstance(block.get("thinking"), str | None):
            return Message("assistant", reasoning=block.get("thinking") or "")
        case {"type": "redacted_thinking" | "fallback"}:
            return ""
        case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use", "id": str(id)}:
            name = ".".join(
                str(block[field]) for field in ("server_name", "name") if block.get(field)
            )
            return Message("assistant", calls=[Call(name, read_arguments(block.get("input")), id)])
        case {"type": str(kind), "tool_use_id": str(id)} if kind.endswith("tool_result"):
            return Message("tool", _read_result(block), answers=id)
        case {"type": "thinking" | "tool_use" | "tool_result" as kind}:
            raise ValueError(f"a {kind} block lacks a field, or has one of the wrong type")
        case {"type": "tool_addition" | "tool_removal"}:
            return _read_tool_change(block)
        case {"type": "compaction"}:
            return _read_compaction(block)
        case {"type": "mcp_tool_listing"}:
            return Message("system", [read_fields(block)])
    return read_part(block)


def _read_result(block: Json) -> list[Part]:
    content = read_content(block.get("content"))
    if block.get("is_error") or block.get("status") == "failed":
        return failed(content)
    if block.get("status") == "running":
        return ["[still running] ", *content]
    return content


def _read_tool_change(block: Any) -> Part:
    match block:
        case {"type": "tool_addition", "tool": {"definition": definition}}:
            added = AnthropicTool.model_validate(definition)
            return "" if added.hosted else added.tool()
        case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
            return Reference(name)
        case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
            return tools_withdrawn([name])
    return ""  # It is about a tool that Anthropic would have hosted.


def _read_compaction(block: Json) -> Message | Part:
    if not block.get("content"):  # One that failed.
        return ""
    changes = block.get("tool_changes")
    parts = [Passage("A summary of the conversation so far:"), *read_content(block["content"])]
    return Message(
        "user", [*parts, *map(_read_tool_change, changes if isinstance(changes, list) else [])]
    )


class OutputConfig(Body):
    unsupported = {"format": ()}
    alternatives = {"format": ASK_FOR_A_FORMAT}

    effort: str | None = None


class AnthropicMessage(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        Items[Annotated[Message | Part, PlainValidator(_read_block)]],
        BeforeValidator(as_list),
    ] = []
    clear_at: str = "never"
    output_config: OutputConfig = OutputConfig()

    def messages(self, user_follows: bool) -> Iterator[Message]:
        blocks = self.content or [""]
        if self.clear_at == "next_user_message" and user_follows:
            blocks = [block for block in blocks if isinstance(block, Tool | Reference)]
        if self.output_config.effort and not any(blocks):
            return
        for is_message, group in itertools.groupby(
            blocks, lambda block: isinstance(block, Message)
        ):
            run: list[Any] = list(group)
            yield from run if is_message else [Message(self.role, run)]


class ToolChoice(Body):
    type: Literal["auto", "none"] = "auto"
    disable_parallel_tool_use: bool = False


class MessagesRequest(TurnRequest):
    unsupported = UNSUPPORTED | {
        **dict.fromkeys(["output_format", "mcp_servers", "container", "compaction"], ()),
        "thread": ({"type": "create"},),
    }
    shows_unwanted_reasoning = (
        False  # Programs that did not ask for thinking read `content[0].text`.
    )

    system: Content = []
    messages: Items[AnthropicMessage] = Field(min_length=1)
    tools: Items[AnthropicTool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    stop: StopStrings = Field([], validation_alias="stop_sequences")

    def conversation(self) -> Conversation:
        messages = self._history()
        efforts = [
            self.output_config.effort,
            *(message.output_config.effort for message in self.messages),
        ]
        # In this API a last message of the assistant's is the beginning of the reply.
        continues = bool(messages) and messages[-1].role == "assistant"
        options = {
            "reasoning_effort": next(filter(None, reversed(efforts)), None),
            "add_generation_prompt": not continues,
        }
        tools = (
            []
            if self.tool_choice.type == "none"
            else [*self._tools(), *tools_declared_in(messages)]
        )
        return Conversation(messages, tools, options)

    def _history(self) -> list[Message]:
        system = [BILLING.sub("", part) if isinstance(part, str) else part for part in self.system]
        messages = [Message("system", system)] if any(system) else []
        last_user = max(
            (index for index, given in enumerate(self.messages) if given.role == "user"), default=-1
        )
        for index, given in enumerate(self.messages):
            messages += given.messages(user_follows=index < last_user)
        return merge_assistant_turns(messages)

    def _tools(self) -> list[Tool]:
        tools = [tool.tool() for tool in self.tools if not tool.hosted]
        if any(
            tool.type.startswith("tool_search") for tool in self.tools
        ):  # Hosted, so nothing would find them.
            return [dataclasses.replace(tool, deferred=False) for tool in tools]
        return tools
