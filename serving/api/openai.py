"""What OpenAI's completions and chat completions have in common."""

import contextlib
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Annotated, Any, ClassVar

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from serving import generate, http
from serving.api.job import Delta, Job, Usage
from serving.api.model import Model
from serving.api.service import Service
from serving.generate import SamplingParams, TokenId

type Json = dict[str, Any]

# Options of OpenAI, vLLM and SGLang that would change the result, each with the values that change nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **{name: (neutral,) for name, neutral in generate.UNSUPPORTED.items() if name != "stop"},
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "no_stop_trim", "min_tokens"], (False,)),
    **dict.fromkeys(["best_of", "length_penalty", "typical_p"], (1,)),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"], ()),
    **dict.fromkeys(["bad_words", "allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs"], ()),
    "response_format": ({"type": "text"},),
}


class Body(BaseModel):
    """Null means the default, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _only_what_is_supported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, neutral in cls.unsupported.items():
            if body.get(name) not in (None, "", [], {}, *neutral):
                raise ValueError(f"{name} is not supported")
        return {name: value for name, value in body.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False


class Options(Body):
    unsupported = UNSUPPORTED

    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        list[Annotated[str, Field(max_length=1024)]],
        Field(max_length=64),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = []
    stop_token_ids: list[TokenId] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self, model: Model, max_tokens: int) -> SamplingParams:
        names = {"temperature", "top_p", "top_k", "seed", "stop_token_ids", "ignore_eos"}
        given = self.model_dump(include=names, exclude_none=True)
        return SamplingParams.model_validate({**model.sampling_defaults, **given, "max_new_tokens": max_tokens})


class Reply(ABC):
    """One request's reply, streamed or whole. A subclass says what a choice looks like."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, options: Options) -> None:
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._service, self._options = service, options
        self._head = {"id": self.id, "created": int(time.time()), "model": service.model.name}

    @abstractmethod
    def content(self, index: int, delta: Delta, first: bool) -> Json:
        """A choice's text and log-probabilities. A whole reply is a single, first delta."""

    async def send(self, request: Request, jobs: Sequence[Job]) -> Response:
        if self._options.stream:
            return await http.event_stream(request, self._chunks(jobs))
        deltas = await http.while_connected(request, self._service.complete_all(jobs))
        choices = [self._choice(index, jobs[index], delta, first=True) for index, delta in enumerate(deltas)]
        usage = _usage(delta.usage for delta in deltas)
        return JSONResponse({**self._head, "object": self.whole_object, "choices": choices, "usage": usage})

    async def _chunks(self, jobs: Sequence[Job]) -> AsyncGenerator[Json]:
        include_usage = self._options.stream_options.include_usage
        head = {**self._head, "object": self.chunk_object, **({"usage": None} if include_usage else {})}
        usages: dict[int, Usage] = {}
        async with contextlib.aclosing(self._service.stream_all(jobs)) as deltas:
            async for index, delta in deltas:
                yield {**head, "choices": [self._choice(index, jobs[index], delta, first=index not in usages)]}
                usages[index] = delta.usage
        if include_usage:
            yield {**head, "choices": [], "usage": _usage(usages.values())}

    def _choice(self, index: int, job: Job, delta: Delta, first: bool) -> Json:
        choice = {"index": index, **self.content(index, delta, first), "finish_reason": None}
        if delta.finish:
            choice |= {"finish_reason": delta.finish.reason, "matched_stop": delta.finish.matched}
        if self._options.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
            if first:
                choice["prompt_token_ids"] = job.prompt
        return choice


def _usage(usages: Iterable[Usage]) -> Json:
    total = Usage(*map(sum, zip(*(vars(usage).values() for usage in usages), strict=True)))
    return {
        "prompt_tokens": total.prompt_tokens,
        "completion_tokens": total.completion_tokens,
        "total_tokens": total.prompt_tokens + total.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": total.reasoning_tokens,
            "accepted_prediction_tokens": total.accepted_drafts,
            "rejected_prediction_tokens": total.rejected_drafts,
        },
    }
