"""How a request's tokens are sampled, and what a sampled token is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sampling:
    """It travels unchanged to both executors, which turn it into `SamplingArrays`."""

    temperature: float = 0.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit.
    seed: int = 0
    top_logprobs: int = 0  # How many alternatives to report for each token.


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # The likeliest alternatives: (id, log-probability).
    # Only prefill's token has it: the hidden state that it was sampled from, where drafting starts.
    state: bytes = b""
