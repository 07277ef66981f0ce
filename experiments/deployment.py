"""A gateway and two workers on a thread of this process, for whoever replaces a part or looks inside."""

import asyncio
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

import httpx
from prometheus_client.parser import text_string_to_metric_families

from serving import http
from serving.api.app import Gateway, GatewayConfig
from serving.metrics import PREFIX, Metrics
from serving.worker.decode import DecodeWorker
from serving.worker.prefill import PrefillWorker


class Client:
    """Talks to a gateway, or reads a worker's metrics."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=600, trust_env=False, limits=httpx.Limits())

    def complete(self, prompt: Sequence[int], max_tokens: int, **options: Any) -> httpx.Response:
        return self.http.post("/v1/completions", json=self._body(prompt, max_tokens) | options)

    def stream(self, prompt: Sequence[int], max_tokens: int, **options: Any) -> Iterator[dict[str, Any]]:
        body = self._body(prompt, max_tokens) | {"stream": True, "stream_options": {"include_usage": True}} | options
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            if response.status_code != 200:
                yield json.loads(response.read())
                return
            yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))

    def metric(self, name: str, role: str) -> float:
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return next(s.value for s in samples if s.name == PREFIX + name and s.labels["role"] == role)

    def is_healthy(self) -> bool:
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    @staticmethod
    def _body(prompt: Sequence[int], max_tokens: int) -> dict[str, Any]:
        greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        return {"prompt": list(prompt), "max_tokens": max_tokens, **greedy}


class Deployment(Client):
    """A context manager. Workers may be deployed again: they keep their programs, and start with an empty cache."""

    def __init__(self, prefill: PrefillWorker, decode: DecodeWorker) -> None:
        self.prefill, self.decode, metrics = prefill, decode, Metrics()
        prefill.metrics = decode.metrics = metrics
        self._sockets = [http.listen("127.0.0.1", 0, [], "") for _ in range(3)]
        self.prefill_url, self.decode_url, url = (http.url(*sock.getsockname()) for sock in self._sockets)
        config = GatewayConfig(prefill.config.model_path, (self.prefill_url,), (self.decode_url,))
        self._parts: list[Any] = [prefill, decode, Gateway(config, metrics)]
        self._stop, self._failures = threading.Event(), list[BaseException]()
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

    async def _run(self) -> None:
        parts = [part.run(sock) for part, sock in zip(self._parts, self._sockets, strict=True)]
        try:
            await http.until_one_ends(*parts, asyncio.to_thread(self._stop.wait))
        except Exception as error:
            self._failures.append(error)
        self._stop.set()
        for worker in (self.prefill, self.decode):
            worker.commands.join()


def wait_until(condition: Callable[[], Any], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition did not hold within {seconds:g} s")
        time.sleep(0.01)
