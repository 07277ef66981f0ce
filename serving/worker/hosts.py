"""Several hosts as one worker.

The leader alone schedules. It sends every command to the others as plain data, and hears of its end only when every
host has reported it. No host acts on its own clock or its own copies, so all run the same programs in the same order.
"""

import asyncio
import hmac
import json
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from serving.errors import WorkerError
from serving.executor.base import CommandThread
from serving.protocol.codec import Codec
from serving.scheduler.commands import Command, DecodeCommand, PrefillCommand

HEARTBEAT = 1
SILENCE = 15  # Seconds.
LONGEST_LINE = 1 << 30
STOP = b"stop\n"
DRAIN = b"drain\n"
COMMANDS = Codec(PrefillCommand, DecodeCommand)
type Done = Callable[[int, Any], None]


def exchange(value: Any) -> list[Any]:
    """Every process's small JSON value, by process. All must call it together."""
    if jax.process_count() == 1:
        return [value]
    own = np.frombuffer(json.dumps(value).encode().ljust(4096), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(own)]


class Link:
    """A connection between the leader and one other host. If it closes or falls silent, the worker is over."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: str
    ) -> None:
        self._reader = reader
        self._writer = writer
        self.peer = peer

    def send(self, line: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(line)

    async def lines(self) -> AsyncIterator[bytes]:
        beating = asyncio.create_task(self._beat())
        try:
            while (line := await asyncio.wait_for(self._reader.readline(), SILENCE)).endswith(
                b"\n"
            ):
                if line != b"\n":
                    yield line
            cause = "its connection closed"
        except TimeoutError:
            cause = f"it has been silent for {SILENCE} s"
        except OSError as error:
            cause = str(error)
        finally:
            beating.cancel()
        raise WorkerError(
            f"lost {self.peer}: {cause}. A worker cannot go on without one of its hosts"
        )

    async def _beat(self) -> None:
        while True:
            self.send(b"\n")
            await asyncio.sleep(HEARTBEAT)


class Hosts:
    """Every host of a worker makes one, at the same point."""

    def __init__(self, rank: int, host: str) -> None:
        self.rank = rank
        self.count = jax.process_count()
        self._links: list[Link] = []
        self._pending: dict[int, list[Any]] = {}
        self._socket = None
        if rank == 0 and self.count > 1:
            self._socket = socket.create_server(
                (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        own = self._socket and [host, self._socket.getsockname()[1], secrets.token_hex()]
        self._leader = next(filter(None, exchange(own)), None)

    async def gather_followers(self) -> None:
        """On the leader: returns once every other host has connected."""
        if not (self._socket and self._leader):
            return
        secret = self._leader[2].encode()
        joined = asyncio.Event()

        async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            given, _, rank = (await reader.readline()).strip().partition(b" ")
            if not hmac.compare_digest(given, secret):
                writer.close()
                return
            self._links.append(Link(reader, writer, f"host {int(rank)}"))
            if len(self._links) == self.count - 1:
                joined.set()

        server = await asyncio.start_server(greet, sock=self._socket)
        try:
            await asyncio.wait_for(joined.wait(), 4 * SILENCE)
        except TimeoutError:
            raise WorkerError(
                f"only {len(self._links) + 1} of {self.count} hosts joined the leader"
            ) from None
        finally:
            server.close()

    def broadcast(self, number: int, command: Command) -> None:
        if self._links:
            line = b"%d %s" % (number, COMMANDS.encode(command))
            for link in self._links:
                link.send(line)

    def report(self, number: int, result: Any, done: Done) -> None:
        """Takes one host's result. Another host's is None, or False for a pull that failed."""
        results = self._pending.setdefault(number, [])
        results.append(result)
        if len(results) == self.count:
            given = [result for result in self._pending.pop(number) if result is not None]
            done(number, False if False in given else next(iter(given), None))

    async def lead(self, done: Done, leaving: asyncio.Event) -> None:
        """Hears the others' reports until cancelled, and then stops them. Raises if it loses one."""

        async def listen(link: Link) -> None:
            async for line in link.lines():
                if line == DRAIN:
                    leaving.set()
                else:
                    self.report(*json.loads(line), done)  # type: ignore[call-arg]

        try:
            await asyncio.gather(asyncio.Event().wait(), *map(listen, self._links))
        except asyncio.CancelledError:
            for link in self._links:
                link.send(STOP)
            raise

    async def follow(
        self, commands: Callable[[Done], CommandThread], leaving: asyncio.Event
    ) -> None:
        """On another host: runs what the leader sends, until it says to stop. `leaving` asks it to drain."""
        assert self._leader
        host, port, secret = self._leader
        try:
            link = Link(
                *await asyncio.open_connection(host, port, limit=LONGEST_LINE), "the leader, host 0"
            )
        except OSError as error:
            raise WorkerError(
                f"cannot reach the leader at {host}:{port}; is its --transfer_host right? {error}"
            ) from None
        link.send(f"{secret} {self.rank}\n".encode())
        thread = commands(
            lambda number, result: link.send(
                b"[%d,%s]\n" % (number, b"false" if result is False else b"null")
            )
        )
        asked = asyncio.create_task(leaving.wait())
        asked.add_done_callback(lambda _: None if asked.cancelled() else link.send(DRAIN))
        try:
            async for line in link.lines():
                if line == STOP:
                    return
                number, _, command = line.partition(b" ")
                thread.submit(int(number), COMMANDS.decode(command))
        finally:
            asked.cancel()
