"""The values that a request may hold.

Every route that takes a request validates it against these, so a scheduler can trust its input.
Only the scheduler knows the vocabulary's size and the context length, and it checks those itself.
"""

import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, StrictInt

from glm_jax.limits import TOP_LOGPROBS
from serving.errors import invalid

MAX_INT32 = 2**31 - 1
NUM_SEEDS = 2**64
MAX_STOP_TOKENS = 1024
MAX_BIASES = 16_384
MAX_GRAMMAR_LENGTH = 2_000_000  # Characters.
MAX_SPARE_PREFILLS = 8
MAX_SCORES = 1_000_000  # Log-probabilities in one request, alternatives included.

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
# `fail_fast` stops at the first bad item: describing a million errors would take seconds.
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Prompt = Annotated[tuple[TokenId, ...], Field(min_length=1, fail_fast=True)]
StopTokenIds = Annotated[list[TokenId], Field(max_length=MAX_STOP_TOKENS, fail_fast=True)]
StopTokenSet = Annotated[frozenset[TokenId], Field(max_length=MAX_STOP_TOKENS, fail_fast=True)]
Count = Annotated[int, Field(ge=0, le=MAX_INT32)]

Temperature = Annotated[float, Field(ge=0, allow_inf_nan=False)]
TopP = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
MinP = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
AdditivePenalty = Annotated[float, Field(ge=-2, le=2, allow_inf_nan=False)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100, allow_inf_nan=False)]
Bias = Annotated[float, Field(ge=-100, le=100, allow_inf_nan=False)]
Biases = Annotated[tuple[tuple[TokenId, Bias], ...], Field(max_length=MAX_BIASES, fail_fast=True)]
Grammar = Annotated[str, Field(max_length=MAX_GRAMMAR_LENGTH)]
Seed = Annotated[int, Field(ge=0, lt=NUM_SEEDS)]
TopLogprobs = Annotated[int, Field(ge=0, le=TOP_LOGPROBS)]

HOST_PATTERN = r"[\w.:\[\]-]+"
MAX_PORT = 65535


def check_scores(num_tokens: int, num_alternatives: int, field: str) -> None:
    """Bounds memory: a score takes a few hundred bytes in each process that unpacks it."""
    num_scores = num_tokens * (1 + num_alternatives)
    if num_scores > MAX_SCORES:
        raise invalid(
            f"{field}: {num_tokens:,} tokens with {num_alternatives} alternatives each are "
            f"{num_scores:,} log-probabilities, and a request may have {MAX_SCORES:,}; "
            "send fewer prompts at once, lower n or max_tokens, or ask for fewer alternatives",
            field,
        )


def check_prefill_address(address: str, field: str) -> None:
    """The address is where the decode worker will send its hand-off messages."""
    match = re.fullmatch(rf"http://{HOST_PATTERN}:([0-9]{{1,5}})", address)
    if match is None or not 0 < int(match[1]) <= MAX_PORT:
        raise invalid(f"{field} must be a URL of the form http://HOST:PORT", field)


def check_spare_prefills(addresses: Sequence[str], field: str) -> None:
    if len(addresses) > MAX_SPARE_PREFILLS:
        raise invalid(f"{field} may have at most {MAX_SPARE_PREFILLS} addresses", field)
    for index, address in enumerate(addresses):
        check_prefill_address(address, f"{field}.{index}")
