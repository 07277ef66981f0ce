"""What OpenAI's completions and chat completions have in common."""

import contextlib
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import ClassVar

import pydantic_core
from fastapi import Request, Response

from serving import http
from serving.api.body import Options
from serving.api.job import Delta, Job, Usage
from serving.api.service import Service
from serving.errors import ErrorCode, RequestError
from serving.generate import Body
from serving.text.conversation import Json

LARGE = 256  # Tokens. A reply or a chunk with more is written on a thread, beside the streams.


def error_body(error: RequestError) -> Json:
    body = http.error_body(error)
    if error.code == ErrorCode.TOO_LONG:
        # Many releases of LiteLLM know an overflow at an OpenAI server only by the first words of this sentence.
        body["error"]["message"] += (
            ". This model's maximum context length is exceeded; send a shorter prompt"
        )
    return body


class StreamOptions(Body):
    include_usage: bool = False


class ChoiceOptions(Options):
    return_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()


class Reply(ABC):
    """One request's reply, streamed or whole. A subclass says what a choice looks like."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    idle_choice: ClassVar[Json | None] = None  # What keeps a silent stream alive, if anything does.

    def __init__(self, service: Service, options: ChoiceOptions) -> None:
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._service = service
        self._options = options
        self._head = {"id": self.id, "created": int(time.time()), "model": service.model.name}

    @abstractmethod
    def content(self, index: int, delta: Delta, first: bool) -> Json:
        """A choice's text and log-probabilities. A whole reply is a single, first delta."""

    async def send(self, request: Request, jobs: Sequence[Job]) -> Response:
        if self._options.stream:
            return await http.event_stream(request, self._chunks(jobs))
        deltas = await http.while_connected(request, self._service.complete_all(jobs))
        is_large = sum(map(_tokens_in, deltas)) > LARGE
        body = (
            await http.off_loop(self._whole, jobs, deltas)
            if is_large
            else self._whole(jobs, deltas)
        )
        return Response(body, media_type="application/json")

    def _whole(self, jobs: Sequence[Job], deltas: Sequence[Delta]) -> bytes:
        choices = [
            self._choice(index, jobs[index], delta, first=True)
            for index, delta in enumerate(deltas)
        ]
        usage = _usage(delta.usage for delta in deltas)
        return pydantic_core.to_json(
            {**self._head, "object": self.whole_object, "choices": choices, "usage": usage}
        )

    def _large_chunk(self, head: Json, index: int, job: Job, delta: Delta, first: bool) -> str:
        """In ASCII, since some clients take any of Unicode's line breaks for the end of an event's line."""
        chunk = {**head, "choices": [self._choice(index, job, delta, first)]}
        return pydantic_core.to_json(chunk, ensure_ascii=True).decode()

    async def _chunks(self, jobs: Sequence[Job]) -> AsyncGenerator[http.Event]:
        include_usage = self._options.stream_options.include_usage
        head = {
            **self._head,
            "object": self.chunk_object,
            **({"usage": None} if include_usage else {}),
        }
        usages: dict[int, Usage] = {}
        async with contextlib.aclosing(
            self._service.stream_all(jobs, keep_alive=bool(self.idle_choice))
        ) as deltas:
            async for index, delta in deltas:
                if delta is None:
                    yield {**head, "choices": [self.idle_choice]}
                    continue
                first = index not in usages
                if _tokens_in(delta) > LARGE:
                    yield await http.off_loop(
                        self._large_chunk, head, index, jobs[index], delta, first
                    )
                else:
                    yield {**head, "choices": [self._choice(index, jobs[index], delta, first)]}
                usages[index] = delta.usage
        if include_usage:
            yield {**head, "choices": [], "usage": _usage(usages.values())}

    def _choice(self, index: int, job: Job, delta: Delta, first: bool) -> Json:
        choice = {"index": index, **self.content(index, delta, first), "finish_reason": None}
        if delta.finish:
            reason = "tool_calls" if delta.calls else delta.finish.reason
            choice |= {"finish_reason": reason, "matched_stop": delta.finish.matched}
        if self._options.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
            if first:
                choice["prompt_token_ids"] = job.prompt
        return choice


def _tokens_in(delta: Delta) -> int:
    return len(delta.prompt_scores) + len(delta.tokens)


def _usage(usages: Iterable[Usage]) -> Json:
    total = Usage(*map(sum, zip(*(vars(usage).values() for usage in usages), strict=True)))
    return {
        "prompt_tokens": total.prompt_tokens,
        "completion_tokens": total.completion_tokens,
        "total_tokens": total.prompt_tokens + total.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": total.reasoning_tokens,
            "accepted_prediction_tokens": total.accepted_drafts,
            "rejected_prediction_tokens": total.rejected_drafts,
        },
    }
