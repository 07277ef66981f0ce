"""The input items of the Responses API, read into messages."""

from dataclasses import dataclass, field
from typing import Any, Literal

from serving.api.body import ASK_FOR_A_FORMAT, Items
from serving.api.content import (
    Content,
    as_list,
    omitted,
    read_content,
    read_fields,
    read_part,
    read_text,
    readable_fields,
)
from serving.api.responses_tools import (
    CLIENT_TOOLS,
    ResponsesTool,
    qualified,
    read_call_item,
    tools_for_model,
)
from serving.api.tools import read_arguments, tools_withdrawn
from serving.api.turn import Reasoning
from serving.text.conversation import Call, Json, Message, Part, Passage, Reference
from serving.validation import Body

# Where the item of a hosted tool's call has its result.
RESULT_FIELDS = ("results", "result", "outputs", "output", "error", "status")


@dataclass(frozen=True)
class Item:
    messages: list[Message] = field(default_factory=list)
    effort: str | None = None  # From here on.
    asks_for_compaction: bool = False


class Text(Body):
    unsupported = {"format": ({"type": "text"},)}
    alternatives = {"format": ASK_FOR_A_FORMAT}


class _MessageItem(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = []


class _ToolsItem(Body):
    tools: Items[ResponsesTool] = []


class _ToolName(Body):
    type: str = "function"
    namespace: str = ""
    name: str = ""

    @property
    def for_model(self) -> str:
        return qualified(self.namespace, self.name or self.type)


class _ToolEntry(Body):
    definition: ResponsesTool | None = None
    reference: _ToolName | None = None

    def parts(self) -> list[Part]:
        if self.definition:
            return [*self.definition.for_model()]
        if self.reference and self.reference.type in (
            "function",
            "custom",
            "namespace",
            *CLIENT_TOOLS,
        ):
            return [Reference(self.reference.for_model)]
        return []


class _ToolUpdate(Body):
    add: Items[_ToolEntry] = []
    remove: Items[_ToolName] = []
    replace: Items[_ToolEntry] | None = None

    def parts(self) -> list[Part]:
        """The change is told in place, so that the prompt before it stays cached."""
        parts: list[Part] = []
        if self.replace is not None:
            parts.append(
                Passage(
                    "All earlier tools are withdrawn. Call only those that are declared from here on."
                )
            )
        if self.remove:
            parts.append(tools_withdrawn([name.for_model for name in self.remove]))
        return parts + [
            part for entry in [*(self.replace or []), *self.add] for part in entry.parts()
        ]


class _ConfigurationUpdate(Body):
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    tools: _ToolUpdate = _ToolUpdate()


def read_item(item: Any) -> Item:
    if not isinstance(item, dict):
        raise ValueError("Input should be an object")
    # A reference is the one item besides a message that may leave out its type.
    kind = item.get("type") or (
        "item_reference" if readable_fields(item) == {} and "id" in item else "message"
    )
    match kind:
        case "message":
            message = _MessageItem.model_validate(item)
            return Item([Message(message.role, message.content)])
        case "reasoning":
            summary = "\n\n".join(
                read_text(paragraph) for paragraph in as_list(item.get("summary"))
            )
            return Item([Message("assistant", reasoning=read_text(item.get("content")) or summary)])
        case "additional_tools":
            return Item(_system_message(_read_tools(item)))
        case "configuration_update":
            update = _ConfigurationUpdate.model_validate(item)
            return Item(_system_message(update.tools.parts()), update.reasoning.effort)
        case "compaction_trigger":
            return Item(asks_for_compaction=True)
        case "item_reference":
            raise ValueError(
                "item_reference is not supported, since nothing is stored; send the item itself"
            )
        case str() if kind.endswith("_call") or kind == "program":
            return Item(_read_call(kind, item))
        case str() if kind.endswith("_output"):
            return Item([Message("tool", _read_output(kind, item), answers=_call_id(item))])
    return Item([Message("user", [read_part({"type": kind} | readable_fields(item))])])


def _read_call(kind: str, item: Json) -> list[Message]:
    id = _call_id(item)
    if call := read_call_item(item, id):
        return [Message("assistant", calls=[call])]

    # A tool that this server does not offer. If its item has no `call_id`, no other item has its result.
    arguments = readable_fields(item)
    results = {name: arguments.pop(name) for name in RESULT_FIELDS if name in arguments}
    tool = qualified(
        str(arguments.pop("server_label", "")),
        str(arguments.pop("name", kind.removesuffix("_call"))),
    )
    written = read_arguments(arguments.pop("arguments", None))
    messages = [Message("assistant", calls=[Call(tool, arguments | written, id)])]
    if kind == "image_generation_call" and results.get("result"):
        results["result"] = omitted("image")
    if "call_id" not in item or results.keys() - {"status"}:
        messages.append(Message("tool", [read_fields(results)], answers=id))
    return messages


def _read_output(kind: str, item: Json) -> list[Part]:
    if kind == "tool_search_output":
        return _read_tools(item) or ["No tools were found."]
    if kind in ("function_call_output", "custom_tool_call_output", "local_shell_call_output"):
        return read_content(item.get("output"))
    return [read_fields(item) or "completed"]


def _read_tools(item: Json) -> list[Part]:
    return [*tools_for_model(_ToolsItem.model_validate(item).tools)]


def _system_message(parts: list[Part]) -> list[Message]:
    return [Message("system", parts)] if parts else []


def _call_id(item: Json) -> str:
    return str(item.get("call_id") or item.get("id") or "")
