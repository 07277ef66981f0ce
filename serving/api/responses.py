"""OpenAI's POST /v1/responses. Nothing is stored, so each request brings its whole conversation."""

import itertools
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import BeforeValidator, Field, field_validator, model_validator

from serving import http
from serving.api.blocks import Block, BlockReply
from serving.api.body import UNSUPPORTED, Content, Items, omitted
from serving.api.job import Job
from serving.api.service import Service
from serving.api.turn import Arguments, Turn, TypedFunction, merged
from serving.errors import RequestError, invalid
from serving.generate import Body
from serving.text.conversation import Call, Conversation, Json, Message, Tool

FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
LOGPROBS = "message.output_text.logprobs"
CALLS = "function_call", "custom_tool_call"
KNOWN_ITEMS = "message", "reasoning", "additional_tools", *CALLS, *(f"{call}_output" for call in CALLS)


class InputTool(TypedFunction):
    type: str = "function"
    tools: "Items[InputTool]" = []
    format: Json = {}

    def for_model(self, name: str) -> Tool:
        """A custom tool's grammar is shown to the model, since decoding cannot enforce it."""
        if self.type != "custom":
            return Tool(name, self.description, self.parameters)
        grammar = self.format.get("definition")
        return Tool(name, self.description + f"\n\nThe input's grammar:\n{grammar}" * bool(grammar), FREE_TEXT)

    def callables(self, namespace: str = "") -> Iterator[tuple[str, "InputTool"]]:
        """Each with its namespace. Hosted tools are left out."""
        if self.type in ("function", "custom"):
            yield namespace, self
        for member in self.tools:
            yield from member.callables(self.name)


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class Item(Body):
    """The fields of every type of input item."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = []
    summary: Content = []
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: Arguments = {}
    input: str = ""
    output: Content = []
    tools: Items[InputTool] = []

    @model_validator(mode="before")
    @classmethod
    def _leave_unknown_items_unread(cls, item: Any) -> Any:
        """Their fields may have these names and other types."""
        unknown = isinstance(item, dict) and item.get("type") not in (None, *KNOWN_ITEMS)
        return {"type": item["type"]} if unknown else item

    def message(self) -> Message:
        match self.type:
            case "message" if self.role:
                return Message(self.role, self.content)
            case "reasoning":
                return Message("assistant", reasoning="".join(map(str, self.content or self.summary)))
            case "function_call" | "custom_tool_call" if self.name:
                arguments = self.arguments if self.type == "function_call" else {"input": self.input}
                call = Call(_qualified(self.namespace, self.name), arguments, self.call_id)
                return Message("assistant", calls=[call])
            case "function_call_output" | "custom_tool_call_output":
                return Message("tool", self.output, answers=self.call_id)
            case "message" | "function_call" | "custom_tool_call":
                raise invalid(f"input: a {self.type} item needs a {'role' if self.type == 'message' else 'name'}")
            case "item_reference":
                raise invalid("input: item_reference is not supported, since nothing is stored")
        return Message("user", [omitted(self.type)])


class Reasoning(Body):
    effort: str | None = None
    context: str = "auto"


class Text(Body):
    unsupported = {"format": ({"type": "text"},)}


class ResponsesRequest(Turn):
    unsupported = UNSUPPORTED | {
        **dict.fromkeys(["previous_response_id", "conversation", "prompt"], ()),
        **dict.fromkeys(["background", "top_logprobs"], (False,)),
        "truncation": ("disabled",),
    }

    instructions: str = ""
    input: Annotated[
        Items[Item],
        BeforeValidator(lambda text: [{"role": "user", "content": text}] if isinstance(text, str) else text),
    ] = Field(min_length=1)
    tools: Items[InputTool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    max_tokens: int = Field(sys.maxsize, ge=0, validation_alias="max_output_tokens")
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: Items[str] = []

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        if LOGPROBS in include:
            raise ValueError(f"{LOGPROBS} is not supported")
        return include

    def callables(self) -> dict[str, tuple[str, InputTool]]:
        """By the name that the model sees."""
        tools = [*self.tools, *(tool for item in self.input for tool in item.tools)]
        found = (each for tool in tools for each in tool.callables())
        return {_qualified(namespace, tool.name): (namespace, tool) for namespace, tool in found}

    def conversation(self) -> Conversation:
        messages = [Message("system", [self.instructions])] if self.instructions else []
        messages += merged([item.message() for item in self.input if item.type != "additional_tools"])
        tools = [tool.for_model(name) for name, (_, tool) in self.callables().items() if self.tool_choice != "none"]
        forgets = self.reasoning.context == "current_turn" or None
        return Conversation(messages, tools, {"reasoning_effort": self.reasoning.effort, "clear_thinking": forgets})


async def create(service: Service, request: Request) -> Response:
    body = await http.parse(request, ResponsesRequest)
    return await _Reply(service, await body.job(service.model, request), body).send(request)


class _Reply(BlockReply):
    def __init__(self, service: Service, job: Job, body: ResponsesRequest) -> None:
        super().__init__(service, job)
        self._callables, self._numbers = body.callables(), itertools.count()
        self._head = {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "instructions": body.instructions or None,
            "tools": [tool.model_dump(mode="json", exclude_unset=True) for tool in body.tools],
            **body.model_dump(include={"tool_choice", "parallel_tool_calls"}),
            **job.sampling.model_dump(include={"temperature", "top_p"}),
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
        empty: Json = {self._field(block): ""} if block.call else {"content": []}
        item = self._item(block) | empty | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if not block.call:
            yield self._about(block, "content_part.added", part=_part(block))

    def grew(self, block: Block, text: str) -> Json:
        return self._text_event(block, "delta", delta=self._item(block)[self._field(block)] if block.call else text)

    def closed(self, block: Block) -> Iterator[Json]:
        item, field = self._item(block), self._field(block)
        yield self._text_event(block, "done", **{field: item[field] if block.call else block.text})
        if not block.call:
            yield self._about(block, "content_part.done", part=_part(block))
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
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    @property
    def _cut_off(self) -> bool:
        return bool(self.latest and self.latest.finish and self.latest.finish.reason == "length")

    def _field(self, block: Block) -> str:
        """Where the block's text goes. A custom tool takes free text, which the model knows as its one argument."""
        if not block.call:
            return "text"
        found = self._callables.get(block.call.name)
        return "input" if found and found[1].type == "custom" else "arguments"

    def _item(self, block: Block) -> Json:
        item: Json = {"id": _id(block), "status": "completed"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if not block.call:
            status = "incomplete" if self._cut_off else "completed"
            return item | {"type": "message", "role": "assistant", "content": [_part(block)], "status": status}
        namespace, tool = self._callables.get(block.call.name, ("", block.call))
        item |= {"call_id": f"call_{block.id}", "name": tool.name} | ({"namespace": namespace} if namespace else {})
        if self._field(block) == "input":
            # Other arguments go as they are, so that the client's complaint shows the model its mistake.
            given = block.call.arguments
            return item | {
                "type": "custom_tool_call",
                "input": given["input"] if given.keys() == {"input"} else block.text,
            }
        return item | {"type": "function_call", "arguments": block.text}

    def _text_event(self, block: Block, stage: str, **fields: Any) -> Json:
        if block.kind == "text":
            return self._about(block, f"output_text.{stage}", logprobs=[], **fields)
        subjects = {"text": "reasoning_text", "arguments": "function_call_arguments", "input": "custom_tool_call_input"}
        return self._about(block, f"{subjects[self._field(block)]}.{stage}", **fields)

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
