"""The one thread that starts a worker's commands, and what both roles need to turn them into arrays."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from glm_jax.sampling import SamplingArrays, Scores
from serving.protocol.sampling import Sampling, Token
from serving.scheduler.commands import Command


class CommandThread:
    """Calls `run` in order. A result that is a future is reported when it is done, and holds up nothing."""

    def __init__(
        self,
        run: Callable[[Command], Any],
        done: Callable[[int, Any], None],
        failed: Callable[[BaseException], None],
    ) -> None:
        self._run = run
        self._done = done
        self._failed = failed
        self._queue: queue.SimpleQueue[tuple[int, Command] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._loop, name="executor", daemon=True)
        self._thread.start()

    def submit(self, number: int, command: Command) -> None:
        self._queue.put((number, command))

    def close(self) -> None:
        self._queue.put(None)

    def join(self) -> None:
        self._thread.join()

    def _loop(self) -> None:
        try:
            while item := self._queue.get():
                self._report(item[0], self._run(item[1]))
        except (
            BaseException
        ) as error:  # The pool may have been donated to the program that failed: nothing can go on.
            self._failed(error)

    def _report(self, number: int, result: Any) -> None:
        if isinstance(result, Future):
            result.add_done_callback(
                lambda f: (
                    self._failed(e) if (e := f.exception()) else self._done(number, f.result())
                )
            )
        else:
            self._done(number, result)


class Compilations:
    """Counts the programs that this process compiles, or fetches from the persistent cache."""

    total = 0

    @classmethod
    def hear(cls, event: str, duration_secs: float, **_: Any) -> None:
        cls.total += event == "/jax/core/compile/backend_compile_duration"


jax.monitoring.register_event_duration_secs_listener(Compilations.hear)


def settings_of(rows: Sequence[Sampling | None]) -> SamplingArrays:
    """None is padding."""
    all_ = [row or Sampling() for row in rows]
    largest = float(np.finfo(np.float32).max)
    return SamplingArrays(
        np.array([min(row.temperature, largest) for row in all_], np.float32),  # type: ignore[arg-type]
        np.array([row.top_p for row in all_], np.float32),  # type: ignore[arg-type]
        np.array([min(row.top_k, 2**31 - 1) for row in all_], np.int32),  # type: ignore[arg-type]
        np.array([divmod(row.seed % 2**64, 2**32) for row in all_], np.uint32),  # type: ignore[arg-type]
        np.array([row.top_logprobs > 0 for row in all_]),  # type: ignore[arg-type]
    )


def token_at(scores: Scores, row: int, sampling: Sampling) -> Token:
    """`scores` are on the host."""
    top = (
        array[row, : sampling.top_logprobs].tolist()
        for array in (scores.top_tokens, scores.top_logprobs)
    )
    return Token(
        int(scores.tokens[row]), float(scores.logprobs[row]), tuple(zip(*top, strict=True))
    )
