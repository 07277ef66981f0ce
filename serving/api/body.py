"""What the request bodies of all the APIs have in common."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from serving import validation
from serving.api.formats import ApiFormatOptions
from serving.errors import invalid, too_long
from serving.output_format import make_constraint
from serving.protocol.limits import MAX_INT32, NUM_SEEDS, StopTokenIds
from serving.routing.job import Caller, Job
from serving.routing.model import ServedModel
from serving.routing.service import Service
from serving.sampling_options import SamplingOptions
from serving.text.vocabulary import MOST_TOKENS, Overlong, Vocabulary
from serving.validation import Unsupported

# The options of OpenAI, vLLM and SGLang that would change the result and that this server lacks.
API_UNSUPPORTED: Unsupported = {
    **validation.ENGINE_UNSUPPORTED,
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "no_stop_trim"], (False,)),
    **dict.fromkeys(["length_penalty", "typical_p"], (1,)),
    **dict.fromkeys(["guided_grammar", "guided_whitespace_pattern"], ()),
    **dict.fromkeys(["bad_words", "allowed_token_ids"], ()),
    **dict.fromkeys(["truncate_prompt_tokens", "prompt_logprobs"], ()),
}

# Only Completions and Chat Completions have a place for several choices in their reply.
ONE_CHOICE: Unsupported = dict.fromkeys(["n", "best_of"], (1,))

NO_BUDGET = -1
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


class GenerationRequest(SamplingOptions, ApiFormatOptions):
    """The options that every API takes."""

    unsupported = API_UNSUPPORTED
    alternatives = {
        **dict.fromkeys(["n", "best_of"], "send a request for each sample"),
        **dict.fromkeys(["ebnf", "guided_grammar"], "send a JSON schema or a regex"),
        **dict.fromkeys(["functions", "mcp_servers"], "declare each function in tools"),
        **dict.fromkeys(["previous_response_id", "conversation", "thread"], SEND_THE_HISTORY),
        "prompt_logprobs": "use echo with logprobs in /v1/completions",
    }

    seed: int | None = Field(None, ge=-(2**63), lt=NUM_SEEDS)
    stop: StopStrings = []
    stop_token_ids: StopTokenIds = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    cache_salt: str = Field("", max_length=1024)
    thinking_token_budget: int = NO_BUDGET

    def thinking_budgets(self) -> list[int]:
        """One for each field that can set a budget."""
        return [self.thinking_token_budget]

    def base_job(
        self,
        model: ServedModel,
        caller: Caller,
        prompt: list[int],
        max_tokens: int,
        top_logprobs: int,
        grammar: str,
    ) -> Job:
        """A job with these common options. Each API then adds its own."""
        self._check_sampling(model.vocabulary, max_tokens)
        options = self.with_defaults(model.sampling_defaults)
        # A budget that the output cannot exceed needs no enforcing.
        longest_output = min(max_tokens, MAX_INT32)
        budgets = [budget for budget in self.thinking_budgets() if 0 <= budget < longest_output]
        thinking_budget = min(budgets, default=None)
        return Job(
            caller=caller,
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=options.sampling(self.seed, top_logprobs),
            penalties=options.penalties(),
            constraint=make_constraint(model.vocabulary, prompt, grammar, thinking_budget),
            stop_tokens=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            stop_strings=self.stop,
            skip_special_tokens=self.skip_special_tokens,
        )

    def _check_sampling(self, vocabulary: Vocabulary, max_tokens: int) -> None:
        if self.min_tokens > max_tokens:
            message = f"min_tokens is {self.min_tokens}, above the output limit of {max_tokens}"
            raise invalid(message, "min_tokens")
        for token in self.logit_bias:
            if token not in vocabulary:
                raise invalid(f"logit_bias: {token} is outside the vocabulary", "logit_bias")


@contextlib.contextmanager
def refusing_overlong(service: Service) -> Iterator[None]:
    """The tokenizer gives up on a text that no context could hold. That becomes the usual 400."""
    try:
        yield
    except Overlong as error:
        context_length = service.pool.context_length() or MOST_TOKENS
        raise too_long(error.tokens, context_length - 1) from None
