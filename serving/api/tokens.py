"""POST /tokenize and /detokenize, in a form that both SGLang's and vLLM's clients read."""

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from serving import http
from serving.api.body import Items
from serving.api.chat import CHAT_UNSUPPORTED, ChatRequest, InputMessage
from serving.api.service import Service
from serving.errors import invalid
from serving.generate import Body, TokenIds
from serving.text.vocabulary import Vocabulary


class TokenizeRequest(ChatRequest):
    unsupported = CHAT_UNSUPPORTED

    prompt: str | None = None
    messages: Items[InputMessage] = Field(default_factory=list)
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: TokenIds
    skip_special_tokens: bool = False


async def tokenize(service: Service, request: Request) -> Response:
    body = await http.parse(request, TokenizeRequest)
    if (body.prompt is not None) == bool(body.messages):
        raise invalid("give either prompt or messages", "prompt")
    if body.prompt is None:
        tokens, _ = await http.off_loop(body.encode, service.model)
    else:
        [tokens] = await http.off_loop(
            service.model.vocabulary.encode, [body.prompt], body.add_special_tokens
        )
    return JSONResponse(
        {"tokens": tokens, "count": len(tokens), "max_model_len": service.pool.context_length()}
    )


async def detokenize(service: Service, request: Request) -> Response:
    text = await http.off_loop(
        _decode, service.model.vocabulary, await http.parse(request, DetokenizeRequest)
    )
    return JSONResponse({"text": text, "prompt": text})


def _decode(vocabulary: Vocabulary, body: DetokenizeRequest) -> str:
    if unknown := [token for token in body.tokens if token not in vocabulary]:
        raise invalid(f"tokens: {unknown[0]} is outside the vocabulary", "tokens")
    skipped = vocabulary.special if body.skip_special_tokens else frozenset()
    return vocabulary.decode(token for token in body.tokens if token not in skipped)
