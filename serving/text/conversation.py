"""The one form of a conversation that every API's request is read into.

Equivalent requests therefore give the same prompt, whichever API they came through.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from serving.errors import invalid

type Json = dict[str, Any]

# A short reference can repeat a long declaration, so their total is limited. No context holds
# this many characters.
MAX_DECLARED = 32 << 20


@dataclass(frozen=True)
class Tool:
    name: str  # As the model sees it, so with its namespace.
    description: str = ""
    parameters: Json = field(default_factory=dict)  # A JSON schema.
    # A deferred tool is declared in the message that loads it, not at the start of the prompt.
    # Loading it then leaves the cached prefix unchanged.
    deferred: bool = False
    # Its type in the client's API, which decides the form in which a call is sent to the client.
    kind: str = "function"
    namespace: str = ""
    strict: bool = False  # Whether every call must fit `parameters`.
    input_regex: str = ""  # If it has one, what a custom tool's `input` must match.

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
    """Stands for the declaration of one of the conversation's tools, or of a namespace's tools."""

    tool: str


@dataclass(frozen=True)
class Passage:
    """A separate text, such as a document. Blank lines set it apart from the parts beside it."""

    text: str


@dataclass(frozen=True)
class Withdrawal(Passage):
    """Tells the model that it may no longer call some tools."""

    names: Sequence[str] | None = None  # Of tools or namespaces. None is every tool so far.


type Part = str | Passage | Reference | Tool


@dataclass(frozen=True)
class Message:
    role: str  # system, developer, user, assistant or tool.
    content: Sequence[Part] = ()
    reasoning: str = ""
    calls: Sequence[Call] = ()
    answers: str = ""  # In a tool message, the id of the call that it answers.
    author: str = ""  # Tells apart speakers who share a role.


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    options: Json = field(default_factory=dict)  # The template's other variables.

    def tools_in_effect(self) -> list[Tool]:
        """Those that no message has withdrawn, or that a later one has declared again."""
        names = _ToolNames(self.tools)
        in_effect = {tool.name for tool in self.tools}
        for message in self.messages:
            for part in message.content:
                match part:
                    case Withdrawal(names=None):
                        in_effect.clear()
                    case Withdrawal(names=[*withdrawn]):
                        in_effect -= {tool.name for name in withdrawn for tool in names.find(name)}
                    case Tool(name) | Reference(name):
                        in_effect |= {tool.name for tool in names.find(name)}
        return [tool for tool in self.tools if tool.name in in_effect]

    def variables(self) -> Json:
        """The variables to render the template with.

        Earlier turns keep their reasoning by default, so that each prompt extends the last one.
        """
        variables = {"enable_thinking": True, "clear_thinking": False} | self.options
        writer = PartWriter(self.tools)
        messages = _in_call_order(_without_empty_tries(self.messages))
        variables["messages"] = [
            _for_template(message, writer.join(message.content), variables["enable_thinking"])
            for message in messages
        ]
        upfront_tools = [tool for tool in self.tools if not tool.deferred]
        if not upfront_tools:
            # No tool could load the deferred ones, and the template would not say how to call one.
            upfront_tools = list(self.tools)
        if upfront_tools:
            variables["tools"] = [
                {"type": "function", "function": tool.declaration()} for tool in upfront_tools
            ]
        return variables


def tools_declared_in(messages: Iterable[Message]) -> list[Tool]:
    tools = []
    for message in messages:
        for part in message.content:
            if isinstance(part, Tool):
                tools.append(replace(part, deferred=True))
    return tools


def merge_assistant_turns(messages: Iterable[Message]) -> list[Message]:
    """Joins each assistant turn, for APIs that send its reasoning, text and calls separately."""
    turns: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        if role == "assistant":
            turns.append(_merge_pieces(list(group)))
        else:
            turns += group
    return turns


def _merge_pieces(pieces: Sequence[Message]) -> Message:
    content: list[Part] = []
    calls: list[Call] = []
    for piece in pieces:
        content += piece.content
        calls += piece.calls
    reasoning = "".join(piece.reasoning for piece in pieces)
    return Message("assistant", content, reasoning, calls)


class _ToolNames:
    def __init__(self, tools: Iterable[Tool]) -> None:
        self._by_name = {tool.name: tool for tool in tools}
        self._by_namespace = defaultdict[str, list[Tool]](list)
        for tool in self._by_name.values():
            if tool.namespace:
                self._by_namespace[tool.namespace].append(tool)

    def find(self, name: str) -> list[Tool]:
        """The tool of that name, or else the tools of that namespace."""
        if name in self._by_name:
            return [self._by_name[name]]
        return self._by_namespace.get(name, [])


class PartWriter:
    """Joins a message's parts into one text.

    If the template joined them, two harmless parts could spell a control token between them.
    """

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self._names = _ToolNames(tools)
        self._declared_characters = 0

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
            text = "".join(map(self._text_of, run))
            pieces.append(text if is_text else f"<tools>\n{text}</tools>")
        return "".join(pieces)

    def _text_of(self, part: Part) -> str:
        match part:
            case str(text) | Passage(text):
                return text
            case Reference(name):
                tools = self._names.find(name) or [Tool(name)]
                return "".join(map(self._declare, tools))
        return self._declare(part)

    def _declare(self, tool: Tool) -> str:
        line = json.dumps(tool.declaration(), ensure_ascii=False) + "\n"
        self._declared_characters += len(line)
        if self._declared_characters > MAX_DECLARED:
            raise invalid(
                f"the tools that the messages refer to take more than {MAX_DECLARED:,} characters"
            )
        return line


class _EmptyThought(str):
    """An empty string that is truthy.

    GLM-5's template writes the `<think>` that opened a turn only if the turn's reasoning is truthy.
    """

    def __bool__(self) -> bool:
        return True


def _without_empty_tries(messages: Sequence[Message]) -> list[Message]:
    """When OpenCode gets an empty reply it asks again, and keeps both replies in its history."""
    kept = []
    for message, following in itertools.zip_longest(messages, messages[1:]):
        is_retried = following is not None and message.role == following.role == "assistant"
        is_empty = not (any(message.content) or message.reasoning or message.calls)
        if not (is_retried and is_empty):
            kept.append(message)
    return kept


def _in_call_order(messages: Sequence[Message]) -> Iterator[Message]:
    """Sorts tool results by their calls. A prompt has no call ids, so only order pairs them."""
    call_indices: dict[str, int] = {}
    for are_results, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if not are_results:
            call_indices = {call.id: index for index, call in enumerate(run[-1].calls)}
        elif all(result.answers in call_indices for result in run):
            run.sort(key=lambda result: call_indices[result.answers])
        yield from run


def _for_template(message: Message, text: str, thinking: bool) -> Json:
    fields: Json = {"role": "system" if message.role == "developer" else message.role}
    if message.role == "assistant":
        reasoning = message.reasoning
        if not reasoning:
            reasoning, text = _split_reasoning(text, thinking)
        if reasoning:
            fields["reasoning_content"] = reasoning
            fields["thinking"] = reasoning  # As transformers does: some templates read this name.
        elif thinking:
            # With thinking off, the field is left out. GLM-5.1 opened such a turn with no
            # `<think>`, and its template would write one for an empty string.
            fields["reasoning_content"] = _EmptyThought()
    fields["content"] = f"{message.author}: {text}" if message.author and text else text
    if message.calls:
        fields["tool_calls"] = [_call_for_template(call) for call in message.calls]
    if message.answers:
        fields["tool_call_id"] = message.answers
    return fields


def _call_for_template(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _split_reasoning(text: str, thinking: bool) -> tuple[str, str]:
    """The reasoning and the answer, for clients that keep both in a turn's text, with the tags.

    An answer that only mentions the tags stays whole.
    """
    before, closing_tag, answer = text.partition("</think>")
    if not closing_tag:
        return "", text
    lead, opening_tag, reasoning = before.partition("<think>")
    if opening_tag:
        starts_with_tag = not lead.strip()
        return (reasoning, answer) if starts_with_tag else ("", text)
    # With thinking on, the opening tag was in the prompt, and so is not in the turn's text.
    is_quoted = any(before.endswith(quote) and answer.startswith(quote) for quote in "`'\"")
    is_mentioned = is_quoted or before.endswith(" ")
    if thinking and not is_mentioned:
        return before, answer
    return "", text
