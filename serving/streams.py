"""HTTP replies that take a while. A client that hangs up cancels the work behind its reply."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from serving.errors import RequestError
from serving.guard import ErrorFormat, note_failure
from serving.http import error_body

type Event = dict[str, Any] | str  # A string is an event that is already JSON.


@dataclass(frozen=True)
class StreamFormat[Item]:
    media_type: str
    encode: Callable[[Item], bytes]
    failure_item: Callable[[RequestError], Item]
    trailer: bytes = b""  # Follows the last item, even a failure.


async def while_connected[T](request: Request, work: Awaitable[T]) -> T:
    """Awaits `work`, and cancels it if the client hangs up first. The body must have been read."""
    task = asyncio.ensure_future(work)
    hang_up = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise ClientDisconnect
    finally:
        hang_up.cancel()
        task.cancel()
        await asyncio.wait([task])


async def stream[Item](
    request: Request, items: AsyncGenerator[Item], format: StreamFormat[Item]
) -> Response:
    """A failure before the first item is an HTTP status. A later one is the stream's last item."""
    try:
        first = await while_connected(request, anext(items))
    except BaseException:
        await items.aclose()
        raise
    return _Stream(request, first, items, format)


async def event_stream(request: Request, events: AsyncGenerator[Event]) -> Response:
    """Server-sent events as in OpenAI's completions: they have no names, and end with [DONE]."""
    format = StreamFormat[Event]("text/event-stream", _event, error_body, b"data: [DONE]\n\n")
    return await stream(request, events, format)


async def named_event_stream(
    request: Request, events: AsyncGenerator[dict[str, Any]], failure_event: ErrorFormat
) -> Response:
    """Server-sent events that are each named after their "type" field."""
    format = StreamFormat("text/event-stream", _named_event, failure_event)
    return await stream(request, events, format)


def _event(event: Event) -> bytes:
    text = event if isinstance(event, str) else json.dumps(event)
    return f"data: {text}\n\n".encode()


def _named_event(event: dict[str, Any]) -> bytes:
    return f"event: {event['type']}\n".encode() + _event(event)


class _Stream[Item](StreamingResponse):
    def __init__(
        self, request: Request, first: Item, rest: AsyncGenerator[Item], format: StreamFormat[Item]
    ) -> None:
        self._state = request.state
        self._first = first
        self._rest = rest
        self._format = format
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__(self._chunks(), media_type=format.media_type, headers=headers)

    async def _chunks(self) -> AsyncIterator[bytes]:
        encode = self._format.encode
        yield encode(self._first)
        try:
            async for item in self._rest:
                yield encode(item)
        except Exception as error:
            # Even a bug is announced: a client takes a stream that just ends for a whole reply.
            failure = note_failure(self._state, error)
            yield encode(self._format.failure_item(failure))
        if self._format.trailer:
            yield self._format.trailer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette's own version may notice a hang-up only at its next write, and it leaves the
        # generator to the garbage collector.
        async with contextlib.aclosing(self._rest):
            # The status has been sent, so a hang-up needs no further handling.
            with contextlib.suppress(ClientDisconnect):
                await while_connected(Request(scope, receive), self.stream_response(send))
