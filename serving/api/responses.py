"""OpenAI's POST /v1/responses and /v1/responses/input_tokens."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from serving import bodies
from serving.api.blocks import Block, BlockReply
from serving.api.caller import caller_of
from serving.api.responses_request import ResponsesRequest
from serving.api.responses_tools import call_item
from serving.errors import RequestError
from serving.routing.job import Job
from serving.routing.service import Service
from serving.text.conversation import Json, Tool

# For the calls that have deltas: the subject of their events, and the field that the deltas add up to.
STREAMED = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


async def create(service: Service, request: Request) -> Response:
    body = await bodies.parse(request, ResponsesRequest)
    job = await bodies.off_loop(body.job, service.model, caller_of(request))
    return await ResponsesReply(service, job, await bodies.off_loop(body.echo)).send(request)


async def count_tokens(service: Service, request: Request) -> Response:
    body = await bodies.parse(request, ResponsesRequest)
    prompt, _ = await bodies.off_loop(body.encode, service.model)
    return JSONResponse({"object": "response.input_tokens", "input_tokens": len(prompt)})


class ResponsesReply(BlockReply):
    def __init__(self, service: Service, job: Job, echo: Json) -> None:
        super().__init__(service, job)
        self._tools = {tool.name: tool for tool in job.tools}
        self._numbers = itertools.count()
        self._head = {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            **echo,
            "temperature": job.sampling.temperature,
            "top_p": job.sampling.top_p,
            "store": False,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["usage", "error", "incomplete_details"]),
        }

    def started(self) -> Iterator[Json]:
        yield self._event("created", response=self._head)
        yield self.waiting()

    def waiting(self) -> Json:
        return self._event("in_progress", response=self._head)

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if not block.call:
            item["content"] = []
        elif item["type"] in STREAMED:
            _, field = STREAMED[item["type"]]
            item[field] = ""
        yield self._event("output_item.added", output_index=block.index, item=item)
        if not block.call:
            yield self._about(block, "content_part.added", part=_part(block))

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        if not block.call:
            yield self._text_event(block, "delta", delta=text)
            return
        item = self._item(block)
        if item["type"] in STREAMED:
            subject, field = STREAMED[item["type"]]
            yield self._about(block, f"{subject}.delta", delta=item[field])

    def closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        if not block.call:
            yield self._text_event(block, "done", text=block.text)
            yield self._about(block, "content_part.done", part=_part(block))
        elif item["type"] in STREAMED:
            subject, field = STREAMED[item["type"]]
            yield self._about(block, f"{subject}.done", **{field: item[field]})
        yield self._event("output_item.done", output_index=block.index, item=item)

    def ended(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def failed(self, error: RequestError) -> Json:
        """Codex tries again after this code, and not after `server_is_overloaded`."""
        code = "server_error" if error.status >= 500 else error.code or "invalid_prompt"
        cause = {"code": code, "message": error.message}
        return self._event("failed", response=self._head | {"status": "failed", "error": cause})

    def whole(self) -> Json:
        assert self.latest
        usage = self.latest.usage
        return self._head | {
            "status": "incomplete" if self._cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut_off else None,
            "output": [*map(self._item, self.blocks)],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    @property
    def _cut_off(self) -> bool:
        return bool(self.latest and self.latest.finish and self.latest.finish.reason == "length")

    def _item(self, block: Block) -> Json:
        item: Json = {"id": _id(block), "status": "completed"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if not block.call:
            status = "incomplete" if self._cut_off else "completed"
            return item | {
                "type": "message",
                "role": "assistant",
                "content": [_part(block)],
                "status": status,
            }
        tool = self._tools.get(block.call.name, Tool(block.call.name))
        return item | {"call_id": f"call_{block.id}"} | call_item(block.call, tool)

    def _text_event(self, block: Block, stage: str, **fields: Any) -> Json:
        if block.kind == "text":
            return self._about(block, f"output_text.{stage}", logprobs=[], **fields)
        return self._about(block, f"reasoning_text.{stage}", **fields)

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        place = {} if block.call else {"content_index": 0}
        return self._event(kind, item_id=_id(block), output_index=block.index, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _id(block: Block) -> str:
    return {"reasoning": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.id


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
