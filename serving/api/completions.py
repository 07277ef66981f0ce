"""POST /v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from glm_jax.limits import TOP_LOGPROBS
from serving import http
from serving.api.body import UNSUPPORTED, Items
from serving.api.job import Delta, Job, Token
from serving.api.openai import ChoiceOptions, Reply
from serving.api.service import Service
from serving.errors import invalid
from serving.generate import TokenIds, check_scores
from serving.text.conversation import Json
from serving.text.detokenizer import Detokenizer
from serving.text.vocabulary import Vocabulary


class CompletionRequest(ChoiceOptions):
    unsupported = UNSUPPORTED | {"suffix": (), "prompt_embeds": ()}

    prompt: Items[str | TokenIds]
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=TOP_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _as_a_list(cls, prompt: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        try:
            return validate(prompt if several else [prompt])
        except ValidationError:
            raise ValueError("must be a text, a list of token ids, or a list of either") from None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs


async def complete(service: Service, request: Request) -> Response:
    body = await http.parse(request, CompletionRequest)
    vocabulary = service.model.vocabulary
    prompts = await http.off_loop(_encode, vocabulary, body)
    if not all(prompts):
        raise invalid("prompt is empty; send at least one token", "prompt")
    if body.logprobs is not None:
        check_scores(
            _scored_tokens(body, prompts, service.pool.context_length() or 0),
            body.logprobs,
            "logprobs",
        )
    echoes = await http.off_loop(_echoes, vocabulary, prompts) if body.echo else []
    reply = _Completion(service, body, echoes)
    sampling = body.sampling(service.model, body.max_tokens)
    jobs = [
        Job(
            id=f"{request.state.id}-{index}",
            key=request.state.key,
            cache_salt=body.cache_salt,
            prompt=prompt,
            sampling=sampling,
            stops=body.stop,
            skip_special_tokens=body.skip_special_tokens,
            top_logprobs=body.logprobs,
            score_prompt=body.echo and body.logprobs is not None,
            delivery="tokens" if body.stream else "whole",
        )
        for index, prompt in enumerate(prompts)
    ]
    return await reply.send(request, jobs)


def _encode(vocabulary: Vocabulary, body: CompletionRequest) -> list[list[int]]:
    texts = [prompt for prompt in body.prompt if isinstance(prompt, str)]
    encoded = iter(vocabulary.encode(texts, body.add_special_tokens))
    return [next(encoded) if isinstance(prompt, str) else prompt for prompt in body.prompt]


def _scored_tokens(body: CompletionRequest, prompts: list[list[int]], context_length: int) -> int:
    """At most. A single prompt's output does not count: the context bounds it, as it does a chat's."""
    echoed = sum(map(len, prompts)) if body.echo else 0
    if len(prompts) == 1:
        return echoed
    return echoed + sum(
        min(body.max_tokens, max(context_length - len(prompt), 0)) for prompt in prompts
    )


def _echoes(vocabulary: Vocabulary, prompts: list[list[int]]) -> list[tuple[str, list[int]]]:
    """Each prompt's text, and where its tokens start in it."""
    echoes = []
    for prompt in prompts:
        detokenizer = Detokenizer(vocabulary, skip_special_tokens=False)
        offsets = []
        pieces = []
        for token in prompt:
            offsets.append(detokenizer.length)
            pieces.append(detokenizer.push(token))
        echoes.append(("".join(pieces) + detokenizer.flush(), offsets))
    return echoes


class _Completion(Reply):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self, service: Service, body: CompletionRequest, echoes: list[tuple[str, list[int]]]
    ) -> None:
        super().__init__(service, body)
        self._name = service.model.vocabulary.name
        self._scored = body.logprobs is not None
        self._echoes = echoes

    def content(self, index: int, delta: Delta, first: bool) -> Json:
        echo, offsets = self._echoes[index] if self._echoes else ("", [])
        text = echo + delta.text if first else delta.text
        if not self._scored:
            return {"text": text, "logprobs": None}
        tokens = [
            replace(token, offset=at)
            for token, at in zip(delta.prompt_scores, offsets, strict=False)
        ]
        tokens += [replace(token, offset=len(echo) + token.offset) for token in delta.tokens]
        return {"text": text, "logprobs": self._logprobs(tokens)}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }

    def _top(self, token: Token) -> dict[str, float] | None:
        """The likeliest tokens and, as at OpenAI, the one that is there."""
        if token.logprob is None:
            return None
        return {
            self._name(other): logprob for other, logprob in (*token.top, (token.id, token.logprob))
        }
