"""A worker that is reached over HTTP, as a `PrefillApi` and a `DecodeApi`."""

import contextlib
import functools
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from urllib.parse import urlencode

import httpx
import pydantic

from glm_jax.errors import SetupError
from serving import http
from serving.errors import RequestError
from serving.guard import REQUEST_ID
from serving.protocol import wire
from serving.protocol.limits import MAX_PORT
from serving.protocol.messages import (
    PROTOCOL_VERSION,
    EngineOutput,
    EngineRequest,
    PrefillResult,
    Role,
    WorkerInfo,
)
from serving.protocol.scores import ScoreBlock
from serving.routing.job import current_job_id
from serving.routing.link_errors import LinkError, TimedOut, Unreachable, broke_off

_WORKER_INFO = pydantic.TypeAdapter(WorkerInfo)


class RemoteWorker:
    """Raises the worker's own errors as it raised them, and a `LinkError` if no reply comes.

    Each call has a connection of its own. So no connection is ever stale, and closing one is a
    clean abort. It also avoids httpx's pool, whose cost for each request grows with its size.
    """

    def __init__(self, role: Role, url: str, key: str | None, timeout: float) -> None:
        """`timeout` is in seconds. It applies to every call but `await_prefill` and `generate`."""
        self._url = _parse_url(role, url)
        self._headers = {"content-type": "application/json", **http.bearer(key)}
        self._timeout = timeout
        default_port = 443 if self._url.scheme == "https" else 80
        self.address = http.url(self._url.host, self._url.port or default_port)
        self.name = f"the {role} worker at {self.address}"

    async def info(self, relied_on: bool = False) -> WorkerInfo:
        path = "/server_info?relied_on=true" if relied_on else "/server_info"
        reply = await self._call("GET", path)
        try:
            info = _WORKER_INFO.validate_json(reply)
        except pydantic.ValidationError as error:
            raise self._wrong_protocol() from error
        if info.protocol_version != PROTOCOL_VERSION:
            raise self._wrong_protocol()
        return info

    async def check_health(self) -> None:
        await self._call("GET", "/health")

    async def flush_cache(self, namespace: str | None = None) -> None:
        path = "/flush_cache"
        if namespace is not None:
            path += "?" + urlencode({"namespace": namespace})
        await self._call("POST", path)

    async def await_prefill(self, room: int) -> PrefillResult:
        body = wire.PrefillCall(room=room).model_dump_json()
        async with self._open("POST", wire.PREFILL_PATH, body) as response:
            result = self._decode(await response.aread())
        if not isinstance(result, PrefillResult):
            raise self._wrong_protocol()
        return result

    async def generate(self, request: EngineRequest) -> AsyncGenerator[list[EngineOutput]]:
        body = wire.GenerateCall.model_construct(request).model_dump_json()
        score_blocks: list[ScoreBlock] = []
        async with (
            self._open("POST", wire.GENERATE_PATH, body) as response,
            contextlib.aclosing(_lines(response)) as lines,
        ):
            async for line in lines:
                match self._decode(line):
                    case wire.OutputBatch(outputs) if outputs:
                        if score_blocks:
                            outputs[0] = replace(outputs[0], prompt=tuple(score_blocks))
                            score_blocks = []
                        yield outputs
                    case ScoreBlock() as block:
                        score_blocks.append(block)
                    case wire.ErrorLine() as failure:
                        raise failure.error()
                    case _:
                        raise self._wrong_protocol()

    async def stop_request(self, room: int) -> None:
        await self._call("DELETE", f"{wire.GENERATE_PATH}?room={room}")

    async def _call(self, method: str, path: str) -> bytes:
        async with self._open(method, path, timeout_seconds=self._timeout) as response:
            return await response.aread()

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, path: str, body: str | None = None, timeout_seconds: float | None = None
    ) -> AsyncIterator[httpx.Response]:
        """Gives the worker's 200 reply, still unread. It also translates failures of reading it."""
        headers = dict(self._headers)
        if job_id := current_job_id.get():
            headers[REQUEST_ID] = job_id
        extensions = {"timeout": httpx.Timeout(timeout_seconds).as_dict()}
        request = httpx.Request(
            method, self._url.join(path), headers=headers, content=body, extensions=extensions
        )
        try:
            async with httpx.AsyncHTTPTransport(verify=_tls(), trust_env=False) as transport:
                response = await transport.handle_async_request(request)
                if response.status_code != 200:
                    raise _read_error(response.status_code, await response.aread())
                yield response
        except httpx.TimeoutException as error:
            raise TimedOut(f"{self.name} does not answer") from error
        except httpx.ConnectError as error:
            raise Unreachable(f"{self.name} is not reachable") from error
        except httpx.TransportError as error:
            raise broke_off(self.name) from error

    def _decode(self, line: bytes) -> wire.ReplyLine:
        try:
            return wire.REPLY_LINES.decode(line)
        except ValueError as error:
            raise self._wrong_protocol() from error

    def _wrong_protocol(self) -> LinkError:
        return LinkError(f"{self.name} is not a glm-jax worker of the gateway's version")


async def _lines(response: httpx.Response) -> AsyncGenerator[bytes]:
    """Splits at newlines only. httpx's own splitting also breaks at Unicode's line separators."""
    unfinished = b""
    async for chunk in response.aiter_bytes():
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in lines:
            yield line


def _read_error(status: int, body: bytes) -> RequestError:
    """The reverse of `http.error_body`. The body may also be a proxy's, in any format."""
    if status == 401:
        return RequestError(status, "the gateway's --worker_api_key is missing or wrong")
    try:
        error = json.loads(body)["error"]
        return RequestError(status, str(error["message"]), error["code"])
    except (ValueError, LookupError, TypeError):
        return RequestError(status, f"status {status}")


@functools.cache
def _tls() -> ssl.SSLContext:
    """All calls share it, because loading the certificates takes far longer than a call."""
    return httpx.create_ssl_context(trust_env=False)


def _parse_url(role: Role, text: str) -> httpx.URL:
    # Decode workers call the prefill workers too, and they do so without TLS.
    schemes = ("http",) if role == "prefill" else ("http", "https")
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(text)
        has_valid_port = url.port is None or url.port <= MAX_PORT
        if url.scheme in schemes and url.host and has_valid_port and url.path == "/":
            return url
    raise SetupError(f"--{role} {text} is not a URL of the form http://HOST:PORT")
