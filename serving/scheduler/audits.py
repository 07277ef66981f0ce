"""Decode's audits, and what follows from their verdicts.

A request that trips one of the monitor's rules is paused. Prefill computes its tokens again with no
cache, and the fresh pages are compared with the request's own:

    healthy          the request goes on
    corrupt_drafts   the bad pages are invalidated, and the request fetches them again
    corrupt          the bad pages are invalidated, and every request that read that copy fails
    failed           the request goes on, unless another copy of one of its pages was corrupt
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvstore.lineage import Invalidation
from kvstore.prefix_tree import PageTable, PrefixTree
from serving.errors import RequestError, corrupt
from serving.scheduler.base import Limits
from serving.scheduler.blame import invalidations_for_corruption, invalidations_from_page
from serving.scheduler.commands import StepResult
from serving.scheduler.handoff import FirstToken
from serving.scheduler.monitor import AuditResult, Monitor, Rule, Verdict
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
        scheduler: SchedulerActions,
    ) -> None:
        self._limits = limits
        self._has_drafts = has_drafts
        self._trees = trees
        self._monitor = monitor
        self._receiver = receiver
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
            if self._monitor.take_audit_from_budget():
                self._begin(request, rule, step)
                return
            self._record(request, rule, "skipped", "the audits' budget is spent")
        self._scheduler.accept_step(request, step)

    def time_out(self, request: Request, error: RequestError) -> None:
        assert request.audit
        self._receiver.abort(request.audit.attempt)
        self._conclude(request, error)

    def abandon(self, request: Request) -> None:
        """Ends the audit of a request that is leaving the batch."""
        audit = request.audit
        assert audit
        request.audit = None
        self._receiver.abort(audit.attempt)
        detail = "the request left the batch"
        self._monitor.record(
            request.engine_request.id, request.window, audit.rule, "failed", detail
        )

    def purge(self, request: Request, invalidations: list[Invalidation]) -> None:
        """Invalidates pages here, and on the request's prefill worker."""
        request.invalidations = tuple(invalidations)
        self.invalidate(invalidations)
        self._receiver.purge(request.engine_request.prefill, request.invalidations)

    def invalidate(self, invalidations: Iterable[Invalidation]) -> None:
        """Drops pages from every rank's cache, and examines the requests that read corrupt ones."""
        new_invalidations = self._trees[0].invalidations.add_all(invalidations)
        if not new_invalidations:
            return
        for tree in self._trees:
            tree.drop_invalidated()
        corruptions = [invalidation for invalidation in new_invalidations if invalidation.corrupt]
        if corruptions:
            for request in self._scheduler.live_requests():
                self._examine(request, corruptions)

    def _examine(self, request: Request, corruptions: list[Invalidation]) -> None:
        """Audits a request that read another copy of a corrupt page.

        Its copy may be good, because the damage may have come after the page was copied.
        """
        if any(map(request.past_lineage.is_reached_by, corruptions)):
            # It gave up those pages when it was preempted, so no audit can vouch for its tokens.
            self._scheduler.cancel(request, corrupt())
            return
        if not request.has_cache:
            return
        assert request.page_table
        if any(map(request.page_table.lineage.is_reached_by, corruptions)):
            if request.status is RequestStatus.RUNNING:
                self._begin(request, "bar", tripping_step=None)
            # It has no audit if one has just found this very copy healthy.
            if request.audit:
                request.audit.required = True

    def _begin(self, request: Request, rule: Rule, tripping_step: StepResult | None) -> None:
        """The fresh pages are compared in staging, so an audit needs no space in the pool."""
        assert request.page_table
        request.move_to(RequestStatus.AUDITING)
        tree = request.page_table.tree
        pages = request.page_table.slots[: self._limits.pages_for(len(request.tokens))]
        tree.lock(pages)
        audited_pages = PageTable(tree, pages, shared=0)  # So that prefill sends all of them.
        on_end = functools.partial(self._conclude, request)
        attempt = self._scheduler.open_audit(request, audited_pages, on_end)
        request.audit = Audit(rule, attempt, tripping_step)

    def _conclude(self, request: Request, outcome: FirstToken | RequestError) -> None:
        audit = request.audit
        assert audit
        request.audit = None
        if isinstance(outcome, RequestError):
            self._record(request, audit.rule, "failed", outcome.message)
            if audit.required:
                self._scheduler.cancel(request, corrupt())
            else:
                self._resume(request, audit)
            return

        audit.attempt.page_table.release()
        num_rows = len(request.tokens) - 1  # No step has computed the last token's row yet.
        result = self._monitor.judge(audit.attempt.row_errors(num_rows))
        self._record(request, audit.rule, result.verdict, str(result))
        is_healthy = result.verdict == "healthy"
        if not is_healthy:
            self._drop_bad_pages(request, result)
        # These come before the held steps are passed on, because one of them may end the request.
        self.invalidate(outcome.invalidations)
        if is_healthy and request.status is not RequestStatus.ENDED:
            self._resume(request, audit)

    def _resume(self, request: Request, audit: Audit) -> None:
        request.move_to(RequestStatus.RUNNING)
        if audit.tripping_step:
            self._scheduler.accept_step(request, audit.tripping_step)
        for step in audit.held_steps:
            if request.status is not RequestStatus.ENDED:
                self.observe(request, step)

    def _drop_bad_pages(self, request: Request, result: AuditResult) -> None:
        page_table = request.page_table
        assert page_table and result.first_bad_page is not None
        invalidations = invalidations_from_page(page_table.lineage, result.first_bad_page)
        if result.model_page is None:
            # Wrong MTP rows make drafts worse, but cannot have changed the output.
            self._scheduler.preempt(request)
        else:
            invalidations += invalidations_for_corruption(page_table, result.model_page)
            for reader in self._readers(request.rank, page_table.slots[result.model_page]):
                self._scheduler.cancel(reader, corrupt())
        self.purge(request, invalidations)

    def _readers(self, rank: int, slot: int) -> list[Request]:
        readers = []
        for request in self._scheduler.live_requests():
            if request.has_cache and request.rank == rank:
                assert request.page_table
                if slot in request.page_table.slots:
                    readers.append(request)
        return readers

    def _record(self, request: Request, rule: Rule, verdict: Verdict, detail: str) -> None:
        self._monitor.record(request.engine_request.id, request.window, rule, verdict, detail)
        request.window.back_off()
