"""Runs each build once, on threads of its own, and remembers how it ended."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import NamedTuple

from serving.errors import RequestError, invalid, unavailable

MAX_RUNNING = 2
MAX_BUILDS = 32  # Running or waiting. Each has a budget, so this bounds the wait too.
CACHE_BYTES = 64 << 20
_BYTES_PER_ENTRY = 300  # Its key, and its place in the table.

_may_wait = ContextVar("may_wait", default=True)


class Outcome(NamedTuple):
    text: str  # The grammar, or why it is refused.
    refused_field: str | None = None

    def grammar(self) -> str:
        if self.refused_field is not None:
            raise invalid(self.text, self.refused_field)
        return self.text


class StillBuilding(Exception):
    def __init__(self, build: Future[Outcome]) -> None:
        self.build = build


def without_waiting[T](function: Callable[[], T]) -> T:
    """Where `function` would wait for a build, it raises StillBuilding and so frees its thread."""
    before = _may_wait.set(False)
    try:
        return function()
    finally:
        _may_wait.reset(before)


class BuildQueue:
    """Any thread may use it."""

    def __init__(self, cache_bytes: int = CACHE_BYTES) -> None:
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(MAX_RUNNING)
        self._builds: dict[bytes, Future[Outcome]] = {}
        self._outcomes = OrderedDict[bytes, Outcome]()  # The least recently used comes first.
        self._free_bytes = cache_bytes

    def grammar(self, key: bytes, write: Callable[[], str]) -> str:
        with self._lock:
            if key in self._outcomes:
                self._outcomes.move_to_end(key)
                return self._outcomes[key].grammar()
            build = self._builds.get(key) or self._start(key, write)
        if not _may_wait.get():
            raise StillBuilding(build)
        return build.result().grammar()

    def _start(self, key: bytes, write: Callable[[], str]) -> Future[Outcome]:
        if len(self._builds) >= MAX_BUILDS:
            raise unavailable(f"{MAX_BUILDS} new schemas are waiting to be compiled; try again")
        build = Future[Outcome]()
        build.set_running_or_notify_cancel()  # A caller that leaves cannot cancel it for others.
        # Unlike an executor's, a daemon thread does not hold up the process's exit.
        threading.Thread(
            target=self._run, args=(key, write, build), name="grammar", daemon=True
        ).start()
        self._builds[key] = build
        return build

    def _run(self, key: bytes, write: Callable[[], str], build: Future[Outcome]) -> None:
        try:
            with self._turns:
                outcome = _outcome(write)
        except BaseException as error:  # A panic in llguidance is not an Exception.
            self._end(key, None)
            failure = RuntimeError("building a grammar failed")
            failure.__cause__ = error
            build.set_exception(failure)
        else:
            self._end(key, outcome)
            build.set_result(outcome)

    def _end(self, key: bytes, outcome: Outcome | None) -> None:
        with self._lock:
            del self._builds[key]
            if outcome is not None:
                self._outcomes[key] = outcome
                self._free_bytes -= _size(outcome)
            while self._free_bytes < 0:
                _, oldest = self._outcomes.popitem(last=False)
                self._free_bytes += _size(oldest)


def _outcome(write: Callable[[], str]) -> Outcome:
    try:
        return Outcome(write())
    except RequestError as error:
        return Outcome(error.message, error.param or "")


def _size(outcome: Outcome) -> int:
    return sys.getsizeof(outcome.text) + _BYTES_PER_ENTRY
