"""Carries hand-off messages to other workers. It never waits, and may lose one: heartbeats repeat it."""

import asyncio
import contextlib
from typing import Any

import httpx

from serving.http import bearer
from serving.protocol.codec import Codec

TIMEOUT = 5
REPLY_HOST = "x-reply-host"
REPLY_PORT = "x-reply-port"


class Peers:
    def __init__(self, codec: Codec, key: str | None, host: str, port: int) -> None:
        self._codec = codec
        headers = bearer(key) | {REPLY_HOST: host, REPLY_PORT: str(port)}
        self._client = httpx.AsyncClient(
            headers=headers, timeout=TIMEOUT, trust_env=False, limits=httpx.Limits()
        )
        self._outboxes: dict[str, dict[Any, Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def send(self, peer: str, message: Any) -> None:
        if peer not in self._outboxes:
            self._outboxes[peer] = {}
            self._tasks.add(task := asyncio.create_task(self._deliver(peer)))
            task.add_done_callback(self._tasks.discard)
        # A message replaces its own earlier repeat, which bounds what piles up for a frozen peer.
        self._outboxes[peer][type(message), message.ticket, getattr(message, "parcel", None)] = (
            message
        )

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._client.aclose()

    async def _deliver(self, peer: str) -> None:
        try:
            while messages := self._outboxes[peer]:
                self._outboxes[peer] = {}
                with contextlib.suppress(httpx.HTTPError, httpx.InvalidURL):
                    await self._client.post(
                        f"{peer}/handoff",
                        content=b"".join(map(self._codec.encode, messages.values())),
                    )
        finally:
            del self._outboxes[peer]
