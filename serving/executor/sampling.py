"""Turns requests' sampling options into arrays, and sampled arrays into tokens."""

from collections.abc import Sequence

import numpy as np

from glm_jax.sampling import SamplingArrays, Scores
from serving.protocol.sampling import Sampling, Token

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
LARGEST_INT32 = int(np.iinfo(np.int32).max)


def sampling_arrays(rows: Sequence[Sampling | None]) -> SamplingArrays:
    """On the host. None is a row of padding."""
    options = [row or Sampling() for row in rows]
    arrays = {
        "temperature": np.array(
            [min(row.temperature, LARGEST_FLOAT32) for row in options], np.float32
        ),
        "top_p": np.array([row.top_p for row in options], np.float32),
        "top_k": np.array([min(row.top_k, LARGEST_INT32) for row in options], np.int32),
        "min_p": np.array([row.min_p for row in options], np.float32),
        "seed": np.array([divmod(row.seed % 2**64, 2**32) for row in options], np.uint32),
        "wants_top": np.array([row.top_logprobs > 0 for row in options]),
    }
    return SamplingArrays(**arrays)  # type: ignore[arg-type]


def token_at(scores: Scores, row: int, sampling: Sampling) -> Token:
    """`scores` must be on the host."""
    top_tokens = scores.top_tokens[row, : sampling.top_logprobs].tolist()
    top_logprobs = scores.top_logprobs[row, : sampling.top_logprobs].tolist()
    top = tuple(zip(top_tokens, top_logprobs, strict=True))
    return Token(int(scores.tokens[row]), float(scores.logprobs[row]), top)
