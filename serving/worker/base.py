"""What both workers are: a scheduler on the event loop, an executor on its thread, and the routes that they share."""

import asyncio
import contextlib
import functools
import hashlib
import ipaddress
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from fastapi import FastAPI, Request, Response
from jax.sharding import Mesh

from glm_jax.checkpoint.digest import digest
from glm_jax.checkpoint.files import metadata_folder, read_tokenizer, tokenizer_digest
from glm_jax.checkpoint.load import load
from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.hosts import failing_together
from glm_jax.kernels.choice import choose, verify
from kvstore.transfer import Transfer
from serving import http
from serving.errors import RequestError, invalid, unavailable
from serving.executor.base import CommandThread, Compilations
from serving.executor.sizing import Machine, SizeOptions, host_memory, refusing_overflow, size
from serving.intake import Intake
from serving.metrics import Metrics
from serving.protocol.codec import Codec
from serving.protocol.messages import Role
from serving.scheduler.base import Limits
from serving.scheduler.commands import Command
from serving.scheduler.handoff import VERSION, Timing, ToDecode, ToPrefill
from serving.scheduler.monitor import MonitorRules
from serving.worker.hosts import HEARTBEAT, Done, Hosts, exchange
from serving.worker.peers import REPLY_HOST, REPLY_PORT, Peers
from serving.worker.progress import Progress
from sharding.mesh import local_ranks

TICK = 0.05
LINGER = 3  # Seconds: several of a gateway's polls.


@dataclass(frozen=True)
class WorkerConfig:
    model_path: str
    dtype: str | None = None
    options: SizeOptions = field(default_factory=SizeOptions)
    keys: tuple[str, ...] = ()  # The first is also what it presents to other workers.
    transfer_host: str = "127.0.0.1"
    prefill_timeout: float = 300
    max_queued_requests: int = 1024
    step_timeout: float = 60
    drain_timeout: float = 300
    timing: Timing = field(default_factory=Timing)
    node_rank: int = 0
    memory_share: float = 1  # Of each device, where two workers have to share one.
    kernels: str = "auto"
    monitor: MonitorRules = field(default_factory=MonitorRules)


class Worker:
    """Making one loads the weights and compiles every program. It is its scheduler's `World`."""

    role: ClassVar[Role]
    executor_type: ClassVar[Any]
    incoming: ClassVar[Codec]
    outgoing: ClassVar[Codec]
    scheduler: Any

    def __init__(self, config: WorkerConfig, mesh: Mesh, metrics: Metrics) -> None:
        self.config = config
        self.mesh = mesh
        self.metrics = metrics
        data, tp = mesh.devices.shape
        with failing_together(mesh):
            self.folder = metadata_folder(config.model_path)
            described = Config.read(self.folder, config.dtype)
        kernels = choose(
            config.kernels, described, config.options.page_size, mesh.devices.flat[0].platform
        )
        machine = replace(
            _machine(self.role, mesh, config), needs_packed_rows=kernels.needs_packed_rows
        )
        fit = functools.partial(
            size, self.role, data=data, tp=tp, options=config.options, machine=machine
        )
        planned = fit(described)
        verify(kernels, described, planned.layout, mesh, planned.drafts)
        with failing_together(mesh):
            tokenizer = read_tokenizer(self.folder)
        tokens = tokenizer.get_vocab_size()
        self._tokenizer = tokenizer_digest(tokenizer)
        self.model = load(config.model_path, dtype=config.dtype, mesh=mesh, check=fit).using(
            kernels
        )
        self.sizes = sizes = fit(self.model.config)
        vocabulary = min(tokens, self.model.config.vocab_size)
        identity = f"{VERSION} {digest(self.model)} {sizes.layout} {sizes.drafts} {vocabulary}"
        self.limits = Limits(
            fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:32],
            page_size=sizes.layout.page_size,
            pages=sizes.pages,
            context_length=sizes.context_length,
            vocab_size=vocabulary,
            queue=config.max_queued_requests,
            parcel_pages=sizes.parcel_pages,
            timing=config.timing,
        )
        self.transfer = Transfer(config.transfer_host, next(iter(local_ranks(mesh))))
        with refusing_overflow(sizes):
            self.executor = self.executor_type(self.model, mesh, sizes, vocabulary, self.transfer)
            self.executor.warm_up()
        self.transfer_addresses = exchange(self.transfer.address)
        self.hosts = Hosts(config.node_rank, config.transfer_host)
        self._pool_bytes = self.executor.pool.bytes_per_device

    def make_scheduler(self) -> Any: ...

    def add_routes(self, app: FastAPI) -> None: ...

    async def run(self, sock: socket.socket) -> None:
        """On the leader: serves until drained or cancelled. A failed program or check raises: the pool is suspect."""
        self._leaving = asyncio.Event()
        self._intake = Intake()
        self._progress = Progress()
        self._relied_on_until = 0.0
        compiled = Compilations.total
        (host, port) = sock.getsockname()[:2]
        await self.hosts.gather_followers()
        self._peers = Peers(self.outgoing, next(iter(self.config.keys), None), host, port)
        self.scheduler = self.make_scheduler()
        self.metrics.sources[self.role] = lambda: (
            self.scheduler.stats()
            | {
                "kv_bytes_per_device": self._pool_bytes,
                "compilations_after_ready_total": Compilations.total - compiled,
            }
        )
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._start_commands(
            lambda number, result: self.hosts.report(number, result, self._complete)
        )
        parts = (
            http.serve(self._app(), sock),
            self._tick(),
            self.hosts.lead(self._complete, self._leaving),
        )
        try:
            await http.until_one_ends(*parts, self._drain_when_asked(), self._failure)
        finally:
            self.commands.close()
            await self._peers.close()

    async def follow(self) -> None:
        """On every other host."""
        self._failure = asyncio.get_running_loop().create_future()
        self._leaving = asyncio.Event()
        await http.until_one_ends(
            self.hosts.follow(self._start_commands, self._leaving), self._failure
        )

    async def drain(self) -> None:
        """On any host: has the leader drain the whole worker. It never returns, but `run` and `follow` do."""
        self._leaving.set()
        await asyncio.Event().wait()

    def linger(self) -> None:
        """Holds off the end of a drain, for requests that decode may bring back: to resume them, or for an audit."""
        self._relied_on_until = self.now() + LINGER

    def is_needed(self) -> bool:
        """By more than the HTTP requests that it has in progress."""
        return self.now() < self._relied_on_until

    async def _drain_when_asked(self) -> None:
        await self._leaving.wait()
        await self._intake.drain(self.config.drain_timeout, self.is_needed)

    def _start_commands(self, done: Done) -> CommandThread:
        loop = asyncio.get_running_loop()

        def on_loop(function: Callable[..., None]) -> Callable[..., None]:
            def call(*arguments: Any) -> None:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(function, *arguments)

            return call

        def failed(error: BaseException) -> None:
            # A program fails when a host is lost, too. The link to that host gets a moment to name the cause.
            loop.call_later(HEARTBEAT * (self.hosts.count > 1), self._fail, error)

        self.commands = CommandThread(self.executor.run, on_loop(done), on_loop(failed))
        return self.commands

    async def _tick(self) -> None:
        while True:
            with self.scheduling():
                self.scheduler.tick()
            await asyncio.sleep(TICK)

    @contextlib.contextmanager
    def scheduling(self) -> Iterator[None]:
        """Every use of the scheduler is inside this, and is followed by its next plan."""
        try:
            yield
            self.scheduler.plan()
        except RequestError:
            raise
        except Exception as error:
            self._fail(error)

    def now(self) -> float:
        return time.monotonic()

    def random_id(self) -> int:
        return secrets.randbits(63)

    def execute(self, number: int, command: Command) -> None:
        self._progress.issued(number, command, self.now())
        self.hosts.broadcast(number, command)
        self.commands.submit(number, command)

    def send(self, peer: str, message: ToPrefill | ToDecode) -> None:
        self._peers.send(peer, message)

    def _complete(self, number: int, result: Any) -> None:
        self._progress.ended(number, self.now())
        with self.scheduling():
            self.scheduler.commands.complete(number, result)

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_exception(error)

    def _app(self) -> FastAPI:
        app = http.make_app(self.config.keys, self.metrics, self._intake)
        self.add_routes(app)
        (data, tp) = self.mesh.devices.shape
        sizes = self.sizes
        path = self.config.model_path

        @app.get("/health")
        async def health() -> Response:
            if kind := self._progress.hung(self.now(), self.config.step_timeout):
                raise unavailable(
                    f"it has hung: a {kind} has not ended in {self.config.step_timeout:g} s"
                )
            self._intake.check_open()
            return Response()

        @app.get("/server_info")
        @app.get("/model_info")
        async def info(request: Request) -> dict[str, Any]:
            if "relied_on" in request.query_params:
                self.linger()
            return {
                "disaggregation_mode": self.role,
                "model_path": path,
                "served_model_name": path,
                "is_generation": True,
                "fingerprint": self.limits.fingerprint,
                "tokenizer": self._tokenizer,
                "dtype": sizes.layout.dtype,
                "kv_cache_dtype": self.config.options.kv_cache_dtype,
                "kernels": self.model.kernels.name,
                "speculative_num_steps": sizes.drafts,
                "page_size": sizes.layout.page_size,
                "context_length": sizes.context_length,
                "max_total_tokens": sizes.pages * sizes.layout.page_size,
                "host_cache_tokens": sizes.host_pages * sizes.layout.page_size,
                "cp_size" if self.role == "prefill" else "dp_size": data,
                "tp_size": tp,
            }

        @app.post("/flush_cache")
        async def flush(namespace: str | None = None) -> dict[str, Any]:
            with self.scheduling():
                self.scheduler.flush(namespace)
            return {"success": True}

        @app.post("/handoff")
        async def handoff(request: Request) -> Response:
            try:
                host = request.headers[REPLY_HOST]
                port = int(request.headers[REPLY_PORT])
                if ipaddress.ip_address(host).is_unspecified and request.client:
                    host = request.client.host
                messages = [
                    self.incoming.decode(line) for line in (await request.body()).splitlines()
                ]
            except (KeyError, ValueError) as error:
                raise invalid(
                    f"not hand-off messages for a {self.role} worker of protocol {VERSION}"
                ) from error
            with self.scheduling():
                for message in messages:
                    self.scheduler.receive(http.url(host, port), message)
            return Response()

        return app


def _machine(role: Role, mesh: Mesh, config: WorkerConfig) -> Machine:
    """The least that any of the worker's hosts has, so that all choose the same sizes."""
    ranks = local_ranks(mesh)
    device = next(iter(ranks))
    memory = (
        None
        if device.platform == "cpu"
        else int(device.memory_stats()["bytes_limit"] * config.memory_share)
    )
    own = {
        "flags": repr((role, config.dtype, config.kernels, config.options, mesh.shape)),
        "host": host_memory(),
        "device": memory,
    }
    hosts = exchange(own)
    if other := next((host["flags"] for host in hosts if host["flags"] != own["flags"]), None):
        raise SetupError(
            f"the hosts were started with different flags: {own['flags']} here, {other} on another"
        )
    smallest = memory and min(host["device"] for host in hosts)
    return Machine(min(host["host"] for host in hosts), smallest, len(set(ranks.values())))
