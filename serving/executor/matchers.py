"""Keeps the matchers of decode's constrained requests, and computes each step's masks.

Every host has every matcher at first, because a request's rank is not yet known. From the first
step on, only the hosts of that rank follow it, so no mask ever travels between hosts.

Three threads use a matcher, one after the other: one makes it, the executor's thread computes a
step's masks, and the thread that reads that step's result advances it.
"""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from serving.errors import stuck
from serving.grammar.matcher import ConstraintError, Mask, Matcher, Matchers
from serving.scheduler.commands import DecodeStep, FirstMask, StartConstraint

COMPILING_THREADS = 4


class RequestMatchers:
    def __init__(self, matchers: Matchers, local_ranks: Collection[int]) -> None:
        self._matchers = matchers
        self._local_ranks = local_ranks
        self._threads = ThreadPoolExecutor(COMPILING_THREADS, "grammar")
        # By id. A list is empty until its matcher has been made.
        self._by_id: dict[int, list[Matcher]] = {}

    def __len__(self) -> int:
        return len(self._by_id)

    def start(self, command: StartConstraint) -> Future[FirstMask]:
        self._by_id[command.id] = []
        return self._threads.submit(self._make_matcher, command)

    def drop(self, constraint_id: int) -> None:
        del self._by_id[constraint_id]

    def matchers_in(self, step: DecodeStep, rows_per_rank: int) -> dict[int, Matcher]:
        """Those that this host must mask for, by their rows in the step's batch."""
        matchers = {}
        for rank in self._local_ranks:
            for index, row in enumerate(step.ranks[rank], start=rank * rows_per_rank):
                if row.constraint_id is None:
                    continue
                (matcher,) = self._by_id[row.constraint_id]
                if row.start:
                    matcher.advance([row.start.token])
                if not matcher.is_free:
                    matchers[index] = matcher
        return matchers

    def masks(
        self, matchers: Mapping[int, Matcher], drafts: Mapping[int, Sequence[int]]
    ) -> dict[int, Mask]:
        """By row of logits. A row of the batch has one of those, and one more for each draft."""
        all_masks = self._matchers.masks(list(matchers.values()), [drafts[i] for i in matchers])
        rows = {}
        for index, masks in zip(matchers, all_masks, strict=True):
            for row, mask in enumerate(masks, start=index * (1 + len(drafts[index]))):
                if mask is not None:
                    rows[row] = mask
        return rows

    def _make_matcher(self, command: StartConstraint) -> FirstMask:
        place = self._by_id.get(command.id)
        if place is None:
            return FirstMask(error="the request has ended")
        try:
            matcher = self._matchers.start(command.constraint, command.output)
        except ConstraintError as error:
            return FirstMask(error=str(error))
        place.append(matcher)
        (masks,) = self._matchers.masks([matcher], [()])
        if not masks or masks[0] is None:
            return FirstMask()
        if not np.any(masks[0]):
            return FirstMask(error=stuck().message)
        return FirstMask(masks[0].tobytes())
