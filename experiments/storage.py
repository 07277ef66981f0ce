"""Time to the first token after a restart on another mesh, with the prompt in the storage tier.

    python -m experiments.storage

One worker, on one device, sees some prompts and stops. Another, on a 2 x 1 mesh, then gets each of
them and as many new ones in turn. The store is a temporary folder, and the operating system's cache
of it is emptied first, where that can be done.
"""

import contextlib
import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from experiments import report, timing
from experiments.client import wait_until
from experiments.deployment import Deployment, compile_runners
from serving.engine.config import EngineConfig
from serving.engine.runner import ModelRunner
from serving.executor.sizing import SizeOptions
from sharding.mesh import make_mesh

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CP_SIZE = 2  # After the restart.
ROUNDS = 3


@contextlib.contextmanager
def serving(prefill: ModelRunner, decode: ModelRunner, model: str) -> Iterator[Deployment]:
    assert prefill.storage
    with contextlib.closing(prefill.storage), Deployment(prefill, decode) as server:
        timing.time_request(server, timing.random_tokens(model, 0, 64), 1)
        yield server


def time_first_token(server: Deployment, prompt: list[int]) -> timing.RequestTimes:
    times = timing.time_request(server, prompt, 1)
    wait_until(lambda: not server.prefill.scheduler.storage.has_unsaved_work)
    return times


def evict_from_memory(folder: Path) -> None:
    if not hasattr(os, "posix_fadvise"):
        return
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(output: Path, quick: bool) -> dict[str, Any]:
    length = 700 if quick else 8192
    with tempfile.TemporaryDirectory() as folder:
        model = timing.checkpoint(Path(folder, "model"), quick)
        store = Path(folder, "store")
        options = SizeOptions(
            max_total_tokens=2 * length, speculative_num_steps=0, hicache_storage_dir=str(store)
        )
        config = EngineConfig(model, options=options)
        prompts = [timing.random_tokens(model, 1 + seed, length) for seed in range(2 * ROUNDS)]
        seen_prompts = prompts[:ROUNDS]
        new_prompts = prompts[ROUNDS:]

        first_prefill, decode = compile_runners(config)
        with serving(first_prefill, decode, model) as server:
            for prompt in seen_prompts:
                time_first_token(server, prompt)
            stored_bytes = server.metric("storage_bytes", "prefill")
        first_prefill.free_memory()

        prefill = ModelRunner(config, make_mesh(CP_SIZE, 1, jax.devices()[:CP_SIZE]), ["prefill"])
        evict_from_memory(store)
        stored = []
        cold = []
        with serving(prefill, decode, model) as server:
            for seen_prompt, new_prompt in zip(seen_prompts, new_prompts, strict=True):
                stored.append(time_first_token(server, seen_prompt))
                cold.append(time_first_token(server, new_prompt))

    seconds = {
        "cold": [times.first_token for times in cold],
        "stored": [times.first_token for times in stored],
    }
    results = {
        "machine": timing.machine(),
        "prompt_tokens": length,
        "stored_bytes_per_prompt": stored_bytes // ROUNDS,
        "cached_share": min(times.cached_tokens for times in stored) / length,
        "first_token_seconds": seconds,
        "speedup": statistics.median(seconds["cold"]) / statistics.median(seconds["stored"]),
    }
    report.save(output, "storage", results, plot(length, seconds))
    return results


def plot(length: int, seconds: dict[str, list[float]]) -> "Figure":
    figure = report.figure(1)
    (axes,) = figure.axes
    bars = axes.bar(list(seconds), [statistics.median(times) for times in seconds.values()])
    axes.bar_label(bars, fmt="%.2f")
    axes.set(title=f"{length:,} tokens, after a restart", ylabel="seconds to the first token")
    return figure


def main(output: Path) -> None:
    jax.config.update("jax_num_cpu_devices", CP_SIZE + 1)
    print(json.dumps(run(output, report.QUICK.value), indent=1))


if __name__ == "__main__":
    report.start(main)
