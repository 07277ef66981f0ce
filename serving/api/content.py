"""The parts of a message, in any of the APIs, as text.

A part that the model cannot read, such as an image, becomes a note that says so. It is not refused,
because it stays in the client's history, and every later request would be refused too.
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
# At the top of a record, these fields are the API's own ids. Deeper inside it they are data.
_HANDLE = re.compile(r"id|.*_ids?")
_LONG_BASE64 = re.compile(r"[A-Za-z0-9+/]{64,}={0,2}")
_SCHEMAS = ("input_schema", "parameters")


def as_list(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def read_content(content: Any) -> list[Part]:
    if content is None:
        return []
    if isinstance(content, list) and any(isinstance(part, int | float | list) for part in content):
        return [read_part(content)]  # This list is data, not a list of parts.
    return [read_part(part) for part in as_list(content)]


def read_text(content: Any) -> str:
    return PartWriter().join(read_content(content))


def read_part(part: Any) -> Part:
    known = _read_known_part(part)
    if known is not None:
        return known
    match part:
        case {"type": str(kind)} if not kind.endswith("text"):
            if not read_fields(part):
                return omitted(kind)
            fields = _as_lines({name: value for name, value in part.items() if name != "type"})
            return Passage(f"[{kind[:64]}]\n{fields}")
        case {"type": str()}:
            raise ValueError('a part must look like {"type": "text", "text": "..."}')
    # It is plain data, such as a tool's result that the client did not serialize.
    return json.dumps(part, ensure_ascii=False)


def read_fields(record: Json) -> str:
    """All that can be read in a record, such as a hosted tool's result, as `name: value` lines."""
    return _as_lines(readable_fields(record))


def readable_fields(record: Json) -> Json:
    return {name: value for name, value in record.items() if _is_readable(name, value)}


def _is_readable(name: str, value: Any) -> bool:
    if value is None or name == "type":
        return False
    if name == "status" and value == "completed":
        return False
    return not (_OPAQUE.fullmatch(name) or _HANDLE.fullmatch(name))


def failed(result: list[Part]) -> list[Part]:
    return ["[error] ", *result]


def omitted(kind: str) -> str:
    name = kind[:64].removeprefix("input_").removesuffix("_url")
    return f"[{name} omitted: this model reads only text]"


def _read_known_part(part: Any) -> Part | None:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind), "text": str() | None as text} if kind.endswith("text"):
            return text or ""
        case {"type": "tool_reference", "tool_name": str(name)}:
            return Reference(name)
        case {"type": "tool_reference", "name": str(name)}:
            return Reference(name)
        case {"type": "document"}:
            document = _read_source(part.get("source")) or omitted("document")
            return _passage(part, ["title", "context"], document)
        case {"type": "search_result"}:
            return _passage(part, ["title", "source"], _read_blocks(part.get("content")))
        case {"type": "file", "file": dict(file)}:
            return _read_file(file)
        case {"type": "input_file"}:
            return _read_file(part)
        case {"file_type": "image" | "pdf" as kind}:
            # This is what Anthropic's hosted editor shows of a binary file.
            return omitted(kind)
        case {"type": str(kind)} if _MEDIA.fullmatch(kind):
            return omitted(kind)
    return None


def _read_file(file: Json) -> Passage:
    data = file.get("file_data")
    text = read_file_data(data) if isinstance(data, str) else None
    if text is None:
        text = omitted("file")
    return _passage(file, ["filename", "file_url"], text)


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
    """In a document or a search result, each block starts a new line."""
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
    elif isinstance(value, dict):
        _add_record_lines(lines, value)
    elif label.endswith("url") and str(value).startswith("data:"):
        lines.append(read_file_data(value) or omitted(label))
    elif label in ("data", "blob") and isinstance(value, str) and _LONG_BASE64.fullmatch(value):
        lines.append(read_base64(value, "") or omitted(label))
    else:
        lines.append(f"{label}: {value}")


def _add_record_lines(lines: list[str], record: Json) -> None:
    known = _read_known_part(record)
    if known is not None:
        lines.append(PartWriter().join([known]))
        return
    for name, value in record.items():
        if not _OPAQUE.fullmatch(name):
            _add_lines(lines, name[:64], value)


Content = Annotated[list[Part], PlainValidator(read_content)]
