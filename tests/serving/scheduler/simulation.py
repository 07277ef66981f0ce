"""Clients, faults and time for the simulated workers, all drawn from one seed."""

import functools
import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

from serving.errors import RequestError, drained
from serving.protocol.messages import EngineRequest
from serving.protocol.sampling import Sampling
from serving.routing.job import Caller
from serving.routing.retries import MAX_RETRIES
from serving.routing.tries import CORRUPTIONS
from serving.scheduler.handoff import Timing
from serving.scheduler.monitor import MonitorRules
from serving.scheduler.receiver import Receiver
from tests.serving.scheduler.calls import Call
from tests.serving.scheduler.causes import has_cause
from tests.serving.scheduler.decode_worker import Decode
from tests.serving.scheduler.gateway import Gateway, SharingJob
from tests.serving.scheduler.nodes import Node
from tests.serving.scheduler.prefill_worker import Prefill
from tests.serving.scheduler.rows import (
    DRAFTS,
    HUGE,
    MODEL,
    NAN,
    PAGE,
    VOCABULARY,
    Violation,
    continuation,
    expected_values,
)
from tests.serving.scheduler.steering import OPTIONS
from tests.serving.scheduler.store import Store


@dataclass(frozen=True)
class Setup:
    workers: int = 2  # Of each role.
    colocated: bool = False  # Each prefill worker shares a node with the one decode that it serves.
    ranks: int = 2
    prefill_pages: int = 40
    decode_pages: int = 32
    host_pages: int = 60
    storage_pages: int = 0
    context_length: int = 48
    step_tokens: int = 8
    running: int = 8
    queue: int = 16
    transit_pages: int = 64
    prefill_timeout: float = 4
    timing: Timing = field(default_factory=Timing)
    receiver: type = Receiver
    drafts: int = 0
    accept: float = 0.6  # The chance of each draft.
    monitor: MonitorRules = field(default_factory=MonitorRules)
    gateway: float = 0  # The share of random requests that go through it.
    steered: float = 0  # The share that have a constraint and penalties.
    compile_seconds: float = 0.05  # The most that a grammar usually takes.
    retries: int = MAX_RETRIES

    # Faults of the network, which colocated workers do not use.
    always_lose: tuple = ()  # Types of messages.
    lose: float = 0  # This and the next two are the chances for each message.
    repeat: float = 0
    delay: float = 0
    # The chances that a copy of pages is slow, and that a parcel's bytes change.
    stall: float = 0
    change_in_flight: float = 0
    slow_store: float = 0  # For each of its commands. Half of the slow ones time out.
    # The chances of other faults, with each new request.
    hang_up: float = 0
    crash: float = 0
    freeze: float = 0
    flush: float = 0
    stop: float = 0  # Decode is told to end the request early.
    change_at_rest: float = 0
    miscompute: float = 0


class Simulation:
    def __init__(self, seed, setup):
        self.random = random.Random(seed)
        self.setup = setup
        self.time = 0.0
        self.faulty = True
        self.counts = Counter()
        self.calls = []  # A request's index here is also its room, its seed and its id.
        self.workers = {}  # By name.
        self.transfer_servers = {}  # Every prefill worker that has ever run, by its address.
        self.values_by_key = {}
        self.calls_by_ticket = {}
        self.opened_at = {}  # By ticket.
        self.troubled_tickets = set()  # One of their messages was lost or late.
        self.crashed_at = {}
        self._events = []
        self._event_numbers = itertools.count()
        for index in range(setup.workers):
            prefill = {f"Prefill{index}": Prefill}
            decode = {f"Decode{index}": Decode}
            if setup.colocated:
                self._start_node(prefill | decode)
            else:
                self._start_node(prefill)
                self._start_node(decode)
        self.store = Store(self)

    @functools.cached_property
    def gateway(self):
        return Gateway(self)

    def at(self, time, action, counted=True):
        """Timers' ticks and the like are not `counted` as events."""
        heapq.heappush(self._events, (time, next(self._event_numbers), action, counted))

    def happens(self, probability):
        return self.faulty and probability > 0 and self.random.random() < probability

    def duration(self, usual, probability, longest):
        """Up to `usual` seconds or, with that probability, up to `longest`."""
        return self.random.uniform(0, longest if self.happens(probability) else usual)

    def run_until(self, condition, seconds=600):
        deadline = self.time + seconds
        while not condition():
            assert self.time < deadline, "the simulation is stuck"
            self.time, _, action, counted = heapq.heappop(self._events)
            if counted:
                self.counts["events"] += 1
            action()

    def run_for(self, seconds):
        end = self.time + seconds
        self.at(end, lambda: None)
        self.run_until(lambda: self.time >= end, seconds + 1)

    def load(self, events):
        """Sends random requests and faults until that many events have happened, then settles."""
        while self.counts["events"] < events:
            self.run_for(self.random.expovariate(6))
            self._random_call()
            # Soon after a request, so that it often falls in the middle of a reply.
            self.at(self.time + self.random.expovariate(12), self._random_fault)
        self.faulty = False
        self.settle()
        return self

    def settle(self):
        """Runs until every request has ended. Nothing may then be held."""
        self.run_until(self._is_idle)
        assert all(reply.ending for reply in self.gateway.replies)
        for worker in self.workers.values():
            assert not worker.budget.used
            for tree in worker.trees:
                tree.check_idle()
            for name, value in worker.scheduler.stats().items():
                if name.endswith("_total") and isinstance(value, int):
                    self.counts[name] += value
            for (tier,), count in worker.scheduler.stats()["kv_checksum_failures_total"].items():
                self.counts[f"{worker.role} {tier}"] += count
            if isinstance(worker, Decode):
                self.counts.update(worker.verdicts)
            else:
                assert not worker.exported, "a parcel was neither pulled nor withdrawn"

    def crash(self, name):
        """Kills that worker's process, and starts another in its place."""
        node = self.workers[name].node
        node.dead = True
        self._start_node({worker.name: type(worker) for worker in node.workers.values()})
        for worker in node.workers.values():
            self.crashed_at[worker.name] = self.time
        for call in list(self.calls):
            if call.decode.node is node:
                self._end(call, "lost")
                if call.listener:
                    call.listener.on_crash("decode")
            elif call.prefill.node is node and call.listener and not call.room_answered:
                call.listener.on_crash("prefill")

    def submit(
        self,
        prompt,
        max_tokens,
        prefill="Prefill0",
        decode="Decode0",
        salt="",
        scores_prompt=False,
        stops=(),
        spares=(),
        **steering,
    ):
        """Sends a request past the gateway."""
        number = len(self.calls)
        engine_request = EngineRequest(
            prompt=tuple(prompt),
            max_tokens=max_tokens,
            prefill=prefill,
            room=number,
            sampling=Sampling(seed=number),
            stop_tokens=frozenset(stops),
            salt=salt,
            scores_prompt=scores_prompt,
            id=str(number),
            spare_prefills=tuple(spares),
            **steering,
        )
        return self.send(engine_request, decode)

    def request(self, prompt, max_tokens, delivery="tokens", stop_after=None, **options):
        """Sends a request to the gateway, and returns its `Reply`."""
        job = SharingJob(Caller("job"), list(prompt), max_tokens, delivery=delivery, **options)
        return self.gateway.request(job, stop_after)

    def send(self, engine_request, decode):
        """Sends a request to both workers, which get it in either order."""
        prompt = engine_request.prompt
        salt = engine_request.salt
        truth = [*prompt, *continuation(salt, prompt, engine_request.max_tokens + 1)]
        call = Call(
            engine_request,
            truth,
            expected_values(salt, truth),
            self.workers[engine_request.prefill],
            self.workers[decode],
            sent_at=self.time,
        )
        self.calls.append(call)
        call.decode.node.later(self.random.uniform(0, 0.01), lambda: self._reach_decode(call))
        call.prefill.node.later(self.random.uniform(0, 0.01), lambda: self._reach_prefill(call))
        return call

    def hang_up(self, call, on_decode=True, on_prefill=True):
        def close_decode():
            self._end(call, "hung up")
            if call.request:
                call.decode.scheduler.cancel(call.request)

        def close_prefill():
            call.room_answered = True
            call.left_prefill = True
            call.prefill.scheduler.hang_up(call.engine_request.room)

        if on_decode:
            call.decode.node.later(0, close_decode)
        if on_prefill:
            call.prefill.node.later(0, close_prefill)

    def stop(self, call, error=None):
        def stop_on_decode():
            if call.request:
                call.stopped = True
                call.decode.scheduler.stop(call.request, error)

        call.decode.node.later(0, stop_on_decode)

    def _start_node(self, worker_types):
        node = Node(self)
        for name, worker_type in worker_types.items():
            self.workers[name] = worker_type(node, name)

    def _is_idle(self):
        if not all(call.has_ended_on_both_workers for call in reversed(self.calls)):
            return False
        return all(worker.is_idle() for worker in self.workers.values())

    def _reach_decode(self, call):
        if call.ending:
            return
        emit = functools.partial(self._emit, call)
        try:
            call.request = call.decode.scheduler.submit(call.engine_request, emit)
        except RequestError as error:
            emit(error)

    def _reach_prefill(self, call):
        def answer(outcome):
            call.room_answered = True
            call.prefill_outcome = outcome
            if call.listener and isinstance(outcome, RequestError):
                call.listener.on_error("prefill", outcome)

        if call.room_answered:
            return
        try:
            call.prefill.scheduler.rooms.wait(call.engine_request.room, answer)
        except RequestError as error:
            answer(error)

    def _random_call(self):
        """Most prompts continue an earlier conversation, or branch off it."""
        rng = self.random
        longest = self.setup.context_length - 12
        earlier = []
        if self.calls and rng.random() < 0.7:
            earlier = rng.choice(self.calls[-20:]).truth
        prefix = earlier[: rng.randint(0, longest)]
        prompt = prefix + rng.choices(range(VOCABULARY), k=rng.randint(1, 16))
        prompt = prompt[:longest]
        max_tokens = rng.randint(0, 30)
        salt = rng.choice(["", "", "", "other"])
        scores_prompt = rng.random() < 0.05
        stops = [rng.randrange(VOCABULARY)] if rng.random() < 0.25 else []
        steering = OPTIONS if self.happens(self.setup.steered) else {}
        if rng.random() < self.setup.gateway:
            reply = self.request(
                prompt,
                max_tokens,
                delivery=rng.choice(["tokens", "tokens", "whole"]),
                stop_after=rng.randint(1, 30) if rng.random() < 0.2 else None,
                cache_salt=salt,
                scores_prompt=scores_prompt,
                stop_tokens=frozenset(stops),
                **steering,
            )
            for call in reply.calls:
                self._random_mishap(call)
            return
        prefill, decode, spares = self._random_workers()
        call = self.submit(
            prompt, max_tokens, prefill, decode, salt, scores_prompt, stops, spares, **steering
        )
        self._random_mishap(call)

    def _random_workers(self):
        """A prefill worker, a decode worker, and spare prefill workers."""
        rng = self.random
        indices = range(self.setup.workers)
        if self.setup.colocated:
            index = rng.choice(indices)
            return f"Prefill{index}", f"Decode{index}", []
        prefill, *spares = (f"Prefill{index}" for index in rng.sample(indices, len(indices)))
        return prefill, f"Decode{rng.choice(indices)}", rng.choice([spares, []])

    def _random_mishap(self, call):
        """Only the gateway hangs up on its tries, or stops them with no error."""
        rng = self.random
        if not call.listener and self.happens(self.setup.hang_up):
            sides = rng.choice([(True, True), (True, False), (False, True)])
            self.at(self.time + rng.expovariate(8), lambda: self.hang_up(call, *sides))
        if self.happens(self.setup.stop):
            error = drained() if call.listener or rng.random() < 0.5 else None
            self.at(self.time + rng.expovariate(8), lambda: self.stop(call, error))
        if self.happens(self.setup.miscompute):
            first_page = rng.randrange(len(call.truth)) // PAGE
            pages = range(first_page, first_page + rng.randint(1, 16))
            call.miscompute(rng.choice([MODEL, DRAFTS] * 4 + [NAN, HUGE]), pages)

    def _random_fault(self):
        worker = self.random.choice(list(self.workers.values()))
        node = worker.node
        if self.happens(self.setup.crash):
            self.crash(worker.name)
        elif self.happens(self.setup.freeze):
            node.frozen_until = max(node.frozen_until, self.time + self.random.uniform(0, 25))
        elif self.happens(self.setup.flush):
            namespace = self.random.choice([None, "", "other"])
            node.later(0, lambda: worker.scheduler.flush(namespace))
        if self.happens(self.setup.change_at_rest):
            worker.change_at_random()
            self.store.spoil_at_random()

    def _emit(self, call, output):
        self._check_output(call, output)
        if call.listener and isinstance(output, RequestError):
            call.listener.on_error("decode", output)
        elif call.listener:
            call.listener.on_output(output)

    def _check_output(self, call, output):
        assert not call.ending, "a request had an output after its end"
        if isinstance(output, RequestError):
            complaint = f"request {call.engine_request.room} failed for no cause: {output.message}"
            assert has_cause(self, call, output), complaint
            if call.is_tainted and output.code not in CORRUPTIONS:
                raise Violation("a reply from changed bytes ended in an error that is resumed")
            self.counts[output.code or f"status {output.status}"] += 1
            self._end(call, output)
            return
        scored = []
        for block in output.prompt:
            scored += [token.id for token in block.unpack()]
        is_cut_short = call.stopped and not output.tokens and output.finish == "stop"
        expects_scores = call.engine_request.scores_prompt and not (call.output or is_cut_short)
        assert scored == (list(call.engine_request.prompt[1:]) if expects_scores else [])
        for token in output.tokens:
            self._note_token(call, token)
        if call.request.cache:
            call.rank = call.request.cache.rank
        call.cached = output.cached_tokens
        call.accepted += output.accepted
        if output.finish:
            if call.is_tainted:
                raise Violation("a reply from changed bytes ended as a success")
            if is_cut_short:
                assert call.output == call.expected[0][: len(call.output)]
            else:
                assert (call.output, output.finish) == call.expected
            self.counts[output.finish] += 1
            self._end(call, "finished")

    def _note_token(self, call, token):
        """Only a change in decode's pool, after the request found the page, may reach a client."""
        call.output.append(token.id)
        call.tickets.add(token.ticket)
        if not token.taint:
            return
        call.is_tainted = True
        self.counts["tainted tokens"] += 1
        if token.taint.place != "decode" or token.taint.time < self.opened_at[token.ticket]:
            raise Violation("a token came from a page that was damaged before its first check")

    def _end(self, call, ending):
        if not call.ending:
            call.ending = ending
            call.ended_at = self.time
            self.counts["failed" if isinstance(ending, RequestError) else ending] += 1
