"""When a job that has failed is tried again, and on which workers."""

from collections import Counter

from serving.errors import ErrorCode
from serving.routing.pool import AnyWorker, WorkerPair
from serving.routing.worker import WorkerFailure

MAX_RETRIES = 2  # The default for one job.
RESERVE = 100  # The most retries that the budget holds.
EARNED = 0.2  # The retries that each job adds to the budget.


class RetryBudget:
    """All jobs share it, so that a fault of the whole fleet adds little to the fleet's load."""

    def __init__(self, per_job: int) -> None:
        self.per_job = per_job
        self._balance = float(RESERVE)

    def earn(self) -> None:
        self._balance = min(self._balance + EARNED, RESERVE)

    def spend(self) -> bool:
        """Takes one retry, or returns False if there is none."""
        if self._balance < 1:
            return False
        self._balance -= 1
        return True


class JobRetries:
    """Remembers one job's failures."""

    def __init__(self, budget: RetryBudget) -> None:
        budget.earn()
        self._budget = budget
        self._retries_left = budget.per_job
        self._blame = Counter[AnyWorker]()
        self._excluded_workers: set[AnyWorker] = set()
        self._excluded_pairs: set[tuple[AnyWorker, AnyWorker]] = set()

    def record(self, pair: WorkerPair, failure: WorkerFailure, has_output: bool) -> None:
        may_recover = has_output or failure.is_fault
        if failure.code == ErrorCode.CORRUPT:
            # It is best to ask the same decode worker again: it knows which pages to invalidate.
            self._blame[pair.prefill] += 1
        elif failure.code == ErrorCode.NO_CACHE:
            # Either worker may be why the cache did not arrive, but prefill is the likelier one.
            self._blame[pair.prefill] += 1
            if not may_recover:
                self._excluded_pairs.add(pair.workers)
        else:
            self._blame[failure.worker] += 1
            # A worker that could not even start the job is full or lost.
            if not may_recover:
                self._excluded_workers.add(failure.worker)

    def best_pairs(self, pairs: list[WorkerPair]) -> list[WorkerPair]:
        """Of the pairs that are worth a try, those whose workers have failed the job least."""
        blame = {
            pair: self._blame[pair.prefill] + self._blame[pair.decode]
            for pair in pairs
            if not self._is_excluded(pair)
        }
        least = min(blame.values(), default=0)
        return [pair for pair in blame if blame[pair] == least]

    def _is_excluded(self, pair: WorkerPair) -> bool:
        if pair.workers in self._excluded_pairs:
            return True
        return any(worker in self._excluded_workers for worker in pair.workers)

    def spend(self, failure: WorkerFailure) -> bool:
        """Takes one retry, or returns False if the job or the budget has none left."""
        if failure.code == ErrorCode.DRAINING:
            return True  # It is free: no work was lost, and a worker can refuse a job only once.
        if self._retries_left == 0:
            return False
        self._retries_left -= 1
        return self._budget.spend()
