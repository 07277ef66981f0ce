"""The gateway's routes, and its life from start to stop."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from glm_jax.errors import SetupError
from serving import http
from serving.api import chat, completions, messages, openai, responses, tokens
from serving.api.job import cache_namespace
from serving.api.meter import Meter
from serving.api.model import read_model
from serving.api.pool import Pool
from serving.api.retries import Budget
from serving.api.service import Service
from serving.api.tasks import Tasks
from serving.api.worker import Worker
from serving.errors import too_long, unavailable
from serving.intake import Intake
from serving.metrics import Metrics
from serving.text.conversation import Json
from serving.text.vocabulary import MOST_TOKENS, Overlong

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


@dataclass(frozen=True)
class GatewayConfig:
    model_path: str
    prefill: tuple[str, ...]
    decode: tuple[str, ...]
    api_keys: tuple[str, ...] = ()
    admin_key: str | None = None
    worker_key: str | None = None
    worker_timeout: float = (
        10.0  # Seconds of failed health polls after which a worker's requests end.
    )
    max_retries: int = 2  # Of one job.
    max_concurrent_requests: int = 2048
    drain_timeout: float = 300


class Gateway:
    def __init__(self, config: GatewayConfig, metrics: Metrics) -> None:
        if not (config.prefill and config.decode):
            raise SetupError("the gateway needs at least one --prefill URL and one --decode URL")
        if config.admin_key in config.api_keys:
            raise SetupError(
                "--admin_api_key is also an --api_key, which would make that caller the admin"
            )
        model = read_model(config.model_path)
        workers = [
            Worker(role, url, config.worker_key, config.worker_timeout, model.tokenizer)
            for role, urls in (("prefill", config.prefill), ("decode", config.decode))
            for url in urls
        ]
        self._intake = Intake(config.max_concurrent_requests)
        self._drain_timeout = config.drain_timeout
        pool = Pool(workers)
        self._service = Service(
            model, pool, Meter(metrics, pool, self._intake), Budget(config.max_retries)
        )
        shapes = {"/v1/messages": messages.error_body, "/v1/": openai.error_body}
        self._app = http.make_app(config.api_keys, metrics, self._intake, shapes, config.admin_key)
        _add_routes(self._app, self._service, self._intake)

    async def run(self, sock: socket.socket) -> None:
        """Serves until cancelled."""
        usable = asyncio.Event()
        async with Tasks() as tasks:
            tasks.start(self._announce(http.url(*sock.getsockname()[:2]), usable))
            watches = (worker.watch(usable.set) for worker in self._service.pool.workers)
            await http.until_one_ends(http.serve(self._app, sock), *watches)

    async def drain(self) -> None:
        """Returns when it may stop. Requests that outlast the timeout get the error that has their clients retry."""
        if not await self._intake.drain(self._drain_timeout):
            for worker in self._service.pool.workers:
                worker.fail_jobs(unavailable("the gateway is stopping"))
            await self._intake.drain(1)

    async def _announce(self, url: str, usable: asyncio.Event) -> None:
        while self._service.pool.context_length() is None:
            await usable.wait()
            usable.clear()
        note = " (the bundled model is a toy, and cannot drive an agent)"
        print(f"glm-jax is ready on {url}{note if self._service.model.bundled else ''}", flush=True)


def _add_routes(app: FastAPI, service: Service, intake: Intake) -> None:
    started = datetime.now(UTC).replace(microsecond=0)

    @app.get("/health")
    async def health() -> Response:
        intake.check_open()
        service.pool.pairs()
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
        await service.pool.flush_cache(
            None if request.state.is_admin else cache_namespace(request.state.key)
        )
        return JSONResponse({"status": "ok"})

    for path, adapter in ADAPTERS.items():
        app.post(path)(_bind(adapter, service))


def _model_card(service: Service, started: datetime) -> Json:
    """OpenAI's fields, then Anthropic's: both APIs have this route."""
    context_length = service.pool.context_length()
    longest = (
        context_length - 1 if context_length else None
    )  # A prompt and a reply each take at least a token.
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
        "max_input_tokens": longest,
        "max_tokens": longest,
    }


def _bind(adapter: Adapter, service: Service) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        try:
            return await adapter(service, request)
        except Overlong as error:
            raise too_long(
                error.tokens, (service.pool.context_length() or MOST_TOKENS) - 1
            ) from None

    return endpoint
