"""Every error that a client gets needs a cause in what happened to that very request."""

from serving.errors import ErrorCode
from serving.scheduler.pace import MARGIN
from tests.serving.scheduler.nodes import HUGE, MODEL, NAN


def has_cause(sim, call, error):
    if call.provoked:
        return True
    if error.code == ErrorCode.CORRUPT:
        return read_a_bad_copy(call) or could_not_be_cleared(sim, call)
    if error.status == 500:
        return "not finite" in error.message and bool(call.damages & {NAN, HUGE})
    causes = {
        "requests are waiting": found_a_full_queue,
        "cannot be prefilled": had_too_little_time,
        "timed out": waited_too_long,
        "aborted on the prefill worker": lambda *_: call.left_prefill,
        "workers differ": lambda *_: (
            call.prefill.scheduler.limits.fingerprint != call.decode.limits.fingerprint
        ),
        "does not answer": lost_touch,
        "has lost the request": lost_touch,
        "did not fetch the cache in time": lost_touch,
        "could not be fetched": lost_touch,
        "were not asked for": prefill_restarted,
    }
    return error.status == 503 and any(
        words in error.message and test(sim, call, error) for words, test in causes.items()
    )


def read_a_bad_copy(call):
    return bool(call.damages & {MODEL, NAN, HUGE})


def could_not_be_cleared(sim, call):
    """It read another copy of a row that was damaged, and no audit could say whether that was damaged too."""
    return bool(call.ancestry & sim.spoiled_writers) and (
        call.request.preempted or call.audit_failed
    )


def found_a_full_queue(sim, call, error):
    waiting = call.refusals[error.message][0] if call.request else len(call.decode.scheduler.queue)
    return waiting >= sim.setup.queue


def waited_too_long(sim, call, error, still_needed=0):
    return (
        sim.time + still_needed
        >= call.sent_at + call.decode.scheduler.decode_limits.prefill_timeout - 1e-9
    )


def had_too_little_time(sim, call, error):
    """At the slowest pace that its prefill worker has had."""
    prefill = sim.nodes[call.job.prefill]
    (_, ahead) = call.refusals[error.message]
    steps = (ahead + len(call.truth)) / sim.setup.step_tokens
    return waited_too_long(
        sim, call, error, MARGIN * steps * prefill.longest_step
    ) or was_disturbed(sim, call, 60)


def prefill_restarted(sim, call, error):
    """A late `Open` begins the attempt again in the new process, whose parcels need not fit those of the old one."""
    return sim.crashed_at.get(call.job.prefill, -1e9) >= call.sent_at


def lost_touch(sim, call, error):
    troubled = any(sim.tickets.get(ticket) is call for ticket in sim.troubled_tickets)
    return troubled or call.decode.stalled_until >= call.sent_at or was_disturbed(sim, call)


def was_disturbed(sim, call, seconds_before=0):
    """Whether either of its workers died or froze."""
    since = call.sent_at - seconds_before
    return any(
        node.dead
        or sim.crashed_at.get(node.name, -1e9) >= since
        or (node.frozen_until or -1e9) >= since
        for node in (call.prefill, call.decode)
    )
