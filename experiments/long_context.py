"""One 120,000-token prompt through the whole server, and what a decode step costs as its context grows.

    python -m experiments.long_context

The prompt runs on a small random model. The steps are timed on the benchmark checkpoint, over a pool of random rows.
"""

import json
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from experiments import random_checkpoint, report, timing
from experiments.client import Client
from experiments.processes import Process
from serving.executor.decode import empty_request_states
from serving.executor.sizing import SizeOptions
from serving.metrics import Metrics
from serving.protocol.sampling import Sampling
from serving.scheduler.commands import DecodeRow, DecodeStart, DecodeStep
from serving.worker.base import WorkerConfig
from serving.worker.decode import DecodeWorker
from sharding.mesh import make_mesh

SMALL = {
    "num_hidden_layers": 2,
    "indexer_types": ["full", "shared"],
    "max_position_embeddings": 202752,
}
STEPS = 32


def long_prompt(folder: Path, length: int, quick: bool) -> dict[str, float]:
    model = str(folder / "small")
    random_checkpoint.write(random_checkpoint.spec_of("tiny", **SMALL), Path(model))
    server_flags: Any = {
        "model_path": model,
        "port": 0,
        "context_length": length + 2 * STEPS,
        "prefill_timeout": 3600,
    }
    if quick:
        server_flags |= {
            "chunked_prefill_size": 64,
            "max_running_requests": 1,
        }  # Fewer programs to compile.
    with Process("serving", folder / "server.log", **server_flags) as server:
        client = Client(server.ready())
        times = timing.time_request(client, timing.random_tokens(model, 0, length), STEPS + 1)
        moved, pool = (
            client.metric(name, "decode")
            for name in ("kv_transfer_tokens_total", "kv_bytes_per_device")
        )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    speeds = {
        "first_token_seconds": times.first_token,
        "decoded_tokens_per_second": len(times.gaps) / sum(times.gaps),
    }
    return speeds | {
        "tokens_handed_over": moved,
        "pool_megabytes": pool / 2**20,
        "peak_megabytes": peak,
    }


def step_seconds(model: str, contexts: tuple[int, ...]) -> dict[int, float]:
    options = SizeOptions(
        context_length=max(contexts) + 2 * STEPS, max_running_requests=1, speculative_num_steps=0
    )
    worker = DecodeWorker(WorkerConfig(model, options=options), make_mesh(), Metrics())
    executor = worker.executor
    pages = tuple(range(worker.sizes.context_pages))
    noise = np.random.default_rng(0)
    for name, array in executor.pool.arrays.items():
        rows = noise.standard_normal(array.shape, np.float32).astype(array.dtype)
        executor.pool.arrays[name] = jax.device_put(rows, array.sharding)

    def step(context: int) -> float:
        start = DecodeStart(
            int(noise.integers(worker.limits.vocab_size)),
            context,
            empty_request_states(worker.model.config, 1).states.tobytes(),
        )
        began = time.perf_counter()
        executor.run(
            DecodeStep(((DecodeRow(0, context + 2, Sampling(), pages, 0, start),),))
        ).result()
        return time.perf_counter() - began

    rounds = [[step(context) for context in contexts] for _ in range(STEPS)]
    return dict(zip(contexts, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def run(output: Path, quick: bool) -> dict[str, Any]:
    length, contexts = (3000, (328, 3277)) if quick else (120_000, (3277, 8192, 16384, 32768))
    with tempfile.TemporaryDirectory() as folder:
        prompt = {"prompt_tokens": length} | long_prompt(Path(folder), length, quick)
        steps = step_seconds(timing.checkpoint(Path(folder, "model"), quick), contexts)
    results = {"machine": timing.machine(), "long_prompt": prompt, "decode_step_seconds": steps}
    results["longest_over_shortest"] = steps[contexts[-1]] / steps[contexts[0]]
    figure = report.figure(1)
    figure.axes[0].plot(contexts, [1000 * seconds for seconds in steps.values()], "o-")
    figure.axes[0].set(xlabel="tokens of context", ylabel="ms a decode step", ylim=0)
    report.save(output, "long_context", results, figure)
    return results


if __name__ == "__main__":
    report.start(lambda output: print(json.dumps(run(output, report.QUICK.value), indent=1)))
