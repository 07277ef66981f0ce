"""The sampling options, as requests and a checkpoint's generation_config.json spell them."""

from typing import Annotated

from pydantic import AliasChoices, Field

from serving.protocol import limits
from serving.protocol.sampling import Penalties, Sampling, choose_seed
from serving.validation import Body

BiasedToken = Annotated[int, Field(ge=0, le=limits.MAX_INT32)]  # In JSON, a key is a text.
LogitBias = Annotated[
    dict[BiasedToken, limits.Bias],
    Field(max_length=limits.MAX_BIASES, fail_fast=True),
]


class SamplingOptions(Body):
    temperature: limits.Temperature = 1.0
    top_p: limits.TopP = 1.0
    top_k: int = Field(0, ge=-1, le=limits.MAX_INT32)  # -1 and 0 both mean no limit.
    min_p: limits.MinP = 0.0
    presence_penalty: limits.AdditivePenalty = 0.0
    frequency_penalty: limits.AdditivePenalty = 0.0
    repetition_penalty: limits.RepetitionPenalty = 1.0
    min_tokens: limits.Count = Field(
        0, validation_alias=AliasChoices("min_tokens", "min_new_tokens")
    )
    logit_bias: LogitBias = Field(default_factory=dict)

    def with_defaults(self, defaults: "SamplingOptions") -> "SamplingOptions":
        """These options, and the values of `defaults` for those that were left out."""
        given = self.model_fields_set & SamplingOptions.model_fields.keys()
        return defaults.model_copy(update={name: getattr(self, name) for name in given})

    def sampling(self, seed: int | None, top_logprobs: int) -> Sampling:
        """Without a seed from the caller, each call draws a new one."""
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=min(max(self.top_k, 0), limits.MAX_INT32),
            seed=choose_seed(seed),
            top_logprobs=top_logprobs,
            min_p=self.min_p,
        )

    def penalties(self) -> Penalties:
        return Penalties(
            presence=self.presence_penalty,
            frequency=self.frequency_penalty,
            repetition=self.repetition_penalty,
            min_tokens=self.min_tokens,
            logit_bias=tuple((token, bias) for token, bias in self.logit_bias.items() if bias),
        )
