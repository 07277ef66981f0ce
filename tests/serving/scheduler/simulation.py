"""Clients, faults, a clock and a network for `nodes`, all drawn from one seed."""

import functools
import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

from serving.errors import RequestError
from serving.protocol.messages import EngineRequest
from serving.protocol.sampling import Sampling
from serving.scheduler.handoff import Timing
from serving.scheduler.monitor import MonitorRules
from serving.scheduler.receiver import Receiver
from tests.serving.scheduler.causes import has_cause
from tests.serving.scheduler.nodes import VOCABULARY, Decode, Prefill, digests, rows_of


@dataclass(frozen=True)
class Setup:
    workers: int = 2  # Of each role.
    ranks: int = 2
    prefill_pages: int = 40
    decode_pages: int = 32
    host_pages: int = 60
    context_length: int = 48
    step_tokens: int = 8
    running: int = 8
    queue: int = 16
    parcel_pages: int = 64
    prefill_timeout: float = 4
    timing: Timing = field(default_factory=Timing)
    receiver: type = Receiver
    drafts: int = 0
    accept: float = 0.6  # The chance of each draft.
    monitor: MonitorRules = field(default_factory=MonitorRules)
    # Faults, each as a probability: of a message, of a copy, or with each new request.
    lose: float = 0
    repeat: float = 0
    delay: float = 0
    stall: float = 0
    hang_up: float = 0
    crash: float = 0
    freeze: float = 0
    flush: float = 0
    damage: float = 0
    always_lose: tuple = ()


@dataclass(eq=False)
class Call:
    """A client's request, and what it must get."""

    job: EngineRequest
    truth: list  # The prompt and all that follows it.
    rows: list
    prefill: Prefill
    decode: Decode
    request: object = None
    output: list = field(default_factory=list)
    cached: int = 0
    accepted: int = 0
    ending: object = None
    ended_at: float = 0
    room_answered: bool = False
    # What may explain an error.
    sent_at: float = 0
    damages: set = field(default_factory=set)  # Of the rows that it read.
    ancestry: int = 0  # Of those rows.
    audit_failed: bool = False
    left_prefill: bool = False
    refusals: dict = field(
        default_factory=dict
    )  # By prefill's reason: the requests and tokens that it then had.
    provoked: bool = False  # A test did something to it that is no fault of the simulation's.

    def note(self, rows):
        """Notes rows that it reads, and gives their kinds of damage."""
        damages = {row.damage for row in rows}
        self.damages |= damages
        for row in rows:
            self.ancestry |= row.ancestry
        return damages

    def note_refusal(self, reason, prefill):
        tokens = sum(task.remaining for task in (*prefill.queue, *prefill.running))
        self.refusals.setdefault(reason, (len(prefill.queue), tokens))

    @property
    def expected(self):
        """Its whole output, and why that ends."""
        output = self.truth[len(self.job.prompt) : self.decode.limits.context_length][
            : self.job.max_tokens
        ]
        for count, token in enumerate(output, 1):
            if token in self.job.stop_tokens:
                return output[:count], "stop"
        return output, "length"


class Simulation:
    def __init__(self, seed, setup):
        self.random = random.Random(seed)
        self.setup = setup
        self.time = 0.0
        self.counts = Counter()
        self.calls = []
        self.transfers = {}
        self.faulty = True
        self._heap = []
        self._order = itertools.count()
        self.nodes = {}
        self.pages = {}
        self.tickets = {}
        self.troubled_tickets = set()
        self.crashed_at = {}
        self.writers = itertools.count()
        self.spoiled_writers = 0
        for i, kind in itertools.product(range(setup.workers), (Prefill, Decode)):
            self.nodes[f"{kind.__name__}{i}"] = kind(self, f"{kind.__name__}{i}")

    def at(self, time, action, counted=True):
        heapq.heappush(self._heap, (time, next(self._order), action, counted))

    def happens(self, probability):
        return self.faulty and probability > 0 and self.random.random() < probability

    def duration(self, usual, probability, longest):
        return self.random.uniform(0, longest if self.happens(probability) else usual)

    def run_until(self, condition, seconds=600):
        deadline = self.time + seconds
        while not condition():
            assert self.time < deadline, "the simulation is stuck"
            self.time, _, action, counted = heapq.heappop(self._heap)
            self.counts["events"] += counted  # Timers' ticks do not count.
            action()

    def run_for(self, seconds):
        self.at(end := self.time + seconds, lambda: None)
        self.run_until(lambda: self.time >= end, seconds + 1)

    def load(self, events):
        """Random requests and faults until that many events have happened. Then everything must end and be released."""
        while self.counts["events"] < events:
            self.run_for(self.random.expovariate(6))
            self._random_call()
            node = self.random.choice(list(self.nodes.values()))
            if self.happens(self.setup.crash):
                self.crash(node.name)
            elif self.happens(self.setup.freeze):
                node.frozen_until = max(node.frozen_until, self.time + self.random.uniform(0, 25))
            elif self.happens(self.setup.flush):
                node.later(
                    0,
                    functools.partial(
                        node.scheduler.flush, self.random.choice([None, "", "other"])
                    ),
                )
            elif self.happens(self.setup.damage):
                node.spoil_at_random()
        self.faulty = False
        self.settle()
        return self

    def settle(self):
        def ended(call):
            return call.ending and (call.room_answered or call.prefill.dead)

        self.run_until(
            lambda: (
                all(map(ended, reversed(self.calls)))
                and all(n.is_idle() for n in self.nodes.values())
            )
        )
        for node in self.nodes.values():
            assert not node.budget.used
            for tree in node.trees:
                tree.check_idle()
            stats = node.scheduler.stats()
            self.counts.update(
                {k: v for k, v in stats.items() if k.endswith("_total") and isinstance(v, int)}
            )
        self.counts += sum(
            (node.verdicts for node in self.nodes.values() if isinstance(node, Decode)), Counter()
        )

    def crash(self, name):
        old = self.nodes[name]
        old.dead = True
        self.nodes[name] = type(old)(self, name)
        self.crashed_at[name] = self.time
        for call in self.calls:
            if call.decode is old:
                self._end(call, "lost")

    def submit(
        self,
        prompt,
        max_tokens,
        prefill="Prefill0",
        decode="Decode0",
        salt="",
        scores_prompt=False,
        stops=(),
    ):
        """Sends a job to both workers, in either order."""
        truth = list(prompt)
        for _ in range(max_tokens + 1):
            truth.append(digests(salt, truth)[-1] % VOCABULARY)
        number = len(self.calls)
        sampling = Sampling(seed=number)
        job = EngineRequest(
            tuple(prompt),
            max_tokens,
            prefill,
            number,
            sampling,
            frozenset(stops),
            salt,
            scores_prompt,
            str(number),
        )
        call = Call(
            job,
            truth,
            rows_of(salt, truth),
            self.nodes[prefill],
            self.nodes[decode],
            sent_at=self.time,
        )
        self.calls.append(call)

        def reach_decode():
            try:
                if not call.ending:
                    call.request = call.decode.scheduler.submit(
                        job, functools.partial(self._hear, call)
                    )
            except RequestError as error:
                self._hear(call, error)

        def reach_prefill():
            try:
                if not call.room_answered:
                    call.prefill.scheduler.rooms.wait(
                        number, lambda _: setattr(call, "room_answered", True)
                    )
            except RequestError:
                call.room_answered = True

        call.decode.later(self.random.uniform(0, 0.01), reach_decode)
        call.prefill.later(self.random.uniform(0, 0.01), reach_prefill)
        return call

    def hang_up(self, call, on_decode=True, on_prefill=True):
        def close_decode():
            self._end(call, "hung up")
            if call.request:
                call.decode.scheduler.cancel(call.request)

        def close_prefill():
            call.room_answered = call.left_prefill = True
            call.prefill.scheduler.hang_up(call.job.room)

        if on_decode:
            call.decode.later(0, close_decode)
        if on_prefill:
            call.prefill.later(0, close_prefill)

    def _random_call(self):
        """Most prompts continue an earlier conversation, or branch off it."""
        choice = self.random
        longest = self.setup.context_length - 12
        earlier = (
            choice.choice(self.calls[-20:]).truth if self.calls and choice.random() < 0.7 else []
        )
        prompt = earlier[: choice.randint(0, longest)] + choice.choices(
            range(VOCABULARY), k=choice.randint(1, 16)
        )
        prefill, decode = (
            f"{role}{choice.randrange(self.setup.workers)}" for role in ("Prefill", "Decode")
        )
        options = {
            "salt": choice.choice(["", "", "", "other"]),
            "scores_prompt": choice.random() < 0.05,
            "stops": [choice.randrange(VOCABULARY)] if choice.random() < 0.25 else [],
        }
        call = self.submit(prompt[:longest], choice.randint(0, 30), prefill, decode, **options)
        if self.happens(self.setup.hang_up):
            sides = choice.choice([(True, True), (True, False), (False, True)])
            self.at(self.time + choice.expovariate(8), lambda: self.hang_up(call, *sides))

    def _hear(self, call, output):
        assert not call.ending, "a request spoke after its end"
        if isinstance(output, RequestError):
            assert has_cause(self, call, output), (
                f"request {call.job.room} failed for no cause: {output.message}"
            )
            self.counts[output.code or f"status {output.status}"] += 1
            self._end(call, output)
            return
        length = len(call.job.prompt)
        scored = call.truth[1:length] if call.job.scores_prompt and not call.output else []
        assert [token.id for block in output.prompt for token in block.unpack()] == scored
        call.output += [token.id for token in output.tokens]
        call.cached = output.cached_tokens
        call.accepted = call.accepted + output.accepted
        if output.finish:
            assert (call.output, output.finish) == call.expected
            self.counts[output.finish] += 1
            self._end(call, "finished")

    def _end(self, call, ending):
        if not call.ending:
            call.ending = ending
            call.ended_at = self.time
            self.counts["failed" if isinstance(ending, RequestError) else ending] += 1
