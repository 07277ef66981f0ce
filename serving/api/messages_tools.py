"""The tools of Anthropic's API.

A request names a tool that Anthropic defines only by its type, so its schema is supplied here.
"""

from typing import Self

from pydantic import model_validator

from serving.api.tools import INTEGER, STRING, TypedFunction, object_schema
from serving.text.conversation import Json, Tool

# Tools that Anthropic runs itself, and that are left out of the prompt. These are the prefixes of
# their types, which end in a date.
HOSTED = ("web_search", "web_fetch", "code_execution", "advisor", "tool_search", "mcp_toolset")

_LINES = {
    "type": "array",
    "items": INTEGER,
    "description": "The first and last line, from 1. -1 is the file's end.",
}
_EDITING = (
    "view shows the file or folder at path, or only the lines in view_range. "
    "create writes file_text to path. "
    "str_replace swaps old_str, which must occur exactly once, for new_str. "
    "insert puts {text} after line insert_line, where 0 is the top."
)


def _commands(*names: str) -> Json:
    return {"type": "string", "enum": ["view", "create", "str_replace", "insert", *names]}


_FILE_FIELDS: dict[str, Json] = {
    "path": STRING,
    "view_range": _LINES,
    "file_text": STRING,
    "old_str": STRING,
    "new_str": STRING,
    "insert_line": INTEGER,
}
_BASH = Tool(
    "bash",
    "Runs a command in a bash session, which keeps its state between calls. "
    "With restart, begins a new session.",
    object_schema([], command=STRING, restart={"type": "boolean"}),
)
_EDITOR = Tool(
    "str_replace_based_edit_tool",
    "Reads and changes text files. " + _EDITING.format(text="insert_text"),
    object_schema(["command", "path"], command=_commands(), **_FILE_FIELDS, insert_text=STRING),
)
_EDITOR_WITH_UNDO = Tool(
    "str_replace_editor",
    "Reads and changes text files. "
    + _EDITING.format(text="new_str")
    + " undo_edit takes back a file's last change.",
    object_schema(["command", "path"], command=_commands("undo_edit"), **_FILE_FIELDS),
)
_EDITOR_WITHOUT_UNDO = Tool(
    "str_replace_based_edit_tool",
    "Reads and changes text files. " + _EDITING.format(text="new_str"),
    object_schema(["command", "path"], command=_commands(), **_FILE_FIELDS),
)
_MEMORY = Tool(
    "memory",
    "Keeps notes from one conversation to the next, as files under /memories. "
    "Look there before you start a task. "
    + _EDITING.format(text="insert_text")
    + " delete removes path. rename moves old_path to new_path.",
    object_schema(
        ["command"],
        command=_commands("delete", "rename"),
        **_FILE_FIELDS,
        insert_text=STRING,
        old_path=STRING,
        new_path=STRING,
    ),
)
_WAIT = Tool(
    "wait",
    "Pauses until a call that is still running has its result, "
    "or until timeout_seconds have passed.",
    object_schema([], timeout_seconds=INTEGER),
)
# Tools that the client runs, by the prefix of their type. The first that matches counts.
CLIENT_TOOLS = {
    "bash_": _BASH,
    "text_editor_20241022": _EDITOR_WITH_UNDO,
    "text_editor_20250124": _EDITOR_WITH_UNDO,
    "text_editor_20250429": _EDITOR_WITHOUT_UNDO,
    "text_editor_": _EDITOR,
    "memory_": _MEMORY,
    "wait_": _WAIT,
}


class AnthropicTool(TypedFunction):
    type: str = "custom"
    max_wait_seconds: int | None = None

    @model_validator(mode="after")
    def _can_be_served(self) -> Self:
        if not (self.is_hosted or self._predefined()):
            self.check_is_function("custom", "function")
        return self

    @property
    def is_hosted(self) -> bool:
        return self.type.startswith(HOSTED)

    def tool(self) -> Tool:
        predefined = self._predefined()
        if predefined is None:
            return super().tool()
        description = predefined.description
        if self.max_wait_seconds:
            description += f" A wait lasts at most {self.max_wait_seconds} seconds."
        return Tool(
            self.name or predefined.name,
            self.describe(description),
            predefined.parameters,
            self.defer_loading,
            strict=self.strict,
        )

    def _predefined(self) -> Tool | None:
        for prefix, tool in CLIENT_TOOLS.items():
            if self.type.startswith(prefix):
                return tool
        return None
