"""What the timed experiments share: the checkpoint, a stopwatch on the API, and the machine's name."""

import itertools
import json
import os
import platform
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments import random_checkpoint
from experiments.client import Client, concurrently
from glm_jax.checkpoint.files import BUNDLED


class Times(NamedTuple):
    first_token: float  # Seconds.
    gaps: list[
        float
    ]  # Seconds before each later token. Tokens that arrive together share their wait.
    cached_tokens: int


def checkpoint(folder: Path, quick: bool) -> str:
    """The benchmark checkpoint, written to `folder`; for a quick run, the bundled model."""
    if quick:
        return BUNDLED
    random_checkpoint.write(random_checkpoint.spec_of("bench"), folder)
    return str(folder)


def random_tokens(model: str, seed: int, count: int) -> list[int]:
    vocabulary = json.loads(Path(model, "config.json").read_bytes())["vocab_size"]
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def time_request(client: Client, prompt: list[int], max_tokens: int) -> Times:
    began = time.perf_counter()
    *chunks, (_, last) = [
        (time.perf_counter(), event) for event in client.stream(prompt, max_tokens, logprobs=None)
    ]
    if "error" in last:
        raise RuntimeError(last["error"]["message"])
    arrivals = [
        (at, count) for at, event in chunks if (count := len(event["choices"][0]["token_ids"]))
    ]
    gaps = [0.0] * (arrivals[0][1] - 1)
    for (before, _), (at, count) in itertools.pairwise(arrivals):
        gaps += [(at - before) / count] * count
    return Times(
        arrivals[0][0] - began, gaps, last["usage"]["prompt_tokens_details"]["cached_tokens"]
    )


def decode_speed(client: Client, prompts: list[list[int]], max_tokens: int, enough: int) -> float:
    """Tokens a second while all the streams are decoding. Each hangs up `enough` tokens after the last has begun."""
    streams: list[list[float]] = [[] for _ in prompts]

    def follow(i: int) -> None:
        counted = 0
        for event in client.stream(prompts[i], max_tokens, logprobs=None):
            if "error" in event:
                raise RuntimeError(event["error"]["message"])
            arrivals = [
                time.perf_counter() for choice in event["choices"] for _ in choice["token_ids"]
            ]
            counted += len(arrivals) * all(streams)
            streams[i] += arrivals
            if counted >= enough:
                return
        raise RuntimeError(
            f"a stream had only {counted} of its {max_tokens} tokens left when the last one began"
        )

    concurrently(follow, range(len(prompts)), len(prompts))
    start = max(times[0] for times in streams)
    end = min(times[-1] for times in streams)
    return sum(start < at <= end for times in streams for at in times) / (end - start)


def machine() -> dict[str, Any]:
    return {"system": platform.system(), "processor": platform.machine(), "cores": os.cpu_count()}
