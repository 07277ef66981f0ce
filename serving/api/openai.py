"""What OpenAI's completions and chat completions have in common: a reply that has choices."""

import contextlib
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Sequence
from typing import ClassVar

import pydantic_core
from fastapi import Request, Response

from serving import bodies, http, streams
from serving.api.body import GenerationRequest
from serving.errors import ErrorCode, RequestError
from serving.routing.job import Delta, Job, Usage
from serving.routing.service import Service
from serving.text.conversation import Json
from serving.validation import Body

# A reply or a chunk with more tokens is written on a thread, so that it stalls no other stream.
MAX_TOKENS_ON_LOOP = 256


def error_body(error: RequestError) -> Json:
    body = http.error_body(error)
    if error.code == ErrorCode.TOO_LONG:
        # Many releases of LiteLLM recognize an overflow only by the first words of this sentence.
        hint = "This model's maximum context length is exceeded; send a shorter prompt"
        body["error"]["message"] += f". {hint}"
    return body


def usage_json(usages: Collection[Usage]) -> Json:
    """A reply's `usage`: the sum over its jobs."""
    prompt_tokens = sum(usage.prompt_tokens for usage in usages)
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
        "completion_tokens_details": {
            "reasoning_tokens": sum(usage.reasoning_tokens for usage in usages),
            "accepted_prediction_tokens": sum(usage.accepted_drafts for usage in usages),
            "rejected_prediction_tokens": sum(usage.rejected_drafts for usage in usages),
        },
    }


class StreamOptions(Body):
    include_usage: bool = False


class ChoicesRequest(GenerationRequest):
    return_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()


class ChoiceWriter(ABC):
    """Writes one job's deltas as its choice. A subclass has the wording of one API."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # What a stream sends while it has nothing to say, or None if it stays silent.
    keep_alive_choice: ClassVar[Json | None] = None

    def __init__(self, body: ChoicesRequest, job: Job, index: int) -> None:
        self.job = job
        self._index = index
        self._return_token_ids = body.return_token_ids

    @abstractmethod
    def content(self, delta: Delta, is_first: bool) -> Json:
        """The choice's text and log-probabilities."""

    def choice(self, delta: Delta, is_first: bool = True) -> Json:
        """A reply that is not streamed has a single delta, which is also its first."""
        choice = {"index": self._index, **self.content(delta, is_first), "finish_reason": None}
        if delta.finish:
            choice["finish_reason"] = "tool_calls" if delta.calls else delta.finish.reason
            choice["matched_stop"] = delta.finish.matched
        if self._return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
            if is_first:
                choice["prompt_token_ids"] = self.job.prompt
        return choice


class ChoicesReply:
    """Runs the jobs of one request, and sends their choices, streamed or whole."""

    def __init__(
        self, service: Service, body: ChoicesRequest, writers: Sequence[ChoiceWriter]
    ) -> None:
        self._service = service
        self._body = body
        self._writers = writers
        self._jobs = [writer.job for writer in writers]
        self._api = type(writers[0])
        self._head: Json = {
            "id": f"{self._api.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": service.model.name,
        }

    async def send(self, request: Request) -> Response:
        if self._body.stream:
            return await streams.event_stream(request, self._chunks())
        deltas = await streams.while_connected(request, self._service.complete_all(self._jobs))
        if sum(_num_tokens(delta) for delta in deltas) > MAX_TOKENS_ON_LOOP:
            content = await bodies.off_loop(self._whole, deltas)
        else:
            content = self._whole(deltas)
        return Response(content, media_type="application/json")

    def _whole(self, deltas: Sequence[Delta]) -> bytes:
        choices = [
            writer.choice(delta) for writer, delta in zip(self._writers, deltas, strict=True)
        ]
        reply = {
            **self._head,
            "object": self._api.whole_object,
            "choices": choices,
            "usage": usage_json([delta.usage for delta in deltas]),
        }
        return pydantic_core.to_json(reply)

    async def _chunks(self) -> AsyncGenerator[streams.Event]:
        keep_alive_choice = self._api.keep_alive_choice
        usages: dict[int, Usage] = {}
        deltas = self._service.stream_all(self._jobs, keep_alive=keep_alive_choice is not None)
        async with contextlib.aclosing(deltas):
            async for index, delta in deltas:
                if delta is None:
                    yield self._chunk(keep_alive_choice)
                    continue
                writer = self._writers[index]
                is_first = index not in usages
                if _num_tokens(delta) > MAX_TOKENS_ON_LOOP:
                    yield await bodies.off_loop(self._large_chunk, writer, delta, is_first)
                else:
                    yield self._chunk(writer.choice(delta, is_first))
                usages[index] = delta.usage
        if self._body.stream_options.include_usage:
            yield self._chunk(None) | {"usage": usage_json(usages.values())}

    def _chunk(self, choice: Json | None) -> Json:
        chunk = {**self._head, "object": self._api.chunk_object}
        if self._body.stream_options.include_usage:
            chunk["usage"] = None
        chunk["choices"] = [choice] if choice else []
        return chunk

    def _large_chunk(self, writer: ChoiceWriter, delta: Delta, is_first: bool) -> str:
        """It is ASCII, because some clients end an event at any of Unicode's line breaks."""
        chunk = self._chunk(writer.choice(delta, is_first))
        return pydantic_core.to_json(chunk, ensure_ascii=True).decode()


def _num_tokens(delta: Delta) -> int:
    return len(delta.prompt_scores) + len(delta.tokens)
