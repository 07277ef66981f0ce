"""Every error that a client gets needs a cause in what happened to that very request."""

import math

from serving.errors import ErrorCode
from serving.scheduler.pace import MARGIN
from tests.serving.scheduler.rows import HUGE, MODEL, NAN


def has_cause(sim, call, error):
    if call.provoked:
        return True
    if error.code == ErrorCode.CORRUPT:
        return read_a_bad_copy(call) or could_not_be_cleared(sim, call)
    if error.code == ErrorCode.NOT_FINITE:
        return error.status == 500 and bool(call.damages & {NAN, HUGE})
    # These errors share a code or have none, because a client treats them all alike.
    causes = {
        "requests are waiting": found_a_full_queue,
        "cannot be prefilled": had_too_little_time,
        "timed out": waited_too_long,
        "aborted on the prefill worker": left_prefill,
        "workers differ": workers_differ,
        "does not answer": lost_touch,
        "has lost the request": lost_touch,
        "did not fetch the cache in time": lost_touch,
        "could not be fetched": lost_touch,
        "were not asked for": prefill_restarted,
    }
    return error.status == 503 and any(
        words in error.message and cause(sim, call, error) for words, cause in causes.items()
    )


def read_a_bad_copy(call):
    return bool(call.damages & {MODEL, NAN, HUGE})


def could_not_be_cleared(sim, call):
    """It read another copy of a damaged row, and no audit could say whether that copy was good."""
    read_a_relative = bool(call.ancestry & sim.spoiled_writers)
    return read_a_relative and (call.request.preempted or call.audit_failed)


def found_a_full_queue(sim, call, error):
    if call.request is None:  # Decode refused it at once.
        return len(call.decode.scheduler.queue) >= sim.setup.queue
    return call.refusals[error.message].requests >= sim.setup.queue


def waited_too_long(sim, call, error, still_needed=0):
    deadline = call.sent_at + call.decode.scheduler.decode_limits.prefill_timeout
    return sim.time + still_needed >= deadline - 1e-9


def had_too_little_time(sim, call, error):
    """At the slowest pace that its prefill worker has had."""
    tokens = call.refusals[error.message].tokens + len(call.truth)
    steps = tokens / sim.setup.step_tokens
    seconds = MARGIN * steps * sim.workers[call.engine_request.prefill].longest_step
    return waited_too_long(sim, call, error, seconds) or was_disturbed(sim, call, 60)


def left_prefill(sim, call, error):
    return call.left_prefill


def workers_differ(sim, call, error):
    return call.prefill.scheduler.limits.fingerprint != call.decode.limits.fingerprint


def prefill_restarted(sim, call, error):
    """A late `Open` begins the attempt again in the new process, which may cut other parcels."""
    return sim.crashed_at.get(call.engine_request.prefill, -math.inf) >= call.sent_at


def lost_touch(sim, call, error):
    troubled = any(sim.calls_by_ticket.get(ticket) is call for ticket in sim.troubled_tickets)
    return troubled or call.decode.stalled_until >= call.sent_at or was_disturbed(sim, call)


def was_disturbed(sim, call, seconds_before=0):
    """Whether either of its workers died or froze."""
    since = call.sent_at - seconds_before
    for worker in (call.prefill, call.decode):
        crashed = sim.crashed_at.get(worker.name, -math.inf) >= since
        froze = worker.node.frozen_until > 0 and worker.node.frozen_until >= since
        if worker.node.dead or crashed or froze:
            return True
    return False
