"""The gateway's routes, and its life from start to stop."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from glm_jax.errors import SetupError
from serving import http
from serving.api import chat, completions, messages, openai, responses, tokens
from serving.api.body import refusing_overlong
from serving.errors import unavailable
from serving.intake import Intake
from serving.metrics import Metrics
from serving.protocol.messages import Role
from serving.routing.job import cache_namespace
from serving.routing.local import LocalWorkers
from serving.routing.meter import Meter
from serving.routing.model import ServedModel, read_model
from serving.routing.pool import AnyWorker, WorkerPool
from serving.routing.remote import RemoteWorker
from serving.routing.retries import MAX_RETRIES, RetryBudget
from serving.routing.service import Service
from serving.routing.worker import WorkerHandle
from serving.tasks import Tasks, until_one_ends
from serving.text.conversation import Json

type Adapter = Callable[[Service, Request], Awaitable[Response]]

ADAPTERS: dict[str, Adapter] = {
    "/v1/completions": completions.complete,
    "/v1/chat/completions": chat.chat,
    "/v1/responses": responses.create,
    "/v1/responses/input_tokens": responses.count_tokens,
    "/v1/messages": messages.create,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}
# By the start of the path. The first that matches counts.
ERROR_FORMATS = {"/v1/messages": messages.error_body, "/v1/": openai.error_body}


@dataclass(frozen=True)
class GatewayConfig:
    model_path: str
    prefill: tuple[str, ...]  # The workers' URLs.
    decode: tuple[str, ...]
    api_keys: tuple[str, ...] = ()
    admin_key: str | None = None
    worker_key: str | None = None
    worker_timeout: float = 10.0  # Seconds of failed health polls after which a worker's jobs fail.
    max_retries: int = MAX_RETRIES  # Of one job.
    max_concurrent_requests: int = 2048
    drain_timeout: float = 300


class Gateway:
    def __init__(
        self,
        config: GatewayConfig,
        metrics: Metrics,
        local: LocalWorkers | None = None,
        model: ServedModel | None = None,
    ) -> None:
        """With `local`, it calls those workers, and ignores the URLs in `config`.

        `model` is for a caller that has read `config.model_path` already.
        """
        if local is None and not (config.prefill and config.decode):
            raise SetupError("the gateway needs at least one --prefill URL and one --decode URL")
        if config.admin_key in config.api_keys:
            raise SetupError(
                "--admin_api_key is also an --api_key, which would make that caller the admin"
            )
        self._config = config
        self._intake = Intake(config.max_concurrent_requests)
        model = model or read_model(config.model_path)
        pool = local.pool(model.tokenizer) if local else _remote_pool(config, model.tokenizer)
        self._remote_workers: list[RemoteWorker] = [] if local else [w.api for w in pool.workers]
        meter = Meter(metrics, pool, self._intake)
        self._service = Service(model, pool, meter, RetryBudget(config.max_retries))
        self._app = http.make_app(
            config.api_keys, metrics, self._intake, ERROR_FORMATS, config.admin_key
        )
        _add_routes(self._app, self._service, self._intake)

    async def run(self, sock: socket.socket) -> None:
        """Serves until cancelled."""
        host, port = sock.getsockname()[:2]
        worker_is_usable = asyncio.Event()
        watches = [
            worker.watch(self._config.worker_timeout, worker_is_usable.set)
            for worker in self._service.pool.workers
        ]
        async with contextlib.AsyncExitStack() as connections, Tasks() as tasks:
            for remote_worker in self._remote_workers:
                connections.push_async_callback(remote_worker.close)
            tasks.start(self._announce_when_ready(http.url(host, port), worker_is_usable))
            await until_one_ends(http.serve(self._app, sock), *watches)

    async def drain(self) -> None:
        """Returns when the gateway may stop.

        Requests that outlast the timeout get a 503, so that their clients send them again.
        """
        all_ended = await self._intake.drain(self._config.drain_timeout)
        if not all_ended:
            for worker in self._service.pool.workers:
                worker.fail_jobs(unavailable("the gateway is stopping"))
            await self._intake.drain(seconds=1)

    async def _announce_when_ready(self, url: str, worker_is_usable: asyncio.Event) -> None:
        while self._service.pool.context_length() is None:
            await worker_is_usable.wait()
            worker_is_usable.clear()
        message = f"glm-jax is ready on {url}"
        if self._service.model.is_bundled:
            message += " (the bundled model is a toy, and cannot drive an agent)"
        print(message, flush=True)


def _remote_pool(config: GatewayConfig, tokenizer: str) -> WorkerPool:
    def handle(role: Role, url: str) -> AnyWorker:
        worker = RemoteWorker(role, url, config.worker_key, config.worker_timeout)
        return WorkerHandle(worker, role, worker.name, worker.address, tokenizer)

    prefill = [handle("prefill", url) for url in config.prefill]
    decode = [handle("decode", url) for url in config.decode]
    return WorkerPool(prefill, decode)


def _add_routes(app: FastAPI, service: Service, intake: Intake) -> None:
    started = datetime.now(UTC).replace(microsecond=0)

    @app.get("/health")
    async def health() -> Response:
        intake.check_open()
        service.pool.check_usable()
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        name = service.model.name
        page = {"has_more": False, "first_id": name, "last_id": name}
        return JSONResponse({"object": "list", "data": [_model_card(service, started)], **page})

    @app.get("/v1/models/{name:path}")
    async def model() -> Response:
        """A request may give the one model any name."""
        return JSONResponse(_model_card(service, started))

    @app.post("/flush_cache")
    async def flush_cache(request: Request) -> Response:
        namespace = None if request.state.is_admin else cache_namespace(request.state.key)
        await service.pool.flush_cache(namespace)
        return JSONResponse({"status": "ok"})

    for path, adapter in ADAPTERS.items():
        app.post(path)(_endpoint(adapter, service))


def _model_card(service: Service, started: datetime) -> Json:
    """It has OpenAI's fields and then Anthropic's, because both APIs have this route."""
    context_length = service.pool.context_length()
    # A prompt and a reply each take at least one token.
    max_tokens = context_length - 1 if context_length else None
    return {
        "id": service.model.name,
        "object": "model",
        "created": int(started.timestamp()),
        "owned_by": "glm-jax",
        "max_model_len": context_length,
        "type": "model",
        "display_name": service.model.name,
        "created_at": started.isoformat(),
        "lifecycle": "active",
        "max_input_tokens": max_tokens,
        "max_tokens": max_tokens,
    }


def _endpoint(adapter: Adapter, service: Service) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        with refusing_overlong(service):
            return await adapter(service, request)

    return endpoint
