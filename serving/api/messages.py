"""Anthropic's POST /v1/messages and /v1/messages/count_tokens."""

import base64
import dataclasses
import hashlib
from collections.abc import Iterator

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from serving import bodies
from serving.api.blocks import Block, BlockReply
from serving.api.caller import caller_of
from serving.api.messages_request import MessagesRequest
from serving.errors import RequestError
from serving.routing.job import Delta
from serving.routing.service import Service
from serving.text.conversation import Json

ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


async def create(service: Service, request: Request) -> Response:
    body = await bodies.parse(request, MessagesRequest)
    job = await bodies.off_loop(body.job, service.model, caller_of(request))
    if body.tool_choice.disable_parallel_tool_use:
        job = dataclasses.replace(job, parallel_calls=False)
    return await MessagesReply(service, job).send(request)


async def count_tokens(service: Service, request: Request) -> Response:
    body = await bodies.parse(request, MessagesRequest)
    prompt, _ = await bodies.off_loop(body.encode, service.model)
    return JSONResponse({"input_tokens": len(prompt)})


def error_body(error: RequestError) -> Json:
    kind = ERRORS.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


class MessagesReply(BlockReply):
    def started(self) -> Iterator[Json]:
        yield {
            "type": "message_start",
            "message": self.whole() | {"stop_reason": None, "stop_sequence": None},
        }

    def waiting(self) -> Json:
        return {"type": "ping"}

    def opened(self, block: Block) -> Iterator[Json]:
        empty = _content(block)
        if block.call:
            empty["input"] = {}
        elif block.kind == "reasoning":
            empty["signature"] = ""
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        delta = {
            "reasoning": {"type": "thinking_delta", "thinking": text},
            "text": {"type": "text_delta", "text": text},
            "call": {"type": "input_json_delta", "partial_json": text},
        }[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _signature(block)}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failed(self, error: RequestError) -> Json:
        return error_body(error)

    def whole(self) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return head | {
            "content": [*map(_content, self.blocks)],
            **self._stop(),
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        if not (self.latest and self.latest.finish):
            return {}
        reason = self._stop_reason(self.latest)
        sequence = self.latest.finish.matched if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _stop_reason(self, last: Delta) -> str:
        assert last.finish
        if last.finish.reason == "length":
            reached_limit = last.usage.completion_tokens >= self.job.max_tokens
            return "max_tokens" if reached_limit else "model_context_window_exceeded"
        if last.calls:
            return "tool_use"
        return "stop_sequence" if isinstance(last.finish.matched, str) else "end_turn"

    def _usage(self) -> Json:
        """Here the cached tokens are not among the input tokens. Before the first delta, none is known to be cached."""
        cached, output = (
            (self.latest.usage.cached_tokens, self.latest.usage.completion_tokens)
            if self.latest
            else (0, 0)
        )
        return {
            "input_tokens": len(self.job.prompt) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output,
        }


def _content(block: Block) -> Json:
    if block.call:
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.call.name,
            "input": block.call.arguments,
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _signature(block)}
    return {"type": "text", "text": block.text}


def _signature(block: Block) -> str:
    """Nothing checks it, but LiteLLM drops a thinking block that has none from the history."""
    return base64.b64encode(hashlib.sha256(block.text.encode()).digest()).decode()
