"""What the timed experiments share: the checkpoint, a stopwatch on the API, and the machine's name."""

import json
import os
import platform
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments import random_checkpoint
from experiments.deployment import Client
from glm_jax.checkpoint.files import BUNDLED

PROMPT_TOKENS, QUICK_PROMPT_TOKENS = 8192, 640


class Times(NamedTuple):
    first_token: float  # Seconds.
    decode_speed: float  # Tokens a second after the first.
    cached_tokens: int


def checkpoint(folder: Path, quick: bool) -> str:
    """The benchmark checkpoint, written to `folder`; for a quick run, the bundled model."""
    if quick:
        return BUNDLED
    random_checkpoint.write(json.loads(random_checkpoint.BENCHMARK_SPEC.read_bytes()), folder)
    return str(folder)


def random_tokens(model: str, seed: int, count: int) -> list[int]:
    vocabulary = json.loads(Path(model, "config.json").read_bytes())["vocab_size"]
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def time_request(client: Client, prompt: list[int], max_tokens: int) -> Times:
    began = time.perf_counter()
    *chunks, (_, last) = [(time.perf_counter(), event) for event in client.stream(prompt, max_tokens, logprobs=None)]
    if "error" in last:
        raise RuntimeError(last["error"]["message"])
    (first, event), (end, _) = chunks[0], chunks[-1]
    later = max_tokens - len(event["choices"][0]["token_ids"])
    return Times(
        first - began, later and later / (end - first), last["usage"]["prompt_tokens_details"]["cached_tokens"]
    )


def machine() -> dict[str, Any]:
    return {"system": platform.system(), "processor": platform.machine(), "cores": os.cpu_count()}
