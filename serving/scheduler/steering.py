"""A request's penalties and constraint, as decode's scheduler sees them.

The executor keeps the state of both while the request runs. Each admission builds that state anew
from the request's tokens, so a preemption or a resumed stream changes no later token.
"""

import itertools
from collections.abc import Callable, Iterable

from serving.errors import RequestError, invalid
from serving.protocol.limits import MAX_INT32
from serving.protocol.messages import EngineRequest
from serving.protocol.sampling import Penalties, PenaltyState
from serving.scheduler.base import Limits
from serving.scheduler.commands import DropConstraint, FirstMask, StartConstraint
from serving.scheduler.pending import PendingCommands
from serving.scheduler.request import ConstraintHandle, Request

NO_PENALTIES = Penalties()


def stop_tokens_of(request: EngineRequest, eos_tokens: frozenset[int]) -> frozenset[int]:
    """A grammar that cannot go on has only EOS left, so then `ignore_eos` cannot ignore it."""
    if request.ignore_eos and not _has_grammar(request):
        return request.stop_tokens
    return request.stop_tokens | eos_tokens


def penalty_state(request: Request, limits: Limits) -> PenaltyState | None:
    """For the request's next token, or None if nothing changes its logits."""
    engine_request = request.engine_request
    penalties = engine_request.penalties
    earliest = {}
    if penalties.min_tokens:
        position = min(request.prompt_length + penalties.min_tokens, MAX_INT32)
        earliest = dict.fromkeys(engine_request.stop_tokens, position)
    if engine_request.ignore_eos and _has_grammar(engine_request):
        earliest |= dict.fromkeys(limits.eos_tokens, MAX_INT32)
    if penalties == NO_PENALTIES and not earliest:
        return None

    prompt = request.tokens[: request.prompt_length] if penalties.repetition != 1 else []
    return PenaltyState(
        penalties,
        prompt=tuple(set(prompt)),
        output=request.output,
        earliest=tuple(pair for pair in earliest.items() if pair[0] < limits.vocab_size),
    )


def _has_grammar(request: EngineRequest) -> bool:
    return request.constraint is not None and bool(request.constraint.grammar)


class ConstraintStarter:
    """Has the executor compile constraints while their requests are queued, and hold no pages."""

    def __init__(
        self, commands: PendingCommands, fail: Callable[[Request, RequestError], None]
    ) -> None:
        self._commands = commands
        self._fail = fail
        self._ids = itertools.count()

    def start(self, requests: Iterable[Request]) -> None:
        """Those that have a constraint get a matcher, unless they have one."""
        for request in requests:
            if request.engine_request.constraint and not request.constraint:
                self._start(request)

    def drop(self, request: Request) -> None:
        if request.constraint:
            self._commands.submit(DropConstraint(request.constraint.id), lambda _: None)
            request.constraint = None

    def _start(self, request: Request) -> None:
        constraint = request.engine_request.constraint
        assert constraint
        handle = ConstraintHandle(next(self._ids))
        request.constraint = handle

        def started(first: FirstMask) -> None:
            if request.constraint is not handle:
                return
            if first.error:
                self._fail(request, invalid(first.error))
            else:
                handle.first_mask = first.bits

        self._commands.submit(StartConstraint(handle.id, constraint, request.output), started)
