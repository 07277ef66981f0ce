"""Prefill and decode: the real schedulers, over pools of fake rows.

Every step checks every row that it reads. Each page is also checked as it is shared, in case
nobody reads it.
"""

import functools
import math
from collections import Counter, deque
from typing import NamedTuple

from kvstore import parcels
from kvstore.host_tier import HostTier
from kvstore.lineage import Invalidations
from kvstore.prefix_tree import PrefixTree
from kvstore.slots import Slots
from serving.protocol.sampling import Token
from serving.scheduler.base import Limits
from serving.scheduler.commands import (
    BeginPrefill,
    Check,
    Chunk,
    Commit,
    Compare,
    DecodeStep,
    Discard,
    EndPrefill,
    Export,
    PrefillStep,
    PrefillStepResult,
    Pull,
    RowErrors,
    RunLayers,
    Source,
    StepResult,
    Withdraw,
    WriteBack,
)
from serving.scheduler.decode import DecodeLimits, DecodeScheduler
from serving.scheduler.handoff import Closed, Open
from serving.scheduler.prefill import PrefillLimits, PrefillScheduler
from tests.serving.scheduler.nodes import NUM_LAYERS
from tests.serving.scheduler.rows import (
    DRAFTS,
    HUGE,
    MODEL,
    NAN,
    PAGE,
    VOCABULARY,
    Row,
    Violation,
    blank_pool,
    expected_values,
    read_rows,
    values,
    write_row,
)

USUAL_COPY_SECONDS = 0.02
UNFINISHED = Row("unfinished")  # Only some of its layers have been written.


class Worker:
    """One role on a node. It is its scheduler's executor and link, so that tests can intercept."""

    def __init__(self, node, name, pages):
        self.sim = node.sim
        self.node = node
        self.name = name
        setup = self.sim.setup
        self.limits = Limits(
            fingerprint="same",
            page_size=PAGE,
            pages=pages,
            context_length=setup.context_length,
            vocab_size=VOCABULARY,
            queue=setup.queue,
            transit_pages=setup.transit_pages,
            parcel_sizes=parcels.sizes_within(setup.transit_pages),
            timing=setup.timing,
        )
        self._checked_keys = {}
        node.workers[self.role] = self

    def send(self, peer, message):
        self.node.send(self.name, peer, message)

    def submit(self, command, on_done):
        self.node.executor.submit(command, on_done)

    def cost(self, command):
        """How long the command occupies the device."""
        return self.sim.random.uniform(1e-4, 0.01)

    def read_context(self, pool, chunk):
        rows = read_rows(pool, chunk.slots, chunk.start)
        call = self.sim.calls[chunk.sampling.seed]
        if values(rows) != call.expected_values[: chunk.start]:
            raise Violation(f"request {chunk.sampling.seed} read a foreign row on {self.name}")
        return rows

    def compute(self, pool, chunk):
        """Writes the chunk's rows, and returns its tokens."""
        call = self.sim.calls[chunk.sampling.seed]
        context = self.read_context(pool, chunk)
        end = chunk.start + len(chunk.tokens)
        assert list(chunk.tokens) == call.truth[chunk.start : end]
        assert chunk.next_token in (None, call.truth[end])

        damages, ancestry = call.note_read(context)
        inherited = next((damage for damage in (NAN, MODEL) if damage in damages), None)
        writer = 1 << next(self.sim.writers)
        for position in range(chunk.start, end):
            row = Row(call.expected_values[position], writer, ancestry | writer, inherited)
            write_row(pool, chunk.slots, position, row)

        if chunk.scores_prompt:
            token_ids = call.truth[chunk.start + 1 : end + 1]
        elif chunk.next_token is None:
            token_ids = [call.truth[end]]
        else:
            token_ids = []
        logprob = math.nan if damages & self.not_finite_after else -1.0
        return [Token(token_id, logprob) for token_id in token_ids]

    def spoil(self, pool, slots, damage):
        for slot in slots:
            pool[slot] = [
                row._replace(damage=damage) if row.damage in (None, DRAFTS) else row
                for row in pool[slot]
            ]
            if damage != DRAFTS:
                for row in pool[slot]:
                    self.sim.spoiled_writers |= row.writer

    def spoil_at_random(self):
        """Damages a run of cached pages, in any tier."""
        rng = self.sim.random
        tree, pool = rng.choice(list(zip(self.trees, self.pools, strict=True)))
        candidates = list(tree._shared)
        if not candidates:
            return
        in_use = [slot for slot in candidates if not tree.is_idle(slot)]
        if in_use and rng.random() < 0.7:
            candidates = in_use
        slots = [rng.choice(candidates)]
        for _ in range(rng.randrange(16)):
            parent = tree._shared[slots[-1]].parent
            if parent is not None:
                slots.append(parent)
        self.spoil(pool, slots, rng.choice([MODEL, DRAFTS] * 4 + [NAN, HUGE]))

    def check(self):
        """What must hold after every event."""
        assert self.budget.used <= self.limits.transit_pages
        for tree in self.trees:
            assert tree.in_use + tree.available == tree.slots.count
        for tree, pool in self.device_tiers:
            checked = self._checked_keys.get(tree, {})
            if tree._by_key == checked:
                continue
            for key, slot in tree._by_key.items() - checked.items():
                if values(pool[slot]) != self.sim.values_by_key[key]:
                    raise Violation(f"{self.name} shared a page that holds foreign rows")
            self._checked_keys[tree] = dict(tree._by_key)

    def note_keys(self):
        """Whenever the scheduler makes a key, this notes what its page must hold."""
        extend = self.scheduler.keys.extend

        def extend_and_note(keys, salt, tokens):
            num_known = len(keys)
            extend(keys, salt, tokens)
            if len(keys) > num_known:
                request_salt = salt.partition(" ")[2]
                expected = expected_values(request_salt, tokens)
                for page in range(num_known, len(keys)):
                    page_values = expected[page * PAGE : (page + 1) * PAGE]
                    assert self.sim.values_by_key.setdefault(keys[page], page_values) == page_values
            return keys

        self.scheduler.keys.extend = extend_and_note


class ExportedParcel(NamedTuple):
    pages: list
    expires: float


class Prefill(Worker):
    role = "prefill"
    not_finite_after = frozenset([NAN])

    def __init__(self, node, name):
        setup = node.sim.setup
        super().__init__(node, name, setup.prefill_pages)
        self.pool = blank_pool(setup.prefill_pages)
        self.host_pool = blank_pool(setup.host_pages)
        self.exported = {}  # Until they are pulled or withdrawn.
        self.longest_step = 0
        self._sliced_step = None
        self._layers_run = 0

        address = f"{name}:{node.random_id()}"
        self.sim.transfer_servers[address] = self
        prefill_limits = PrefillLimits(
            step_tokens=setup.step_tokens,
            step_tiles=6,
            step_requests=3,
            step_pages=setup.prefill_pages,
            tile=2,
            room_timeout=setup.prefill_timeout + 30,
        )
        tree = PrefixTree(Slots(setup.prefill_pages), Invalidations())
        host_tier = HostTier(tree, setup.host_pages)
        self.scheduler = PrefillScheduler(
            self.limits,
            prefill_limits,
            tree,
            host_tier,
            clock=node,
            sink=self,
            link=self,
            sources=(Source(address, worker=address),) * 2,
        )
        self.note_keys()
        self.trees = [tree, host_tier.tree]
        self.pools = [self.pool, self.host_pool]
        # The host tier's pages are shared before they are written, so `check` leaves them out.
        self.device_tiers = [(tree, self.pool)]
        self.budget = self.scheduler.sender.budget

    def send(self, peer, message):
        if isinstance(message, Closed) and message.ticket in self.sim.calls_by_ticket:
            self.sim.calls_by_ticket[message.ticket].note_refusal(message.reason, self.scheduler)
        super().send(peer, message)

    def submit(self, command, on_done):
        submitted = self.sim.time

        def ended(result):
            if isinstance(command, PrefillStep):
                self.longest_step = max(self.longest_step, self.sim.time - submitted)
            on_done(result)

        super().submit(command, ended)

    def cost(self, command):
        match command:
            case BeginPrefill():
                return 1e-6
            case RunLayers(count):
                return super().cost(command) * count / NUM_LAYERS
        return super().cost(command)

    def run(self, command, on_done):
        match command:
            case PrefillStep():
                on_done(self._run_step(command))
            case BeginPrefill(step):
                assert self._sliced_step is None
                self._sliced_step = step
                self._layers_run = 0
                on_done(None)
            case RunLayers(count):
                self._layers_run += count
                self._run_slice(self._sliced_step)
                on_done(None)
            case EndPrefill():
                assert self._layers_run == NUM_LAYERS
                tokens = self._run_step(self._sliced_step)
                self._sliced_step = None
                on_done(tokens)
            case Export(parcel, slots, seconds):
                pages = [list(self.pool[slot]) for slot in slots]
                self.exported[parcel] = ExportedParcel(pages, expires=self.sim.time + seconds)
                on_done(None)
            case Withdraw(parcel):
                self.exported.pop(parcel, None)
                on_done(None)
            case WriteBack(copy):
                seconds = self.sim.duration(USUAL_COPY_SECONDS, self.sim.setup.stall, longest=3)
                self.node.later(seconds, lambda: self._write_back(copy, on_done))

    def _load(self, copy):
        for device_slot, host_slot in zip(copy.device, copy.host, strict=True):
            self.pool[device_slot] = list(self.host_pool[host_slot])

    def _run_step(self, step):
        self.sim.counts["loaded"] += len(step.load.host)
        self._load(step.load)
        return PrefillStepResult([self.compute(self.pool, chunk) for chunk in step.chunks], {})

    def _run_slice(self, step):
        """Reads all that the step reads, and leaves all that it writes unfit to be read."""
        self._load(step.load)
        for chunk in step.chunks:
            self.read_context(self.pool, chunk)
            for position in range(chunk.start, chunk.start + len(chunk.tokens)):
                write_row(self.pool, chunk.slots, position, UNFINISHED)
        for slot in step.load.device:
            self.pool[slot] = [UNFINISHED] * PAGE

    def _write_back(self, copy, on_done):
        """It reads the device's pages only as it ends, which is as late as a real one could."""
        for device_slot, host_slot in zip(copy.device, copy.host, strict=True):
            self.host_pool[host_slot] = list(self.pool[device_slot])
        on_done(None)

    def is_idle(self):
        scheduler = self.scheduler
        has_tasks = scheduler.queue or scheduler.running
        return not (has_tasks or scheduler.commands or scheduler.sender.attempts)


class Decode(Worker):
    role = "decode"
    not_finite_after = frozenset([NAN, HUGE])

    def __init__(self, node, name):
        setup = node.sim.setup
        super().__init__(node, name, setup.decode_pages)
        self.pools = [blank_pool(setup.decode_pages) for _ in range(setup.ranks)]
        self.staged = {}
        self.stalled_until = -1  # The end of its slowest pull.
        # What the device knows of each running request, by its rank and its request index.
        self._page_tables = {}
        self._positions = {}
        self._unreported = deque()

        invalidations = Invalidations()
        self.trees = [PrefixTree(Slots(len(pool)), invalidations) for pool in self.pools]
        decode_limits = DecodeLimits(
            setup.ranks, setup.running, setup.prefill_timeout, setup.drafts, setup.monitor
        )
        self.scheduler = DecodeScheduler(
            self.limits,
            decode_limits,
            self.trees,
            clock=node,
            sink=self,
            link=self,
            receiver_type=setup.receiver,
        )
        self.note_keys()
        self._note_departures()
        self._note_failed_audits()
        self.device_tiers = list(zip(self.trees, self.pools, strict=True))
        self.budget = self.scheduler.receiver.staging

    def _note_departures(self):
        """A request that leaves the batch counts as having read what its next step would have."""
        leave_batch = self.scheduler._leave

        def note_and_leave(request):
            if request.has_cache:
                pool = self.pools[request.cache.rank]
                rows = read_rows(pool, request.cache.page_table.slots, len(request.tokens) - 1)
                self.sim.calls[request.engine_request.room].note_read(rows)
            leave_batch(request)

        self.scheduler._leave = note_and_leave

    def _note_failed_audits(self):
        record = self.scheduler.monitor.record

        def note_and_record(request_id, window, rule, verdict, detail):
            if verdict == "failed":
                self.sim.calls[int(request_id)].audit_failed = True
            record(request_id, window, rule, verdict, detail)

        self.scheduler.monitor.record = note_and_record

    def send(self, peer, message):
        if isinstance(message, Open):
            self.sim.calls_by_ticket[message.ticket] = self.sim.calls[message.sampling.seed]
        super().send(peer, message)

    def cost(self, command):
        if isinstance(command, Pull) and self.sim.setup.colocated:
            # Here a pull is a collective, so a slow one holds up every command of both roles. Slow
            # ones are rarer than over a network, or few requests would finish.
            seconds = self.sim.duration(USUAL_COPY_SECONDS, self.sim.setup.stall / 10, longest=16)
            self._note_pull(seconds)
            return seconds
        return super().cost(command)

    def run(self, command, on_done):
        match command:
            case DecodeStep(ranks):
                results = []
                for rank, rows in enumerate(ranks):
                    results.append([self._verify(rank, row) for row in rows])
                self._report(on_done, results)
            case Check():
                self._report(on_done, [{} for _ in self.pools])
            case Pull() if self.sim.setup.colocated:
                self._pull_within_mesh(command, on_done)
            case Pull():
                self._pull_over_network(command, on_done)
            case Commit(parcel, rank, slots):
                for slot, page in zip(slots, self.staged.pop(parcel), strict=True):
                    self.pools[rank][slot] = page
                on_done(None)
            case Discard(parcel):
                self.staged.pop(parcel, None)
                on_done(None)
            case Compare(parcel, rank, slots):
                self._report(on_done, self._compare(rank, slots, self.staged.pop(parcel)))

    def _pull_within_mesh(self, pull, on_done):
        """A parcel does not expire here. It stays until it is pulled or withdrawn."""
        parcel = self.node.workers["prefill"].exported.pop(pull.parcel, None)
        if parcel:
            self.staged[pull.parcel] = parcel.pages
        self._report(on_done, parcel is not None)

    def _pull_over_network(self, pull, on_done):
        peer = self.sim.transfer_servers[pull.source.address]
        parcel = peer.exported.pop(pull.parcel, None)
        arrives = parcel is not None and not peer.node.dead and self.sim.time <= parcel.expires
        if arrives:
            self.staged[pull.parcel] = parcel.pages
            frozen_seconds = max(peer.node.frozen_until - self.sim.time, 0)
            copy_seconds = self.sim.duration(USUAL_COPY_SECONDS, self.sim.setup.stall, longest=16)
            seconds = frozen_seconds + copy_seconds
        else:
            seconds = pull.seconds
        self._note_pull(seconds)
        self.node.later(seconds, lambda: on_done(arrives))

    def _note_pull(self, seconds):
        if seconds > USUAL_COPY_SECONDS:
            self.stalled_until = max(self.stalled_until, self.sim.time + seconds)

    def _report(self, on_done, result):
        """Results reach the host in order, but the next commands may run before they do."""
        self._unreported.append(functools.partial(on_done, result))
        self.node.later(self.sim.random.uniform(0, 0.002), self._report_next)

    def _report_next(self):
        report = self._unreported.popleft()
        report()

    def _verify(self, rank, row):
        """One request's part of a step: its last token, and then its drafts."""
        setup = self.sim.setup
        pool = self.pools[rank]
        call = self.sim.calls[row.sampling.seed]
        place = (rank, row.request_index)
        slots = self._page_tables.get(place, ())[: row.first_page] + row.slots
        self._page_tables[place] = slots
        if row.start:
            assert row.start.token == call.truth[row.start.position]
            self._positions[place] = row.start.position
        start = self._positions[place]
        num_rows = min(1 + setup.drafts, row.max_length - 1 - start)

        tokens = []
        accepted = True
        for position in range(start, start + num_rows):
            is_draft = position > start
            if is_draft and accepted:
                accepted = self.sim.random.random() < setup.accept
            if accepted:
                chunk = Chunk((call.truth[position],), position, slots, row.sampling)
                tokens += self.compute(pool, chunk)
            else:
                write_row(pool, slots, position, Row("rejected"))
        self._positions[place] += len(tokens)
        return StepResult(tuple(tokens), drafts=(Token(0, -1.0),) * (num_rows - 1))

    def _compare(self, rank, slots, fresh_pages):
        errors = RowErrors(model=[], drafts=[])
        for slot, fresh_page in zip(slots, fresh_pages, strict=True):
            for row, fresh_row in zip(self.pools[rank][slot], fresh_page, strict=True):
                differs = row.value != fresh_row.value
                errors.model.append(1.0 if differs or row.damage in (MODEL, NAN, HUGE) else 0.0)
                errors.drafts.append(1.0 if differs or row.damage == DRAFTS else 0.0)
        return errors

    @property
    def verdicts(self):
        """A failed audit is "unsettled" here, because the simulation counts failed requests too."""
        verdicts = Counter()
        for (_, verdict), count in self.scheduler.stats()["monitor_trips_total"].items():
            if count:
                verdicts["unsettled" if verdict == "failed" else verdict] += count
        return verdicts

    def is_idle(self):
        scheduler = self.scheduler
        has_requests = scheduler.queue or any(scheduler.running) or scheduler.checker
        has_transfers = scheduler.receiver.attempts or self.staged or self.budget.used
        return not (has_requests or has_transfers or scheduler.commands)
