"""Time to the first token: cold, and with 90% of the prompt in the device tier or the host tier.

    python -m experiments.prefix_cache

It also traces one hit on the host tier, to show which layers load while which others compute.
"""

import json
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from experiments import report, timing
from experiments.client import wait_until
from experiments.deployment import Deployment, compile_runners
from serving.engine.config import EngineConfig
from serving.executor.sizing import SizeOptions
from sharding.arithmetic import ceil_div

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CACHED_SHARE = 0.9


class LayerInterval(NamedTuple):
    """When a layer was being loaded, or computed."""

    layer: int
    start_ms: float
    end_ms: float

    def overlaps(self, other: "LayerInterval") -> bool:
        return self.start_ms < other.end_ms and other.start_ms < self.end_ms


def measure(server: Deployment, model: str, length: int, trace: Path) -> dict[str, Any]:
    prefix = timing.random_tokens(model, 0, int(CACHED_SHARE * length))

    def make_prompt(seed: int) -> list[int]:
        return prefix + timing.random_tokens(model, seed, length - len(prefix))

    def wait_for_idle_prefill() -> None:
        wait_until(lambda: server.metric("kv_pages_in_use", "prefill") == 0)

    def request(seed: int, from_host: bool = False) -> dict[str, float]:
        """Decode's cache is emptied first, so that every request transfers all of its pages."""
        wait_for_idle_prefill()
        server.on_loop(server.decode.scheduler.flush)
        if from_host:
            server.on_loop(server.prefill.scheduler.tree.flush)
        loaded_before = server.metric("load_back_tokens_total", "prefill")
        times = timing.time_request(server, make_prompt(seed), 1)
        loaded_after = server.metric("load_back_tokens_total", "prefill")
        return {
            "first_token_seconds": times.first_token,
            "cached_tokens": times.cached_tokens,
            "loaded_tokens": loaded_after - loaded_before,
        }

    warm_up_prompt = timing.random_tokens(model, 1, 64)
    timing.time_request(server, warm_up_prompt, 1)
    tiers = {"cold": request(2), "device": request(3), "host": request(4, from_host=True)}

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(trace, profiler_options=options):
        request(5, from_host=True)

    # The same prompt again, which decode now has in its own cache.
    wait_for_idle_prefill()
    sent_before = server.metric("kv_transfer_tokens_total", "decode")
    timing.time_request(server, make_prompt(5), 1)
    sent_tokens = int(server.metric("kv_transfer_tokens_total", "decode") - sent_before)

    cold_seconds = tiers["cold"]["first_token_seconds"]
    return {
        "tiers": tiers,
        "speedup": {
            "device": cold_seconds / tiers["device"]["first_token_seconds"],
            "host": cold_seconds / tiers["host"]["first_token_seconds"],
        },
        "pages_sent_for_a_repeat": float(
            ceil_div(sent_tokens, server.decode.scheduler.limits.page_size)
        ),
    }


def _trace_events(folder: Path) -> Iterator[jax.profiler.ProfileEvent]:
    trace_file = next(folder.rglob("*.xplane.pb"))
    profile = jax.profiler.ProfileData.from_file(str(trace_file))
    for plane in profile.planes:
        for line in plane.lines:
            yield from line.events


def read_trace(folder: Path, num_layers: int) -> tuple[list[LayerInterval], list[LayerInterval]]:
    """When each latent layer was loaded, and when the device ran each layer of the first step."""
    loads = []
    # One run of a layer's program has many events. This has all their start and end times.
    times_by_run: dict[object, list[float]] = defaultdict(list)
    # The profiler's own code raises these warnings.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        for event in _trace_events(folder):
            stats = dict(event.stats)
            start_ms = event.start_ns / 1e6
            end_ms = event.end_ns / 1e6
            if event.name == "load" and stats["part"] == "latent":
                loads.append(LayerInterval(int(stats["local_layer"]), start_ms, end_ms))
            elif "prefill_layer" in str(stats.get("hlo_module")):
                times_by_run[stats["run_id"]] += [start_ms, end_ms]
    runs = sorted((min(times), max(times)) for times in times_by_run.values())
    computes = [LayerInterval(layer, *times) for layer, times in enumerate(runs[:num_layers])]
    return loads, computes


def find_overlaps(
    loads: list[LayerInterval], computes: list[LayerInterval]
) -> list[dict[str, int]]:
    overlaps = []
    for load in loads:
        for compute in computes:
            if load.overlaps(compute):
                overlaps.append({"loading": load.layer, "computing": compute.layer})
    return overlaps


def run(output: Path, quick: bool) -> dict[str, Any]:
    length = 640 if quick else 8192
    with tempfile.TemporaryDirectory() as folder:
        model = timing.checkpoint(Path(folder, "model"), quick)
        trace = Path(folder, "trace")
        options = SizeOptions(max_total_tokens=2 * length, speculative_num_steps=0)
        with Deployment(*compile_runners(EngineConfig(model, options=options))) as server:
            measured = measure(server, model, length, trace)
        loads, computes = read_trace(trace, server.prefill_executor.programs.num_layers)
    results = {
        "machine": timing.machine(),
        "prompt_tokens": length,
        **measured,
        "overlaps": find_overlaps(loads, computes),
    }
    report.save(output, "prefix_cache", results, plot(length, measured["tiers"], loads, computes))
    return results


def plot(
    length: int,
    tiers: dict[str, dict[str, float]],
    loads: list[LayerInterval],
    computes: list[LayerInterval],
) -> "Figure":
    figure = report.figure(2)
    first_token, timeline = figure.axes
    bars = first_token.bar(list(tiers), [tier["first_token_seconds"] for tier in tiers.values()])
    first_token.bar_label(bars, fmt="%.2f")
    first_token.set(
        title=f"{length:,} tokens, {CACHED_SHARE:.0%} cached", ylabel="seconds to the first token"
    )

    origin_ms = min(loads).start_ms
    for label, color, intervals in (("compute", "C0", computes), ("load", "C1", loads)):
        layers = [interval.layer for interval in intervals]
        widths = [interval.end_ms - interval.start_ms for interval in intervals]
        starts = [interval.start_ms - origin_ms for interval in intervals]
        timeline.barh(layers, widths, left=starts, color=color, edgecolor=color, label=label)
    timeline.set(title="The first step of a hit on the host tier", xlabel="ms", ylabel="layer")
    timeline.legend()
    return figure


def main(output: Path) -> None:
    print(json.dumps(run(output, report.QUICK.value), indent=1))


if __name__ == "__main__":
    report.start(main)
