"""The real schedulers, slots, trees and hand-off, with a fake clock, network and executors.

A fake row names the salt and every token up to its own, and the token after it. So a row that is foreign, stale or
missing differs from the one that its reader expects, and every step checks every row that it reads.
Each page is also checked as it is shared, in case nobody reads it.
"""

import functools
import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

from kvstore.prefix_tree import extend_keys
from serving.errors import RequestError
from serving.scheduler.base import Limits
from serving.scheduler.commands import (
    Chunk,
    Commit,
    DecodeStep,
    Export,
    PrefillStep,
    Pull,
    Sampling,
    Source,
    Token,
    WriteBack,
)
from serving.scheduler.decode import DecodeLimits, DecodeScheduler, Job
from serving.scheduler.handoff import Open, Timing
from serving.scheduler.prefill import PrefillLimits, PrefillScheduler
from serving.scheduler.receiver import Receiver

PAGE, VOCABULARY, TICK = 2, 3, 0.25


class Violation(AssertionError):
    """A request read a row that is not its own, or such a row was shared."""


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
    # Faults, each as a probability: of a message, of a copy, or with each new request.
    lose: float = 0
    repeat: float = 0
    delay: float = 0
    stall: float = 0
    hang_up: float = 0
    crash: float = 0
    freeze: float = 0
    flush: float = 0
    always_lose: tuple = ()


@dataclass(eq=False)
class Call:
    """A client's request, and what it must get."""

    job: Job
    truth: list  # The prompt and all that follows it.
    rows: list
    prefill: "Prefill"
    decode: "Decode"
    request: object = None
    output: list = field(default_factory=list)
    cached: int = 0
    ending: object = None
    ended_at: float = 0
    room_answered: bool = False


class Node:
    """One worker's process, and its scheduler's `World`."""

    def __init__(self, sim, name, pages):
        self.sim, self.name, self.dead, self.frozen_until, self._busy_until = sim, name, False, 0, 0
        self._started, self._checked, s = [], {}, sim.setup
        self.limits = Limits("same", PAGE, pages, s.context_length, VOCABULARY, s.queue, s.parcel_pages, s.timing)
        self.later(TICK, self._tick, counted=False)

    def now(self):
        return self.sim.time

    def random_id(self):
        return self.sim.random.getrandbits(63)

    def later(self, delay, action, counted=True):
        def happen():
            if self.sim.time < self.frozen_until:
                self.sim.at(self.frozen_until, happen, counted=False)
            elif not self.dead:
                action()
                self.scheduler.plan()
                self.check()

        self.sim.at(self.sim.time + delay, happen, counted)

    def send(self, peer, message):
        sim, setup = self.sim, self.sim.setup
        sim.counts[type(message).__name__] += 1
        if isinstance(message, setup.always_lose) or sim.happens(setup.lose):
            return

        def arrive():
            node = sim.nodes[peer]
            node.later(0, lambda: node.deliver(self.name, message))

        for _ in range(1 + sim.happens(setup.repeat)):
            sim.at(sim.time + sim.duration(0.005, setup.delay, 12), arrive, counted=False)

    def execute(self, number, command):
        """Commands start in order. A copy ends whenever it likes."""
        self.sim.counts[type(command).__name__] += 1
        self._busy_until = max(self._busy_until, self.sim.time, self.frozen_until) + self.cost(command)
        self._started.append((number, command))
        self.later(self._busy_until - self.sim.time, self._run_next)

    def cost(self, command):
        return self.sim.random.uniform(1e-4, 0.01)

    def _run_next(self):
        number, command = self._started.pop(0)
        self.run(command, lambda result=None: self.scheduler.commands.complete(number, result))

    def compute(self, pool, chunk):
        call = self.sim.calls[chunk.sampling.seed]
        read = [row for page in chunk.pages for row in pool[page]][: chunk.start]
        if read != call.rows[: chunk.start]:
            raise Violation(f"request {chunk.sampling.seed} read a foreign row on {self.name}")
        end = chunk.start + len(chunk.tokens)
        assert list(chunk.tokens) == call.truth[chunk.start : end]
        assert chunk.next_token in (None, call.truth[end])
        for position in range(chunk.start, end):
            pool[chunk.pages[position // PAGE]][position % PAGE] = call.rows[position]
        first = chunk.start + 1 if chunk.scores_prompt else end + (chunk.next_token is not None)
        return [Token(token, -1.0) for token in call.truth[first : end + 1]]

    def check(self):
        for tree in self.trees:
            assert tree.in_use + tree.available == tree.slots.count
        assert self.budget.used <= self.limits.parcel_pages
        for tree, pool in zip(self.trees, self.pools, strict=False):
            shared = set(tree._by_key.items())
            for key, slot in shared - self._checked.get(tree, set()):
                if pool[slot] != self.sim.pages[key]:
                    raise Violation(f"{self.name} shared a page that holds foreign rows")
            self._checked[tree] = shared

    def expect(self, call):
        """Notes what the pages of a request must hold, under this worker's keys for them."""
        for i, key in enumerate(extend_keys([], self.scheduler.epoch.salt(call.job.salt), call.truth, PAGE)):
            self.sim.pages[key] = call.rows[i * PAGE : (i + 1) * PAGE]

    def deliver(self, peer, message):
        if isinstance(message, Open):
            self.expect(self.sim.calls[message.sampling.seed])
        self.scheduler.receive(peer, message)

    def _tick(self):
        self.scheduler.tick()
        self.later(TICK, self._tick, counted=False)


def blank(pages):
    return [[None] * PAGE for _ in range(pages)]


class Prefill(Node):
    def __init__(self, sim, name):
        s = sim.setup
        super().__init__(sim, name, s.prefill_pages)
        self.pool, self.host, self.offers = blank(s.prefill_pages), blank(s.host_pages), {}
        self.pools = [self.pool]  # The host tier's pages are shared before they are written.
        own = PrefillLimits(s.step_tokens, 6, 3, s.prefill_pages, 2, s.host_pages, s.prefill_timeout + 30)
        sim.transfers[address := f"{name}:{self.random_id()}"] = self
        self.scheduler = PrefillScheduler(self.limits, own, self, (Source(address, (0,)),))
        self.trees, self.budget = [self.scheduler.tree, self.scheduler.host.tree], self.scheduler.sender.budget

    def run(self, command, done):
        match command:
            case PrefillStep(chunks, load):
                self.sim.counts["loaded"] += len(load.host)
                for device, host in zip(load.device, load.host, strict=True):
                    self.pool[device] = list(self.host[host])
                done([self.compute(self.pool, chunk) for chunk in chunks])
            case Export(parcel, pages, seconds):
                self.offers[parcel] = self.sim.time + seconds, [list(self.pool[page]) for page in pages]
                done()
            case WriteBack(copy):

                def land():
                    """Reads the device's pages as late as it can."""
                    for device, host in zip(copy.device, copy.host, strict=True):
                        self.host[host] = list(self.pool[device])
                    done()

                self.later(self.sim.duration(0.02, self.sim.setup.stall, 3), land)

    def is_idle(self):
        s = self.scheduler
        return not (s.queue or s.running or s.commands or s.sender.attempts)


class Decode(Node):
    def __init__(self, sim, name):
        s = sim.setup
        super().__init__(sim, name, s.decode_pages)
        self.pools, self.staged = [blank(s.decode_pages) for _ in range(s.ranks)], {}
        self.scheduler = DecodeScheduler(
            self.limits, DecodeLimits(s.ranks, s.running, s.prefill_timeout), self, s.receiver
        )
        self.trees, self.budget = self.scheduler.trees, self.scheduler.receiver.staging

    def run(self, command, done):
        match command:
            case DecodeStep(ranks):
                self.previous = [[self._chunk(rank, row) for row in rows] for rank, rows in enumerate(ranks)]
                pairs = zip(self.pools, self.previous, strict=True)
                done([[self.compute(pool, chunk)[0] for chunk in chunks] for pool, chunks in pairs])
            case Pull(parcel, _, (source,), _, seconds):
                peer = self.sim.transfers[source.address]
                expires, pages = peer.offers.pop(parcel, (0, None))
                if peer.dead or self.sim.time > expires:
                    self.later(seconds, lambda: done(False))
                    return
                self.staged[parcel] = pages
                frozen = max(peer.frozen_until - self.sim.time, 0)
                self.later(frozen + self.sim.duration(0.02, self.sim.setup.stall, 16), lambda: done(True))
            case Commit(parcel, rank, pages):
                for page, rows in zip(pages, self.staged.pop(parcel, ()), strict=bool(pages)):
                    self.pools[rank][page] = rows
                done()

    def _chunk(self, rank, row):
        earlier = self.previous[rank][row.earlier].pages[: row.first_page] if row.first_page else ()
        return Chunk((row.token,), row.position, earlier + row.pages, row.sampling)

    def is_idle(self):
        s = self.scheduler
        return not (s.queue or any(s.seated) or s.commands or s.receiver.attempts or self.staged or self.budget.used)


class Simulation:
    def __init__(self, seed, setup):
        self.random, self.setup, self.time = random.Random(seed), setup, 0.0
        self.counts, self.calls, self.transfers, self.faulty = Counter(), [], {}, True
        self._heap, self._order = [], itertools.count()
        self.nodes, self.pages = {}, {}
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
                node.later(0, node.scheduler.flush)
        self.faulty = False
        self.settle()
        return self

    def settle(self):
        def ended(call):
            return call.ending and (call.room_answered or call.prefill.dead)

        self.run_until(lambda: all(map(ended, reversed(self.calls))) and all(n.is_idle() for n in self.nodes.values()))
        for node in self.nodes.values():
            assert not node.budget.used
            for tree in node.trees:
                tree.check_idle()
            self.counts.update({k: v for k, v in node.scheduler.stats().items() if k.endswith("_total")})

    def crash(self, name):
        old = self.nodes[name]
        old.dead, self.nodes[name] = True, type(old)(self, name)
        for call in self.calls:
            if call.decode is old:
                self._end(call, "lost")

    def submit(self, prompt, max_tokens, prefill="Prefill0", decode="Decode0", salt="", scores_prompt=False):
        """Sends a job to both workers, in either order."""
        truth, digests = list(prompt), [hash(tuple(salt.encode()))]
        for position in range(len(prompt) + max_tokens):
            digests.append(hash((digests[-1], truth[position])))
            if position + 1 == len(truth):
                truth.append(digests[-1] % VOCABULARY)
        number = len(self.calls)
        job = Job(tuple(prompt), max_tokens, prefill, number, Sampling(seed=number), frozenset(), salt, scores_prompt)
        call = Call(job, truth, list(zip(digests[1:], truth[1:], strict=True)), self.nodes[prefill], self.nodes[decode])
        self.calls.append(call)

        def reach_decode():
            try:
                if not call.ending:
                    call.decode.expect(call)
                    call.request = call.decode.scheduler.submit(job, functools.partial(self._hear, call))
            except RequestError as error:
                self._end(call, error)

        def reach_prefill():
            try:
                if not call.room_answered:
                    call.prefill.scheduler.rooms.wait(number, lambda _: setattr(call, "room_answered", True))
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
            call.room_answered = True
            call.prefill.scheduler.hang_up(call.job.room)

        if on_decode:
            call.decode.later(0, close_decode)
        if on_prefill:
            call.prefill.later(0, close_prefill)

    def _random_call(self):
        """Most prompts continue an earlier conversation, or branch off it."""
        choice, longest = self.random, self.setup.context_length - 12
        earlier = choice.choice(self.calls[-20:]).truth if self.calls and choice.random() < 0.7 else []
        prompt = earlier[: choice.randint(0, longest)] + choice.choices(range(VOCABULARY), k=choice.randint(1, 16))
        prefill, decode = (f"{role}{choice.randrange(self.setup.workers)}" for role in ("Prefill", "Decode"))
        options = {"salt": choice.choice(["", "", "", "other"]), "scores_prompt": choice.random() < 0.05}
        call = self.submit(prompt[:longest], choice.randint(0, 30), prefill, decode, **options)
        if self.happens(self.setup.hang_up):
            sides = choice.choice([(True, True), (True, False), (False, True)])
            self.at(self.time + choice.expovariate(8), lambda: self.hang_up(call, *sides))

    def _hear(self, call, output):
        assert not call.ending, "a request spoke after its end"
        if isinstance(output, RequestError):
            assert output.status == 503, output.message
            self._end(call, output)
            return
        length = len(call.job.prompt)
        scored = call.truth[1:length] if call.job.scores_prompt and not call.output else []
        assert [token.id for token in output.prompt] == scored
        call.output += [token.id for token in output.tokens]
        call.cached = output.cached_tokens
        if output.finish:
            assert call.output == call.truth[length : min(length + call.job.max_tokens, self.setup.context_length)]
            self._end(call, "finished")

    def _end(self, call, ending):
        if not call.ending:
            call.ending, call.ended_at = ending, self.time
            self.counts["failed" if isinstance(ending, RequestError) else ending] += 1
