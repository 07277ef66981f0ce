"""A request of OpenAI's chat completions, read into a conversation."""

import sys
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from serving.api.body import API_UNSUPPORTED, Items
from serving.api.content import Content, failed, omitted
from serving.api.openai import ChoicesRequest
from serving.api.tool_choice import OpenAIToolChoice, ToolChoice, read_openai_choice
from serving.api.tools import Function, read_arguments
from serving.api.turn import TurnRequest
from serving.protocol.limits import TopLogprobs
from serving.text.conversation import Call, Conversation, Message, Tool
from serving.validation import Body, Unsupported

REASONING_PART_TYPES = ("thinking", "reasoning", "redacted_thinking")

CHAT_UNSUPPORTED: Unsupported = {
    **dict.fromkeys(["functions", "audio", "web_search_options"], ()),
    **dict.fromkeys(["documents", "chat_template", "moderation"], ()),
    "function_call": ("none", "auto"),
    **dict.fromkeys(["continue_final_message", "echo"], (False,)),
    "separate_reasoning": (True,),
    "modalities": (["text"],),
}


class CalledTool(Body):
    name: str = ""
    arguments: Any = None  # Of a function.
    input: Any = ""  # Of a custom tool.


class ChatToolCall(Body):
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


class ChatMessage(Body):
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
    tool_calls: Items[ChatToolCall] = []
    function_call: CalledTool | None = None  # The older form of a call. Role `function` answers it.
    tool_call_id: str = ""
    is_error: bool = False

    @model_validator(mode="before")
    @classmethod
    def _move_reasoning_out_of_content(cls, message: Any) -> Any:
        """Frameworks that serve several APIs keep reasoning among the content's parts."""
        match message:
            case {"role": "assistant", "content": list(parts)} if any(map(_is_reasoning, parts)):
                thoughts = [part for part in parts if _is_reasoning(part)]
                rest = [part for part in parts if not _is_reasoning(part)]
                return message | {"content": rest, "thinking_blocks": thoughts}
        return message

    def message(self) -> Message:
        if self.role in ("tool", "function"):
            # Here `name` is the tool's, which the call that this answers has already.
            result = failed(self.content) if self.is_error else self.content
            return Message("tool", result, answers=self.tool_call_id)
        content = [*self.content, self.refusal]
        if self.audio:
            content.append(omitted("audio"))
        return Message(self.role, content, self._reasoning(), self._calls(), author=self.name)

    def _reasoning(self) -> str:
        candidates = [
            self.reasoning_content,
            self.reasoning,
            self.thinking,
            self.reasoning_details,
            self.thinking_blocks,
        ]
        return _first_reasoning(candidates)

    def _calls(self) -> list[Call]:
        if self.function_call and not self.tool_calls:
            return [ChatToolCall(function=self.function_call).call()]
        return [tool_call.call() for tool_call in self.tool_calls]


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in REASONING_PART_TYPES


def _first_reasoning(candidates: list[Any]) -> str:
    for candidate in candidates:
        if text := _read_reasoning(candidate):
            return text
    return ""


def _read_reasoning(value: Any) -> str:
    match value:
        case str():
            return value
        case dict():
            fields = ("text", "thinking", "reasoning", "summary")
            return _first_reasoning([value.get(field) for field in fields])
        case list():
            return "".join(_read_reasoning(item) for item in value)
    return ""


class ChatTool(Body):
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


class ChatRequest(TurnRequest, ChoicesRequest):
    unsupported = API_UNSUPPORTED | CHAT_UNSUPPORTED

    messages: Items[ChatMessage] = Field(min_length=1)
    tools: Items[ChatTool] = []
    tool_choice: OpenAIToolChoice = "auto"
    add_generation_prompt: bool = True
    max_tokens: int = Field(
        sys.maxsize, ge=0, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def read_tool_choice(self) -> ToolChoice:
        return read_openai_choice(self.tool_choice)

    def conversation(self) -> Conversation:
        messages = [message.message() for message in self.messages]
        tools = [tool.tool() for tool in self.tools]
        return Conversation(messages, tools, {"add_generation_prompt": self.add_generation_prompt})
