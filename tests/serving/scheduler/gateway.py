"""The gateway's real retries, pool and worker handles, on the fake clock.

This stands in for their asynchronous part, which is `dispatch` and `WorkerHandle.watch`.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from serving.errors import RequestError
from serving.protocol.sampling import Sampling
from serving.routing.job import Job
from serving.routing.link_errors import broke_off
from serving.routing.pool import WorkerPool
from serving.routing.retries import RetryBudget
from serving.routing.tries import JobTries, Try
from serving.routing.worker import POLL_SECONDS, WorkerFailure, WorkerHandle
from tests.serving.scheduler.rows import Violation

WORKER_TIMEOUT = 12


class Info(NamedTuple):
    """All that the pool reads of a `WorkerInfo`."""

    fingerprint: str
    context_length: int


class SharingJob(Job):
    """It shares pages with the requests that are sent straight to the workers."""

    @property
    def worker_salt(self):
        return self.cache_salt


@dataclass(eq=False)
class Reply:
    """A job, and what its client has had."""

    job: Job
    tries: JobTries
    stop_after: int | None  # So many tokens complete a stop string.
    calls: list = field(default_factory=list)  # One for each try.
    sent: list = field(default_factory=list)
    ending: object = None  # "finished" or an error.
    # A worker was lost with damage that it had not yet found. Nothing can check those tokens.
    is_unverifiable: bool = False

    @property
    def output(self):
        return [token.id for token in self.sent]


class RunningTry:
    """It hears of everything that happens to its call."""

    def __init__(self, gateway, reply, try_: Try):
        self.gateway = gateway
        self.reply = reply
        self.try_ = try_
        self.unsent = []
        self.has_output = False
        self.is_over = False
        request = try_.request
        assert request.sampling == reply.job.sampling
        assert request.num_resumed == len(reply.sent)
        # The fake model tells requests apart by their seeds.
        request = replace(request, sampling=Sampling(seed=request.room))
        self.call = gateway.sim.send(request, try_.pair.decode.name)
        self.call.listener = self
        reply.calls.append(self.call)
        for worker in try_.pair.workers:
            worker.dependents.add(self.fail)

    def on_output(self, output):
        if self.is_over:
            return
        reply = self.reply
        if not self.has_output:
            self.has_output = True
            self.try_.pair.prefill.dependents.discard(self.fail)
            if not self.call.room_answered:
                self.gateway.sim.hang_up(self.call, on_decode=False)
        self.unsent += output.tokens
        tokens = [*reply.sent, *self.unsent]
        has_stop_string = reply.stop_after is not None and len(tokens) >= reply.stop_after
        if output.finish:
            self._close()
            reply.sent = tokens[: reply.stop_after]
            self.gateway.finish(reply)
        elif has_stop_string:
            self.gateway.sim.stop(self.call)
        elif reply.job.delivery != "whole":
            reply.sent = tokens
            self.unsent = []

    def on_error(self, role, error):
        if self.is_over or (role == "prefill" and self.has_output):
            return
        self.fail(getattr(self.try_.pair, role).note_error(error, self.has_output))

    def on_crash(self, role):
        self.on_error(role, broke_off(role))

    def fail(self, failure):
        self._close()
        self.gateway.sim.hang_up(self.call)
        reply = self.reply
        assert isinstance(failure, WorkerFailure), f"a worker refused a try: {failure.message}"
        if failure.is_loss and not failure.is_absence and self.call.is_tainted:
            reply.is_unverifiable = True
        try_ = reply.tries.next_try(self.try_, failure, reply.output, self.has_output)
        if try_ is None:
            self.gateway.end(reply, failure)
        else:
            self.gateway.sim.counts["resumed" if reply.sent else "retried"] += 1
            RunningTry(self.gateway, reply, try_)

    def _close(self):
        self.is_over = True
        for worker in self.try_.pair.workers:
            worker.dependents.discard(self.fail)


class Gateway:
    def __init__(self, sim):
        self.sim = sim
        self.replies = []
        self._budget = RetryBudget(sim.setup.retries)
        handles = {"prefill": [], "decode": []}
        for name, worker in sim.workers.items():
            handles[worker.role].append(WorkerHandle(None, worker.role, name, name, ""))
        self._pool = WorkerPool(**handles)
        self._infos = {handle: self._info(handle) for handle in self._pool.workers}
        self._poll()

    def request(self, job, stop_after=None):
        tries = JobTries(job, self._pool, self._budget, new_room=lambda: len(self.sim.calls))
        reply = Reply(job, tries, stop_after)
        self.replies.append(reply)
        try:
            RunningTry(self, reply, tries.first_try())
        except RequestError as error:
            assert not all(worker.info for worker in self._pool.workers)
            self.end(reply, error)
        return reply

    def finish(self, reply):
        """However many tries it took, it has the tokens that the first should have given."""
        expected, _ = reply.calls[0].expected
        assert reply.output == expected[: reply.stop_after]
        if any(token.taint for token in reply.sent) and not reply.is_unverifiable:
            raise Violation("a reply was resumed from tokens that came from changed bytes")
        self.end(reply, "finished")

    def end(self, reply, ending):
        reply.ending = ending
        self.sim.counts["replies finished" if ending == "finished" else "replies failed"] += 1

    def _info(self, handle):
        setup = self.sim.setup
        # Colocated workers pair only with each other.
        fingerprint = handle.name[-1] if setup.colocated else "same"
        return Info(fingerprint, setup.context_length)

    def _poll(self):
        for handle in self._pool.workers:
            node = self.sim.workers[handle.name].node
            if self.sim.time >= node.frozen_until:
                handle.info = self._infos[handle]
                handle._silent_seconds = 0
                continue
            handle._silent_seconds += POLL_SECONDS
            if handle._silent_seconds > WORKER_TIMEOUT:
                handle.info = None
                # A set has no order that a seed could repeat.
                for fail in sorted(handle.dependents, key=_room):
                    fail(WorkerFailure(handle, f"{handle.name} has not answered", is_loss=True))
        self.sim.at(self.sim.time + POLL_SECONDS, self._poll, counted=False)


def _room(fail):
    return fail.__self__.try_.request.room
