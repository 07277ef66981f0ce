"""A conversation in the one form that every API is read into, so that equivalent requests give the same prompt."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

type Json = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)  # A JSON schema.
    deferred: bool = False  # Declared only where a `Reference` names it, so that loading it keeps the prompt's head.

    def declaration(self) -> Json:
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {name: value for name, value in fields.items() if value}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Json
    id: str = ""


@dataclass(frozen=True)
class Reference:
    tool: str


type Part = str | Reference


@dataclass(frozen=True)
class Message:
    role: str  # system, developer, user, assistant or tool.
    content: Sequence[Part] = ()
    reasoning: str = ""
    calls: Sequence[Call] = ()
    answers: str = ""  # A tool message's: the id of its call.


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    options: Json = field(default_factory=dict)  # The template's other variables.

    def variables(self) -> Json:
        """What the template is given. Earlier reasoning stays by default, so that each prompt extends the last."""
        by_name = {tool.name: tool for tool in self.tools}
        declared = [{"type": "function", "function": tool.declaration()} for tool in self.tools if not tool.deferred]
        messages = [_for_template(message, by_name) for message in _in_call_order(_without_failed_tries(self.messages))]
        defaults = {"enable_thinking": True, "clear_thinking": False}
        return defaults | self.options | {"messages": messages} | ({"tools": declared} if declared else {})


def _without_failed_tries(messages: Sequence[Message]) -> list[Message]:
    """OpenCode keeps an empty reply before the one that it got by asking again."""
    return [
        message
        for message, after in itertools.zip_longest(messages, messages[1:])
        if not (after and message.role == after.role == "assistant")
        or any([*message.content, message.reasoning, *message.calls])
    ]


def _in_call_order(messages: Sequence[Message]) -> Iterator[Message]:
    """The prompt has no call ids, so only its place says which call a result answers."""
    places: dict[str, int] = {}
    for are_results, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if not are_results:
            places = {call.id: place for place, call in enumerate(run[-1].calls)}
        elif all(result.answers in places for result in run):
            run.sort(key=lambda result: places[result.answers])
        yield from run


def _for_template(message: Message, tools: Mapping[str, Tool]) -> Json:
    role = "system" if message.role == "developer" else message.role
    fields: Json = {"role": role, "content": _text(message.content, tools)}
    if role == "assistant":
        fields["reasoning_content"] = message.reasoning
    if message.calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    if message.answers:
        fields["tool_call_id"] = message.answers
    return fields


def _text(content: Sequence[Part], tools: Mapping[str, Tool]) -> str:
    """Joined here, not by the template, so that two parts cannot spell a control token between them."""

    def spell(part: Part) -> str:
        if isinstance(part, str):
            return part
        return json.dumps(tools.get(part.tool, Tool(part.tool)).declaration(), ensure_ascii=False) + "\n"

    runs = ((kind, "".join(map(spell, run))) for kind, run in itertools.groupby(content, type))
    return "".join(text if kind is str else f"<tools>\n{text}</tools>" for kind, text in runs)
