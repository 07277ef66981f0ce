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
from serving.scheduler.checks import Checker
from serving.scheduler.commands import StepResult
from serving.scheduler.handoff import FirstToken
from serving.scheduler.monitor import AuditResult, Monitor, Verdict
from serving.scheduler.receiver import IncomingAttempt, OnAttemptEnd, Receiver
from serving.scheduler.request import Audit, Request, RequestStatus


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
        rule = request.window.observe(step) if self._has_drafts else None
        if rule:
            request.move_to(RequestStatus.AUDITING)
            request.audit = Audit(rule, tripping_step=step)
            request.deadline = math.inf  # A check waits for no other worker.
            self._if_intact(request, functools.partial(self._begin, request))
        else:
            self._scheduler.accept_step(request, step)

    def time_out(self, request: Request, error: RequestError) -> None:
        assert request.audit and request.audit.attempt
        self._receiver.abort(request.audit.attempt)
        self._resume(request, "failed", error.message)

    def abandon(self, request: Request) -> None:
        """Ends the audit of a request that is leaving the batch."""
        assert request.audit
        if request.audit.attempt:
            self._receiver.abort(request.audit.attempt)
        self._end(request, "failed", "the request left the batch")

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
        """If a page is damaged, the checker has the request leave the batch."""
        audit = request.audit

        def checked(damage: Damage) -> None:
            if request.audit is not audit:
                return  # It has left meanwhile.
            if damage is Damage.NONE:
                go_on()
            else:
                self._end(request, "damaged", "a page failed its checksums")

        assert request.cache
        self._checker.check_all(request.cache, checked)

    def _begin(self, request: Request) -> None:
        if self._monitor.take_audit_from_budget():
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
        assert request.audit and request.audit.attempt
        attempt = request.audit.attempt
        request.audit.attempt = None
        request.deadline = math.inf
        if isinstance(outcome, RequestError):
            if request.switch_prefill(outcome):
                self._fetch_fresh_pages(request)
            else:
                self._resume(request, "failed", outcome.message)
            return

        request.restock_prefills()
        attempt.page_table.release()
        # These come before the held steps are passed on, because one of them may end the request.
        self.invalidate(outcome.invalidations)
        if request.status is RequestStatus.ENDED:
            return
        num_rows = len(request.tokens) - 1  # No step has computed the last token's row yet.
        result = self._monitor.judge(attempt.row_errors(num_rows))
        if result.verdict == "healthy":
            self._resume(request, result.verdict, str(result))
        else:
            # Damage that came during the audit is one copy's, and must not be blamed on all.
            self._if_intact(request, functools.partial(self._drop_bad_pages, request, result))

    def _resume(self, request: Request, verdict: Verdict, detail: str) -> None:
        audit = self._end(request, verdict, detail)
        request.move_to(RequestStatus.RUNNING)
        self._scheduler.accept_step(request, audit.tripping_step)
        for step in audit.held_steps:
            if request.has_cache:
                self.observe(request, step)

    def _drop_bad_pages(self, request: Request, result: AuditResult) -> None:
        assert request.cache and result.first_bad_page is not None
        self._end(request, result.verdict, str(result))
        page_table = request.cache.page_table
        invalidations = invalidations_from_page(page_table.lineage, result.first_bad_page)
        if result.model_page is None:
            # Wrong MTP rows make drafts worse, but cannot have changed the output.
            self._scheduler.preempt(request)
        else:
            invalidations += invalidations_for_corruption(page_table, result.model_page)
            self._scheduler.cancel(request, corrupt())
        self.purge(request, invalidations)

    def _end(self, request: Request, verdict: Verdict, detail: str) -> Audit:
        audit = request.audit
        assert audit
        request.audit = None
        self._monitor.record(request.engine_request.id, request.window, audit.rule, verdict, detail)
        request.window.back_off()
        return audit
