"""GLM's tool calls: <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>

Values are not escaped, and a tag inside one is the same token as a real one. So a value ends only at a closing tag
after which the call goes on or ends. Here each tag is one lone surrogate, which decoded text never has.

A slip of the model's is repaired if it has only one reading.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from serving.text.arguments import parameter_names, read_argument, read_json_value, required_names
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
OPEN, CLOSE, KEY, END_KEY, VALUE, END_VALUE, END_THINKING = MARKS.values()

_TEXT = f"[^{''.join(MARKS.values())}]*+"
_NAME = re.compile(r"[\w.:/-]+")
_TURN_ENDS = rf"\s*+{END_THINKING}?\s*+\Z"
# The opening tag may be doubled, and a stray </arg_value> may follow the name.
_START = re.compile(
    rf"(?:{OPEN}\s*+)?{OPEN}({_TEXT})(?:{END_VALUE}\s*+(?=[{KEY}{CLOSE}]))?(?=[{KEY}{END_KEY}{CLOSE}]|\Z)"
)
# Either opening tag may be missing, since the other still shows where the key and the value are. A key
# that nothing opens must look like a name: other text is more likely part of the value before it.
# A key's tags may be doubled. A value's cannot be told from text that the value has.
_ARGUMENT = re.compile(
    rf"(?:\s*+{KEY}){{1,2}}({_TEXT}){END_KEY}(?:(?:\s*+{END_KEY})?\s*+{VALUE})?"
    rf"|\s*+([\w.:/-]*+)\s*+{END_KEY}\s*+{VALUE}"
)
_UNCLOSED_KEY = re.compile(rf"\s*+{KEY}({_TEXT})(?:{END_VALUE}\s*+)?{VALUE}")
_UNCLOSED_LAST_VALUE = re.compile(rf"{_TEXT}(?={CLOSE}{_TURN_ENDS})")
_END = re.compile(rf"(?:\s*+{CLOSE}){{1,2}}")
_NEXT_CALL = re.compile(rf"\s*+{OPEN}")
_END_OF_TURN = re.compile(_TURN_ENDS)
_NESTING = re.compile(rf"{KEY}{_TEXT}{END_KEY}\s*+{VALUE}|{END_VALUE}")
_NEXT = re.compile(rf"{KEY}{_TEXT}{END_KEY}|{END_KEY}\s*+{VALUE}|{END_VALUE}")
_SPELLINGS = {ord(mark): tag for tag, mark in MARKS.items()}

type Pairs = list[tuple[str, str]]  # Each argument's key and text.


@dataclass(frozen=True)
class Span:
    start: int
    end: int
    call: Call | None  # None if it is malformed or unfinished.


def spell(text: str) -> str:
    return text.translate(_SPELLINGS)


def ends_turn(text: str) -> bool:
    """Whether it is only what a model may write between its last call and its stop token."""
    return bool(_END_OF_TURN.match(text))


def find_calls(text: str, tools: Mapping[str, Tool], turn_ended: bool) -> Iterator[Span]:
    """Only if the model itself has ended its turn can the end of the text stand in for a closing tag."""
    return _CallReader(text, tools, turn_ended).spans()


class _CallReader:
    def __init__(self, text: str, tools: Mapping[str, Tool], turn_ended: bool) -> None:
        self._text = text
        self._tools = tools
        self._turn_ended = turn_ended
        self._last_stray_end = _last_stray_end_of_value(text)

    def spans(self) -> Iterator[Span]:
        text = self._text
        position = 0
        while start := _START.search(text, position):
            head = start[1]
            if start.end() == len(text) and not (
                _NAME.fullmatch(head.strip() or "_") or self._json_call(head)
            ):
                return  # Prose that mentions the tag.
            tool = self._tools.get(head.strip())
            declared = parameter_names(tool.parameters) if tool else set()
            pairs: Pairs = []
            position = start.end()
            while argument := self._argument_at(position, declared):
                end = self._end_of_value(argument.end(), declared)
                if end is None:
                    # The rest may all be this value, and a call that is quoted in a value must never run.
                    yield Span(start.start(), len(text), None)
                    return
                key = next(filter(None, argument.groups()), "")
                pairs.append((key.strip(), spell(text[argument.end() : end])))
                position = end + 1 if text[end] == END_VALUE else end
            call = self._call(head, pairs)
            if closed := _END.match(text, position):
                position = closed.end()
            elif not (call and self._may_end_unclosed(position) and self._is_complete(call)):
                call = None
            yield Span(start.start(), position, call)

    def _argument_at(self, position: int, declared: set[str]) -> re.Match[str] | None:
        if argument := _ARGUMENT.match(self._text, position):
            return argument
        argument = _UNCLOSED_KEY.match(self._text, position)
        return argument if argument and argument[1].strip() in declared else None

    def _end_of_value(self, start: int, declared: set[str]) -> int | None:
        text = self._text
        depth = 0  # Of whole arguments quoted in the value.
        for found in _NESTING.finditer(text, start):
            if found[0] != END_VALUE:
                depth += 1
            elif depth:
                depth -= 1
            elif self._argument_at(found.end(), declared) or self._may_end_unclosed(found.end()):
                return found.start()
            elif _END.match(text, found.end()):
                following = _NEXT.search(text, found.end())
                if not (
                    following and following[0] == END_VALUE
                ):  # Which would close nothing, if the value ended here.
                    return found.start()
        unclosed = _UNCLOSED_LAST_VALUE.match(text, start)
        return unclosed.end() if unclosed and self._turn_ended else None

    def _may_end_unclosed(self, position: int) -> bool:
        """Whether a call with no </tool_call> can end here: the turn does, or a call begins that no value quotes."""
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

    def _call(self, head: str, pairs: Pairs) -> Call | None:
        name = head.strip()
        if not pairs and (call := self._json_call(name)):
            return call
        if pairs and not pairs[0][0]:  # With no <arg_key>, the first key has run into the name.
            readings = [
                (tool.name, key)
                for tool in self._tools.values()
                if name.startswith(tool.name)
                and (key := name.removeprefix(tool.name).strip())
                in parameter_names(tool.parameters)
            ]
            if len(readings) != 1:
                return None
            name, first_key = readings[0]
            pairs = [(first_key, pairs[0][1]), *pairs[1:]]
        # A call to an unknown tool is passed on: the client's answer lets the model correct itself.
        named = name in self._tools or _NAME.fullmatch(name if pairs else head)
        texts = dict(pairs)
        if not named or "" in texts or any(texts[key] != text for key, text in pairs):
            return None
        parameters = self._tools.get(name, Tool(name)).parameters
        return Call(
            name, {key: read_argument(parameters, key, text) for key, text in texts.items()}
        )

    def _json_call(self, head: str) -> Call | None:
        """A declared tool, called as other models do: NAME{...}, NAME({...}) or {"name": ..., "arguments": ...}"""
        head = head.strip()
        found = _NAME.match(head)
        name = found[0] if found else ""
        rest = head.removeprefix(name).strip()
        if rest.startswith("(") and rest.endswith(")"):
            rest = rest[1:-1].strip() or "{}"
        try:
            value = read_json_value(rest)
        except ValueError:
            return None
        match value:
            case dict() if name in self._tools:
                return Call(name, value)
            case {"name": str(inner), "arguments": dict(arguments)} if (
                not name and inner in self._tools
            ):
                return Call(inner, arguments)
        return None


def _last_stray_end_of_value(text: str) -> int:
    """Where the last </arg_value> is that closes nothing, or -1. Anything before it may be inside a value."""
    depth = 0
    last = -1
    for found in _NESTING.finditer(text):
        if found[0] != END_VALUE:
            depth += 1
        elif depth:
            depth -= 1
        else:
            last = found.start()
    return last
