"""A gateway and two workers on a thread of this process, for whoever replaces a part or looks inside."""

import asyncio
import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Self
from unittest import mock

import jax

from experiments.client import Client, wait_until
from serving import http
from serving.api.app import Gateway, GatewayConfig
from serving.executor.sizing import SizeOptions
from serving.metrics import Metrics
from serving.scheduler.commands import Command, DecodeStep, StepResult
from serving.worker.base import WorkerConfig
from serving.worker.decode import DecodeWorker
from serving.worker.prefill import PrefillWorker
from sharding.mesh import make_mesh


class Deployment(Client):
    """A context manager. Workers may be deployed again: they keep their programs, and start with an empty cache."""

    def __init__(self, prefill: PrefillWorker, decode: DecodeWorker) -> None:
        self.prefill = prefill
        self.decode = decode
        metrics = Metrics()
        prefill.metrics = decode.metrics = metrics
        self._sockets = [http.listen("127.0.0.1", 0, [], "") for _ in range(3)]
        self.prefill_url, self.decode_url, url = (
            http.url(*sock.getsockname()) for sock in self._sockets
        )
        config = GatewayConfig(prefill.config.model_path, (self.prefill_url,), (self.decode_url,))
        self._parts: list[Any] = [prefill, decode, Gateway(config, metrics)]
        self._stop = threading.Event()
        self._failures = list[BaseException]()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)
        super().__init__(url)

    def __enter__(self) -> Self:
        self._thread.start()
        wait_until(lambda: self.is_healthy() or not self._thread.is_alive())
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self.http.close()
        if self._failures:
            raise self._failures[0]

    def on_loop[Result](self, function: Callable[[], Result]) -> Result:
        """Calls it on the servers' thread, which alone may change a scheduler."""

        async def call() -> Result:
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    async def _run(self) -> None:
        self._loop = asyncio.get_running_loop()
        parts = [part.run(sock) for part, sock in zip(self._parts, self._sockets, strict=True)]
        try:
            await http.until_one_ends(*parts, asyncio.to_thread(self._stop.wait))
        except Exception as error:
            self._failures.append(error)
        self._stop.set()
        for worker in (self.prefill, self.decode):
            worker.commands.join()
            # The stop may have overtaken a worker's own failure.
            if not worker._failure.cancelled() and (failure := worker._failure.exception()):
                self._failures.append(failure)


def few_programs(options: SizeOptions) -> SizeOptions:
    """For a quick run, whose time goes on compiling a program for each size of chunk and of batch."""
    return replace(options, chunked_prefill_size=64, max_running_requests=2)


def compile_workers(config: WorkerConfig) -> tuple[PrefillWorker, DecodeWorker]:
    """On the first device and the last."""
    first, last = (make_mesh(devices=[jax.devices()[i]]) for i in (0, -1))
    return PrefillWorker(config, first, Metrics()), DecodeWorker(config, last, Metrics())


@contextlib.contextmanager
def recording(decode: DecodeWorker) -> Iterator[dict[int, list[tuple[int, StepResult]]]]:
    """Each request's steps, by its seed, each with the position of the token that it started from."""
    steps = defaultdict[int, list[tuple[int, StepResult]]](list)
    run = decode.executor.run
    positions: dict[tuple[int, int], int] = {}

    def note(step: DecodeStep, results: Future[list[list[StepResult]]]) -> None:
        for rank, (rows, own) in enumerate(zip(step.ranks, results.result(), strict=True)):
            for row, verified in zip(rows, own, strict=True):
                position = row.start.position if row.start else positions[rank, row.request_index]
                positions[rank, row.request_index] = position + len(verified.tokens)
                steps[row.sampling.seed].append((position, verified))

    def noting(command: Command) -> Any:
        result = run(command)
        if isinstance(command, DecodeStep):
            result.add_done_callback(functools.partial(note, command))
        return result

    with mock.patch.object(decode.executor, "run", noting):
        yield steps
