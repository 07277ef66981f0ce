"""A reply that is a list of blocks, as in the Responses and Messages APIs: reasoning, then text, then each call."""

import contextlib
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from typing import Literal

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from serving import streams
from serving.api.tools import arguments_json
from serving.errors import RequestError
from serving.routing.job import Delta, Job
from serving.routing.service import Service
from serving.text.conversation import Call, Json

type Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: Call | None = None
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        """A call's is its arguments, as JSON."""
        return "".join(self.pieces)


class BlockReply(ABC):
    """A subclass words the events. A whole reply is what the stream would have added up to."""

    def __init__(self, service: Service, job: Job) -> None:
        self.id = uuid.uuid4().hex
        self.model = service.model.name
        self.job = job
        self.blocks: list[Block] = []
        self.latest: Delta | None = None
        self._service = service

    @abstractmethod
    def started(self) -> Iterator[Json]: ...

    @abstractmethod
    def waiting(self) -> Json: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self) -> Iterator[Json]: ...

    @abstractmethod
    def failed(self, error: RequestError) -> Json: ...

    @abstractmethod
    def whole(self) -> Json: ...

    async def send(self, request: Request) -> Response:
        if self.job.delivery != "whole":
            return await streams.named_event_stream(request, self._events(), self.failed)
        [self.latest] = await streams.while_connected(
            request, self._service.complete_all([self.job])
        )
        list(self._add(self.latest))
        return JSONResponse(self.whole())

    async def _events(self) -> AsyncGenerator[Json]:
        start = self.started()  # Not run before the first delta, or the first wait, has come.
        async with contextlib.aclosing(
            self._service.stream_all([self.job], keep_alive=True)
        ) as deltas:
            async for _, delta in deltas:
                self.latest = delta or self.latest
                for event in [*start, *(self._add(delta) if delta else [self.waiting()])]:
                    yield event

    def _add(self, delta: Delta) -> Iterator[Json]:
        yield from self._write("reasoning", delta.reasoning)
        yield from self._write("text", delta.text)
        for call in delta.calls:
            yield from self._write("call", arguments_json(call), call)
        if delta.finish:
            yield from self._close()
            yield from self.ended()

    def _write(self, kind: Kind, text: str, call: Call | None = None) -> Iterator[Json]:
        if not text:
            return
        if call or not self.blocks or self.blocks[-1].kind != kind:
            yield from self._close()
            self.blocks.append(Block(len(self.blocks), kind, call))
            yield from self.opened(self.blocks[-1])
        self.blocks[-1].pieces.append(text)
        yield from self.grew(self.blocks[-1], text)

    def _close(self) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
