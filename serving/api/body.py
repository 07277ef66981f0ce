"""What the request bodies of all the APIs have in common."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from serving import validation
from serving.errors import too_long
from serving.protocol.limits import MAX_INT32, NUM_SEEDS, StopTokenIds, Temperature, TopP
from serving.protocol.sampling import Sampling, choose_seed
from serving.routing.generation_config import SamplingDefaults
from serving.routing.job import Caller, Job
from serving.routing.model import ServedModel
from serving.routing.service import Service
from serving.text.vocabulary import MOST_TOKENS, Overlong
from serving.validation import Body, Unsupported

# The options of OpenAI, vLLM and SGLang that would change the result and that this server lacks.
API_UNSUPPORTED: Unsupported = {
    **validation.ENGINE_UNSUPPORTED,
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "no_stop_trim"], (False,)),
    "min_tokens": (False,),
    **dict.fromkeys(["best_of", "length_penalty", "typical_p"], (1,)),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["structured_outputs", "bad_words", "allowed_token_ids"], ()),
    **dict.fromkeys(["truncate_prompt_tokens", "prompt_logprobs"], ()),
    "response_format": ({"type": "text"},),
}

ASK_FOR_A_FORMAT = "describe the format in the prompt, or offer a tool that has the schema"
SEND_THE_HISTORY = "send the whole history: none is stored"


def _text_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


# `fail_fast` stops at the first bad item: describing a million errors would take seconds.
type Items[T] = Annotated[list[T], Field(max_length=65_536, fail_fast=True)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64, fail_fast=True),
    BeforeValidator(_text_as_list),
]


class GenerationRequest(Body):
    """The options that every API takes."""

    unsupported = API_UNSUPPORTED
    alternatives = {
        **dict.fromkeys(["n", "best_of"], "send a request for each sample"),
        **dict.fromkeys(["response_format", "output_format"], ASK_FOR_A_FORMAT),
        **dict.fromkeys(["json_schema", "guided_json"], ASK_FOR_A_FORMAT),
        **dict.fromkeys(["functions", "mcp_servers"], "declare each function in tools"),
        **dict.fromkeys(["previous_response_id", "conversation", "thread"], SEND_THE_HISTORY),
        "prompt_logprobs": "use echo with logprobs in /v1/completions",
    }

    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: int | None = Field(None, ge=-1, le=MAX_INT32)  # -1 and 0 both mean no limit.
    seed: int | None = Field(None, ge=-(2**63), lt=NUM_SEEDS)
    stop: StopStrings = []
    stop_token_ids: StopTokenIds = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    cache_salt: str = Field("", max_length=1024)

    def base_job(
        self,
        model: ServedModel,
        caller: Caller,
        prompt: list[int],
        max_tokens: int,
        top_logprobs: int,
    ) -> Job:
        """A job with these common options. Each API then adds its own."""
        return Job(
            caller=caller,
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=self._sampling(model.sampling_defaults, top_logprobs),
            stop_tokens=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            stop_strings=self.stop,
            skip_special_tokens=self.skip_special_tokens,
        )

    def _sampling(self, defaults: SamplingDefaults, top_logprobs: int) -> Sampling:
        """Without a seed from the caller, each call draws a new one."""
        top_k = defaults.top_k if self.top_k is None else self.top_k
        return Sampling(
            temperature=defaults.temperature if self.temperature is None else self.temperature,
            top_p=defaults.top_p if self.top_p is None else self.top_p,
            top_k=max(top_k, 0),
            seed=choose_seed(self.seed),
            top_logprobs=top_logprobs,
        )


@contextlib.contextmanager
def refusing_overlong(service: Service) -> Iterator[None]:
    """The tokenizer gives up on a text that no context could hold. That becomes the usual 400."""
    try:
        yield
    except Overlong as error:
        context_length = service.pool.context_length() or MOST_TOKENS
        raise too_long(error.tokens, context_length - 1) from None
