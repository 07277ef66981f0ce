"""A request of Anthropic's Messages API, read into a conversation."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from serving.api.body import API_UNSUPPORTED, ONE_CHOICE, Items, StopStrings
from serving.api.content import Content, as_list, failed, read_content, read_fields, read_part
from serving.api.described_bounds import with_described_bounds
from serving.api.formats import OptionalFormat, read_format
from serving.api.messages_tools import AnthropicTool
from serving.api.tool_choice import ToolChoice, ToolName
from serving.api.tools import read_arguments, tools_withdrawn
from serving.api.turn import Thinking, TurnRequest
from serving.output_format import OutputFormat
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

# Claude Code starts its system prompt with this line. It is removed, because it may differ in every
# request, and then no prefix would ever be found in the cache.
BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def _read_block(block: Any) -> Message | Part:
    """Most blocks are content. Reasoning, a tool call and a tool result each become a message.

    The calls and results of tools that Anthropic hosts are read like those of any other tool.
    """
    match block:
        case {"type": "thinking"} if isinstance(block.get("thinking"), str | None):
            return Message("assistant", reasoning=block.get("thinking") or "")
        case {"type": "redacted_thinking" | "fallback"}:
            return ""
        case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use", "id": str(call_id)}:
            return Message("assistant", calls=[_read_call(block, call_id)])
        case {"type": str(kind), "tool_use_id": str(call_id)} if kind.endswith("tool_result"):
            return Message("tool", _read_result(block), answers=call_id)
        case {"type": "thinking" | "tool_use" | "tool_result" as kind}:
            raise ValueError(f"a {kind} block lacks a field, or has one of the wrong type")
        case {"type": "tool_addition" | "tool_removal"}:
            return _read_tool_change(block)
        case {"type": "compaction"}:
            return _read_compaction(block)
        case {"type": "mcp_tool_listing"}:
            return Message("system", [read_fields(block)])
    return read_part(block)


def _read_call(block: Json, call_id: str) -> Call:
    names = [str(block[field]) for field in ("server_name", "name") if block.get(field)]
    return Call(".".join(names), read_arguments(block.get("input")), call_id)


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
            return "" if added.is_hosted else added.tool()
        case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
            return Reference(name)
        case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
            return tools_withdrawn([name])
    return ""  # The change is to a tool that Anthropic would have hosted.


def _read_compaction(block: Json) -> Message | Part:
    if not block.get("content"):  # The compaction failed.
        return ""
    parts = [Passage("A summary of the conversation so far:"), *read_content(block["content"])]
    changes = block.get("tool_changes")
    if isinstance(changes, list):
        parts += [_read_tool_change(change) for change in changes]
    return Message("user", parts)


ContentBlock = Annotated[Message | Part, PlainValidator(_read_block)]


class OutputConfig(Body):
    format: OptionalFormat = None
    effort: str | None = None


class MessageConfig(Body):
    unsupported = {"format": ()}
    alternatives = {"format": "send it in the request's output_config"}

    effort: str | None = None


class AnthropicMessage(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Items[ContentBlock], BeforeValidator(as_list)] = []
    clear_at: str = "never"
    output_config: MessageConfig = MessageConfig()

    def messages(self, user_follows: bool) -> Iterator[Message]:
        """`user_follows` says whether a later message in the request is the user's."""
        blocks = self.content or [""]
        if self.clear_at == "next_user_message" and user_follows:
            blocks = [block for block in blocks if isinstance(block, Tool | Reference)]
        only_sets_effort = self.output_config.effort and not any(blocks)
        if only_sets_effort:
            return
        # Consecutive parts form one message. A block that is a message already stands alone.
        parts: list[Part] = []
        for block in blocks:
            if not isinstance(block, Message):
                parts.append(block)
                continue
            if parts:
                yield Message(self.role, parts)
                parts = []
            yield block
        if parts:
            yield Message(self.role, parts)


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("the type tool needs a name")
        return self

    def read(self) -> ToolChoice:
        is_single = self.disable_parallel_tool_use
        if self.type == "tool":
            return ToolChoice("required", [ToolName(self.name)], is_single)
        return ToolChoice("required" if self.type == "any" else self.type, is_single=is_single)


class MessagesRequest(TurnRequest):
    unsupported = API_UNSUPPORTED | {
        **ONE_CHOICE,
        **dict.fromkeys(["mcp_servers", "container", "compaction"], ()),
        "thread": ({"type": "create"},),
    }
    # Programs that did not ask for thinking expect the answer in `content[0].text`.
    shows_unwanted_reasoning = False

    system: Content = []
    messages: Items[AnthropicMessage] = Field(min_length=1)
    tools: Items[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    older_format: OptionalFormat = Field(None, validation_alias="output_format")
    stop: StopStrings = Field([], validation_alias="stop_sequences")

    def read_tool_choice(self) -> ToolChoice:
        return self.tool_choice.read()

    def formats(self) -> list[OutputFormat | None]:
        return [
            read_format("output_config.format", self.output_config.format),
            read_format("output_format", self.older_format),
            *super().formats(),
        ]

    def output_format(self) -> OutputFormat | None:
        output_format = super().output_format()
        if output_format is None:
            return None
        bounded = with_described_bounds(output_format.schema)
        if bounded == output_format.schema:
            return output_format
        return dataclasses.replace(output_format, tighter_schema=bounded)

    def conversation(self) -> Conversation:
        messages = self._history()
        # In this API, a last message from the assistant is the beginning of the reply.
        continues_reply = bool(messages) and messages[-1].role == "assistant"
        options = {"reasoning_effort": self._effort(), "add_generation_prompt": not continues_reply}
        tools = [*self._tools(), *tools_declared_in(messages)]
        return Conversation(messages, tools, options)

    def _effort(self) -> str | None:
        """The latest message that sets an effort overrides the request's."""
        for message in reversed(self.messages):
            if message.output_config.effort:
                return message.output_config.effort
        return self.output_config.effort or None

    def _history(self) -> list[Message]:
        system = [BILLING.sub("", part) if isinstance(part, str) else part for part in self.system]
        history = [Message("system", system)] if any(system) else []
        last_user_index = -1
        for index, message in enumerate(self.messages):
            if message.role == "user":
                last_user_index = index
        for index, message in enumerate(self.messages):
            history += message.messages(user_follows=index < last_user_index)
        return merge_assistant_turns(history)

    def _tools(self) -> list[Tool]:
        tools = [tool.tool() for tool in self.tools if not tool.is_hosted]
        # Anthropic would host the search for deferred tools. Here nothing could find them.
        relies_on_hosted_search = any(tool.type.startswith("tool_search") for tool in self.tools)
        if relies_on_hosted_search:
            return [dataclasses.replace(tool, deferred=False) for tool in tools]
        return tools
