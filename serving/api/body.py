"""What the request bodies of all the APIs have in common."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from serving import generate
from serving.api.model import Model
from serving.generate import Body, SamplingParams, StopTokenIds

# Options of OpenAI, vLLM and SGLang that would change the result, each with the values that change nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **generate.UNSUPPORTED,
    **dict.fromkeys(
        ["use_beam_search", "include_stop_str_in_output", "no_stop_trim", "min_tokens"], (False,)
    ),
    **dict.fromkeys(["best_of", "length_penalty", "typical_p"], (1,)),
    **dict.fromkeys(
        ["guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"], ()
    ),
    **dict.fromkeys(
        ["bad_words", "allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs"], ()
    ),
    "response_format": ({"type": "text"},),
}

ASK_FOR_A_FORMAT = "describe the format in the prompt, or offer a tool that has the schema"

# One error is enough, and a million take seconds to describe.
type Items[T] = Annotated[list[T], Field(max_length=65_536, fail_fast=True)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class Options(Body):
    unsupported = UNSUPPORTED
    alternatives = {
        **dict.fromkeys(["n", "best_of"], "send a request for each sample"),
        **dict.fromkeys(
            ["response_format", "output_format", "json_schema", "guided_json"], ASK_FOR_A_FORMAT
        ),
        **dict.fromkeys(["functions", "mcp_servers"], "declare each function in tools"),
        **dict.fromkeys(
            ["previous_response_id", "conversation", "thread"],
            "send the whole history: none is stored",
        ),
        "prompt_logprobs": "use echo with logprobs in /v1/completions",
    }

    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = []
    stop_token_ids: StopTokenIds = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    cache_salt: str = Field("", max_length=1024)

    def sampling(self, model: Model, max_tokens: int) -> SamplingParams:
        names = {"temperature", "top_p", "top_k", "seed", "stop_token_ids", "ignore_eos"}
        given = self.model_dump(include=names, exclude_none=True)
        return SamplingParams.model_validate(
            {**model.sampling_defaults, **given, "max_new_tokens": max_tokens}
        )
