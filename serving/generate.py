"""The body of a worker's `POST /generate`, in SGLang's form."""

import json
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, model_validator
from pydantic_core import PydanticCustomError

from glm_jax.limits import TOP_LOGPROBS
from serving.errors import invalid

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
StopTokenIds = Annotated[
    list[TokenId], Field(max_length=1024, fail_fast=True)
]  # They travel with every prompt.

MOST_SCORES = (
    1_000_000  # Log-probabilities that one request may ask for at once, alternatives included.
)

# Options that would change the result and that the engine lacks, each with the values that change nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["n", "repetition_penalty"], (1,)),
    **dict.fromkeys(["min_p", "min_new_tokens", "frequency_penalty", "presence_penalty"], (0,)),
    **dict.fromkeys(
        ["stop_regex", "logit_bias", "json_schema", "regex", "ebnf", "structural_tag"], ()
    ),
    **dict.fromkeys(["lora_path", "image_data", "custom_logit_processor", "token_ids_logprob"], ()),
}


def check_scores(tokens: int, alternatives: int, field: str) -> None:
    """Each score takes a few hundred bytes on its way, in every process that it passes."""
    if (scores := tokens * (1 + alternatives)) > MOST_SCORES:
        raise invalid(
            f"{field}: {tokens:,} tokens with {alternatives} alternatives each are {scores:,} log-probabilities, and a "
            f"request may have {MOST_SCORES:,}; send fewer prompts at once, or ask for fewer tokens or alternatives",
            field,
        )


def is_neutral(value: Any, neutral: tuple[Any, ...]) -> bool:
    return value in (None, "", [], {}, *neutral)


def refuse(field: str, advice: str) -> PydanticCustomError:
    """For a model's validator to raise, about one of the model's fields. The advice says what to send instead."""
    return PydanticCustomError(
        "unsupported", "is not supported; {advice}", {"field": field, "advice": advice}
    )


class Body(BaseModel):
    """Null means the default, which routers send for what their client left out. Unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    alternatives: ClassVar[
        dict[str, str]
    ] = {}  # For an unsupported option, another way to the same end.

    @model_validator(mode="before")
    @classmethod
    def _only_what_is_supported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, neutral in cls.unsupported.items():
            if not is_neutral(body.get(name), neutral):
                raise refuse(name, cls._advice(name))
        return {name: value for name, value in body.items() if value is not None}

    @classmethod
    def _advice(cls, name: str) -> str:
        advice = "leave it out"
        if neutral := cls.unsupported[name]:
            advice += f" or send {' or '.join(map(json.dumps, neutral))}"
        return f"{advice}, and {cls.alternatives[name]}" if name in cls.alternatives else advice


class _WorkerBody(Body):
    unsupported = UNSUPPORTED | {"stop": ()}  # Workers see no text.


class SamplingParams(_WorkerBody):
    max_new_tokens: int = Field(128, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(-1, ge=-1)  # -1 and 0 both mean no limit.
    sampling_seed: int | None = Field(None, validation_alias=AliasChoices("sampling_seed", "seed"))
    stop_token_ids: StopTokenIds = []
    ignore_eos: bool = False


class GenerateRequest(_WorkerBody):
    input_ids: TokenIds = Field(min_length=1)
    sampling_params: SamplingParams = Field(
        default_factory=lambda: SamplingParams.model_validate({})
    )
    stream: bool = False
    incremental: bool = False  # Each event holds only what is new, instead of everything so far.
    return_logprob: bool = False
    logprob_start_len: int = Field(
        -1, ge=-1
    )  # With 0 or more, the prompt's log-probabilities from there on.
    top_logprobs_num: int = Field(0, ge=0, le=TOP_LOGPROBS)
    bootstrap_host: str = Field(pattern=r"^[\w.:\[\]-]+$")
    bootstrap_port: int = Field(gt=0, lt=65536)
    bootstrap_room: int
    cache_salt: str = ""  # Requests share cached pages only under the same salt.
    rid: str = ""

    @property
    def scores_prompt(self) -> bool:
        return self.return_logprob and 0 <= self.logprob_start_len < len(self.input_ids)

    @model_validator(mode="after")
    def _within_the_limit(self) -> Self:
        if self.scores_prompt:
            check_scores(len(self.input_ids), self.top_logprobs_num, "top_logprobs_num")
        return self

    @model_validator(mode="after")
    def _named(self) -> Self:
        self.rid = self.rid or str(self.bootstrap_room)
        return self
