"""A conversation in the one form that every API is read into, so that equivalent requests give the same prompt."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from serving.errors import invalid

type Json = dict[str, Any]

# A short reference can repeat a long declaration. This many characters are beyond every context.
MAX_DECLARED = 32 << 20


@dataclass(frozen=True)
class Tool:
    name: str  # As the model sees it, so with its namespace.
    description: str = ""
    parameters: Json = field(default_factory=dict)  # A JSON schema.
    deferred: bool = (
        False  # Declared only where a message has it, so that loading it keeps the prompt's head.
    )
    kind: str = (
        "function"  # Its type in the client's API, which decides the form in which a call goes out.
    )
    namespace: str = ""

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
    """Stands for the declaration of one of the conversation's tools, or for those of a namespace."""

    tool: str


@dataclass(frozen=True)
class Passage:
    """A text of its own, such as a document. Blank lines set it apart from the parts beside it."""

    text: str


type Part = str | Passage | Reference | Tool


@dataclass(frozen=True)
class Message:
    role: str  # system, developer, user, assistant or tool.
    content: Sequence[Part] = ()
    reasoning: str = ""
    calls: Sequence[Call] = ()
    answers: str = ""  # A tool message's: the id of its call.
    author: str = ""  # Tells apart those who share a role.


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    options: Json = field(default_factory=dict)  # The template's other variables.

    def variables(self) -> Json:
        """What the template is given. Earlier reasoning stays by default, so that each prompt extends the last."""
        variables = {"enable_thinking": True, "clear_thinking": False} | self.options
        writer = PartWriter(self.tools)
        variables["messages"] = [
            _for_template(message, writer.join(message.content), variables["enable_thinking"])
            for message in _in_call_order(_without_failed_tries(self.messages))
        ]
        # If all are deferred, no tool could find the others, and the template would not say how to call one.
        head = [tool for tool in self.tools if not tool.deferred] or self.tools
        if head:
            variables["tools"] = [
                {"type": "function", "function": tool.declaration()} for tool in head
            ]
        return variables


def tools_declared_in(messages: Iterable[Message]) -> list[Tool]:
    parts = (part for message in messages for part in message.content)
    return [replace(part, deferred=True) for part in parts if isinstance(part, Tool)]


def merge_assistant_turns(messages: Iterable[Message]) -> list[Message]:
    """Joins the pieces of each assistant turn, for the APIs that send reasoning, text and calls one by one."""
    turns: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        pieces = list(group)
        if role == "assistant":
            content = [part for piece in pieces for part in piece.content]
            reasoning = "".join(piece.reasoning for piece in pieces)
            calls = [call for piece in pieces for call in piece.calls]
            pieces = [Message(role, content, reasoning, calls)]
        turns += pieces
    return turns


class PartWriter:
    """Parts are joined here, not by the template, so that two cannot spell a control token between them."""

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self._by_name = {tool.name: tool for tool in tools}
        self._by_namespace = defaultdict[str, list[Tool]](list)
        for tool in self._by_name.values():
            if tool.namespace:
                self._by_namespace[tool.namespace].append(tool)
        self._declared = 0  # Characters.

    def join(self, parts: Iterable[Part]) -> str:
        paragraphs = []
        for are_passages, run in itertools.groupby(parts, lambda part: isinstance(part, Passage)):
            if are_passages:
                paragraphs += [part.text for part in run if isinstance(part, Passage)]
            else:
                paragraphs.append(self._join_inline(run))
        return "\n\n".join(filter(None, paragraphs))

    def _join_inline(self, parts: Iterable[Part]) -> str:
        pieces = []
        for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
            text = "".join(map(self._spell, run))
            pieces.append(text if is_text else f"<tools>\n{text}</tools>")
        return "".join(pieces)

    def _spell(self, part: Part) -> str:
        match part:
            case str(text) | Passage(text):
                return text
            case Reference(name) if name in self._by_name:
                return self._spell(self._by_name[name])
            case Reference(name):
                return "".join(map(self._spell, self._by_namespace.get(name, [Tool(name)])))
        line = json.dumps(part.declaration(), ensure_ascii=False) + "\n"
        self._declared += len(line)
        if self._declared > MAX_DECLARED:
            raise invalid(
                f"the tools that the messages refer to take more than {MAX_DECLARED:,} characters"
            )
        return line


class _EmptyThought(str):
    """Empty, yet true. GLM-5's template writes the `<think>` that opened a turn only if its reasoning is true."""

    def __bool__(self) -> bool:
        return True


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


def _for_template(message: Message, text: str, thinking: bool) -> Json:
    fields: Json = {"role": "system" if message.role == "developer" else message.role}
    if message.role == "assistant":
        reasoning = message.reasoning
        if not reasoning:
            reasoning, text = _split_reasoning(text, thinking)
        # With thinking off, GLM-5.1 opened the turn with no `<think>`, and would write one for an empty string.
        if reasoning or thinking:
            fields["reasoning_content"] = reasoning or _EmptyThought()
        if reasoning:
            fields["thinking"] = (
                reasoning  # As transformers does, for templates that read this name.
            )
    fields["content"] = f"{message.author}: {text}" if message.author and text else text
    if message.calls:
        fields["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in message.calls
        ]
    if message.answers:
        fields["tool_call_id"] = message.answers
    return fields


def _split_reasoning(text: str, thinking: bool) -> tuple[str, str]:
    """Some clients keep a turn's reasoning in its text, between tags. An answer that only mentions them stays whole."""
    before, closing_tag, answer = text.partition("</think>")
    lead, opening_tag, reasoning = before.partition("<think>")
    if closing_tag and opening_tag and not lead.strip():
        return reasoning, answer
    is_mentioned = before.endswith(" ") or any(
        before.endswith(quote) and answer.startswith(quote) for quote in "`'\""
    )
    if (
        closing_tag and not opening_tag and thinking and not is_mentioned
    ):  # The opening tag was in the prompt.
        return before, answer
    return "", text
