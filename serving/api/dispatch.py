"""Sends a job to a pair of workers, and reads decode's tokens."""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from typing import Any

from serving.api.job import Finish, Job, Token
from serving.api.pool import Pair
from serving.api.tasks import Tasks, cancel
from serving.api.worker import Failure, Worker
from serving.errors import RequestError
from serving.generate import GenerateRequest

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


@dataclass(frozen=True)
class Step:
    """One of decode's events."""

    tokens: list[Token]
    prompt_scores: list[Token]
    finish: Finish | None
    cached_tokens: int
    accepted_drafts: int
    rejected_drafts: int
    drafted: list[bool]  # For each of these tokens, whether it was a draft.


type Inbox = asyncio.Queue[Step | RequestError]


async def dispatch(job: Job, pair: Pair) -> AsyncGenerator[Step]:
    """Decode's steps, up to the one that finishes. Closing the generator aborts the job on both workers."""
    body = _body(job, pair)
    inbox: Inbox = asyncio.Queue()  # The job's token limit bounds it.
    fail = inbox.put_nowait
    pair.prefill.dependents.add(fail)
    pair.decode.dependents.add(fail)
    pair.prefill.relied_on += 1
    try:
        async with Tasks() as tasks:
            prefill = tasks.start(_ask_prefill(pair.prefill, job, body, inbox))
            tasks.start(_read_decode(pair.decode, job, body, inbox))
            step = await inbox.get()
            # From here on only decode needs prefill, to resume a preempted job, and it reports if that fails.
            pair.prefill.dependents.discard(fail)
            cancel(prefill)
            while isinstance(step, Step):
                yield step
                if step.finish:
                    return
                step = await inbox.get()
            raise step
    finally:
        pair.prefill.relied_on -= 1
        pair.prefill.dependents.discard(fail)
        pair.decode.dependents.discard(fail)


def _body(job: Job, pair: Pair) -> bytes:
    limit = min(job.sampling.max_new_tokens, pair.context_length - len(job.prompt))
    request = GenerateRequest.model_construct(
        input_ids=job.prompt,
        sampling_params=job.sampling.model_copy(update={"max_new_tokens": limit}),
        stream=True,
        incremental=True,
        return_logprob=job.top_logprobs is not None,
        logprob_start_len=0 if job.score_prompt else -1,
        top_logprobs_num=job.top_logprobs or 0,
        bootstrap_host=pair.prefill.url.host,
        bootstrap_port=pair.prefill.port,
        bootstrap_room=secrets.randbits(63),
        cache_salt=job.worker_salt,
        rid=job.id,
    )
    return request.model_dump_json().encode()


async def _ask_prefill(worker: Worker, job: Job, body: bytes, inbox: Inbox) -> None:
    try:
        async with worker.open("POST", "/generate", body, id=job.id) as response:
            await response.aread()
    except RequestError as error:
        if inbox.empty():  # Otherwise decode's first step got there before.
            inbox.put_nowait(error)


async def _read_decode(worker: Worker, job: Job, body: bytes, inbox: Inbox) -> None:
    ending = (
        worker.broke_off()
    )  # Nobody reads past a step that finishes, so only an early end is seen.
    try:
        async with worker.open("POST", "/generate", body, id=job.id) as response:
            prompt_scores: list[Token] = []  # They come in parts, before the first token.
            async for line in response.aiter_lines():
                if not line.startswith("data: {"):
                    continue
                step = _step(worker, json.loads(line.removeprefix("data: ")))
                prompt_scores += step.prompt_scores
                if step.tokens or step.finish:
                    inbox.put_nowait(
                        replace(step, prompt_scores=prompt_scores) if prompt_scores else step
                    )
                    prompt_scores = []
    except RequestError as error:
        ending = error
    finally:
        inbox.put_nowait(ending)


def _step(worker: Worker, event: dict[str, Any]) -> Step:
    if error := event.get("error"):
        message = error["message"]
        code = error["code"]
        if error["type"] == "invalid_request_error":
            raise RequestError(400, message, code)
        raise Failure(worker, message, code=code)
    meta = event["meta_info"]
    finish = meta.get("finish_reason")
    return Step(
        tokens=_scored(meta, "output") or [Token(token) for token in event["output_ids"]],
        prompt_scores=_scored(meta, "input"),
        finish=Finish(finish["type"], finish.get("matched")) if finish else None,
        cached_tokens=meta["cached_tokens"],
        accepted_drafts=meta.get("accepted_prediction_tokens", 0),
        rejected_drafts=meta.get("rejected_prediction_tokens", 0),
        drafted=meta.get("output_drafted", []),
    )


def _scored(meta: dict[str, Any], side: str) -> list[Token]:
    scores = meta.get(f"{side}_token_logprobs") or []
    tops = meta.get(f"{side}_top_logprobs") or [None] * len(scores)
    return [
        Token(
            token,
            None if logprob is None else max(LOWEST_LOGPROB, logprob),
            [(other, max(LOWEST_LOGPROB, score)) for score, other, _ in top or ()],
        )
        for (logprob, token, _), top in zip(scores, tops, strict=True)
    ]
