"""Finds the tool calls in a model's output. GLM writes one as:

    <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>

Values are not escaped, and a tag inside one is the same token as a real tag. So a value ends only
at a closing tag that is followed by another argument or by the end of the call.

In the text that this module reads, each tag token has been replaced by its "mark": one lone
surrogate character, which decoded text never contains. A tag that the model spelled out in
ordinary tokens therefore stays text.

When the model makes a mistake in this format, the call is repaired if it has only one reading.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from serving.text.arguments import (
    ArgumentReader,
    parameter_names,
    read_argument,
    read_json_value,
    required_names,
)
from serving.text.conversation import Call, Tool

TAGS = (
    "<tool_call>",
    "</tool_call>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "</think>",
)
MARKS = {tag: chr(0xD800 + number) for number, tag in enumerate(TAGS)}
OPEN = MARKS["<tool_call>"]
CLOSE = MARKS["</tool_call>"]
KEY = MARKS["<arg_key>"]
END_KEY = MARKS["</arg_key>"]
VALUE = MARKS["<arg_value>"]
END_VALUE = MARKS["</arg_value>"]
END_THINKING = MARKS["</think>"]
_TAG_OF_MARK = {ord(mark): tag for tag, mark in MARKS.items()}

_TEXT = f"[^{''.join(MARKS.values())}]*+"  # Up to the next tag.
_NAME = re.compile(r"[\w.:/-]+")
_TURN_ENDS = rf"\s*+{END_THINKING}?\s*+\Z"
_CALL_START = re.compile(
    rf"(?:{OPEN}\s*+)?{OPEN}"  # The opening tag may be doubled.
    rf"({_TEXT})"  # The call's head, which is normally the tool's name.
    rf"(?:{END_VALUE}\s*+(?=[{KEY}{CLOSE}]))?"  # A stray </arg_value> may follow the name.
    rf"(?=[{KEY}{END_KEY}{CLOSE}]|\Z)"
)
# An argument, up to the start of its value. Either opening tag may be missing, since the other
# tags still show where the key and the value are.
_ARGUMENT = re.compile(
    # A key's tags may be doubled. A doubled tag of a value cannot be told from the value's text.
    rf"(?:\s*+{KEY}){{1,2}}({_TEXT}){END_KEY}(?:(?:\s*+{END_KEY})?\s*+{VALUE})?"
    # With no <arg_key>, the key must look like a name. Other text is more likely to be part of
    # the previous value.
    rf"|\s*+([\w.:/-]*+)\s*+{END_KEY}\s*+{VALUE}"
)
_UNCLOSED_KEY = re.compile(rf"\s*+{KEY}({_TEXT})(?:{END_VALUE}\s*+)?{VALUE}")
_UNCLOSED_LAST_VALUE = re.compile(rf"{_TEXT}(?={CLOSE}{_TURN_ENDS})")
_CALL_END = re.compile(rf"(?:\s*+{CLOSE}){{1,2}}")
_NEXT_CALL = re.compile(rf"\s*+{OPEN}")
_END_OF_TURN = re.compile(_TURN_ENDS)
# The start of a well-formed argument, or the end of a value.
_VALUE_BOUNDARY = re.compile(rf"{KEY}{_TEXT}{END_KEY}\s*+{VALUE}|{END_VALUE}")
# The same, but the argument may lack one of its opening tags.
_LOOSE_VALUE_BOUNDARY = re.compile(rf"{KEY}{_TEXT}{END_KEY}|{END_KEY}\s*+{VALUE}|{END_VALUE}")

type RawArguments = list[tuple[str, str]]  # Each argument's key, and the text of its value.


@dataclass(frozen=True)
class CallSpan:
    """Where a call is in the text."""

    start: int
    end: int
    call: Call | None  # None if it is malformed or unfinished.


def restore_tags(text: str) -> str:
    """Replaces each mark with the tag that it stands for."""
    return text.translate(_TAG_OF_MARK)


def ends_turn(text: str) -> bool:
    """Whether `text` is only what a model may write between its last call and its stop token."""
    return bool(_END_OF_TURN.match(text))


def find_calls(
    text: str, tools: Mapping[str, Tool], turn_ended: bool, has_grammar: bool = False
) -> Iterator[CallSpan]:
    """`turn_ended` says that the model itself stopped, and was not cut off.

    Only then can the end of the text stand in for a missing closing tag.

    A grammar cannot keep an undeclared key from coming twice. So with `has_grammar` the last value
    counts, as in JSON, and the call is not malformed.
    """
    return _CallReader(text, tools, turn_ended, has_grammar).spans()


class _CallReader:
    def __init__(
        self, text: str, tools: Mapping[str, Tool], turn_ended: bool, has_grammar: bool
    ) -> None:
        self._has_grammar = has_grammar
        self._text = text
        self._tools = tools
        self._turn_ended = turn_ended
        self._last_stray_end = _last_stray_end_of_value(text)

    def spans(self) -> Iterator[CallSpan]:
        position = 0
        while opening := _CALL_START.search(self._text, position):
            if self._only_mentions_the_tag(opening):
                return
            span = self._read_call(opening)
            yield span
            position = span.end

    def _only_mentions_the_tag(self, opening: re.Match[str]) -> bool:
        """Whether the opening tag is followed by nothing but prose."""
        if opening.end() < len(self._text):
            return False
        head = opening[1].strip()
        may_be_a_call = not head or _NAME.fullmatch(head) or self._json_call(head)
        return not may_be_a_call

    def _read_call(self, opening: re.Match[str]) -> CallSpan:
        text = self._text
        head = opening[1]
        tool = self._tools.get(head.strip())
        declared_keys = parameter_names(tool.parameters) if tool else set()

        arguments: RawArguments = []
        position = opening.end()
        while argument := self._argument_at(position, declared_keys):
            value_end = self._end_of_value(argument.end(), declared_keys)
            if value_end is None:
                # All the rest may be this value, and a call that a value quotes must never run.
                return CallSpan(opening.start(), len(text), None)
            key = "".join(argument.groups(default=""))  # Only one group has matched.
            arguments.append((key.strip(), restore_tags(text[argument.end() : value_end])))
            position = value_end + 1 if text[value_end] == END_VALUE else value_end

        call = self._make_call(head, arguments)
        if closing := _CALL_END.match(text, position):
            return CallSpan(opening.start(), closing.end(), call)
        if call and self._may_end_unclosed(position) and self._is_complete(call):
            return CallSpan(opening.start(), position, call)
        return CallSpan(opening.start(), position, None)

    def _argument_at(self, position: int, declared_keys: set[str]) -> re.Match[str] | None:
        if argument := _ARGUMENT.match(self._text, position):
            return argument
        # A key with no </arg_key> is accepted only if the tool declares it.
        argument = _UNCLOSED_KEY.match(self._text, position)
        if argument and argument[1].strip() in declared_keys:
            return argument
        return None

    def _end_of_value(self, start: int, declared_keys: set[str]) -> int | None:
        depth = 0  # Of whole arguments that the value quotes.
        for boundary in _VALUE_BOUNDARY.finditer(self._text, start):
            if boundary[0] != END_VALUE:
                depth += 1
            elif depth > 0:
                depth -= 1
            elif self._can_follow_a_value(boundary.end(), declared_keys):
                return boundary.start()
        unclosed = _UNCLOSED_LAST_VALUE.match(self._text, start)
        return unclosed.end() if unclosed and self._turn_ended else None

    def _can_follow_a_value(self, position: int, declared_keys: set[str]) -> bool:
        """Whether another argument begins at `position`, or the call ends there."""
        if self._argument_at(position, declared_keys) or self._may_end_unclosed(position):
            return True
        if not _CALL_END.match(self._text, position):
            return False
        # If the call ended here, a </arg_value> that comes next would close nothing. In that case
        # this </tool_call> is part of the value.
        next_boundary = _LOOSE_VALUE_BOUNDARY.search(self._text, position)
        return next_boundary is None or next_boundary[0] != END_VALUE

    def _may_end_unclosed(self, position: int) -> bool:
        """Whether a call with no </tool_call> can end at `position`.

        It can if the turn ends there, or if another call begins that cannot be quoted in a value.
        """
        if _NEXT_CALL.match(self._text, position):
            return position > self._last_stray_end
        return self._turn_ended and bool(_END_OF_TURN.match(self._text, position))

    def _is_complete(self, call: Call) -> bool:
        """With no closing tag, only the schema can show that the model had finished."""
        tool = self._tools.get(call.name)
        if tool is None:
            return False
        if not call.arguments:
            return not parameter_names(tool.parameters)
        return required_names(tool.parameters) <= call.arguments.keys()

    def _make_call(self, head: str, arguments: RawArguments) -> Call | None:
        name = head.strip()
        if arguments:
            first_key, first_text = arguments[0]
            if not first_key:
                # With no <arg_key>, the first key has run into the tool's name.
                reading = self._split_name_and_key(name)
                if reading is None:
                    return None
                name, first_key = reading
                arguments = [(first_key, first_text), *arguments[1:]]
        elif json_call := self._json_call(name):
            return json_call

        # A call to an unknown tool is passed on: the client's answer lets the model correct itself.
        # With no arguments it might be prose, so then no space may surround its name.
        if name not in self._tools and not _NAME.fullmatch(name if arguments else head):
            return None
        texts = dict(arguments)
        has_conflicting_keys = any(texts[key] != text for key, text in arguments)
        if "" in texts or (has_conflicting_keys and not self._has_grammar):
            return None
        parameters = self._tools[name].parameters if name in self._tools else {}
        is_strict = name in self._tools and self._tools[name].strict
        if is_strict and any(
            ArgumentReader(parameters, key).is_too_deep(texts[key]) for key in texts
        ):
            return None  # No grammar bounds the depth, and a string would not fit the schema.
        values = {key: read_argument(parameters, key, text) for key, text in texts.items()}
        return Call(name, values)

    def _split_name_and_key(self, head: str) -> tuple[str, str] | None:
        """Reads `head` as a tool's name and one of its keys, if there is exactly one way to."""
        readings = []
        for tool in self._tools.values():
            if head.startswith(tool.name):
                key = head.removeprefix(tool.name).strip()
                if key in parameter_names(tool.parameters):
                    readings.append((tool.name, key))
        return readings[0] if len(readings) == 1 else None

    def _json_call(self, head: str) -> Call | None:
        """A call to a declared tool, in one of the forms that other models use.

        Those are NAME{...}, NAME({...}) and {"name": ..., "arguments": ...}. `head` is stripped.
        """
        name_match = _NAME.match(head)
        name = name_match[0] if name_match else ""
        body = head.removeprefix(name).strip()
        if body.startswith("(") and body.endswith(")"):
            body = body[1:-1].strip() or "{}"
        try:
            value = read_json_value(body)
        except ValueError:
            return None
        match value:
            case dict() if name in self._tools:
                return Call(name, value)
            case {"name": str(inner_name), "arguments": dict(arguments)}:
                if not name and inner_name in self._tools:
                    return Call(inner_name, arguments)
        return None


def _last_stray_end_of_value(text: str) -> int:
    """The position of the last </arg_value> that closes nothing, or -1.

    Anything before that position may be inside a value.
    """
    depth = 0
    last = -1
    for boundary in _VALUE_BOUNDARY.finditer(text):
        if boundary[0] != END_VALUE:
            depth += 1
        elif depth > 0:
            depth -= 1
        else:
            last = boundary.start()
    return last
