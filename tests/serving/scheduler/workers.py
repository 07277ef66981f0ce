"""What the simulated workers of both roles have in common, and their fake model.

Every step checks every row that it reads. Each page is also checked as it is shared, in case
nobody reads it. A checksum may fail only for a page whose bytes the simulation has changed.
"""

import math

from kvstore import parcels
from kvstore.labels import ticket_label
from kvstore.prefix_tree import content_key
from serving.scheduler.base import Limits
from tests.serving.scheduler.pages import (
    CHANGES,
    STALE,
    changed,
)
from tests.serving.scheduler.rows import (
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
from tests.serving.scheduler.steering import check_sample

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

        if chunk.mask:
            check_sample(call, end, chunk.penalties, matcher=chunk.mask[1:])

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
