"""GLM's tool calls: <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>

Values are not escaped, and a tag inside one is the same token as a real one. So a value ends only at a closing tag
after which the call goes on or ends. Here each tag is one lone surrogate, which decoded text never has.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from serving.text.arguments import parameter_names, read_argument
from serving.text.conversation import Call, Tool

TAGS = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</think>")
MARKS = {tag: chr(0xD800 + number) for number, tag in enumerate(TAGS)}
OPEN, CLOSE, KEY, END_KEY, VALUE, END_VALUE, END_THINKING = MARKS.values()

_TEXT = f"[^{''.join(MARKS.values())}]*+"
_NAME = re.compile(r"[\w.:/-]+")
_START = re.compile(f"{OPEN}({_TEXT})(?=[{KEY}{END_KEY}{CLOSE}]|\\Z)")
# Either opening tag may be missing, since the other still shows where the key and the value are. A key
# that nothing opens must look like a name: other text is more likely part of the value before it.
_ARGUMENT = re.compile(rf"\s*+{KEY}({_TEXT}){END_KEY}(?:\s*+{VALUE})?|\s*+([\w.:/-]*+)\s*+{END_KEY}\s*+{VALUE}")
_END = re.compile(rf"\s*+{CLOSE}")
_NESTING = re.compile(rf"{KEY}{_TEXT}{END_KEY}\s*+{VALUE}|{END_VALUE}")
_NEXT = re.compile(rf"{KEY}{_TEXT}{END_KEY}|{END_KEY}\s*+{VALUE}|{END_VALUE}")
_SPELLINGS = {ord(mark): tag for tag, mark in MARKS.items()}


@dataclass(frozen=True)
class Span:
    start: int
    end: int
    call: Call | None  # None if it is malformed or unfinished.


def spell(text: str) -> str:
    return text.translate(_SPELLINGS)


def find_calls(text: str, tools: Mapping[str, Tool]) -> Iterator[Span]:
    position = 0
    while start := _START.search(text, position):
        if start.end() == len(text) and not _NAME.fullmatch(start[1].strip() or "_"):
            return  # Prose that mentions the tag.
        pairs, position = [], start.end()
        while argument := _ARGUMENT.match(text, position):
            if (end := _end_of_value(text, argument.end())) is None:
                # The rest may all be this value, and a call that is quoted in a value must never run.
                yield Span(start.start(), len(text), None)
                return
            pairs.append(((argument[1] or argument[2] or "").strip(), spell(text[argument.end() : end])))
            position = end + 1
        closed = _END.match(text, position)
        position = closed.end() if closed else position
        yield Span(start.start(), position, _call(start[1], pairs, tools) if closed else None)


def _end_of_value(text: str, start: int) -> int | None:
    depth = 0  # Of whole arguments quoted in the value.
    for found in _NESTING.finditer(text, start):
        if found[0] != END_VALUE:
            depth += 1
        elif depth:
            depth -= 1
        elif _ARGUMENT.match(text, found.end()):
            return found.start()
        elif _END.match(text, found.end()):
            following = _NEXT.search(text, found.end())
            if not (following and following[0] == END_VALUE):  # Which would close nothing, if the value ended here.
                return found.start()
    return None


def _call(head: str, pairs: list[tuple[str, str]], tools: Mapping[str, Tool]) -> Call | None:
    name = head.strip()
    if pairs and not pairs[0][0]:  # With no <arg_key>, the first key has run into the name.
        readings = [
            (tool.name, key)
            for tool in tools.values()
            if name.startswith(tool.name)
            and (key := name.removeprefix(tool.name).strip()) in parameter_names(tool.parameters)
        ]
        if len(readings) != 1:
            return None
        name, pairs = readings[0][0], [(readings[0][1], pairs[0][1]), *pairs[1:]]
    # A call to an unknown tool is passed on: the client's answer lets the model correct itself.
    named = name in tools or _NAME.fullmatch(name if pairs else head)
    if not named or len({key for key, _ in pairs if key}) < len(pairs):
        return None
    parameters = tools.get(name, Tool(name)).parameters
    return Call(name, {key: read_argument(parameters, key, value) for key, value in pairs})
