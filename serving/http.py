"""What the gateway's and the workers' HTTP servers share: keys, errors, hang-ups and stopping."""

import asyncio
import contextlib
import hmac
import ipaddress
import json
import logging
import signal
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterator, Sequence
from typing import Any

import pydantic
import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from glm_jax.errors import SetupError
from serving.errors import RequestError, invalid
from serving.metrics import Metrics

log = logging.getLogger(__name__)


def listen(host: str, port: int, keys: Sequence[str], key_flag: str) -> socket.socket:
    """Binds at once, so that a taken port fails before the weights load. Connections are refused until `serve`."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not keys and not ipaddress.ip_address(address[0]).is_loopback:
            raise SetupError(f"--host {host} is reachable from other machines, so it needs {key_flag}")
        with contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(socket.socket(family, kind, protocol))
            # Two sockets with SO_REUSEADDR may share a port until one listens, so set it only to get past TIME_WAIT.
            try:
                sock.bind(address)
            except OSError:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sock.bind(address)
            on_failure.pop_all()
    except OSError as error:
        raise SetupError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    except UnicodeError as error:
        raise SetupError(f"cannot listen on {host}:{port}: not a host name") from error
    return sock


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host and not host.startswith("[") else f"http://{host}:{port}"


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = "context_length_exceeded" if error.message.startswith("prompt is too long") else None
    return {"error": {"message": error.message, "type": kind, "param": None, "code": code}}


def make_app(keys: Sequence[str], metrics: Metrics) -> FastAPI:
    """An app with /metrics whose every route but /health needs one of `keys`, if there are any.

    `request.state.key` is the key that passed, or "" where none is needed.
    """

    async def authorize(request: Request) -> None:
        given = request.headers.get("authorization", "").partition(" ")[2], request.headers.get("x-api-key", "")
        passed = [key for key in keys for text in given if hmac.compare_digest(key.encode(), text.encode())]
        if keys and not passed and request.scope["route"].path != "/health":
            raise RequestError(401, "missing or wrong API key")
        request.state.key = passed[0] if passed else ""

    app = FastAPI(dependencies=[Depends(authorize)], openapi_url=None)

    @app.exception_handler(RequestError)
    async def refuse(_: Request, error: RequestError) -> Response:
        return JSONResponse(error_body(error), error.status, {"retry-after": "1"} if error.status == 503 else None)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return await refuse(request, RequestError(error.status_code, error.detail))

    @app.exception_handler(ClientDisconnect)
    async def nobody_listens(_: Request, __: ClientDisconnect) -> Response:
        return Response(status_code=499)

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return app


async def parse[Body: pydantic.BaseModel](request: Request, kind: type[Body]) -> Body:
    """The JSON body, whatever content type it claims: `curl -d` claims a form."""
    try:
        return kind.model_validate_json(await request.body())
    except pydantic.ValidationError as error:
        raise invalid(describe(error)) from error


def describe(error: pydantic.ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, e['loc'])) or 'body'}: {e['msg']}" for e in error.errors()[:3])


async def while_connected[T](request: Request, work: Awaitable[T]) -> T:
    """Awaits `work`, and cancels it if the client hangs up first. The body must have been read."""
    task, hang_up = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise ClientDisconnect
    finally:
        hang_up.cancel()
        task.cancel()
        await asyncio.wait([task])


async def event_stream(request: Request, events: AsyncGenerator[dict[str, Any]]) -> Response:
    """Server-sent events. A failure before the first is an HTTP status; a later one is an error event."""
    return _EventStream(await while_connected(request, anext(events)), events)


class _EventStream(StreamingResponse):
    def __init__(self, first: dict[str, Any], rest: AsyncGenerator[dict[str, Any]]) -> None:
        self._first, self._rest = first, rest
        super().__init__(self._lines(), media_type="text/event-stream", headers={"cache-control": "no-cache"})

    async def _lines(self) -> AsyncIterator[str]:
        yield f"data: {json.dumps(self._first)}\n\n"
        try:
            async for event in self._rest:
                yield f"data: {json.dumps(event)}\n\n"
        except RequestError as error:
            yield f"data: {json.dumps(error_body(error))}\n\n"
        except Exception:  # Clients keep what a stream said if it just ends, so even a bug must be announced.
            log.exception("a stream failed")
            yield f"data: {json.dumps(error_body(RequestError(500, 'internal error')))}\n\n"
        yield "data: [DONE]\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette may notice a hang-up only at its next write, and leaves the generator to the garbage collector.
        async with contextlib.aclosing(self._rest):
            with contextlib.suppress(ClientDisconnect):  # Too late for a status, so there is nothing to handle.
                await while_connected(Request(scope, receive), self.stream_response(send))


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # One process may run three servers, so signals belong to `run`.


async def serve(app: FastAPI, sock: socket.socket) -> None:
    """Serves until cancelled. Requests still in progress then lose their connection, which aborts them."""
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Connections inherit it, for the next start.
        sock.listen()
    except OSError as error:
        raise SetupError(f"cannot listen on port {sock.getsockname()[1]}: {error.strerror}") from error
    # Uvicorn's own logging set-up would close the process's handlers.
    config = uvicorn.Config(
        app, log_config=None, log_level="warning", lifespan="off", timeout_keep_alive=75, timeout_graceful_shutdown=2
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([sock]))
    try:
        await asyncio.shield(task)
    finally:
        server.should_exit = True
        while not task.done():  # The server still accepts connections until it next looks at `should_exit`.
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([task], timeout=0.02)


async def until_one_ends(*parts: Awaitable[Any]) -> None:
    """Runs the parts until one ends or fails, then stops the others and waits for them."""
    tasks = [asyncio.ensure_future(part) for part in parts]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()


def run(*parts: Awaitable[None]) -> None:
    """`until_one_ends`, or until SIGINT or SIGTERM arrives."""
    stop = asyncio.Event()
    with asyncio.Runner() as runner, contextlib.ExitStack() as handlers:
        loop = runner.get_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            previous = signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
            handlers.callback(signal.signal, number, previous or signal.SIG_DFL)
        runner.run(until_one_ends(*parts, stop.wait()))
