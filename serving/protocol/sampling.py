"""How a request's tokens are sampled, and what a sampled token is."""

import secrets
from dataclasses import dataclass

from serving.protocol.limits import NUM_SEEDS, Count, Seed, Temperature, TopLogprobs, TopP


@dataclass(frozen=True)
class Sampling:
    """It travels unchanged to both executors, which turn it into `SamplingArrays`."""

    temperature: Temperature = 0.0  # 0 is greedy.
    top_p: TopP = 1.0
    top_k: Count = 0  # 0 is no limit.
    seed: Seed = 0
    top_logprobs: TopLogprobs = 0  # How many alternatives to report for each token.


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # The likeliest alternatives: (id, log-probability).
    # Only prefill's token has it: the hidden state that it was sampled from, where drafting starts.
    state: bytes = b""


def choose_seed(requested: int | None) -> int:
    """The caller's seed, wrapped into the range of `Seed`, or a random one if it gave none."""
    if requested is None:
        return secrets.randbelow(NUM_SEEDS)
    return requested % NUM_SEEDS
