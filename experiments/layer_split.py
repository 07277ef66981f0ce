"""Prefill's throughput with and without LayerSplit, at one cache budget a device, when 90% of each prompt is reusable.

    python -m experiments.layer_split

Lengths are 1/64 of Z.ai's, and the budget is about 1/64 of that of GLM-5.2's smallest v7x prefill worker.
"""

import functools
import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from experiments import random_checkpoint, report, timing
from experiments.capacity import Slice, glm52_fp8, plan_role
from experiments.chips import CHIPS
from experiments.client import concurrently
from experiments.deployment import Deployment, few_programs
from serving.executor.sizing import SizeOptions
from serving.metrics import Metrics
from serving.worker.base import WorkerConfig
from serving.worker.decode import DecodeWorker
from serving.worker.prefill import PrefillWorker
from sharding.mesh import make_mesh

CP = 4
SCALE = 64
PAGE = 16
REUSABLE = 0.9
LENGTHS = (40_000, 60_000, 80_000, 100_000, 120_000)
BUDGET = (
    3856  # Tokens that a device holds with every layer. It is fixed, so that runs can be compared.
)
SESSIONS = 8
CLIENTS = 4
PUBLISHED = "+10% at 40K to +132% at 120K"
# With the MTP layer: 8 latent layers and 4 of index keys, which 4 ranks share evenly.
LAYERS = {
    "num_hidden_layers": 7,
    "indexer_types": ["full", "full", "shared", "shared", "full", "shared", "shared"],
}


def full_size() -> dict[str, int]:
    """The tokens that the worker's devices hold."""
    plan = plan_role("prefill", glm52_fp8(), Slice(CHIPS["v7x"], 8), SizeOptions())
    return {"cp_size": plan["cp_size"]} | {
        name: plan[f"cached_tokens_{name}_layer_split"] for name in ("with", "without")
    }


def measure(
    server: Deployment, model: str, length: int, sessions: int, requests: int
) -> dict[str, float]:
    """Each session's prefix is sent once, untimed. Then sessions are drawn at random. With none, nothing is reused."""
    shared = int(REUSABLE * length) if sessions else 0
    draw = random.Random(length)
    prefixes = [timing.random_tokens(model, seed, shared) for seed in range(sessions)]

    def send(prompts: list[list[int]]) -> None:
        concurrently(lambda prompt: server.complete(prompt, 1).raise_for_status(), prompts, CLIENTS)

    def counters() -> list[float]:
        names = ("cached_tokens_total", "load_back_tokens_total", "prefill_steps_total")
        return [time.perf_counter(), *(server.metric(name, "prefill") for name in names)]

    server.http.post("/flush_cache").raise_for_status()
    send(prefixes)
    before = counters()
    send(
        [
            draw.choice(prefixes or [[]]) + timing.random_tokens(model, 100 + i, length - shared)
            for i in range(requests)
        ]
    )
    seconds, cached, loaded, steps = (
        end - start for start, end in zip(before, counters(), strict=True)
    )
    tokens = requests * length
    return {
        "tokens_per_second": tokens / seconds,
        "device_hits": (cached - loaded) / tokens,
        "host_hits": loaded / tokens,
        "computed_tokens_per_step": (tokens - cached) / steps,
    }


def compare(
    prefills: dict[str, PrefillWorker],
    decode: DecodeWorker,
    length: int,
    sessions: int,
    requests: int,
    rounds: int,
) -> dict[str, Any]:
    """The two workers take turns, since a shared machine's speed drifts. This is the round with the median gain."""

    def timed(prefill: PrefillWorker) -> dict[str, float]:
        with Deployment(prefill, decode) as server:
            return measure(server, prefill.config.model_path, length // SCALE, sessions, requests)

    def gain(pair: dict[str, dict[str, float]]) -> float:
        return pair["split"]["tokens_per_second"] / pair["replicated"]["tokens_per_second"] - 1

    pairs = sorted(
        ({name: timed(prefill) for name, prefill in prefills.items()} for _ in range(rounds)),
        key=gain,
    )
    return pairs[rounds // 2] | {
        "gain": gain(pairs[rounds // 2]),
        "gain_by_round": list(map(gain, pairs)),
    }


def run(
    output: Path, lengths: tuple[int, ...], requests: int, rounds: int, quick: bool = False
) -> dict[str, Any]:
    capacity = full_size()
    prefills = {}
    budgets = {}
    loads = {}
    with tempfile.TemporaryDirectory() as model:
        random_checkpoint.write(random_checkpoint.spec_of("tiny", **LAYERS), Path(model))
        options = SizeOptions(
            PAGE,
            max(lengths) // SCALE + PAGE,
            max_running_requests=CLIENTS,
            speculative_num_steps=0,
        )
        if quick:
            options = few_programs(options)
        decode = DecodeWorker(
            WorkerConfig(model, options=options), make_mesh(devices=jax.devices()[CP:]), Metrics()
        )
        for name, split in (("replicated", False), ("split", True)):
            tokens = BUDGET * (CP if split else 1)
            config = WorkerConfig(
                model, options=replace(options, max_total_tokens=tokens, layer_split=split)
            )
            prefills[name] = PrefillWorker(config, make_mesh(CP), Metrics())
            budgets[name] = {
                "tokens": tokens,
                "bytes_per_device": prefills[name].executor.pool.bytes_per_device,
            }
        cell = functools.partial(compare, prefills, decode, requests=requests, rounds=rounds)
        loads["host tier on"] = {length: cell(length, SESSIONS) for length in lengths}
        for prefill in prefills.values():
            prefill.sizes = replace(prefill.sizes, host_pages=0)
        loads["host tier off"] = {length: cell(length, SESSIONS) for length in lengths}
        loads["nothing cached"] = {lengths[-1]: cell(lengths[-1], 0)}
    results = {
        "machine": timing.machine(),
        "scale": SCALE,
        "cp_size": CP,
        "budgets": budgets,
        "loads": loads,
    }
    results |= {"published_gain": PUBLISHED, "full_size_cached_tokens": capacity}
    report.save(output, "layer_split", results, plot(loads))
    return results


def plot(loads: dict[str, dict[int, Any]]) -> Any:
    figure = report.figure(2)
    for axes, (load, cells) in zip(figure.axes, loads.items(), strict=False):
        for name, offset in (("replicated", -0.2), ("split", 0.2)):
            speeds = [cell[name]["tokens_per_second"] for cell in cells.values()]
            invalidations = axes.bar(
                [i + offset for i in range(len(cells))], speeds, 0.4, label=name
            )
        axes.bar_label(invalidations, [f"{cell['gain']:+.0%}" for cell in cells.values()])
        axes.set_xticks(range(len(cells)), [f"{length // 1000}K" for length in cells])
        axes.set(title=load, xlabel=f"prompt tokens, run at 1/{SCALE}", ylabel="prompt tokens/s")
        axes.legend()
    return figure


def main(output: Path) -> None:
    results = (
        run(output, LENGTHS[:1], 4, 1, quick=True)
        if report.QUICK.value
        else run(output, LENGTHS, 64, 5)
    )
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", CP + 1)
    report.start(main)
