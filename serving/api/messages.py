"""Anthropic's POST /v1/messages and /v1/messages/count_tokens."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field, PlainValidator

from serving import http
from serving.api.blocks import Block, BlockReply
from serving.api.body import UNSUPPORTED, Content, Items, Stops, read_content, read_part
from serving.api.service import Service
from serving.api.turn import Turn, TypedFunction, merged
from serving.errors import RequestError
from serving.generate import Body
from serving.text.conversation import Call, Conversation, Json, Message, Part

# Claude Code starts its system prompt with this line. It may differ in every request, and then nothing is cached.
BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


def _read_block(block: Any) -> Message | Part:
    """Content, or a message for what is more than that."""
    match block:
        case {"type": "thinking", "thinking": str(text)}:
            return Message("assistant", reasoning=text)
        case {"type": "redacted_thinking"}:
            return ""
        case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
            return Message("assistant", calls=[Call(name, arguments, id)])
        case {"type": "tool_result", "tool_use_id": str(id)}:
            return Message("tool", read_content(block.get("content") or ""), answers=id)
        case {"type": "thinking" | "tool_use" | "tool_result" as kind}:
            raise ValueError(f"a {kind} block lacks a field, or has one of the wrong type")
    return read_part(block)


class InputMessage(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        Items[Annotated[Message | Part, PlainValidator(_read_block)]],
        BeforeValidator(lambda content: content if isinstance(content, list) else [content]),
    ] = []

    def messages(self) -> Iterator[Message]:
        for is_message, run in itertools.groupby(self.content or [""], lambda block: isinstance(block, Message)):
            blocks: list[Any] = list(run)
            yield from blocks if is_message else [Message(self.role, blocks)]


class ToolChoice(Body):
    type: Literal["auto", "none"] = "auto"
    disable_parallel_tool_use: bool = False


class OutputConfig(Body):
    unsupported = {"format": ()}

    effort: str | None = None


class MessagesRequest(Turn):
    unsupported = UNSUPPORTED | dict.fromkeys(["output_format", "mcp_servers", "container"], ())

    system: Content = []
    messages: Items[InputMessage] = Field(min_length=1)
    tools: Items[TypedFunction] = []
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    stop: Stops = Field([], validation_alias="stop_sequences")

    def conversation(self) -> Conversation:
        system = [BILLING.sub("", part) if isinstance(part, str) else part for part in self.system]
        messages = [Message("system", system)] if any(system) else []
        messages += merged([message for given in self.messages for message in given.messages()])
        tools = [tool.tool() for tool in self.tools if tool.type == "custom" and self.tool_choice.type != "none"]
        if any(tool.type.startswith("tool_search") for tool in self.tools):  # Hosted, so nothing would find them.
            tools = [dataclasses.replace(tool, deferred=False) for tool in tools]
        # In this API a last message of the assistant's is the beginning of the reply.
        options = {
            "reasoning_effort": self.output_config.effort,
            "add_generation_prompt": messages[-1].role != "assistant",
        }
        return Conversation(messages, tools, options)


async def create(service: Service, request: Request) -> Response:
    body = await http.parse(request, MessagesRequest)
    job = await body.job(service.model, request)
    if body.tool_choice.disable_parallel_tool_use:
        job = dataclasses.replace(job, parallel_calls=False)
    return await _Reply(service, job).send(request)


async def count_tokens(service: Service, request: Request) -> Response:
    body = await http.parse(request, MessagesRequest)
    prompt, _ = await http.off_loop(body.encode, service.model)
    return JSONResponse({"input_tokens": len(prompt)})


def error_body(error: RequestError) -> Json:
    kind = ERRORS.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


class _Reply(BlockReply):
    def started(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole() | {"stop_reason": None, "stop_sequence": None}}

    def waiting(self) -> Json:
        return {"type": "ping"}

    def opened(self, block: Block) -> Iterator[Json]:
        empty: Json = _content(block) | ({"input": {}} if block.call else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def grew(self, block: Block, text: str) -> Json:
        delta = {
            "reasoning": {"type": "thinking_delta", "thinking": text},
            "text": {"type": "text_delta", "text": text},
            "call": {"type": "input_json_delta", "partial_json": text},
        }[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failed(self, error: RequestError) -> Json:
        return error_body(error)

    def whole(self) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": [*map(_content, self.blocks)], **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        if not (self.latest and (finish := self.latest.finish)):
            return {}
        sequence = finish.matched if isinstance(finish.matched, str) and not self.latest.calls else None
        stopped = "tool_use" if self.latest.calls else "stop_sequence" if sequence else "end_turn"
        return {"stop_reason": stopped if finish.reason == "stop" else "max_tokens", "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Here the cached tokens are not among the input tokens. Before the first delta, none is known to be cached."""
        cached, output = (
            (self.latest.usage.cached_tokens, self.latest.usage.completion_tokens) if self.latest else (0, 0)
        )
        return {
            "input_tokens": len(self.job.prompt) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output,
        }


def _content(block: Block) -> Json:
    if block.call:
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.call.name, "input": block.call.arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
