"""Background tasks that end with their owner."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Self


class Tasks:
    """Leaving the block cancels what still runs. Unlike a TaskGroup, it may span a generator's `yield`."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._running:
            cancel(task)
        if self._running:
            await asyncio.wait(self._running)


def cancel(task: asyncio.Task[None]) -> None:
    """Insists: anyio, under httpx, takes a cancellation that arrives just as it connects for one of its own."""
    if task.cancel():
        task.get_loop().call_later(0.1, cancel, task)
