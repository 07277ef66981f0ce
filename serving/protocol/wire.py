"""How the calls of `PrefillApi` and `DecodeApi` look over HTTP.

`serving.worker.routes` is the server's side, and `serving.routing.remote` is the client's.

    POST /engine/prefill    a `PrefillCall` as JSON      ->  one line: a `PrefillResult`
    POST /engine/generate   an `EngineRequest` as JSON   ->  lines: any `ScoreBlock`s of the prompt,
                                                             then `OutputBatch`es
    DELETE /engine/generate?room=N                       ->  nothing: those lines end early

A failure before the first line is an HTTP status with an error body. A later one is an `ErrorLine`.
"""

from dataclasses import dataclass, replace
from typing import Self

from pydantic import BaseModel, RootModel, model_validator

from serving.errors import RequestError, invalid
from serving.protocol.codec import Codec
from serving.protocol.limits import check_prefill_address, check_scores, check_spare_prefills
from serving.protocol.messages import EngineOutput, EngineRequest, PrefillResult
from serving.protocol.sampling import Token
from serving.protocol.scores import ScoreBlock

PREFILL_PATH = "/engine/prefill"
GENERATE_PATH = "/engine/generate"


class PrefillCall(BaseModel):
    room: int


class GenerateCall(RootModel[EngineRequest]):
    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        request = self.root
        check_prefill_address(request.prefill, "prefill")
        check_spare_prefills(request.spare_prefills, "spare_prefills")
        if request.num_resumed >= len(request.prompt):
            raise invalid("num_resumed must be less than the prompt's length", "num_resumed")
        if request.scores_prompt:
            check_scores(
                len(request.prompt), request.sampling.top_logprobs, "sampling.top_logprobs"
            )
        return self


@dataclass(frozen=True)
class OutputBatch:
    """The outputs that were ready at one moment. Their prompt scores went ahead of them."""

    outputs: list[EngineOutput]


@dataclass(frozen=True)
class ErrorLine:
    """A `RequestError` that came after the reply's status was sent."""

    status: int
    message: str
    code: str | None

    @classmethod
    def of(cls, error: RequestError) -> Self:
        return cls(error.status, error.message, error.code)

    def error(self) -> RequestError:
        return RequestError(self.status, self.message, self.code)


type ReplyLine = PrefillResult | ScoreBlock | OutputBatch | ErrorLine

REPLY_LINES = Codec[ReplyLine](ReplyLine)


def without_state(token: Token) -> Token:
    """Drops the hidden state, which is kilobytes that only the decode worker needs."""
    return replace(token, state=b"")
