"""One 120,000-token prompt through the whole server, and a decode step's cost by context length.

    python -m experiments.long_context

The prompt runs on a small random model. The steps are timed on the benchmark checkpoint, over a
pool of random rows.
"""

import json
import resource
import statistics
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from experiments import random_checkpoint, report, timing
from experiments.client import Client
from experiments.processes import Process
from serving.engine.config import EngineConfig
from serving.engine.runner import ModelRunner
from serving.executor.decode import empty_request_states
from serving.executor.sizing import SizeOptions
from serving.protocol.sampling import Sampling
from serving.scheduler.commands import DecodeRow, DecodeStart, DecodeStep
from sharding.mesh import make_mesh

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SMALL_MODEL = {
    "num_hidden_layers": 2,
    "indexer_types": ["full", "shared"],
    "max_position_embeddings": 202752,
}
STEPS = 32


def serve_long_prompt(folder: Path, length: int, quick: bool) -> dict[str, float]:
    model = str(folder / "small")
    random_checkpoint.write(random_checkpoint.spec_of("tiny", **SMALL_MODEL), Path(model))
    server_flags: dict[str, Any] = {
        "model_path": model,
        "port": 0,
        "context_length": length + 2 * STEPS,
        "prefill_timeout": 3600,
    }
    if quick:
        # These leave fewer programs to compile.
        server_flags |= {"chunked_prefill_size": 64, "max_running_requests": 1}
    with Process("serving", folder / "server.log", **server_flags) as server:
        client = Client(server.ready())
        times = timing.time_request(client, timing.random_tokens(model, 0, length), STEPS + 1)
        transferred_tokens = client.metric("kv_transfer_tokens_total", "decode")
        pool_bytes = client.metric("kv_bytes_per_device", "decode")
    peak_kilobytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return {
        "first_token_seconds": times.first_token,
        "decoded_tokens_per_second": len(times.gaps) / sum(times.gaps),
        "tokens_handed_over": transferred_tokens,
        "pool_megabytes": pool_bytes / 2**20,
        "peak_megabytes": peak_kilobytes / 1024,
    }


def time_decode_steps(model: str, contexts: tuple[int, ...]) -> dict[int, float]:
    """The median seconds of a one-request step, for each context length."""
    options = SizeOptions(
        context_length=max(contexts) + 2 * STEPS, max_running_requests=1, speculative_num_steps=0
    )
    runner = ModelRunner(EngineConfig(model, options=options), make_mesh(), ["decode"])
    pool = runner.pools["decode"]
    pages = tuple(range(runner.sizes["decode"].context_pages))
    rng = np.random.default_rng(0)
    for name, array in pool.arrays.items():
        rows = rng.standard_normal(array.shape, np.float32).astype(array.dtype)
        pool.arrays[name] = jax.device_put(rows, array.sharding)

    def time_step(context: int) -> float:
        start = DecodeStart(
            token=int(rng.integers(runner.limits["decode"].vocab_size)),
            position=context,
            state=empty_request_states(runner.model.config, 1).states.tobytes(),
        )
        row = DecodeRow(
            request_index=0, max_length=context + 2, sampling=Sampling(), slots=pages, start=start
        )
        step = DecodeStep(ranks=((row,),))
        began = time.perf_counter()
        ended = runner.run(step)
        assert isinstance(ended, Future)
        ended.result()
        return time.perf_counter() - began

    # The contexts take turns, so that a drift in the machine's speed affects them alike.
    samples: dict[int, list[float]] = {context: [] for context in contexts}
    for _ in range(STEPS):
        for context in contexts:
            samples[context].append(time_step(context))
    return {context: statistics.median(seconds) for context, seconds in samples.items()}


def run(output: Path, quick: bool) -> dict[str, Any]:
    length = 3000 if quick else 120_000
    contexts = (328, 3277) if quick else (3277, 8192, 16384, 32768)
    with tempfile.TemporaryDirectory() as folder:
        long_prompt = serve_long_prompt(Path(folder), length, quick)
        model = timing.checkpoint(Path(folder, "model"), quick)
        step_seconds = time_decode_steps(model, contexts)
    results = {
        "machine": timing.machine(),
        "long_prompt": {"prompt_tokens": length, **long_prompt},
        "decode_step_seconds": step_seconds,
        "longest_over_shortest": step_seconds[contexts[-1]] / step_seconds[contexts[0]],
    }
    report.save(output, "long_context", results, plot(step_seconds))
    return results


def plot(step_seconds: dict[int, float]) -> "Figure":
    figure = report.figure(1)
    (axes,) = figure.axes
    milliseconds = [1000 * seconds for seconds in step_seconds.values()]
    axes.plot(list(step_seconds), milliseconds, "o-")
    axes.set(xlabel="tokens of context", ylabel="ms a decode step", ylim=0)
    return figure


def main(output: Path) -> None:
    print(json.dumps(run(output, report.QUICK.value), indent=1))


if __name__ == "__main__":
    report.start(main)
