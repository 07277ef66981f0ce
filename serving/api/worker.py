"""One worker, as the gateway sees it: its connections and its health."""

import asyncio
import contextlib
import functools
import json
import logging
import ssl
from collections.abc import AsyncIterator, Callable

import httpx
import pydantic

from glm_jax.errors import SetupError
from serving import http
from serving.api.tasks import Tasks
from serving.errors import DRAINING, RequestError
from serving.guard import REQUEST_ID

log = logging.getLogger(__name__)


class ServerInfo(pydantic.BaseModel):
    disaggregation_mode: str
    context_length: int
    fingerprint: str
    tokenizer: str  # Its digest.


class Failure(RequestError):
    """A job's failure on a worker. After a `fault`, such as logits that are not finite, it has dropped the cause."""

    def __init__(
        self, worker: "Worker", message: str, fault: bool = False, code: str | None = None
    ) -> None:
        super().__init__(503, message, code)
        self.worker = worker
        self.fault = fault


class Silent(Failure):
    """A call that timed out."""


class Draining(Failure):
    """A worker that takes no new jobs, but finishes those that it has."""


class Worker:
    def __init__(
        self, role: str, url: str, key: str | None, patience: float, tokenizer: str
    ) -> None:
        self.role = role
        self.url = _parse_url(role, url)
        self.name = f"the {role} worker at {http.url(self.url.host, self.port)}"
        self._headers = {"content-type": "application/json", **http.bearer(key)}
        self._patience = patience
        self._tokenizer = tokenizer
        self._silence = 0.0
        self._was_usable = False
        self.info: ServerInfo | None = (
            None  # None while it must get no new requests; `problem` says why.
        )
        self.problem = f"{self.name} has not answered yet"
        # One for each request that depends on this worker, to call if it is lost.
        self.dependents: set[Callable[[RequestError], None]] = set()
        self.relied_on = (
            0  # By jobs that may yet come back to this prefill worker, to resume or to be audited.
        )

    @property
    def load(self) -> int:
        return len(self.dependents)

    def fail_jobs(self, error: RequestError) -> None:
        for fail in list(self.dependents):
            fail(error)

    @property
    def port(self) -> int:
        return self.url.port or (443 if self.url.scheme == "https" else 80)

    @contextlib.asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        limit: float | None = None,
        id: str = "",
    ) -> AsyncIterator[httpx.Response]:
        """The worker's 200 reply, still unread. Any failure, then or while reading, is a RequestError.

        Each call has a connection of its own. So none is ever stale, closing one is a clean abort, and there is no
        shared pool, whose cost for each request grows with the connections in it.
        """
        timeouts = {"timeout": httpx.Timeout(limit).as_dict()}
        headers = self._headers | ({REQUEST_ID: id} if id else {})
        request = httpx.Request(
            method, self.url.join(path), headers=headers, content=body, extensions=timeouts
        )
        try:
            async with httpx.AsyncHTTPTransport(verify=_tls(), trust_env=False) as transport:
                response = await transport.handle_async_request(request)
                if response.status_code != 200:
                    raise self._refusal(response.status_code, await response.aread())
                yield response
        except httpx.TimeoutException as error:
            raise Silent(self, f"{self.name} does not answer") from error
        except httpx.ConnectError as error:
            raise Failure(self, f"{self.name} is not reachable") from error
        except httpx.TransportError as error:
            raise self.broke_off() from error

    async def call(self, method: str, path: str) -> bytes:
        async with self.open(method, path, limit=self._patience) as response:
            return await response.aread()

    def broke_off(self) -> RequestError:
        return Failure(self, f"{self.name} broke off its reply")

    def _refusal(self, status: int, body: bytes) -> RequestError:
        try:
            error = json.loads(body)["error"]
            message = str(error["message"])
            code = error["code"]
        except (ValueError, LookupError, TypeError):
            message = f"status {status}"
            code = None
        if message == DRAINING:
            self._set_aside(f"{self.name} is draining")
            return Draining(self, self.problem)
        if status == 401:
            message = "the gateway's --worker_api_key is missing or wrong"
        if status == 400:
            return RequestError(400, message, code)
        return Failure(self, f"{self.name} refused: {message}", status == 500, code)

    async def watch(self, on_usable: Callable[[], None]) -> None:
        """Polls until cancelled. Polls overlap, so that one that hangs does not hide a recovery."""
        interval = min(0.5, self._patience / 10)
        async with Tasks() as polls:
            while True:
                polls.start(self._poll(on_usable))
                await asyncio.sleep(interval)
                # Counted in ticks, not read from the clock: a pause of this process is not the worker's silence.
                self._silence += interval
                if self._silence > self._patience:
                    if self.info:
                        self._set_aside(f"{self.name} has not answered for {self._patience:g} s")
                    self.fail_jobs(Failure(self, self.problem))

    async def _poll(self, on_usable: Callable[[], None]) -> None:
        try:
            draining = await self._check_health()
            # Read every time, since a worker can restart with other weights between two polls.
            path = "/server_info?relied_on=true" if self.relied_on else "/server_info"
            info = ServerInfo.model_validate_json(await self.call("GET", path))
        except Silent:
            return  # `watch` decides when slow has become lost.
        except RequestError as error:
            return self._set_aside(error.message)
        except pydantic.ValidationError:
            return self._set_aside(f"{self.name} is not a glm-jax worker")
        if info.disaggregation_mode != self.role:
            return self._set_aside(f"{self.name} is a {info.disaggregation_mode} worker")
        if info.tokenizer != self._tokenizer:
            return self._set_aside(
                f"{self.name} has another tokenizer than the gateway's --model_path"
            )
        self._silence = 0.0
        if not draining:
            if self._was_usable and not self.info:
                log.info("%s is in use again", self.name)
            self.info = info
            self._was_usable = True
            on_usable()

    async def _check_health(self) -> bool:
        """Whether it is draining, which is no failure."""
        try:
            await self.call("GET", "/health")
        except Draining:
            return True
        return False

    def _set_aside(self, problem: str) -> None:
        starting = not self._was_usable and problem.endswith("not reachable")
        if (self.info or problem != self.problem) and not starting:
            log.warning("%s", problem)
        self.info = None
        self.problem = problem


@functools.cache
def _tls() -> ssl.SSLContext:
    """Shared, because loading the certificates takes far longer than a request."""
    return httpx.create_ssl_context(trust_env=False)


def _parse_url(role: str, text: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(text)
        schemes = (
            ("http",) if role == "prefill" else ("http", "https")
        )  # Decode calls prefill too, with no TLS.
        if url.scheme in schemes and url.host and url.path == "/" and (url.port or 0) < 65536:
            return url
    raise SetupError(f"--{role} {text} is not a URL of the form http://HOST:PORT")
