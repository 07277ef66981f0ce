"""An engine on a thread of its own, for callers that have no event loop, or have their own."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from serving.engine.engine import Engine
from serving.errors import WorkerError

STUCK_SECONDS = 10


class BackgroundEngine:
    """Making one starts the engine, and waits until it can be used."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._started = Future[asyncio.AbstractEventLoop]()
        self._ended = Future[None]()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()
        self._loop = self._result_of(self._started)

    def call[Result](self, work: Coroutine[object, object, Result]) -> Result:
        """Runs `work` on the engine's loop. If the caller is interrupted, `work` is cancelled."""
        if self._ended.done():
            work.close()
            raise self._why_it_ended()
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return self._result_of(future)
        finally:
            future.cancel()

    def close(self) -> bool:
        """Stops the engine. Gives False if it has failed and its executor is stuck in a program."""
        with contextlib.suppress(RuntimeError):  # The loop has ended already.
            self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        has_failed = self._ended.exception() is not None
        return self._engine.join(STUCK_SECONDS if has_failed else None)

    def _run(self) -> None:
        try:
            asyncio.run(self._engine.run(self._serve))
        except BaseException as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    async def _serve(self) -> None:
        self._started.set_result(asyncio.get_running_loop())
        await self._stop.wait()

    def _result_of[Result](self, future: Future[Result]) -> Result:
        """Never waits for an engine that has ended."""
        either: list[Future[Any]] = [future, self._ended]
        wait(either, return_when=FIRST_COMPLETED)
        if future.done() and not future.cancelled():
            return future.result()
        raise self._why_it_ended()

    def _why_it_ended(self) -> WorkerError:
        cause = self._ended.exception()
        error = WorkerError(f"the engine has failed: {cause}" if cause else "the engine is closed")
        error.__cause__ = cause
        return error
