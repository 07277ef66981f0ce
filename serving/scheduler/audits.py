"""Decode's audits, and what follows from their verdicts.

A request that trips one of the monitor's rules is paused, and its checksums are checked. If they
pass, its pages are as they were computed. Prefill then computes its tokens again with no cache, and
the fresh pages are compared with the request's own:

    damaged          a checksum failed, and that is dealt with as at any other check
    healthy          the request goes on
    corrupt_drafts   the bad pages are invalidated, and the request fetches them again
    corrupt          the bad pages are invalidated, and every request that read any copy fails
    failed, skipped  the request goes on
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvstore.labels import Damage
from kvstore.lineage import Invalidation
from kvstore.prefix_tree import PageTable, PrefixTree
from serving.errors import RequestError, corrupt
from serving.scheduler.base import Limits
from serving.scheduler.blame import invalidations_for_corruption, invalidations_from_page
from serving.scheduler.checks import MOST_REFETCHES, Checker
from serving.scheduler.commands import StepResult
from serving.scheduler.handoff import FirstToken
from serving.scheduler.monitor import Monitor, Verdict
from serving.scheduler.receiver import IncomingAttempt, OnAttemptEnd, Receiver
from serving.scheduler.request import Audit, Request, RequestStatus

LEFT_THE_BATCH = "the request left the batch"


@dataclass(frozen=True)
class SchedulerActions:
    """Everything that the auditor may ask of the decode scheduler."""

    live_requests: Callable[[], list[Request]]
    # Asks prefill for fresh copies of the pages in the table.
    open_audit: Callable[[Request, PageTable, OnAttemptEnd], IncomingAttempt]
    # Gives a step's tokens to the request and its client.
    accept_step: Callable[[Request, StepResult], None]
    preempt: Callable[[Request], None]
    cancel: Callable[[Request, RequestError], None]


class Auditor:
    """Every step's result passes through `observe` on its way to the client."""

    def __init__(
        self,
        limits: Limits,
        has_drafts: bool,
        trees: Sequence[PrefixTree],
        monitor: Monitor,
        receiver: Receiver,
        checker: Checker,
        scheduler: SchedulerActions,
    ) -> None:
        self._limits = limits
        self._has_drafts = has_drafts
        self._trees = trees
        self._monitor = monitor
        self._receiver = receiver
        self._checker = checker
        self._scheduler = scheduler

    def observe(self, request: Request, step: StepResult) -> None:
        """Passes the step on, or holds it until an audit's verdict."""
        if request.status is RequestStatus.AUDITING:
            assert request.audit
            request.audit.held_steps.append(step)
            return
        self._monitor.observe(step)
        # Whether a draft equals a forced token says nothing about the cache.
        is_watched = self._has_drafts and not step.is_forced
        rule = request.window.observe(step) if is_watched else None
        if rule:
            request.move_to(RequestStatus.AUDITING)
            request.audit = Audit(rule, tripping_step=step)
            request.deadline = math.inf  # A check waits for no other worker.
            self._if_intact(request, functools.partial(self._begin, request, request.audit))
        else:
            self._scheduler.accept_step(request, step)

    def time_out(self, request: Request, error: RequestError) -> None:
        assert request.audit and request.audit.attempt
        self._receiver.abort(request.audit.attempt)
        self._resume(request, "failed", error.message)

    def abandon(self, request: Request) -> None:
        """For a request that is leaving the batch. If a check is under way, that ends the audit."""
        audit = request.audit
        assert audit
        request.audit = None
        if audit.attempt:
            self._receiver.abort(audit.attempt)
            self._end(request, audit, "failed", LEFT_THE_BATCH)

    def purge(self, request: Request, invalidations: list[Invalidation]) -> None:
        """Invalidates pages here, and on the prefill workers that the request has used."""
        request.invalidations = tuple(invalidations)
        self.invalidate(invalidations)
        for prefill in request.prefills:
            self._receiver.purge(prefill, request.invalidations)

    def invalidate(self, invalidations: Iterable[Invalidation]) -> None:
        """Drops pages from every rank's cache, and fails the requests that read corrupt ones."""
        new_invalidations = self._trees[0].invalidations.add_all(invalidations)
        if not new_invalidations:
            return
        for tree in self._trees:
            tree.drop_invalidated()
        corruptions = [invalidation for invalidation in new_invalidations if invalidation.corrupt]
        for request in self._scheduler.live_requests():
            if any(map(request.lineage_read.is_reached_by, corruptions)):
                self._scheduler.cancel(request, corrupt())

    def _if_intact(self, request: Request, go_on: Callable[[], None]) -> None:
        """If a page is damaged, the checker has the request leave the batch.

        It may also leave for other reasons before `go_on` is called.
        """
        audit = request.audit
        assert audit and request.cache
        # Damage to the MTP layer does not explain wrong rows in the model's own layers.
        is_corrupt = audit.result and audit.result.verdict == "corrupt"
        irrelevant_damage = Damage.DRAFTS if is_corrupt else Damage.NONE

        def checked(damage: Damage) -> None:
            if damage <= irrelevant_damage:
                go_on()
            else:
                self._end(request, audit, "damaged", "a page failed its checksums")

        self._checker.check_all(request.cache, checked)

    def _begin(self, request: Request, audit: Audit) -> None:
        if request.audit is not audit:
            self._end(request, audit, "failed", LEFT_THE_BATCH)
        elif self._monitor.take_audit_from_budget():
            self._fetch_fresh_pages(request)
        else:
            self._resume(request, "skipped", "the audits' budget is spent")

    def _fetch_fresh_pages(self, request: Request) -> None:
        """They are compared in staging, so an audit needs no space in the pool."""
        assert request.cache and request.audit
        page_table = request.cache.page_table
        pages = page_table.slots[: self._limits.pages_for(len(request.tokens))]
        page_table.tree.lock(pages)
        audited_pages = PageTable(page_table.tree, pages, shared=0)  # So prefill sends them all.
        on_end = functools.partial(self._compared, request)
        request.audit.attempt = self._scheduler.open_audit(request, audited_pages, on_end)

    def _compared(self, request: Request, outcome: FirstToken | RequestError) -> None:
        audit = request.audit
        assert audit and audit.attempt
        attempt = audit.attempt
        audit.attempt = None
        request.deadline = math.inf
        if isinstance(outcome, RequestError):
            if attempt.has_damaged_parcel and audit.num_refetches < MOST_REFETCHES:
                audit.num_refetches += 1
                self._fetch_fresh_pages(request)
            elif request.switch_prefill(outcome):
                self._fetch_fresh_pages(request)
            else:
                self._resume(request, "failed", outcome.message)
            return

        request.restock_prefills()
        attempt.page_table.release()
        # These come before the held steps are passed on, because one of them may end the request.
        self.invalidate(outcome.invalidations)
        if request.status is RequestStatus.ENDED:
            self._end(request, audit, "failed", LEFT_THE_BATCH)
            return
        num_rows = len(request.tokens) - 1  # No step has computed the last token's row yet.
        audit.result = self._monitor.judge(attempt.row_errors(num_rows))
        if audit.result.verdict == "healthy":
            self._resume(request, "healthy", str(audit.result))
            return
        # The verdict stands even if the request leaves during the check, and takes its table along.
        invalidations = _blame(request, audit)
        drop = functools.partial(self._drop_bad_pages, request, audit, invalidations)
        # Damage that came during the audit is one copy's, and must not be blamed on all.
        self._if_intact(request, drop)

    def _resume(self, request: Request, verdict: Verdict, detail: str) -> None:
        audit = request.audit
        assert audit
        self._end(request, audit, verdict, detail)
        request.move_to(RequestStatus.RUNNING)
        self._scheduler.accept_step(request, audit.tripping_step)
        for step in audit.held_steps:
            if request.has_cache:
                self.observe(request, step)

    def _drop_bad_pages(
        self, request: Request, audit: Audit, invalidations: list[Invalidation]
    ) -> None:
        assert audit.result
        has_left = request.audit is not audit
        self._end(request, audit, audit.result.verdict, str(audit.result))
        if audit.result.verdict == "corrupt":
            self._scheduler.cancel(request, corrupt())
        elif not has_left:
            # Wrong MTP rows make drafts worse, but cannot have changed the output.
            self._scheduler.preempt(request)
        self.purge(request, invalidations)

    def _end(self, request: Request, audit: Audit, verdict: Verdict, detail: str) -> None:
        if request.audit is audit:
            request.audit = None
        self._monitor.record(request.engine_request.id, request.window, audit.rule, verdict, detail)
        request.window.back_off()


def _blame(request: Request, audit: Audit) -> list[Invalidation]:
    result = audit.result
    assert request.cache and result and result.first_bad_page is not None
    page_table = request.cache.page_table
    invalidations = invalidations_from_page(page_table.lineage, result.first_bad_page)
    if result.model_page is not None:
        invalidations += invalidations_for_corruption(page_table, result.model_page)
    return invalidations
