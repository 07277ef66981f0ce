"""What the gateway's and the workers' HTTP servers share: bodies, streams, hang-ups and stopping."""

import asyncio
import contextlib
import ipaddress
import json
import signal
import socket
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import pydantic
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import ErrorDetails
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from glm_jax.errors import SetupError
from serving import connections
from serving.errors import RequestError, invalid
from serving.guard import Guard, Shape, note_failure
from serving.intake import Intake
from serving.metrics import Metrics
from serving.text.json_text import quote_deep_arguments, replace_half_pairs

BODY_BYTES = 32 << 20
BODY_VALUES = 2_000_000
BODY_SECONDS = 120
LARGE_BODY_BYTES = 2 << 20
UNSENT_BYTES = (
    64 << 10
)  # That the kernel takes of a reply. Its default of megabytes would hide a slow reader's progress.

# Large bodies take seconds each. They queue apart, so that no number of them keeps the others waiting.
_THREADS = ThreadPoolExecutor(4, "requests")
_THREADS_FOR_LARGE_BODIES = ThreadPoolExecutor(2, "large-requests")
_threads = ContextVar("threads", default=_THREADS)  # Those of the request in hand.

type Event = dict[str, Any] | str  # An event that is not named may already be JSON.


def listen(host: str, port: int, keys: Sequence[str], key_flag: str) -> socket.socket:
    """Binds at once, so that a taken port fails before the weights load. Connections are refused until `serve`."""
    try:
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        )
        if not keys and not ipaddress.ip_address(address[0]).is_loopback:
            raise SetupError(
                f"--host {host} is reachable from other machines, so it needs {key_flag}"
            )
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
    return (
        f"http://[{host}]:{port}"
        if ":" in host and not host.startswith("[")
        else f"http://{host}:{port}"
    )


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def make_app(
    keys: Sequence[str],
    metrics: Metrics,
    intake: Intake | None = None,
    shapes: Mapping[str, Shape] | None = None,
    admin_key: str | None = None,
) -> FastAPI:
    """An app with /metrics, behind a `Guard`. Errors have OpenAI's shape, except under the paths in `shapes`."""
    app = FastAPI(openapi_url=None)
    app.state.intake = intake or Intake()
    shapes = {**(shapes or {}), "": error_body}
    app.add_middleware(
        Guard, keys=keys, admin_key=admin_key, intake=app.state.intake, shapes=shapes
    )

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        raise RequestError(error.status_code, error.detail)

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return app


async def parse[Body: pydantic.BaseModel](request: Request, kind: type[Body]) -> Body:
    """The JSON body, whatever content type it claims: `curl -d` claims a form."""
    body = await _read(request)
    _threads.set(_THREADS_FOR_LARGE_BODIES if len(body) > LARGE_BODY_BYTES else _THREADS)
    return _validate(body, kind) if len(body) < 16384 else await off_loop(_validate, body, kind)


async def _read(request: Request) -> bytearray:
    body = bytearray()
    announced = int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS), contextlib.aclosing(request.stream()) as chunks:
            while max(announced, len(body)) <= BODY_BYTES:
                if not (chunk := await anext(chunks)):
                    return body
                body += chunk
    except TimeoutError:
        raise RequestError(408, f"the body did not arrive within {BODY_SECONDS:g} s") from None
    raise RequestError(413, f"the body is larger than {BODY_BYTES >> 20} MiB")


def _validate[Body: pydantic.BaseModel](body: bytearray, kind: type[Body]) -> Body:
    # The parser bounds nesting by itself, but holds the GIL for as long as there are values.
    if sum(map(body.count, b",[{")) > BODY_VALUES:
        raise RequestError(
            413, f"the body has more than {BODY_VALUES:,} commas and opening brackets"
        )
    try:
        return _validate_json(replace_half_pairs(body), kind)
    except pydantic.ValidationError as error:
        raise invalid(describe(error), _field(_problems(error)[0]) or None) from error


def _validate_json[Body: pydantic.BaseModel](body: bytes, kind: type[Body]) -> Body:
    try:
        return kind.model_validate_json(body)
    except pydantic.ValidationError as error:
        problem = _problems(error)[0]
        if problem["type"] != "json_invalid" or "recursion limit" not in problem["msg"]:
            raise
    return kind.model_validate_json(quote_deep_arguments(body))


async def off_loop[T](function: Callable[..., T], *arguments: Any) -> T:
    """For work that grows with a request. Not on the loop's own threads, which resolve the workers' names."""
    return await asyncio.get_running_loop().run_in_executor(_threads.get(), function, *arguments)


def describe(error: pydantic.ValidationError) -> str:
    return "; ".join(map(_sentence, _problems(error)))


def _problems(error: pydantic.ValidationError) -> list[ErrorDetails]:
    return error.errors(include_url=False, include_input=False)[:3]


def _field(problem: ErrorDetails) -> str:
    path = (
        [*problem["loc"], problem["ctx"]["field"]]
        if problem["type"] == "unsupported"
        else problem["loc"]
    )
    return ".".join(map(str, path))


def _sentence(problem: ErrorDetails) -> str:
    field = _field(problem) or "the body"
    message = problem["msg"]
    match problem["type"]:
        case "unsupported":
            return f"{field} {message}"
        case "missing":
            return f"{field} is required"
        case "literal_error":
            return f"this {field} is not supported; send {problem['ctx']['expected']}"
        case "value_error":
            return f"{field}: {problem['ctx']['error']}"
        case "greater_than" | "greater_than_equal" | "less_than" | "less_than_equal":
            return message.replace("Input should", f"{field} must")
    return f"{field}: {message.replace(' after validation', '')}"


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


async def event_stream(
    request: Request, events: AsyncGenerator[Event], failed: Shape = error_body, named: bool = False
) -> Response:
    """Server-sent events. A failure before the first is an HTTP status; a later one is the event that `failed` makes.

    Either each event is `named` after its type, or [DONE] follows the last.
    """
    return _EventStream(
        await while_connected(request, anext(events)), events, request, failed, named
    )


class _EventStream(StreamingResponse):
    def __init__(
        self,
        first: Event,
        rest: AsyncGenerator[Event],
        request: Request,
        failed: Shape,
        named: bool,
    ) -> None:
        self._first = first
        self._rest = rest
        self._state = request.state
        self._failed = failed
        self._named = named
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__(self._lines(), media_type="text/event-stream", headers=headers)

    def _line(self, event: Event) -> str:
        if isinstance(event, str):
            return f"data: {event}\n\n"
        return (
            f"event: {event['type']}\n" if self._named else ""
        ) + f"data: {json.dumps(event)}\n\n"

    async def _lines(self) -> AsyncIterator[str]:
        yield self._line(self._first)
        try:
            async for event in self._rest:
                yield self._line(event)
        except (
            Exception
        ) as error:  # Clients keep what a stream said if it just ends, so even a bug is announced.
            yield self._line(self._failed(note_failure(self._state, error)))
        if not self._named:
            yield "data: [DONE]\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette may notice a hang-up only at its next write, and leaves the generator to the garbage collector.
        async with contextlib.aclosing(self._rest):
            with contextlib.suppress(
                ClientDisconnect
            ):  # Too late for a status, so there is nothing to handle.
                await while_connected(Request(scope, receive), self.stream_response(send))


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # One process may run three servers, so signals belong to `run`.


async def serve(app: FastAPI, sock: socket.socket) -> None:
    """Serves until cancelled. Requests still in progress then lose their connection, which aborts them."""
    try:
        sock.setsockopt(
            socket.SOL_SOCKET, socket.SO_REUSEADDR, 1
        )  # Connections inherit it, for the next start.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        sock.listen()
    except OSError as error:
        raise SetupError(
            f"cannot listen on port {sock.getsockname()[1]}: {error.strerror}"
        ) from error
    # Uvicorn's own logging set-up would close the process's handlers.
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        lifespan="off",
        timeout_keep_alive=connections.IDLE_SECONDS,
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    app.state.intake.connections = server.server_state.connections
    task = asyncio.create_task(server.serve([sock]))
    watchdog = asyncio.create_task(connections.close_stalled(server.server_state.connections))
    try:
        await asyncio.shield(task)
    finally:
        watchdog.cancel()
        server.should_exit = True
        while (
            not task.done()
        ):  # The server still accepts connections until it next looks at `should_exit`.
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


def run(*parts: Awaitable[None], drain: Callable[[], Awaitable[None]] | None = None) -> None:
    """`until_one_ends`, or until a signal arrives. SIGTERM first awaits `drain`, which another signal cuts short."""
    signals = asyncio.Queue[int]()

    async def stop() -> None:
        if await signals.get() == signal.SIGTERM and drain:
            await until_one_ends(drain(), signals.get())

    with asyncio.Runner() as runner, contextlib.ExitStack() as handlers:
        loop = runner.get_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            previous = signal.signal(
                number, lambda number, _: loop.call_soon_threadsafe(signals.put_nowait, number)
            )
            handlers.callback(signal.signal, number, previous or signal.SIG_DFL)
        runner.run(until_one_ends(*parts, stop()))
