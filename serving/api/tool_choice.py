"""Which tools a turn may call, and whether it must: one form for every API's `tool_choice`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from serving.api.responses_tools import CLIENT_TOOLS, qualified
from serving.errors import invalid
from serving.grammar.build import ToolRules
from serving.text.conversation import Tool

type Mode = Literal["auto", "required", "none"]

NAMED_TYPES = ("function", "custom", "namespace")


@dataclass(frozen=True)
class ToolName:
    """Names a tool, or every tool of a namespace."""

    name: str
    is_namespace: bool = False


@dataclass(frozen=True)
class ToolChoice:
    mode: Mode = "auto"
    names: Sequence[ToolName] | None = None  # None allows every tool.
    is_single: bool = False

    def rules(self, tools: Sequence[Tool]) -> ToolRules:
        """Where tools share a name, the last one counts."""
        by_name = {tool.name: tool for tool in tools}
        if self.mode == "none":
            by_name = {}
        elif self.names is not None:
            by_name = _select(by_name, self.names)
        is_required = self.mode == "required"
        if is_required and not by_name:
            message = "tool_choice forces a call, but allows no tool that the client runs"
            raise invalid(message, "tool_choice")
        return ToolRules(tuple(by_name.values()), is_required, self.is_single)


def _select(tools: dict[str, Tool], names: Sequence[ToolName]) -> dict[str, Tool]:
    named: dict[ToolName, list[Tool]] = {}
    for tool in tools.values():
        if tool.namespace:
            # OpenAI's named choice has no field for the namespace.
            bare_name = tool.name.removeprefix(f"{tool.namespace}.")
            named.setdefault(ToolName(bare_name), []).append(tool)
            named.setdefault(ToolName(tool.namespace, is_namespace=True), []).append(tool)
    named |= {ToolName(name): [tool] for name, tool in tools.items()}

    selected: dict[str, Tool] = {}
    for name in dict.fromkeys(names):
        if name not in named:
            message = f"tool_choice names {name.name:.64}, which is not a tool that the client runs"
            raise invalid(message, "tool_choice")
        selected |= {tool.name: tool for tool in named[name]}
    return selected


def read_openai_choice(choice: Any) -> ToolChoice:
    """Chat Completions nests an object's fields under its type's name, and Responses does not."""
    if not choice:
        return ToolChoice()
    match _flattened(choice):
        case "auto" | "required" | "none" as mode:
            return ToolChoice(mode)
        case {"type": "auto" | "required" | "none" as mode}:
            return ToolChoice(mode)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return ToolChoice(mode, _read_names(tools))
        case {"type": "allowed_tools"}:
            raise ValueError(
                'allowed_tools needs a list of tools, and the mode "auto" or "required"'
            )
        case {"type": str()}:
            return ToolChoice("required", _read_names([choice]), is_single=True)
    raise ValueError('must be "auto", "required", "none", a tool, or allowed_tools')


def _check_openai_choice(choice: Any) -> Any:
    read_openai_choice(choice)
    return choice or "auto"


# It stays as it came, because a reply of the Responses API repeats it.
OpenAIToolChoice = Annotated[Any, AfterValidator(_check_openai_choice)]


def _flattened(value: Any) -> Any:
    match value:
        case {"type": str(kind)} if isinstance(value.get(kind), dict):
            return value[kind] | {"type": kind}
    return value


def _read_names(tools: list[Any]) -> list[ToolName]:
    """Hosted tools are left out, as they are from the prompt."""
    names = []
    for tool in map(_flattened, tools):
        match tool:
            case {"type": "namespace", "name": str(name)}:
                names.append(ToolName(name, is_namespace=True))
            case {"type": "function" | "custom", "name": str(name)}:
                names.append(ToolName(qualified(str(tool.get("namespace") or ""), name)))
            case {"type": str(kind)} if kind in CLIENT_TOOLS:
                names.append(ToolName(kind))
            case {"type": str(kind)} if kind not in NAMED_TYPES:
                pass
            case _:
                raise ValueError("a tool needs its type and its name")
    return names
