"""The input items of the Responses API, read into messages."""

from dataclasses import dataclass, field
from typing import Any, Literal

from serving.api.body import Items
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
from serving.api.formats import OptionalFormat, ResponseFormat
from serving.api.responses_tools import (
    CLIENT_TOOLS,
    ResponsesTool,
    qualified,
    read_call_item,
    tools_for_model,
)
from serving.api.tools import read_arguments, tools_withdrawn
from serving.api.turn import Reasoning
from serving.text.conversation import Call, Json, Message, Part, Reference, Withdrawal
from serving.validation import Body

# Where the item of a hosted tool's call has its result.
RESULT_FIELDS = ("results", "result", "outputs", "output", "error", "status")
REFERABLE_TYPES = ("function", "custom", "namespace", *CLIENT_TOOLS)
ALL_WITHDRAWN = "All earlier tools are withdrawn. Call only those that are declared from here on."


@dataclass(frozen=True)
class InputItem:
    messages: list[Message] = field(default_factory=list)
    effort: str | None = None  # The reasoning effort from this item on.
    text_format: ResponseFormat | None = None  # The answers' format from this item on.
    asks_for_compaction: bool = False


class TextOptions(Body):
    format: OptionalFormat = None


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
            return list(self.definition.for_model())
        if self.reference and self.reference.type in REFERABLE_TYPES:
            return [Reference(self.reference.for_model)]
        return []


class _ToolUpdate(Body):
    add: Items[_ToolEntry] = []
    remove: Items[_ToolName] = []
    replace: Items[_ToolEntry] | None = None

    def parts(self) -> list[Part]:
        """Describes the change where it happens, so that the prompt before it stays cached."""
        parts: list[Part] = []
        if self.replace is not None:
            parts.append(Withdrawal(ALL_WITHDRAWN))
        if self.remove:
            parts.append(tools_withdrawn([name.for_model for name in self.remove]))
        added = [*(self.replace or []), *self.add]
        for entry in added:
            parts += entry.parts()
        return parts


class _ConfigurationUpdate(Body):
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    tools: _ToolUpdate = _ToolUpdate()


def read_item(item: Any) -> InputItem:
    if not isinstance(item, dict):
        raise ValueError("Input should be an object")
    kind = item.get("type") or _implied_type(item)
    match kind:
        case "message":
            message = _MessageItem.model_validate(item)
            return InputItem([Message(message.role, message.content)])
        case "reasoning":
            return InputItem([Message("assistant", reasoning=_read_reasoning(item))])
        case "additional_tools":
            return InputItem(_system_message(_read_tools(item)))
        case "configuration_update":
            update = _ConfigurationUpdate.model_validate(item)
            messages = _system_message(update.tools.parts())
            return InputItem(messages, update.reasoning.effort, update.text.format)
        case "compaction_trigger":
            return InputItem(asks_for_compaction=True)
        case "item_reference":
            raise ValueError(
                "item_reference is not supported, since nothing is stored; send the item itself"
            )
        case str() if kind.endswith("_call") or kind == "program":
            return InputItem(_read_call(kind, item))
        case str() if kind.endswith("_output"):
            return InputItem([Message("tool", _read_output(kind, item), answers=_call_id(item))])
    # An item of any other type is shown to the model as it is, in a message from the user.
    part = read_part({"type": kind} | readable_fields(item))
    return InputItem([Message("user", [part])])


def _implied_type(item: Json) -> str:
    """Only a message and a reference may leave out their type."""
    has_only_an_id = "id" in item and not readable_fields(item)
    return "item_reference" if has_only_an_id else "message"


def _read_reasoning(item: Json) -> str:
    """The reasoning itself if the item has it, and otherwise its summary."""
    paragraphs = [read_text(paragraph) for paragraph in as_list(item.get("summary"))]
    return read_text(item.get("content")) or "\n\n".join(paragraphs)


def _read_call(kind: str, item: Json) -> list[Message]:
    call_id = _call_id(item)
    if call := read_call_item(item, call_id):
        return [Message("assistant", calls=[call])]

    # The call is to a tool that this server does not offer, and the item may hold its result too.
    arguments = readable_fields(item)
    results = {name: arguments.pop(name) for name in RESULT_FIELDS if name in arguments}
    server = str(arguments.pop("server_label", ""))
    tool_name = str(arguments.pop("name", kind.removesuffix("_call")))
    written_arguments = read_arguments(arguments.pop("arguments", None))
    call = Call(qualified(server, tool_name), arguments | written_arguments, call_id)
    messages = [Message("assistant", calls=[call])]
    if kind == "image_generation_call" and results.get("result"):
        results["result"] = omitted("image")
    # Only an item with a `call_id` can have its result in another item.
    has_result = "call_id" not in item or bool(results.keys() - {"status"})
    if has_result:
        messages.append(Message("tool", [read_fields(results)], answers=call_id))
    return messages


def _read_output(kind: str, item: Json) -> list[Part]:
    if kind == "tool_search_output":
        return _read_tools(item) or ["No tools were found."]
    if kind in ("function_call_output", "custom_tool_call_output", "local_shell_call_output"):
        return read_content(item.get("output"))
    return [read_fields(item) or "completed"]


def _read_tools(item: Json) -> list[Part]:
    return list(tools_for_model(_ToolsItem.model_validate(item).tools))


def _system_message(parts: list[Part]) -> list[Message]:
    return [Message("system", parts)] if parts else []


def _call_id(item: Json) -> str:
    return str(item.get("call_id") or item.get("id") or "")
