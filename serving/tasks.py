"""Background tasks that end with their owner."""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any, Self


class Tasks:
    """Leaving the block cancels the tasks that still run.

    Unlike an `asyncio.TaskGroup`, the block may span a generator's `yield`.
    """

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
    """Cancels the task again and again until it ends.

    Once is not enough: a library may swallow a cancellation that arrives just as a wait of its own
    ends.
    """
    if task.cancel():
        task.get_loop().call_later(0.1, cancel, task)


async def until_one_ends(*parts: Awaitable[Any]) -> None:
    """Runs the parts until one ends or fails, then stops the others and waits for them."""
    tasks = [asyncio.ensure_future(part) for part in parts]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()
