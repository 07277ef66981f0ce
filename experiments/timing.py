"""What the timed experiments share: the checkpoint, timers on the API, and the machine's name."""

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


class RequestTimes(NamedTuple):
    first_token: float  # Seconds.
    # Seconds before each later token. Tokens that arrive together share their wait equally.
    gaps: list[float]
    cached_tokens: int


class TokenArrival(NamedTuple):
    time: float
    num_tokens: int


def checkpoint(folder: Path, quick: bool) -> str:
    """The benchmark checkpoint, written to `folder`; for a quick run, the bundled model."""
    if quick:
        return BUNDLED
    random_checkpoint.write(random_checkpoint.spec_of("bench"), folder)
    return str(folder)


def random_tokens(model: str, seed: int, count: int) -> list[int]:
    config = json.loads(Path(model, "config.json").read_bytes())
    return np.random.default_rng(seed).integers(config["vocab_size"], size=count).tolist()


def time_request(client: Client, prompt: list[int], max_tokens: int) -> RequestTimes:
    began = time.perf_counter()
    stream = client.stream(prompt, max_tokens, logprobs=None)
    timed_events = [(time.perf_counter(), event) for event in stream]
    _, last_event = timed_events.pop()  # It has the usage, or an error.
    if "error" in last_event:
        raise RuntimeError(last_event["error"]["message"])

    arrivals = []
    for arrival_time, event in timed_events:
        token_ids = event["choices"][0]["token_ids"]
        if token_ids:
            arrivals.append(TokenArrival(arrival_time, len(token_ids)))
    gaps = [0.0] * (arrivals[0].num_tokens - 1)
    for previous, arrival in itertools.pairwise(arrivals):
        gap = (arrival.time - previous.time) / arrival.num_tokens
        gaps += [gap] * arrival.num_tokens
    return RequestTimes(
        first_token=arrivals[0].time - began,
        gaps=gaps,
        cached_tokens=last_event["usage"]["prompt_tokens_details"]["cached_tokens"],
    )


def decode_speed(
    client: Client, prompts: list[list[int]], max_tokens: int, timed_tokens: int
) -> float:
    """Tokens a second, over the time when all the streams are decoding.

    Once every stream has begun, each reads `timed_tokens` more tokens and then disconnects.
    """
    times_by_stream: list[list[float]] = [[] for _ in prompts]  # When each token arrived.

    def follow(index: int) -> None:
        counted = 0
        for event in client.stream(prompts[index], max_tokens, logprobs=None):
            if "error" in event:
                raise RuntimeError(event["error"]["message"])
            num_tokens = sum(len(choice["token_ids"]) for choice in event["choices"])
            times = [time.perf_counter() for _ in range(num_tokens)]
            all_have_begun = all(times_by_stream)
            if all_have_begun:
                counted += num_tokens
            times_by_stream[index] += times
            if counted >= timed_tokens:
                return
        raise RuntimeError(
            f"a stream had only {counted} of its {max_tokens} tokens left when the last one began"
        )

    concurrently(follow, range(len(prompts)), len(prompts))
    start = max(times[0] for times in times_by_stream)
    end = min(times[-1] for times in times_by_stream)
    all_times = itertools.chain.from_iterable(times_by_stream)
    num_tokens = sum(1 for arrival_time in all_times if start < arrival_time <= end)
    return num_tokens / (end - start)


def machine() -> dict[str, Any]:
    return {"system": platform.system(), "processor": platform.machine(), "cores": os.cpu_count()}
