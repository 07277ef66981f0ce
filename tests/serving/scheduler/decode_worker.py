"""The real decode scheduler, over a fake pool for each rank."""

import functools
from collections import Counter, defaultdict, deque

from kvstore.labels import Damage
from kvstore.lineage import Invalidations
from kvstore.prefix_tree import PrefixTree
from kvstore.slots import Slots
from serving.protocol.sampling import Token
from serving.scheduler.commands import (
    Check,
    Chunk,
    Commit,
    Compare,
    DecodeStep,
    Discard,
    DropConstraint,
    Pull,
    RowErrors,
    StartConstraint,
    StepResult,
)
from serving.scheduler.decode import DecodeLimits, DecodeScheduler
from serving.scheduler.handoff import Open, Purge
from tests.serving.scheduler.pages import (
    CHANGES,
    Pool,
    changed,
    find_damage,
)
from tests.serving.scheduler.rows import (
    DRAFTS,
    HUGE,
    MODEL,
    NAN,
    Row,
)
from tests.serving.scheduler.steering import check_sample, first_mask
from tests.serving.scheduler.workers import USUAL_COPY_SECONDS, Worker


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
        self.matchers = {}  # The tokens that each has read, by its id.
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
            constraint = self.sim.calls[message.sampling.seed].engine_request.constraint
            is_steered = constraint is not None and not message.audit
            assert bool(message.mask) == bool(message.penalties) == is_steered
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
            case StartConstraint(id, _, output):
                self.matchers[id] = list(output)
                seconds = self.sim.duration(
                    self.sim.setup.compile_seconds, self.sim.setup.stall, longest=16
                )
                self.node.later(seconds, lambda: on_done(first_mask(output)))
            case DropConstraint(id):
                del self.matchers[id]
                on_done(None)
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
        matcher = self.matchers.get(row.constraint_id)
        if row.start and matcher is not None:
            matcher.append(row.start.token)
        if row.start:
            assert row.start.token == call.truth[row.start.position]
            self._positions[place] = row.start.position
        start = self._positions[place]
        assert row.is_penalized == (matcher is not None)
        check_sample(call, start + 1, row.start and row.start.penalties, matcher)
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
        if matcher is not None:
            matcher += [token.id for token in tokens]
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
        has_requests = has_requests or self.matchers
        has_transfers = scheduler.receiver.attempts or self.staged or self.budget.used
        return not (has_requests or has_transfers or scheduler.commands or self._has_purges)

    @property
    def _has_purges(self):
        return self.scheduler.receiver._purges and Purge not in self.sim.setup.always_lose
