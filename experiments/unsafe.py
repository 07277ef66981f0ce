"""Ways to take a guard or a check out, to show that it is needed. No server flag reaches them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args
from unittest import mock

from glm_jax.config import INDEX
from kvstore.checksums import Checksums
from kvstore.host_pool import LayerwiseLoad
from kvstore.layout import Part
from kvstore.pool_checks import PoolChecks
from serving.executor import parcels
from serving.executor.step_checks import StepChecks
from serving.scheduler.audits import Auditor
from serving.scheduler.checks import Checker
from serving.scheduler.decode import DecodeScheduler
from serving.scheduler.receiver import IncomingAttempt, Receiver, Write
from serving.scheduler.request import Request

type CheckName = Literal[
    "load",  # Prefill's, of each loaded layer before it is read.
    "step",  # Prefill's, of every page that a step has read.
    "hit",  # Decode's, of the pages that a request finds in the cache.
    "arrival",  # Decode's, of the pages that parcels brought.
    "running",  # Now and then during a long reply.
    "preemption",
    "trip",  # Before an audit, and before its finding is acted on.
    "audit",  # Of the fresh pages that an audit compares with.
    "end",  # Before a request's last output, whatever ends it.
]


class NoAnswer(Receiver):
    """Race 1: releases an aborted attempt's slots at once, before prefill says that it is safe."""

    def abort(self, attempt: IncomingAttempt) -> None:
        super().abort(attempt)
        self.end_quarantine(attempt)


class NoGeneration(Receiver):
    """Race 1: commits a parcel to its slots, whoever has them by now."""

    def may_write(self, write: Write) -> bool:
        return True


class NoAnswerNoGeneration(NoAnswer, NoGeneration):
    """Race 1 as Z.ai had it."""


class NoIndexWait(LayerwiseLoad):
    """Race 2: lets the indexer run before its keys have loaded.

    Keys that arrive too late are written at the end of the step.
    """

    look_ahead = 1 << 20

    def await_layer(self, part: Part, layer: int) -> None:
        local_layer = self.host_pool.pool.split.local_layer(layer)
        fetch = self.fetching.get((part, local_layer))
        if part.name != INDEX or (fetch and fetch.done()):
            super().await_layer(part, layer)


@contextlib.contextmanager
def without_checks(*names: CheckName) -> Iterator[None]:
    """Takes some checks of checksums out of every worker in this process."""
    with contextlib.ExitStack() as patches:
        for name in names:
            patches.enter_context(_patch_out(name))
        yield


@contextlib.contextmanager
def without_checksums() -> Iterator[None]:
    """Takes out every check, and the work of making checksums.

    Decode's step makes its own. A runner that is compiled in here lacks that work for good, and one
    that was compiled before goes on doing it.
    """
    with (
        without_checks(*get_args(CheckName.__value__)),
        mock.patch.object(PoolChecks, "check", _do_nothing),  # After logits that are not finite.
        mock.patch.object(PoolChecks, "add", _do_nothing),
        mock.patch.object(StepChecks, "add_new_rows", _do_nothing),
        mock.patch.object(Checker, "relabel", _do_nothing),
        mock.patch.object(Checksums, "add_rows", lambda _self, pool, *_: pool),
    ):
        yield


def _patch_out(name: CheckName) -> contextlib.AbstractContextManager[object]:
    match name:
        case "load":
            return mock.patch.object(StepChecks, "check_load", _do_nothing)
        case "step":
            return mock.patch.object(StepChecks, "check_context", _do_nothing)
        case "hit":
            return mock.patch.object(Checker, "check_hit", _do_nothing)
        case "arrival":
            return mock.patch.object(Checker, "check_arrival", _do_nothing)
        case "running":
            return mock.patch.object(Checker, "check_running", _do_nothing)
        case "preemption":
            unchecked = _leaving_unchecked(DecodeScheduler._preempt)
            return mock.patch.object(DecodeScheduler, "_preempt", unchecked)
        case "trip":
            return mock.patch.object(Auditor, "_if_intact", lambda _self, _request, go_on: go_on())
        case "audit":
            read: Callable[..., object] = parcels._read_errors
            return mock.patch.object(parcels, "_read_errors", lambda _, errors: read(False, errors))
        case "end":
            unchecked = _leaving_unchecked(DecodeScheduler._finish)
            return mock.patch.object(DecodeScheduler, "_finish", unchecked)


def _do_nothing(*_: object) -> None:
    pass


def _leaving_unchecked(leave: Callable[..., None]) -> Callable[..., None]:
    """A request's pages are checked as it leaves only if a token has come from them."""

    def forget_output_and_leave(scheduler: DecodeScheduler, request: Request, *rest: Any) -> None:
        if request.cache:
            request.cache.has_output = False
        leave(scheduler, request, *rest)

    return forget_output_and_leave
