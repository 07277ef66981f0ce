"""A colocated engine's roles, as workers that the gateway calls directly."""

from dataclasses import dataclass

from serving.intake import Intake
from serving.metrics import Metrics
from serving.protocol.messages import LOCAL
from serving.protocol.workers import DecodeApi, PrefillApi
from serving.routing.meter import Meter
from serving.routing.model import ServedModel
from serving.routing.pool import WorkerPool
from serving.routing.retries import MAX_RETRIES, RetryBudget
from serving.routing.service import Service
from serving.routing.worker import WorkerHandle


@dataclass(frozen=True)
class LocalWorkers:
    prefill: PrefillApi
    decode: DecodeApi

    def pool(self, tokenizer: str) -> WorkerPool:
        """`tokenizer` is the digest of the gateway's tokenizer."""
        prefill = WorkerHandle(self.prefill, "prefill", "the prefill worker", LOCAL, tokenizer)
        decode = WorkerHandle(self.decode, "decode", "the decode worker", LOCAL, tokenizer)
        return WorkerPool([prefill], [decode])


async def local_service(
    model: ServedModel, workers: LocalWorkers, metrics: Metrics, max_retries: int = MAX_RETRIES
) -> Service:
    """A service that needs no app and no background task. The workers must be running already.

    It asks them only once how they are, and raises a `RequestError` if they cannot serve.
    """
    pool = workers.pool(model.tokenizer)
    for worker in pool.workers:
        await worker.poll()
    pool.check_usable()
    return Service(model, pool, Meter(metrics, pool, Intake()), RetryBudget(max_retries))
