"""The prefill worker."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from glm_jax.forward import QUERY_TILE
from serving import http
from serving.errors import RequestError
from serving.executor.packing import STEP_REQUESTS
from serving.executor.prefill import PrefillExecutor
from serving.generate import GenerateRequest
from serving.protocol.codec import Codec
from serving.scheduler.handoff import ToDecode, ToPrefill
from serving.scheduler.prefill import PrefillLimits, PrefillScheduler
from serving.scheduler.rooms import Outcome
from serving.scheduler.sender import DECODE_ABORTED
from serving.worker.base import Worker


class PrefillWorker(Worker):
    role = "prefill"
    executor_type = PrefillExecutor
    incoming = Codec(ToPrefill)
    outgoing = Codec(ToDecode)
    scheduler: PrefillScheduler

    def make_scheduler(self) -> PrefillScheduler:
        sizes = self.sizes
        own = PrefillLimits(
            step_tokens=sizes.step,
            step_tiles=sizes.buckets[-1] * self.executor.pool.ranks,
            step_requests=STEP_REQUESTS,
            step_pages=sizes.scratch_pages,
            tile=QUERY_TILE,
            host_pages=sizes.host_pages,
            room_timeout=self.config.prefill_timeout,
        )
        return PrefillScheduler(
            self.limits, own, self, self.executor.sources(self.transfer_addresses)
        )

    def is_needed(self) -> bool:
        return super().is_needed() or bool(self.scheduler.sender.attempts)

    def add_routes(self, app: FastAPI) -> None:
        @app.post("/generate")
        async def generate(request: Request) -> Response:
            body = await http.parse(request, GenerateRequest)
            if body.stream:
                return await http.event_stream(request, self._events(body))
            return JSONResponse(await http.while_connected(request, self._reply(body)))

    async def _events(self, body: GenerateRequest) -> AsyncGenerator[dict[str, Any]]:
        yield await self._reply(body)

    async def _reply(self, body: GenerateRequest) -> dict[str, Any]:
        """The work itself comes from decode's attempt. This call waits for it, and aborts it if its caller leaves."""
        outcomes = asyncio.Queue[Outcome]()
        with self.scheduling():
            self.scheduler.rooms.wait(body.bootstrap_room, outcomes.put_nowait)
        try:
            outcome = await outcomes.get()
        except asyncio.CancelledError:
            with self.scheduling():
                self.scheduler.hang_up(body.bootstrap_room)
            raise
        finally:
            self.linger()  # Until the gateway's next poll says whether the request goes on.
        meta: dict[str, Any] = {"id": body.rid, "prompt_tokens": len(body.input_ids)}
        if not isinstance(outcome, RequestError):
            ids = [outcome.token.id]
            finish = {"type": "length", "length": 1}
            meta["cached_tokens"] = outcome.cached_tokens
        elif (
            outcome is DECODE_ABORTED
        ):  # Not a failure here: decode may yet resume it, and its reply will say.
            ids = []
            finish = {"type": "abort", "message": outcome.message}
        else:
            raise RequestError(outcome.status, outcome.message, outcome.code)
        return {
            "text": "",
            "output_ids": ids,
            "meta_info": meta | {"completion_tokens": len(ids), "finish_reason": finish},
        }
