"""How long a stream pauses on a colocated server while another request's prompt is prefilled.

    python -m experiments.colocate

If prefill's steps ran whole, each of them would pause the stream for its whole length.
"""

import itertools
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from experiments import report, timing
from experiments.client import Client
from experiments.processes import Process

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STREAM_PROMPT_TOKENS = 64
STREAM_TOKENS = 100_000  # The stream is closed long before that, or ends with the context.
SETTLING_EVENTS = 32  # The stream runs alone for this long first.


class Round(NamedTuple):
    """In seconds."""

    prefill_alone: float
    prefill_step: float  # The mean, with the mesh to itself.
    prefill_beside_stream: float
    gap_alone: float  # The stream's median.
    pauses: list[float]  # Between the stream's events, during the prefill.


def measure(client: Client, model: str, length: int, seed: int) -> Round:
    prompt = timing.random_tokens(model, seed, length)
    client.http.post("/flush_cache").raise_for_status()
    steps_before = client.metric("prefill_steps_total", "prefill")
    prefill_alone = timing.time_request(client, prompt, 1).first_token
    steps = client.metric("prefill_steps_total", "prefill") - steps_before

    client.http.post("/flush_cache").raise_for_status()
    stream_prompt = timing.random_tokens(model, seed + 1, STREAM_PROMPT_TOKENS)
    stream = client.stream(stream_prompt, STREAM_TOKENS, logprobs=None)
    arrivals_alone = [time.perf_counter() for _ in itertools.islice(stream, SETTLING_EVENTS)]
    arrivals = arrivals_alone[-1:]
    with ThreadPoolExecutor(1) as thread:
        prefill = thread.submit(timing.time_request, client, prompt, 1)
        for event in stream:
            if not event.get("choices"):
                raise RuntimeError(f"the stream ended before the prefill did: {event}")
            arrivals.append(time.perf_counter())
            if prefill.done():
                break
    stream.close()
    return Round(
        prefill_alone=prefill_alone,
        prefill_step=prefill_alone / steps,
        prefill_beside_stream=prefill.result().first_token,
        gap_alone=statistics.median(_gaps(arrivals_alone)),
        pauses=_gaps(arrivals),
    )


def _gaps(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def summarize(rounds: list[Round]) -> dict[str, float]:
    """The longest pause is over all rounds. The rest are medians."""
    longest_pause = max(max(round_.pauses) for round_ in rounds)
    prefill_step = statistics.median(round_.prefill_step for round_ in rounds)
    return {
        "longest_pause_seconds": longest_pause,
        "prefill_step_seconds": prefill_step,
        "longest_pause_over_prefill_step": longest_pause / prefill_step,
        "stream_gap_alone_seconds": statistics.median(round_.gap_alone for round_ in rounds),
        "stream_gap_beside_prefill_seconds": statistics.median(
            statistics.mean(round_.pauses) for round_ in rounds
        ),
        "prefill_alone_seconds": statistics.median(round_.prefill_alone for round_ in rounds),
        "prefill_beside_stream_seconds": statistics.median(
            round_.prefill_beside_stream for round_ in rounds
        ),
    }


def plot(round_: Round) -> "Figure":
    figure = report.figure(1)
    [axes] = figure.axes
    axes.plot(list(itertools.accumulate(round_.pauses)), round_.pauses, ".", label="a pause")
    axes.axhline(round_.prefill_step, color="C1", label="a prefill step")
    axes.set(xlabel="seconds into the prefill", ylabel="seconds", ylim=0)
    axes.legend()
    return figure


def run(output: Path, quick: bool) -> dict[str, Any]:
    length = 1024 if quick else 8192
    with tempfile.TemporaryDirectory() as folder:
        model = timing.checkpoint(Path(folder, "model"), quick)
        flags: dict[str, Any] = {
            "model_path": model,
            "port": 0,
            "colocate": True,
            "speculative_num_steps": 0,
        }
        with Process("serving", Path(folder, "server.log"), **flags) as server:
            client = Client(server.ready())
            seeds = [0] if quick else [0, 10, 20]
            rounds = [measure(client, model, length, seed) for seed in seeds]
    results = {"machine": timing.machine(), "prompt_tokens": length, **summarize(rounds)}
    report.save(output, "colocate", results, plot(rounds[-1]))
    return results


if __name__ == "__main__":
    report.start(lambda output: print(json.dumps(run(output, report.QUICK.value), indent=1)))
