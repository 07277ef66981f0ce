"""The tools of the Responses API, and the items in which their calls travel."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from serving.api.body import Items
from serving.api.content import read_fields
from serving.api.tools import (
    INTEGER,
    STRING,
    STRINGS,
    TypedFunction,
    arguments_json,
    custom_input,
    object_schema,
    read_arguments,
)
from serving.text.conversation import Call, Json, Tool

# Tools that OpenAI runs itself, and that are left out of the prompt. These are the prefixes of
# their types, some of which end in a date.
HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "clock",
    "programmatic_tool_calling",
)
MAX_NAMESPACE = 256  # Characters in its name, which every member's name repeats.

# Tools that OpenAI defines and that the client runs. A request names one only by its type, so its
# schema is supplied here.
CLIENT_TOOLS = {
    "shell": Tool(
        "shell",
        "Runs command lines in a shell, one after another, "
        "and gives the output and exit code of each.",
        object_schema(
            ["commands"], commands=STRINGS, max_output_length=INTEGER, timeout_ms=INTEGER
        ),
    ),
    "local_shell": Tool(
        "local_shell",
        "Runs a program and gives its output. "
        'command is the program and its arguments, as in ["bash", "-c", "ls"].',
        object_schema(
            ["command"],
            command=STRINGS,
            env={"type": "object", "additionalProperties": STRING},
            timeout_ms=INTEGER,
            working_directory=STRING,
        ),
    ),
    "apply_patch": Tool(
        "apply_patch",
        "Creates, changes or deletes one file. "
        "For create_file, diff is the file's lines, each after a +. "
        "For update_file it is hunks: a line @@, "
        "then lines that start with a space if they stay, - if they go and + if they are new. "
        "Give enough lines that stay to find the place, and no line numbers or file headers. "
        "delete_file takes no diff.",
        object_schema(
            ["type", "path"],
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path=STRING,
            diff=STRING,
        ),
    ),
    "tool_search": Tool(
        "tool_search",
        "Finds more tools. Those in its result can then be called.",
        object_schema(["query"], query=STRING),
    ),
}


class ResponsesTool(TypedFunction):
    model_config = ConfigDict(extra="allow")  # The reply repeats each tool as it came.

    type: str = "function"
    tools: "Items[ResponsesTool]" = []  # Of a namespace.
    execution: str = "server"  # Who runs the tool, if either side could.
    environment: Any = None

    @model_validator(mode="after")
    def _can_be_served(self) -> Self:
        if not (self.is_hosted or self.type in CLIENT_TOOLS):
            self.check_is_function("function", "custom", "namespace")
        if self.type == "namespace" and len(self.name) > MAX_NAMESPACE:
            raise ValueError(f"a namespace's name may have at most {MAX_NAMESPACE} characters")
        return self

    @property
    def is_hosted(self) -> bool:
        match self.type, self.environment:
            case "tool_search" | "video_read", _:
                return self.execution == "server"
            case "shell", {"type": str(place)}:
                return place.startswith("container")
        return self.type.startswith(HOSTED)

    def for_model(self, namespace: str = "") -> list[Tool]:
        if self.is_hosted:
            return []
        if self.type == "namespace":
            return self._members()
        if self.type in CLIENT_TOOLS:
            return [self._client_tool()]
        tool = self.custom_tool() if self.type == "custom" else self.tool()
        return [replace(tool, name=qualified(namespace, tool.name), namespace=namespace)]

    def echo(self) -> Json:
        return self.model_dump(mode="json", exclude_unset=True) | {"type": self.type}

    def _members(self) -> list[Tool]:
        """A namespace has no declaration, so its description goes with its first tool's."""
        members = tools_for_model(self.tools, self.name)
        if members and self.description:
            introduction = f"About the {self.name} tools: {self.description}"
            description = f"{introduction}\n\n{members[0].description}"
            members[0] = replace(members[0], description=description.rstrip())
        return members

    def _client_tool(self) -> Tool:
        default = CLIENT_TOOLS[self.type]
        description = self.description or default.description
        match self.environment:
            case {"skills": [_, *_] as skills}:
                listing = read_fields({"skills": skills})
                description += f"\n\nSkills, each with instructions at its path:\n{listing}"
        parameters = self.parameters or default.parameters
        return Tool(default.name, description, parameters, kind=self.type, strict=self.strict)


def tools_for_model(tools: Iterable[ResponsesTool], namespace: str = "") -> list[Tool]:
    declared: list[Tool] = []
    for tool in tools:
        declared += tool.for_model(namespace)
    return declared


def qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class _Action(BaseModel):
    """What the item of a call to one of OpenAI's tools can hold."""

    model_config = ConfigDict(extra="forbid", strict=True)


class _Shell(_Action):
    commands: list[str]
    max_output_length: int | None = None
    timeout_ms: int | None = None


class _LocalShell(_Action):
    command: list[str]
    env: dict[str, str] = {}
    timeout_ms: int | None = None
    user: str | None = None
    working_directory: str | None = None


class _WriteFile(_Action):
    type: Literal["create_file", "update_file"]
    path: str
    diff: str


class _DeleteFile(_Action):
    type: Literal["delete_file"]
    path: str
    diff: str = ""


def call_item(call: Call, tool: Tool) -> Json:
    """The call's output item, without its ids.

    If a tool's own kind of item cannot hold the arguments, they are sent in a `function_call`.
    """
    arguments = call.arguments
    match tool.kind, arguments:
        case "shell", {"commands": str(command)}:
            return call_item(replace(call, arguments=arguments | {"commands": [command]}), tool)
        case "shell", _ if _fits(_Shell, arguments):
            return {"type": "shell_call", "action": arguments}
        case "local_shell", _ if _fits(_LocalShell, arguments):
            action = {"type": "exec", **arguments, "env": arguments.get("env", {})}
            return {"type": "local_shell_call", "action": action}
        case "apply_patch", _ if _fits(_WriteFile, arguments) or _fits(_DeleteFile, arguments):
            return {"type": "apply_patch_call", "operation": arguments}
        case "tool_search", _:
            return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
    names = {"name": tool.name}
    if tool.namespace:
        names = {"name": tool.name.removeprefix(f"{tool.namespace}."), "namespace": tool.namespace}
    if tool.kind == "custom":
        return {"type": "custom_tool_call", **names, "input": custom_input(call)}
    return {"type": "function_call", **names, "arguments": arguments_json(call)}


def read_call_item(item: Json, call_id: str) -> Call | None:
    """The reverse of `call_item`. Returns None for an item that it would not have made."""
    name = qualified(str(item.get("namespace") or ""), str(item.get("name") or ""))
    match item.get("type"):
        case "function_call":
            return Call(name, read_arguments(item.get("arguments")), call_id)
        case "custom_tool_call":
            return Call(name, {"input": item.get("input") or ""}, call_id)
        case "tool_search_call":
            return Call("tool_search", read_arguments(item.get("arguments")), call_id)
        case "shell_call" | "local_shell_call" | "apply_patch_call" as kind:
            action = read_arguments(item.get("action") or item.get("operation"))
            # Drops the defaults that the item's form added to what the model wrote.
            arguments = {key: value for key, value in action.items() if value not in (None, {})}
            if kind == "local_shell_call":
                arguments.pop("type", None)
            return Call(kind.removesuffix("_call"), arguments, call_id)
    return None


def _fits(action: type[_Action], arguments: Json) -> bool:
    try:
        action.model_validate(arguments)
    except ValidationError:
        return False
    return True
