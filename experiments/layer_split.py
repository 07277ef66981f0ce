"""Prefill's throughput with and without LayerSplit, when 90% of each prompt is reusable.

    python -m experiments.layer_split

Both workers get the same cache memory on each device. Lengths are 1/64 of Z.ai's, and the memory
holds about 1/64 as many tokens as GLM-5.2's smallest v7x prefill worker does.
"""

import functools
import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from experiments import random_checkpoint, report, timing
from experiments.capacity import Slice, glm52_fp8, plan_role
from experiments.chips import CHIPS
from experiments.client import concurrently
from experiments.deployment import Deployment, few_programs
from serving.engine.config import EngineConfig
from serving.engine.runner import ModelRunner
from serving.executor.sizing import SizeOptions
from sharding.mesh import make_mesh

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CP_SIZE = 4
SCALE = 64
PAGE_SIZE = 16
REUSABLE_SHARE = 0.9
LENGTHS = (40_000, 60_000, 80_000, 100_000, 120_000)
# What a device holds when it stores every layer. It is fixed, so that runs can be compared.
TOKENS_PER_DEVICE = 3856
SESSIONS = 8
CLIENTS = 4
PUBLISHED = "+10% at 40K to +132% at 120K"
# With the MTP layer: 8 latent layers and 4 of index keys, which 4 ranks share evenly.
LAYERS = {
    "num_hidden_layers": 7,
    "indexer_types": ["full", "full", "shared", "shared", "full", "shared", "shared"],
}


class PrefillCounters(NamedTuple):
    seconds: float
    cached_tokens: float
    loaded_tokens: float  # The cached tokens that came from the host tier.
    steps: float


def full_size() -> dict[str, int]:
    """The tokens that GLM-5.2-FP8's prefill worker caches on 8 v7x chips."""
    plan = plan_role("prefill", glm52_fp8(), Slice(CHIPS["v7x"], 8), SizeOptions())
    return {
        "cp_size": plan["cp_size"],
        "with": plan["cached_tokens_with_layer_split"],
        "without": plan["cached_tokens_without_layer_split"],
    }


def read_counters(server: Deployment) -> PrefillCounters:
    return PrefillCounters(
        seconds=time.perf_counter(),
        cached_tokens=server.metric("cached_tokens_total", "prefill"),
        loaded_tokens=server.metric("load_back_tokens_total", "prefill"),
        steps=server.metric("prefill_steps_total", "prefill"),
    )


def measure(
    server: Deployment, model: str, length: int, sessions: int, requests: int
) -> dict[str, float]:
    """Times `requests` prompts, each of which begins with the prefix of a random session.

    Every prefix is sent once beforehand, untimed. With no sessions, the prompts share nothing.
    """
    prefix_length = int(REUSABLE_SHARE * length) if sessions else 0
    prefixes = [timing.random_tokens(model, seed, prefix_length) for seed in range(sessions)]
    rng = random.Random(length)

    def make_prompt(number: int) -> list[int]:
        prefix = rng.choice(prefixes) if prefixes else []
        return prefix + timing.random_tokens(model, 100 + number, length - prefix_length)

    def send(prompts: list[list[int]]) -> None:
        concurrently(lambda prompt: server.complete(prompt, 1).raise_for_status(), prompts, CLIENTS)

    server.http.post("/flush_cache").raise_for_status()
    send(prefixes)
    before = read_counters(server)
    send([make_prompt(number) for number in range(requests)])
    after = read_counters(server)

    prompt_tokens = requests * length
    cached_tokens = after.cached_tokens - before.cached_tokens
    loaded_tokens = after.loaded_tokens - before.loaded_tokens
    return {
        "tokens_per_second": prompt_tokens / (after.seconds - before.seconds),
        "device_hits": (cached_tokens - loaded_tokens) / prompt_tokens,
        "host_hits": loaded_tokens / prompt_tokens,
        "computed_tokens_per_step": (prompt_tokens - cached_tokens) / (after.steps - before.steps),
    }


def compare(
    prefills: dict[str, ModelRunner],
    decode: ModelRunner,
    length: int,
    sessions: int,
    requests: int,
    rounds: int,
) -> dict[str, Any]:
    """Measures both prefill workers `rounds` times, and returns the round with the median gain.

    The workers take turns, because a shared machine's speed drifts.
    """

    def measure_worker(prefill: ModelRunner) -> dict[str, float]:
        with Deployment(prefill, decode) as server:
            return measure(server, prefill.config.model_path, length // SCALE, sessions, requests)

    def gain(pair: dict[str, dict[str, float]]) -> float:
        return pair["split"]["tokens_per_second"] / pair["replicated"]["tokens_per_second"] - 1

    pairs = []
    for _ in range(rounds):
        pairs.append({name: measure_worker(prefill) for name, prefill in prefills.items()})
    pairs.sort(key=gain)
    median = pairs[rounds // 2]
    return median | {"gain": gain(median), "gain_by_round": [gain(pair) for pair in pairs]}


def run(
    output: Path, lengths: tuple[int, ...], requests: int, rounds: int, quick: bool = False
) -> dict[str, Any]:
    capacity = full_size()
    options = SizeOptions(
        page_size=PAGE_SIZE,
        context_length=max(lengths) // SCALE + PAGE_SIZE,
        max_running_requests=CLIENTS,
        speculative_num_steps=0,
    )
    if quick:
        options = few_programs(options)

    prefills = {}
    budgets = {}
    workloads = {}
    with tempfile.TemporaryDirectory() as model:
        random_checkpoint.write(random_checkpoint.spec_of("tiny", **LAYERS), Path(model))
        decode_mesh = make_mesh(devices=jax.devices()[CP_SIZE:])
        decode = ModelRunner(EngineConfig(model, options=options), decode_mesh, ["decode"])
        for name, layer_split in (("replicated", False), ("split", True)):
            tokens = TOKENS_PER_DEVICE * CP_SIZE if layer_split else TOKENS_PER_DEVICE
            prefill_options = replace(options, max_total_tokens=tokens, layer_split=layer_split)
            config = EngineConfig(model, options=prefill_options)
            prefills[name] = ModelRunner(config, make_mesh(CP_SIZE), ["prefill"])
            budgets[name] = {
                "tokens": tokens,
                "bytes_per_device": prefills[name].pools["prefill"].bytes_per_device,
            }

        compare_at = functools.partial(compare, prefills, decode, requests=requests, rounds=rounds)
        workloads["host tier on"] = {length: compare_at(length, SESSIONS) for length in lengths}
        for prefill in prefills.values():
            prefill.sizes["prefill"] = replace(prefill.sizes["prefill"], host_pages=0)
        workloads["host tier off"] = {length: compare_at(length, SESSIONS) for length in lengths}
        workloads["nothing cached"] = {lengths[-1]: compare_at(lengths[-1], sessions=0)}

    results = {
        "machine": timing.machine(),
        "scale": SCALE,
        "cp_size": CP_SIZE,
        "budgets": budgets,
        "loads": workloads,
        "published_gain": PUBLISHED,
        "full_size_cached_tokens": capacity,
    }
    report.save(output, "layer_split", results, plot(workloads))
    return results


def plot(workloads: dict[str, dict[int, dict[str, Any]]]) -> "Figure":
    """A panel for each of the first two workloads."""
    figure = report.figure(2)
    for axes, (title, by_length) in zip(figure.axes, workloads.items(), strict=False):
        comparisons = list(by_length.values())
        ticks = range(len(comparisons))
        bars = {}
        for name, offset in (("replicated", -0.2), ("split", 0.2)):
            speeds = [comparison[name]["tokens_per_second"] for comparison in comparisons]
            bars[name] = axes.bar([tick + offset for tick in ticks], speeds, 0.4, label=name)
        axes.bar_label(bars["split"], [f"{comparison['gain']:+.0%}" for comparison in comparisons])
        axes.set_xticks(ticks, [f"{length // 1000}K" for length in by_length])
        axes.set(title=title, xlabel=f"prompt tokens, run at 1/{SCALE}", ylabel="prompt tokens/s")
        axes.legend()
    return figure


def main(output: Path) -> None:
    if report.QUICK.value:
        results = run(output, LENGTHS[:1], requests=4, rounds=1, quick=True)
    else:
        results = run(output, LENGTHS, requests=64, rounds=5)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", CP_SIZE + 1)
    report.start(main)
