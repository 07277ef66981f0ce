"""When a job that has failed is tried again."""

from collections import Counter

from serving.api.pool import Pair
from serving.api.worker import Draining, Failure, Worker
from serving.errors import ErrorCode

RESERVE = 100
EARNED = 0.2


class Budget:
    """Each job earns a fifth of a retry, so a fault of the whole fleet adds little to its load."""

    def __init__(self, per_job: int) -> None:
        self.per_job = per_job
        self._balance = float(RESERVE)

    def earn(self) -> None:
        self._balance = min(self._balance + EARNED, RESERVE)

    def spend(self) -> bool:
        if affordable := self._balance >= 1:
            self._balance -= 1
        return affordable


class Tries:
    """One job's failures."""

    def __init__(self, budget: Budget) -> None:
        budget.earn()
        self._budget = budget
        self._left = budget.per_job
        self._blamed = Counter[Worker]()
        self._ruled_out: set[Worker | tuple[Worker, Worker]] = set()

    def record(self, pair: Pair, failure: Failure, started: bool) -> None:
        """A worker that could not even start the job is full or lost, and asking it again would not help.

        If the cache did not arrive, either worker may be the cause. After corruption decode is best asked again, since
        it knows which pages to bar.
        """
        self._blamed[
            pair.prefill
            if failure.code in (ErrorCode.CORRUPT, ErrorCode.NO_CACHE)
            else failure.worker
        ] += 1
        if not (started or failure.fault or failure.code == ErrorCode.CORRUPT):
            self._ruled_out.add(
                pair.workers if failure.code == ErrorCode.NO_CACHE else failure.worker
            )

    def best(self, pairs: list[Pair]) -> list[Pair]:
        """Those that are worth a try, and whose workers have failed the job least."""
        left = [pair for pair in pairs if self._ruled_out.isdisjoint([pair.workers, *pair.workers])]
        blame = {pair: self._blamed[pair.prefill] + self._blamed[pair.decode] for pair in left}
        least = min(blame.values(), default=0)
        return [pair for pair, count in blame.items() if count == least]

    def spend(self, failure: Failure) -> bool:
        if isinstance(failure, Draining):
            return True  # No work was lost, and each worker can refuse only once.
        self._left -= 1
        return self._left >= 0 and self._budget.spend()
