"""Sends one try of a job to its pair of workers, and passes on decode's outputs."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable

from serving.errors import RequestError, internal
from serving.protocol.messages import EngineOutput, EngineRequest
from serving.protocol.workers import DecodeApi, PrefillApi
from serving.routing.job import current_job_id
from serving.routing.link_errors import broke_off
from serving.routing.tries import Try
from serving.routing.worker import WorkerHandle
from serving.tasks import Tasks, cancel

log = logging.getLogger(__name__)

# Where decode's outputs meet the failures of either worker. The job's token limit bounds its size.
type Inbox = asyncio.Queue[list[EngineOutput] | RequestError]


async def dispatch(
    try_: Try, wants_no_more: Callable[[], bool]
) -> AsyncGenerator[list[EngineOutput]]:
    """Gives decode's outputs up to the last. Closing the generator aborts both workers' calls.

    Once `wants_no_more` is true, it asks decode to hurry to its last output.
    """
    pair = try_.pair
    request = try_.request
    inbox: Inbox = asyncio.Queue()
    fail = inbox.put_nowait
    pair.prefill.dependents.add(fail)
    pair.decode.dependents.add(fail)
    pair.prefill.num_relying_jobs += 1
    try:
        async with Tasks() as tasks:
            prefill_call = tasks.start(_call_prefill(pair.prefill, request, inbox))
            tasks.start(_call_decode(pair.decode, request, inbox))
            item = await inbox.get()
            # From here on, only decode needs the prefill worker: to resume the job after a
            # preemption, or to audit it. If that fails, decode reports it.
            pair.prefill.dependents.discard(fail)
            cancel(prefill_call)
            is_stopping = False
            while not isinstance(item, RequestError):
                yield item
                if item[-1].finish:
                    return
                if wants_no_more() and not is_stopping:
                    is_stopping = True
                    tasks.start(_call_stop(pair.decode, request, inbox))
                item = await inbox.get()
            raise item
    finally:
        pair.prefill.num_relying_jobs -= 1
        pair.prefill.dependents.discard(fail)
        pair.decode.dependents.discard(fail)


async def _call_prefill(
    worker: WorkerHandle[PrefillApi], request: EngineRequest, inbox: Inbox
) -> None:
    current_job_id.set(request.id)
    try:
        await worker.api.await_prefill(request.room)
    except Exception as error:
        failure = worker.note_error(_as_request_error(error, request))
        if inbox.empty():  # Otherwise decode has answered, and prefill no longer matters.
            inbox.put_nowait(failure)


async def _call_decode(
    worker: WorkerHandle[DecodeApi], request: EngineRequest, inbox: Inbox
) -> None:
    current_job_id.set(request.id)
    has_output = False
    # Nothing is read after an output that finishes, so this is seen only if the outputs end early.
    ending: RequestError = broke_off(worker.name)
    try:
        async with contextlib.aclosing(worker.api.generate(request)) as batches:
            async for outputs in batches:
                has_output = True
                inbox.put_nowait(outputs)
    except Exception as error:
        ending = _as_request_error(error, request)
    finally:
        inbox.put_nowait(worker.note_error(ending, has_output))


async def _call_stop(worker: WorkerHandle[DecodeApi], request: EngineRequest, inbox: Inbox) -> None:
    current_job_id.set(request.id)
    try:
        await worker.api.stop_request(request.room)
    except Exception as error:
        inbox.put_nowait(worker.note_error(_as_request_error(error, request), has_output=True))


def _as_request_error(error: Exception, request: EngineRequest) -> RequestError:
    """A bug in a local worker becomes the 500 that a remote worker would have sent."""
    if isinstance(error, RequestError):
        return error
    log.error("[%s] a bug", request.id, exc_info=error)
    return internal()
