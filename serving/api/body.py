"""What the request bodies of all the APIs have in common."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from serving import generate
from serving.api.model import Model
from serving.generate import Body, SamplingParams, TokenIds
from serving.text.conversation import Part, Reference

# Options of OpenAI, vLLM and SGLang that would change the result, each with the values that change nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **generate.UNSUPPORTED,
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "no_stop_trim", "min_tokens"], (False,)),
    **dict.fromkeys(["best_of", "length_penalty", "typical_p"], (1,)),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"], ()),
    **dict.fromkeys(["bad_words", "allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs"], ()),
    "response_format": ({"type": "text"},),
}

# One error is enough, and a million take seconds to describe.
type Items[T] = Annotated[list[T], Field(max_length=65_536, fail_fast=True)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class Options(Body):
    unsupported = UNSUPPORTED

    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False

    def sampling(self, model: Model, max_tokens: int) -> SamplingParams:
        names = {"temperature", "top_p", "top_k", "seed", "stop_token_ids", "ignore_eos"}
        given = self.model_dump(include=names, exclude_none=True)
        return SamplingParams.model_validate({**model.sampling_defaults, **given, "max_new_tokens": max_tokens})


def read_content(content: Any) -> list[Part]:
    return [read_part(part) for part in (content if isinstance(content, list) else [content])]


def read_part(part: Any) -> Part:
    """What the model cannot read becomes a note. It stays in the client's history, so a refusal would never end."""
    match part:
        case str(text) | {"type": str(), "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)} | {"type": "tool_reference", "name": str(name)}:
            return Reference(name)
        case {"type": str(kind)} if not kind.endswith("text"):
            return omitted(kind)
    raise ValueError('a part must look like {"type": "text", "text": "..."}')


def omitted(kind: str) -> str:
    return f"[{kind[:64].removeprefix('input_').removesuffix('_url')} omitted: this model reads only text]"


Content = Annotated[list[Part], PlainValidator(read_content)]
