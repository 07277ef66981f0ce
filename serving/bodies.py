"""Reads an HTTP request's body within limits, and keeps the work on it off the event loop."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from fastapi import Request
from pydantic import BaseModel

from serving.errors import RequestError
from serving.grammar.build_queue import StillBuilding, without_waiting
from serving.validation import validate_json

BODY_BYTES = 32 << 20
BODY_VALUES = 2_000_000
BODY_SECONDS = 120
SMALL_BODY_BYTES = 16 << 10  # A smaller body is validated on the event loop.
LARGE_BODY_BYTES = 2 << 20

# A large body takes seconds. Large bodies have threads of their own, so that they never keep the
# other requests waiting.
_THREADS = ThreadPoolExecutor(4, "requests")
_THREADS_FOR_LARGE_BODIES = ThreadPoolExecutor(2, "large-requests")
_current_threads = ContextVar("threads", default=_THREADS)


async def parse[T: BaseModel](request: Request, kind: type[T]) -> T:
    """Reads the body as JSON whatever its content type, because `curl -d` claims a form."""
    body = await _read(request)
    is_large = len(body) > LARGE_BODY_BYTES
    _current_threads.set(_THREADS_FOR_LARGE_BODIES if is_large else _THREADS)
    if len(body) < SMALL_BODY_BYTES:
        return _validate(body, kind)
    return await off_loop(_validate, body, kind)


async def off_loop[T](function: Callable[..., T], *arguments: Any) -> T:
    """Runs work that grows with the current request on a thread.

    It avoids the loop's default threads, which must stay free to resolve the workers' host names.
    """
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_current_threads.get(), function, *arguments)


async def off_loop_with_grammar[T](function: Callable[..., T], *arguments: Any) -> T:
    """The same, for work that may need a grammar. It holds no thread while that is being built.

    Instead it runs again afterwards, so it should ask for its grammar first.
    """
    call = functools.partial(function, *arguments)
    try:
        return await off_loop(without_waiting, call)
    except StillBuilding as pending:
        await asyncio.wrap_future(pending.build)
    return await off_loop(call)


async def _read(request: Request) -> bytearray:
    body = bytearray()
    announced_bytes = int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS), contextlib.aclosing(request.stream()) as chunks:
            while max(announced_bytes, len(body)) <= BODY_BYTES:
                chunk = await anext(chunks)
                if not chunk:
                    return body
                body += chunk
    except TimeoutError:
        raise RequestError(408, f"the body did not arrive within {BODY_SECONDS:g} s") from None
    raise RequestError(413, f"the body is larger than {BODY_BYTES >> 20} MiB")


def _validate[T: BaseModel](body: bytearray, kind: type[T]) -> T:
    # The parser holds the GIL for as long as there are values, so their number needs a bound.
    num_values = body.count(b",") + body.count(b"[") + body.count(b"{")
    if num_values > BODY_VALUES:
        message = f"the body has more than {BODY_VALUES:,} commas and opening brackets"
        raise RequestError(413, message)
    return validate_json(body, kind)
