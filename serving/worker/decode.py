"""The decode worker."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, ClassVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from glm_jax.checkpoint.files import read_stop_tokens
from serving import http
from serving.errors import RequestError
from serving.executor.decode import DecodeExecutor
from serving.generate import GenerateRequest
from serving.protocol.codec import Codec
from serving.protocol.messages import EngineOutput, EngineRequest
from serving.protocol.sampling import Sampling, Token
from serving.protocol.scores import ScoreBlock
from serving.scheduler.decode import DecodeLimits, DecodeScheduler
from serving.scheduler.handoff import ToDecode, ToPrefill
from serving.scheduler.receiver import Receiver
from serving.worker.base import Worker


class DecodeWorker(Worker):
    role = "decode"
    executor_type = DecodeExecutor
    incoming = Codec(ToDecode)
    outgoing = Codec(ToPrefill)
    receiver_type: ClassVar[type[Receiver]] = Receiver
    scheduler: DecodeScheduler

    def make_scheduler(self) -> DecodeScheduler:
        self._stop_tokens = read_stop_tokens(self.folder)
        sizes = self.sizes
        config = self.config
        own = DecodeLimits(
            self.executor.pool.ranks,
            sizes.step,
            config.prefill_timeout,
            sizes.drafts,
            config.monitor,
        )
        return DecodeScheduler(self.limits, own, self, self.receiver_type)

    def add_routes(self, app: FastAPI) -> None:
        @app.post("/generate")
        async def generate(request: Request) -> Response:
            body = await http.parse(request, GenerateRequest)
            if body.stream:
                return await http.event_stream(request, self._replies(body))
            async with contextlib.aclosing(self._replies(body)) as replies:
                return JSONResponse(await http.while_connected(request, anext(replies)))

    def _job(self, body: GenerateRequest) -> EngineRequest:
        given = body.sampling_params
        seed = self.random_id() if given.sampling_seed is None else given.sampling_seed % 2**64
        top = body.top_logprobs_num * body.return_logprob
        return EngineRequest(
            prompt=tuple(body.input_ids),
            max_tokens=given.max_new_tokens,
            prefill=http.url(body.bootstrap_host, body.bootstrap_port),
            room=body.bootstrap_room,
            sampling=Sampling(given.temperature, given.top_p, max(given.top_k, 0), seed, top),
            stop_tokens=frozenset(given.stop_token_ids)
            | (frozenset() if given.ignore_eos else self._stop_tokens),
            salt=body.cache_salt,
            scores_prompt=body.scores_prompt,
            id=body.rid,
        )

    async def _replies(self, body: GenerateRequest) -> AsyncGenerator[dict[str, Any]]:
        """One reply for each burst of tokens if it streams, else just the last. Closing it aborts the request."""
        outputs = asyncio.Queue[EngineOutput | RequestError]()
        reply = Reply(body)
        with self.scheduling():
            request = self.scheduler.submit(self._job(body), outputs.put_nowait)
        try:
            while not reply.finish:
                if isinstance(output := await outputs.get(), RequestError):
                    raise output
                for _ in reply.add_prompt_scores(output.prompt):
                    if body.stream and body.incremental:
                        yield reply.take()
                    await asyncio.sleep(0)  # Other streams go on between two blocks.
                reply.add(output)
                if output.finish or (body.stream and outputs.empty()):
                    yield reply.take()
        finally:
            with self.scheduling():
                self.scheduler.cancel(request)


class Reply:
    """Outputs in SGLang's form."""

    def __init__(self, body: GenerateRequest) -> None:
        self._body = body
        self._count = 0
        self._cached = 0
        self._accepted = self._rejected = 0
        self._tokens: list[Token] = []
        self._drafted: list[bool] = []
        self._prompt: dict[str, list[Any]] = {}
        self.finish: dict[str, Any] | None = None
        if body.scores_prompt:
            self._prompt = self._scores("input", [])
        if body.scores_prompt and body.logprob_start_len == 0:
            # The first token follows nothing, so it has no log-probability.
            first = {
                "input_token_logprobs": [None, body.input_ids[0], None],
                "input_top_logprobs": None,
            }
            self._prompt = {name: [first[name]] for name in self._prompt}

    def add_prompt_scores(self, blocks: Sequence[ScoreBlock]) -> Iterator[None]:
        """Adds one block at each iteration."""
        position = 1
        for block in blocks:
            tokens = block.unpack()
            unwanted = max(self._body.logprob_start_len - position, 0)
            for name, scores in self._scores("input", tokens[unwanted:]).items():
                self._prompt.setdefault(name, []).extend(scores)
            position += len(tokens)
            yield

    def add(self, output: EngineOutput) -> None:
        self._tokens += output.tokens
        self._drafted += [i < output.accepted for i in range(len(output.tokens))]
        self._accepted = self._accepted + output.accepted
        self._rejected = self._rejected + output.rejected
        self._count = self._count + len(output.tokens)
        self._cached = output.cached_tokens
        if output.finish == "stop":
            self.finish = {"type": "stop", "matched": output.tokens[-1].id}
        elif output.finish:
            self.finish = {"type": "length", "length": self._count}

    def take(self) -> dict[str, Any]:
        body = self._body
        tokens = self._tokens
        meta = {
            "id": body.rid,
            "prompt_tokens": len(body.input_ids),
            "completion_tokens": self._count,
            "cached_tokens": self._cached,
            "finish_reason": self.finish,
            "accepted_prediction_tokens": self._accepted,
            "rejected_prediction_tokens": self._rejected,
            "output_drafted": list(self._drafted),
        } | self._prompt
        if body.return_logprob:
            meta |= self._scores("output", tokens)
        if body.incremental:
            self._tokens = []
            self._drafted = []
            self._prompt = {}
        return {"text": "", "output_ids": [token.id for token in tokens], "meta_info": meta}

    def _scores(self, side: str, tokens: Sequence[Token]) -> dict[str, list[Any]]:
        scores: dict[str, list[Any]] = {
            f"{side}_token_logprobs": [[token.logprob, token.id, None] for token in tokens]
        }
        if self._body.top_logprobs_num:
            scores[f"{side}_top_logprobs"] = [
                [[logprob, id, None] for id, logprob in token.top] for token in tokens
            ]
        return scores
