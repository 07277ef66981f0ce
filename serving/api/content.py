"""The parts of a message, in any of the APIs, as text.

What the model cannot read becomes a note. It stays in the client's history, so a refusal would never end.
"""

import json
import re
from typing import Annotated, Any

from pydantic import PlainValidator

from serving.api.inline_files import read_base64, read_file_data
from serving.text.conversation import Json, Part, PartWriter, Passage, Reference

_MEDIA = re.compile(
    r"((input|output|computer)_)?(image|audio|video|screenshot)(_url|_file|_reference)?"
)
# Fields that mean nothing to the model: ciphertext, and markup for other software.
_OPAQUE = re.compile(
    r"encrypted_.*|signature|fingerprint|cache_control|citations|annotations|logprobs|caller"
)
_HANDLE = re.compile(
    r"id|.*_ids?"
)  # On a record these are the API's own. Deeper inside it they are data.
_LONG_BASE64 = re.compile(r"[A-Za-z0-9+/]{64,}={0,2}")
_SCHEMAS = ("input_schema", "parameters")


def as_list(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def read_content(content: Any) -> list[Part]:
    if content is None:
        return []
    if isinstance(content, list) and any(isinstance(part, int | float | list) for part in content):
        return [read_part(content)]  # Data, and not a list of parts.
    return [read_part(part) for part in as_list(content)]


def read_text(content: Any) -> str:
    return PartWriter().join(read_content(content))


def read_part(part: Any) -> Part:
    if (known := _read_known_part(part)) is not None:
        return known
    match part:
        case {"type": str(kind)} if not kind.endswith("text"):
            if not read_fields(part):
                return omitted(kind)
            fields = _as_lines({name: value for name, value in part.items() if name != "type"})
            return Passage(f"[{kind[:64]}]\n{fields}")
        case {"type": str()}:
            raise ValueError('a part must look like {"type": "text", "text": "..."}')
    return json.dumps(
        part, ensure_ascii=False
    )  # Such as a tool's result that the client did not serialize.


def read_fields(record: Json) -> str:
    """All that can be read in a record, such as a hosted tool's result, as `name: value` lines."""
    return _as_lines(readable_fields(record))


def readable_fields(record: Json) -> Json:
    return {
        name: value
        for name, value in record.items()
        if value is not None and name != "type" and (name, value) != ("status", "completed")
        if not (_OPAQUE.fullmatch(name) or _HANDLE.fullmatch(name))
    }


def failed(result: list[Part]) -> list[Part]:
    return ["[error] ", *result]


def omitted(kind: str) -> str:
    return f"[{kind[:64].removeprefix('input_').removesuffix('_url')} omitted: this model reads only text]"


def _read_known_part(part: Any) -> Part | None:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind), "text": str() | None as text} if kind.endswith("text"):
            return text or ""
        case {"type": "tool_reference", "tool_name": str(name)} | {
            "type": "tool_reference",
            "name": str(name),
        }:
            return Reference(name)
        case {"type": "document"}:
            return _passage(
                part, ["title", "context"], _read_source(part.get("source")) or omitted("document")
            )
        case {"type": "search_result"}:
            return _passage(part, ["title", "source"], _read_blocks(part.get("content")))
        case {"type": "file", "file": dict(file)} | ({"type": "input_file"} as file):
            data = file.get("file_data")
            text = read_file_data(data) if isinstance(data, str) else None
            return _passage(
                file, ["filename", "file_url"], omitted("file") if text is None else text
            )
        case {
            "file_type": "image" | "pdf" as kind
        }:  # What Anthropic's hosted editor shows of a binary file.
            return omitted(kind)
        case {"type": str(kind)} if _MEDIA.fullmatch(kind):
            return omitted(kind)
    return None


def _read_source(source: Any) -> str | None:
    match source:
        case {"type": "text", "data": str(text)}:
            return text
        case {"type": "content", "content": content}:
            return _read_blocks(content)
        case {"type": "base64", "data": str(data)}:
            return read_base64(data, str(source.get("media_type")))
    return None


def _read_blocks(content: Any) -> str:
    """In a document or a search result, each block is a piece of its own."""
    return "\n".join(read_text(block) for block in as_list(content))


def _passage(record: Json, headings: list[str], text: str) -> Passage:
    heading = read_fields({name: record.get(name) for name in headings})
    return Passage(f"{heading}\n{text}" if heading else text)


def _as_lines(fields: Json) -> str:
    lines: list[str] = []
    _add_lines(lines, "", fields)
    return "\n".join(lines)


def _add_lines(lines: list[str], label: str, value: Any) -> None:
    if value is None or value == "":
        return
    if label in _SCHEMAS:
        lines.append(f"{label}: {json.dumps(value, ensure_ascii=False)}")
    elif isinstance(value, list):
        for item in value:
            _add_lines(lines, label, item)
    elif isinstance(value, dict) and (known := _read_known_part(value)) is not None:
        lines.append(PartWriter().join([known]))
    elif isinstance(value, dict):
        for name, item in value.items():
            if not _OPAQUE.fullmatch(name):
                _add_lines(lines, name[:64], item)
    elif label.endswith("url") and str(value).startswith("data:"):
        lines.append(read_file_data(value) or omitted(label))
    elif label in ("data", "blob") and isinstance(value, str) and _LONG_BASE64.fullmatch(value):
        lines.append(read_base64(value, "") or omitted(label))
    else:
        lines.append(f"{label}: {value}")


Content = Annotated[list[Part], PlainValidator(read_content)]
