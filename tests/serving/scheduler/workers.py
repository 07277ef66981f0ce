"""Prefill and decode: the real schedulers, over pools of fake rows.

Every step checks every row that it reads. Each page is also checked as it is shared, in case
nobody reads it. A checksum may fail only for a page whose bytes the simulation has changed.
"""

import functools
import math
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from kvstore import parcels
from kvstore.host_tier import HostTier
from kvstore.labels import Damage, LabelledPages, ticket_label
from kvstore.lineage import Invalidations
from kvstore.prefix_tree import PrefixTree, content_key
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
    DeletePages,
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
    StorageCommand,
    Withdraw,
    WriteBack,
    WritePages,
)
from serving.scheduler.decode import DecodeLimits, DecodeScheduler
from serving.scheduler.handoff import Closed, Open, Purge
from serving.scheduler.prefill import PrefillLimits, PrefillScheduler
from serving.scheduler.storage.base import StorageLimits
from tests.serving.scheduler.nodes import NUM_LAYERS
from tests.serving.scheduler.pages import (
    CHANGES,
    STALE,
    UNFINISHED,
    UNFINISHED_PAGE,
    Pool,
    changed,
    find_damage,
)
from tests.serving.scheduler.rows import (
    DRAFTS,
    HUGE,
    MODEL,
    NAN,
    PAGE,
    VOCABULARY,
    Row,
    TracedToken,
    Violation,
    are_expected,
    expected_values,
)

USUAL_COPY_SECONDS = 0.02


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
        rows = pool.read_rows(chunk.slots, chunk.start)
        call = self.sim.calls[chunk.sampling.seed]
        if not are_expected(rows, call.expected_values[: chunk.start]):
            raise Violation(f"request {chunk.sampling.seed} read a foreign row on {self.name}")
        return rows

    def compute(self, pool, chunk, ticket=None):
        """Writes the chunk's rows, adds them to the checksums, and returns its tokens.

        A decode step gives the `ticket` that labels its pages, and a prefill step has their labels.
        """
        call = self.sim.calls[chunk.sampling.seed]
        end = chunk.start + len(chunk.tokens)
        assert list(chunk.tokens) == call.truth[chunk.start : end]
        assert chunk.next_token in (None, call.truth[end])

        wrongs, changes = call.note_read(self.read_context(pool, chunk))
        taint = min(changes, default=None)
        for position in range(chunk.start, end):
            inherited = next((kind for kind in (NAN, MODEL) if kind in wrongs), None)
            wrong = inherited or call.miscomputations.get(position)
            call.miscomputations.pop(position, None)
            wrongs.add(wrong)
            page = position // PAGE
            label = chunk.labels[page] if ticket is None else ticket_label(ticket, page)
            row = Row(call.expected_values[position], wrong, taint=taint)
            pool.add_row(chunk.slots, position, row, label)
        call.wrongs |= wrongs

        if chunk.scores_prompt:
            token_ids = call.truth[chunk.start + 1 : end + 1]
        elif chunk.next_token is None:
            token_ids = [call.truth[end]]
        else:
            token_ids = []
        kinds = wrongs | {change.kind for change in changes}
        logprob = math.nan if kinds & self.not_finite_after else -1.0
        return [TracedToken(token, logprob, taint=taint, ticket=ticket) for token in token_ids]

    def change(self, tier, slot, how, offset=0):
        """Changes the bytes of a page at rest. `tier` is an index into `pools`."""
        pool = self.pools[tier]
        other = pool.previous[slot] if how == STALE else self.sim.random.choice(pool.pages)
        pool.pages[slot] = changed(pool.pages[slot], how, other, self.role, self.sim.time, offset)

    def change_at_random(self):
        """Mostly a page that is in use, whether it is shared, private or partly filled."""
        rng = self.sim.random
        tier = rng.randrange(len(self.trees))
        tree = self.trees[tier]
        candidates = list(tree._locks if tree._locks and rng.random() < 0.7 else tree._shared)
        if candidates:
            self.change(tier, rng.choice(candidates), rng.choice(CHANGES), rng.randrange(PAGE))

    def watch_drops(self, tree, method, is_damaged):
        """Only a copy that has failed its checksum may be dropped for it."""
        drop = getattr(tree, method)

        def check_and_drop(slot):
            assert is_damaged(slot), f"{self.name} dropped a good copy"
            drop(slot)

        setattr(tree, method, check_and_drop)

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
                self.check_shared(pool.pages[slot], key)
            self._checked_keys[tree] = dict(tree._by_key)

    def check_shared(self, page, key):
        if not are_expected(page.rows, self.sim.values_by_key[content_key(key)]):
            raise Violation(f"{self.name} shared a page that holds foreign rows")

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
                    key = content_key(keys[page])
                    assert self.sim.values_by_key.setdefault(key, page_values) == page_values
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
        self.pool = Pool(setup.prefill_pages)
        self.host_pool = Pool(setup.host_pages)
        self.exported = {}  # Until they are pulled or withdrawn.
        self.origins = {}  # By host slot, the stored copy that filled it.
        self.longest_step = 0
        self._sliced_step = None
        self._layers_run = 0
        self._failed_loads = set()  # The host slots of those in the latest step.

        address = f"{name}:{node.random_id()}"
        self.sim.transfer_servers[address] = self
        prefill_limits = PrefillLimits(
            step_tokens=setup.step_tokens,
            step_tiles=6,
            step_requests=3,
            step_pages=setup.prefill_pages,
            tile=2,
            room_timeout=setup.prefill_timeout + 30,
            storage=StorageLimits(setup.storage_pages if setup.host_pages else 0),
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
        self.watch_drops(tree, "drop_damaged", lambda slot: self.pool.pages[slot].has_changed)
        self.watch_drops(host_tier.tree, "drop_damaged", lambda slot: slot in self._failed_loads)

    def check_shared(self, page, key):
        super().check_shared(page, key)
        self._check_untainted(page)

    def _check_untainted(self, page):
        """Another worker would get such a page without the damaged one that gives it away."""
        if any(row.taint and not row.change for row in page.summed):
            raise Violation(f"{self.name} passed on a page that came from changed bytes")

    def send(self, peer, message):
        if isinstance(message, Closed) and message.ticket in self.sim.calls_by_ticket:
            self.sim.calls_by_ticket[message.ticket].note_refusal(message.reason, self.scheduler)
        super().send(peer, message)

    def submit(self, command, on_done):
        self._check_storage_command(command)
        submitted = self.sim.time

        def ended(result):
            if isinstance(command, PrefillStep):
                self.longest_step = max(self.longest_step, self.sim.time - submitted)
            on_done(result)

        super().submit(command, ended)

    def _check_storage_command(self, command):
        match command:
            case DeletePages(copies):
                failed = [self.origins.get(slot) for slot in self._failed_loads]
                assert all(copy in failed for copy in copies), "a good stored copy was deleted"
            case WritePages(run, slots):
                flushes = self.scheduler.keys.salt(run.namespace).partition(" ")[0]
                key = self.trees[0]._shared[slots[0]].key
                assert key == run.keys[0] + flushes.encode(), "a flushed page was stored"

    def cost(self, command):
        if isinstance(command, StorageCommand):
            return 1e-5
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
                pages = [self.pool.pages[slot] for slot in slots]
                for page in pages:
                    self._check_untainted(page)
                self.exported[parcel] = ExportedParcel(pages, expires=self.sim.time + seconds)
                on_done(None)
            case Withdraw(parcel):
                self.exported.pop(parcel, None)
                on_done(None)
            case WriteBack(copy):
                seconds = self.sim.duration(USUAL_COPY_SECONDS, self.sim.setup.stall, longest=3)
                self.node.later(seconds, lambda: self._write_back(copy, on_done))
            case _:
                self.sim.store.run(self, command, on_done)

    def _load(self, copy):
        for device_slot, host_slot in zip(copy.device, copy.host, strict=True):
            self.pool.put(device_slot, self.host_pool.pages[host_slot])

    def _run_step(self, step):
        self.sim.counts["loaded"] += len(step.load.host)
        self._load(step.load)
        tokens = [self.compute(self.pool, chunk) for chunk in step.chunks]
        damaged = {}
        for chunk in step.chunks:
            damaged |= self._check_context(chunk)
        loads = zip(step.load.device, step.load.host, strict=True)
        self._failed_loads = {host_slot for slot, host_slot in loads if slot in damaged}
        return PrefillStepResult(tokens, damaged)

    def _check_context(self, chunk):
        """The real check precedes the addition of the chunk's rows, which changes no finding."""
        num_rows = chunk.start + len(chunk.tokens)
        damaged = self.pool.find_damage([LabelledPages(chunk.slots, chunk.labels, num_rows)])
        if damaged:
            self.sim.calls[chunk.sampling.seed].failed_checks += 1
        return damaged

    def _run_slice(self, step):
        """Reads all that the step reads, and leaves all that it writes unfit to be read."""
        self._load(step.load)
        for chunk in step.chunks:
            self.read_context(self.pool, chunk)
            for position in range(chunk.start, chunk.start + len(chunk.tokens)):
                self.pool.write_row(chunk.slots, position, UNFINISHED)
        for slot in step.load.device:
            self.pool.pages[slot] = UNFINISHED_PAGE

    def _write_back(self, copy, on_done):
        """It reads the device's pages only as it ends, which is as late as a real one could."""
        for device_slot, host_slot in zip(copy.device, copy.host, strict=True):
            self.host_pool.put(host_slot, self.pool.pages[device_slot])
            self.origins.pop(host_slot, None)
        on_done(None)

    def is_idle(self):
        scheduler = self.scheduler
        has_tasks = scheduler.queue or scheduler.running or scheduler.storage.has_unsaved_work
        return not (has_tasks or scheduler.commands or scheduler.sender.attempts)


class Decode(Worker):
    role = "decode"
    not_finite_after = frozenset([NAN, HUGE])

    def __init__(self, node, name):
        setup = node.sim.setup
        super().__init__(node, name, setup.decode_pages)
        self.pools = [Pool(setup.decode_pages) for _ in range(setup.ranks)]
        self.staged = {}
        self.stalled_until = -1  # The end of its slowest pull.
        # What the device knows of each running request, by its rank and its request index.
        self._page_tables = {}
        self._positions = {}
        self._unreported = deque()
        # These name a copy of a page by its rank and its slot's handle.
        self.copies_read = defaultdict(set)  # By each attempt's ticket.
        self.damaged_copies = {}  # What checks have found in each.

        invalidations = Invalidations()
        self.trees = [PrefixTree(Slots(setup.decode_pages), invalidations) for _ in self.pools]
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
        self._watch_purges()
        self.device_tiers = list(zip(self.trees, self.pools, strict=True))
        self.budget = self.scheduler.receiver.staging
        for tree, pool in self.device_tiers:
            self.watch_drops(
                tree, "drop_branch", lambda slot, pool=pool: pool.pages[slot].has_changed
            )

    def _note_departures(self):
        """A request that leaves the batch counts as having read what its next step would have."""
        leave_batch = self.scheduler._leave

        def note_and_leave(request):
            call = self.sim.calls[request.engine_request.room]
            cache = request.cache
            if request.has_cache:
                pool = self.pools[cache.rank]
                call.note_read(pool.read_rows(cache.page_table.slots, len(request.tokens) - 1))
            copies = self._copies(cache.rank, cache.page_table.slots) if cache else ()
            if any(copy in self.damaged_copies for copy in copies):
                call.failed_checks += 1
            leave_batch(request)

        self.scheduler._leave = note_and_leave

    def _copies(self, rank, slots):
        return {(rank, self.trees[rank].slots.handle(slot)) for slot in slots}

    def _watch_purges(self):
        """A purge drops every copy, so changed bytes must never cause one."""
        purge = self.scheduler.auditor.purge

        def check_and_purge(request, invalidations):
            call = self.sim.calls[request.engine_request.room]
            assert call.wrongs - {None}, "pages that were computed rightly were purged"
            purge(request, invalidations)

        self.scheduler.auditor.purge = check_and_purge

    def send(self, peer, message):
        if isinstance(message, Open):
            self.sim.calls_by_ticket[message.ticket] = self.sim.calls[message.sampling.seed]
            self.sim.opened_at.setdefault(message.ticket, self.sim.time)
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
                ranks = range(len(self.pools))
                self._report(on_done, [self._check(command, rank) for rank in ranks])
            case Pull() if self.sim.setup.colocated:
                self._pull_within_mesh(command, on_done)
            case Pull():
                self._pull_over_network(command, on_done)
            case Commit(parcel, rank, slots):
                for slot, page in zip(slots, self.staged.pop(parcel), strict=True):
                    self.pools[rank].put(slot, page)
                on_done(None)
            case Discard(parcel):
                self.staged.pop(parcel, None)
                on_done(None)
            case Compare():
                self._report(on_done, self._compare(command))

    def _check(self, check, rank):
        pool = self.pools[rank]
        for relabel in check.relabels[rank]:
            pool.relabel(relabel)
        damaged = pool.find_damage(check.pages[rank])
        for slot, damage in damaged.items():
            self.damaged_copies |= dict.fromkeys(self._copies(rank, [slot]), damage)
        return damaged

    def found_damage_in(self, ticket):
        """Whether a check has found the model's rows damaged in a copy that those steps read."""
        findings = map(self.damaged_copies.get, self.copies_read.get(ticket, ()))
        return Damage.MODEL in findings

    def stage(self, parcel, pages):
        """Its bytes may change on the way."""
        rng = self.sim.random
        if self.sim.happens(self.sim.setup.change_in_flight):
            index = rng.randrange(len(pages))
            how = rng.choice(CHANGES)
            other = rng.choice(pages)
            pages[index] = changed(pages[index], how, other, "parcel", self.sim.time)
        self.staged[parcel] = pages

    def _pull_within_mesh(self, pull, on_done):
        """A parcel does not expire here. It stays until it is pulled or withdrawn."""
        parcel = self.node.workers["prefill"].exported.pop(pull.parcel, None)
        if parcel:
            self.stage(pull.parcel, parcel.pages)
        self._report(on_done, parcel is not None)

    def _pull_over_network(self, pull, on_done):
        peer = self.sim.transfer_servers[pull.source.address]
        parcel = peer.exported.pop(pull.parcel, None)
        arrives = parcel is not None and not peer.node.dead and self.sim.time <= parcel.expires
        if arrives:
            self.stage(pull.parcel, parcel.pages)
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
        self.copies_read[row.ticket] |= self._copies(rank, row.slots)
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
                tokens += self.compute(pool, chunk, row.ticket)
            else:
                pool.write_row(slots, position, Row("rejected"))
        self._positions[place] += len(tokens)
        return StepResult(tuple(tokens), drafts=(Token(0, -1.0),) * (num_rows - 1))

    def _compare(self, command):
        """The fresh pages count as rightly computed, because no audit could tell otherwise."""
        fresh_pages = self.staged.pop(command.parcel)
        if any(find_damage(fresh_pages, command.labels, command.num_rows)):
            return None
        errors = RowErrors(model=[], drafts=[])
        for slot, fresh_page in zip(command.slots, fresh_pages, strict=True):
            page = self.pools[command.rank].pages[slot]
            for row, fresh_row in zip(page.rows, fresh_page.rows, strict=True):
                kinds = {row.wrong, *(change.kind for change in (row.change, row.taint) if change)}
                differs = row.value != fresh_row.value
                errors.model.append(1.0 if differs or kinds & {MODEL, NAN, HUGE} else 0.0)
                errors.drafts.append(1.0 if differs or DRAFTS in kinds else 0.0)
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
        return not (has_requests or has_transfers or scheduler.commands or self._has_purges)

    @property
    def _has_purges(self):
        return self.scheduler.receiver._purges and Purge not in self.sim.setup.always_lose
