"""Prefill and decode as the real schedulers over fake executors.

A fake row's value names the salt and every token up to its own, and the token after it. So a row that is foreign, stale
or missing differs from the one that its reader expects, and every step checks every row that it reads.
Each page is also checked as it is shared, in case nobody reads it.

Damage is another matter: no guard prevents it, so a damaged row keeps its value, and says how it is damaged.
"""

import functools
import itertools
import math
import operator
from collections import Counter
from typing import NamedTuple

from kvstore.host_tier import HostTier
from kvstore.lineage import Invalidations
from kvstore.prefix_tree import PrefixTree
from kvstore.slots import Slots
from serving.protocol.sampling import Token
from serving.scheduler.base import Limits
from serving.scheduler.commands import (
    Chunk,
    Commit,
    Compare,
    DecodeStep,
    Export,
    PrefillStep,
    Pull,
    RowErrors,
    Source,
    StepResult,
    Withdraw,
    WriteBack,
)
from serving.scheduler.decode import DecodeLimits, DecodeScheduler
from serving.scheduler.handoff import Closed, Open
from serving.scheduler.prefill import PrefillLimits, PrefillScheduler

PAGE = 2
VOCABULARY = 3
TICK = 0.25


class Violation(AssertionError):
    """A request read a row that is not its own, or such a row was shared."""


# What reading a damaged row does.
MODEL = (
    "model"  # The rows that are computed from it are wrong too, and nothing shows it but an audit.
)
DRAFTS = "drafts"  # Nothing: only its MTP part is wrong.
NAN = "nan"  # Logits are not finite, nor are the rows that are computed from it.
HUGE = "huge"  # Logits are not finite on decode, though prefill's happened to be.


class Row(NamedTuple):
    value: object = None
    writer: int = 0  # One bit, for the chunk that computed it. Its copies have the same.
    ancestry: int = 0  # That, and the writers of every row that it depends on.
    damage: str | None = None


def values(rows):
    return [row.value for row in rows]


def digests(salt, tokens):
    return list(
        itertools.accumulate(tokens, lambda *both: hash(both), initial=hash(tuple(salt.encode())))
    )[1:]


def rows_of(salt, tokens):
    return list(zip(digests(salt, tokens), tokens[1:], strict=False))


class Node:
    """One worker's process, and its scheduler's clock, executor and link."""

    def __init__(self, sim, name, pages):
        self.sim = sim
        self.name = name
        self.dead = False
        self.frozen_until = 0
        self._busy_until = 0
        self._started = []
        self._checked = {}
        s = sim.setup
        self.stalled_until = -1  # The end of its slowest copy.
        self.limits = Limits(
            "same", PAGE, pages, s.context_length, VOCABULARY, s.queue, s.parcel_pages, s.timing
        )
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
        sim = self.sim
        setup = self.sim.setup
        sim.counts[type(message).__name__] += 1
        if isinstance(message, Open):
            sim.tickets[message.ticket] = sim.calls[message.sampling.seed]
        if isinstance(message, setup.always_lose) or sim.happens(setup.lose):
            sim.troubled_tickets.add(message.ticket)
            return

        def arrive():
            node = sim.nodes[peer]
            node.later(0, lambda: node.scheduler.receive(self.name, message))

        for _ in range(1 + sim.happens(setup.repeat)):
            delay = sim.duration(0.005, setup.delay, 12)
            if delay > 0.005:
                sim.troubled_tickets.add(message.ticket)
            sim.at(sim.time + delay, arrive, counted=False)

    def submit(self, command, on_done):
        """Commands start in order. A copy ends whenever it likes."""
        self.sim.counts[type(command).__name__] += 1
        self._busy_until = max(self._busy_until, self.sim.time, self.frozen_until) + self.cost(
            command
        )
        self._started.append((command, on_done))
        self.later(self._busy_until - self.sim.time, self._run_next)

    def cost(self, command):
        return self.sim.random.uniform(1e-4, 0.01)

    def _run_next(self):
        command, on_done = self._started.pop(0)
        self.run(command, lambda result=None: on_done(result))

    def compute(self, pool, chunk):
        call = self.sim.calls[chunk.sampling.seed]
        read = [row for page in chunk.pages for row in pool[page]][: chunk.start]
        if values(read) != call.rows[: chunk.start]:
            raise Violation(f"request {chunk.sampling.seed} read a foreign row on {self.name}")
        end = chunk.start + len(chunk.tokens)
        assert list(chunk.tokens) == call.truth[chunk.start : end]
        assert chunk.next_token in (None, call.truth[end])
        damages = call.note(read)
        writer = 1 << next(self.sim.writers)
        inherited = next((damage for damage in (NAN, MODEL) if damage in damages), None)
        ancestry = functools.reduce(operator.or_, (row.ancestry for row in read), writer)
        for position in range(chunk.start, end):
            pool[chunk.pages[position // PAGE]][position % PAGE] = Row(
                call.rows[position], writer, ancestry, inherited
            )
        first = chunk.start + 1 if chunk.scores_prompt else end + (chunk.next_token is not None)
        logprob = math.nan if damages & self.not_finite_after else -1.0
        return [Token(token, logprob) for token in call.truth[first : end + 1]]

    def spoil(self, pool, slots, damage):
        for slot in slots:
            pool[slot] = [
                row._replace(damage=damage) if row.damage in (None, DRAFTS) else row
                for row in pool[slot]
            ]
            for row in pool[slot]:
                self.sim.spoiled_writers |= row.writer if damage != DRAFTS else 0

    def spoil_at_random(self):
        """A run of cached pages, in any tier."""
        choice = self.sim.random
        tree, pool = choice.choice(list(zip(self.trees, self.tiers, strict=True)))
        in_use = [slot for slot in tree._shared if not tree.is_idle(slot)]
        if not (candidates := in_use if in_use and choice.random() < 0.7 else list(tree._shared)):
            return
        slots = [choice.choice(candidates)]
        for _ in range(choice.randrange(16)):
            if (parent := tree._shared[slots[-1]].parent) is not None:
                slots.append(parent)
        self.spoil(pool, slots, choice.choice([MODEL, DRAFTS] * 4 + [NAN, HUGE]))

    def check(self):
        for tree in self.trees:
            assert tree.in_use + tree.available == tree.slots.count
        assert self.budget.used <= self.limits.parcel_pages
        for tree, pool in zip(self.trees, self.pools, strict=False):
            shared = set(tree._by_key.items())
            for key, slot in shared - self._checked.get(tree, set()):
                if values(pool[slot]) != self.sim.pages[key]:
                    raise Violation(f"{self.name} shared a page that holds foreign rows")
            self._checked[tree] = shared

    def note_keys(self):
        """Whenever the scheduler makes a key, this notes what its page must hold."""
        extend = self.scheduler.keys.extend

        def noting(keys, salt, tokens):
            known = len(keys)
            if len(extend(keys, salt, tokens)) > known:
                rows = rows_of(salt.partition(" ")[2], tokens)
                for i, key in enumerate(keys[known:], known):
                    page = rows[i * PAGE : (i + 1) * PAGE]
                    assert self.sim.pages.setdefault(key, page) == page
            return keys

        self.scheduler.keys.extend = noting

    def _tick(self):
        self.scheduler.tick()
        self.later(TICK, self._tick, counted=False)


def blank(pages):
    return [[Row()] * PAGE for _ in range(pages)]


class Prefill(Node):
    not_finite_after = frozenset([NAN])

    def __init__(self, sim, name):
        s = sim.setup
        super().__init__(sim, name, s.prefill_pages)
        self.pool = blank(s.prefill_pages)
        self.host = blank(s.host_pages)
        self.offers = {}
        self.pools = [self.pool]  # The host tier's pages are shared before they are written.
        self.tiers = [self.pool, self.host]
        self.longest_step = 0
        own = PrefillLimits(s.step_tokens, 6, 3, s.prefill_pages, 2, s.prefill_timeout + 30)
        sim.transfers[address := f"{name}:{self.random_id()}"] = self
        host_tier = HostTier(PrefixTree(Slots(s.prefill_pages), Invalidations()), s.host_pages)
        self.scheduler = PrefillScheduler(
            self.limits, own, host_tier, self, self, self, (Source(address, (0,)),)
        )
        self.note_keys()
        self.trees = [self.scheduler.tree, self.scheduler.host.tree]
        self.budget = self.scheduler.sender.budget

    def send(self, peer, message):
        if isinstance(message, Closed) and message.ticket in self.sim.tickets:
            self.sim.tickets[message.ticket].note_refusal(message.reason, self.scheduler)
        super().send(peer, message)

    def submit(self, command, on_done):
        super().submit(command, on_done)
        if isinstance(command, PrefillStep):
            self.longest_step = max(self.longest_step, self._busy_until - self.sim.time)

    def run(self, command, done):
        match command:
            case PrefillStep(chunks, load):
                self.sim.counts["loaded"] += len(load.host)
                for device, host in zip(load.device, load.host, strict=True):
                    self.pool[device] = list(self.host[host])
                done([self.compute(self.pool, chunk) for chunk in chunks])
            case Export(parcel, pages, seconds):
                self.offers[parcel] = (
                    self.sim.time + seconds,
                    [list(self.pool[page]) for page in pages],
                )
                done()
            case Withdraw(parcel):
                self.offers.pop(parcel, None)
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
    not_finite_after = frozenset([NAN, HUGE])

    def __init__(self, sim, name):
        s = sim.setup
        super().__init__(sim, name, s.decode_pages)
        self.pools = [blank(s.decode_pages) for _ in range(s.ranks)]
        self.staged = {}
        invalidations = Invalidations()
        self.scheduler = DecodeScheduler(
            self.limits,
            DecodeLimits(s.ranks, s.running, s.prefill_timeout, s.drafts, s.monitor),
            [PrefixTree(Slots(s.decode_pages), invalidations) for _ in range(s.ranks)],
            self,
            self,
            self,
            s.receiver,
        )
        self.note_keys()
        self.note_endings()
        self.tables = {}
        self.positions = {}
        self._results = []
        self.tiers = self.pools
        self.trees = self.scheduler.trees
        self.budget = self.scheduler.receiver.staging

    def note_endings(self):
        """Notes a request's failed audits, and the pages that its next step would read as it leaves its seat."""
        unseat = self.scheduler._unseat
        record = self.scheduler.monitor.record

        def unseating(request):
            if request.is_running:
                rows = [
                    row
                    for page in request.page_table.pages
                    for row in self.pools[request.rank][page]
                ]
                self.sim.calls[request.job.room].note(rows[: len(request.tokens) - 1])
            unseat(request)

        def recording(number, watch, rule, verdict, detail):
            self.sim.calls[int(number)].audit_failed |= verdict == "failed"
            record(number, watch, rule, verdict, detail)

        self.scheduler._unseat = unseating
        self.scheduler.monitor.record = recording

    def run(self, command, done):
        match command:
            case DecodeStep(ranks):
                self._report(
                    done,
                    [[self._verify(rank, row) for row in rows] for rank, rows in enumerate(ranks)],
                )
            case Pull(parcel, _, (source,), _, seconds):
                peer = self.sim.transfers[source.address]
                expires, pages = peer.offers.pop(parcel, (0, None))
                if peer.dead or self.sim.time > expires:
                    self._end_pull(seconds, lambda: done(False))
                    return
                self.staged[parcel] = pages
                frozen = max(peer.frozen_until - self.sim.time, 0)
                self._end_pull(
                    frozen + self.sim.duration(0.02, self.sim.setup.stall, 16), lambda: done(True)
                )
            case Commit(parcel, rank, pages):
                for page, rows in zip(pages, self.staged.pop(parcel, ()), strict=bool(pages)):
                    self.pools[rank][page] = rows
                done()
            case Compare(parcel, rank, pages):
                self._report(done, self._compare(rank, pages, self.staged.pop(parcel)))

    def _end_pull(self, seconds, action):
        if seconds > 0.02:
            self.stalled_until = max(self.stalled_until, self.sim.time + seconds)
        self.later(seconds, action)

    def _report(self, done, result):
        """Results reach the host in order, but may be overtaken by the next commands."""
        self._results.append(functools.partial(done, result))
        self.later(self.sim.random.uniform(0, 0.002), lambda: self._results.pop(0)())

    def _verify(self, rank, row):
        request_index = (rank, row.request_index)
        setup = self.sim.setup
        call = self.sim.calls[row.sampling.seed]
        table = self.tables[request_index] = (
            self.tables.get(request_index, ())[: row.first_page] + row.pages
        )
        start = row.start.position if row.start else self.positions[request_index]
        assert not row.start or row.start.token == call.truth[start]
        width = min(1 + setup.drafts, row.end - 1 - start)
        tokens = []
        for position in range(start, start + width):
            if len(tokens) == position - start and (
                not tokens or self.sim.random.random() < setup.accept
            ):
                tokens += self.compute(
                    self.pools[rank], Chunk((call.truth[position],), position, table, row.sampling)
                )
            else:
                self.pools[rank][table[position // PAGE]][position % PAGE] = Row("rejected")
        self.positions[request_index] = start + len(tokens)
        return StepResult(tuple(tokens), (Token(0, -1.0),) * (width - 1))

    def _compare(self, rank, pages, fresh):
        model = []
        drafts = []
        for page, rights in zip(pages, fresh, strict=True):
            for own, right in zip(self.pools[rank][page], rights, strict=True):
                differs = own.value != right.value
                model.append(float(differs or own.damage in (MODEL, NAN, HUGE)))
                drafts.append(float(differs or own.damage == DRAFTS))
        return RowErrors(model, drafts)

    @property
    def verdicts(self):
        trips = self.scheduler.stats()["monitor_trips_total"]
        return sum(
            (
                Counter({verdict.replace("failed", "unsettled"): count})
                for (_, verdict), count in trips.items()
            ),
            Counter(),
        )

    def is_idle(self):
        s = self.scheduler
        return not (
            s.queue
            or any(s.running)
            or s.commands
            or s.receiver.attempts
            or self.staged
            or self.budget.used
        )
