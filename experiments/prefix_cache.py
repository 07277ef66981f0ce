"""First-token time with nothing cached, and with 90% of the prompt in the device tier or in the host tier.

    python -m experiments.prefix_cache

It also traces one hit on the host tier, to show which layers' loads ran beside which layers' compute.
"""

import json
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax

from experiments import report, timing
from experiments.client import wait_until
from experiments.deployment import Deployment, compile_workers
from serving.executor.sizing import SizeOptions
from serving.worker.base import WorkerConfig

CACHED_SHARE = 0.9


class Span(NamedTuple):
    layer: int
    start: float  # Milliseconds.
    end: float


def measure(server: Deployment, model: str, length: int, trace: Path) -> dict[str, Any]:
    """Decode's cache is emptied before each request, so every page is sent each time."""
    prefix = timing.random_tokens(model, 0, int(CACHED_SHARE * length))

    def request(seed: int, from_host: bool = False) -> dict[str, float]:
        wait_until(lambda: not server.metric("kv_pages_in_use", "prefill"))
        server.on_loop(server.decode.scheduler.flush)
        if from_host:
            server.on_loop(server.prefill.scheduler.tree.flush)
        loaded = server.metric("load_back_tokens_total", "prefill")
        times = timing.time_request(
            server, prefix + timing.random_tokens(model, seed, length - len(prefix)), 1
        )
        loaded = server.metric("load_back_tokens_total", "prefill") - loaded
        return {
            "first_token_seconds": times.first_token,
            "cached_tokens": times.cached_tokens,
            "loaded_tokens": loaded,
        }

    timing.time_request(server, timing.random_tokens(model, 1, 64), 1)
    tiers = {"cold": request(2), "device": request(3), "host": request(4, from_host=True)}
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(trace, profiler_options=options):
        request(5, from_host=True)
    wait_until(lambda: not server.metric("kv_pages_in_use", "prefill"))
    sent = server.metric("kv_transfer_tokens_total", "decode")
    timing.time_request(server, prefix + timing.random_tokens(model, 5, length - len(prefix)), 1)
    sent = server.metric("kv_transfer_tokens_total", "decode") - sent
    cold = tiers["cold"]["first_token_seconds"]
    speedups = {tier: cold / tiers[tier]["first_token_seconds"] for tier in ("device", "host")}
    return {
        "tiers": tiers,
        "speedup": speedups,
        "pages_sent_for_a_repeat": -(-sent // server.decode.limits.page_size),
    }


def read_trace(folder: Path, layers: int) -> tuple[list[Span], list[Span]]:
    """The loads of latent layers, and the first step's layer programs as the device ran them."""
    loads = []
    runs = dict[Any, list[float]]()
    profile = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    with warnings.catch_warnings(
        action="ignore", category=DeprecationWarning
    ):  # From inside the profiler.
        for event in (
            event for plane in profile.planes for line in plane.lines for event in line.events
        ):
            stats = dict(event.stats)
            times = (event.start_ns / 1e6, event.end_ns / 1e6)
            if event.name == "load" and stats["part"] == "latent":
                loads.append(Span(int(stats["local_layer"]), *times))
            elif "prefill_layer" in str(stats.get("hlo_module")):
                runs.setdefault(stats["run_id"], []).extend(times)
    ordered = sorted((min(times), max(times)) for times in runs.values())[:layers]
    return loads, [Span(layer, *times) for layer, times in enumerate(ordered)]


def run(output: Path, quick: bool) -> dict[str, Any]:
    length = 640 if quick else 8192
    with tempfile.TemporaryDirectory() as folder:
        model = timing.checkpoint(Path(folder, "model"), quick)
        trace = Path(folder, "trace")
        options = SizeOptions(max_total_tokens=2 * length, speculative_num_steps=0)
        with Deployment(*compile_workers(WorkerConfig(model, options=options))) as server:
            results: dict[str, Any] = {
                "machine": timing.machine(),
                "prompt_tokens": length,
            } | measure(server, model, length, trace)
        loads, computes = read_trace(trace, server.prefill.model.config.num_hidden_layers)
    results["overlaps"] = [
        {"loading": load.layer, "computing": compute.layer}
        for load in loads
        for compute in computes
        if load.start < compute.end and compute.start < load.end
    ]

    figure = report.figure(2)
    (invalidations, timeline) = figure.axes
    tiers = results["tiers"]
    zero = min(loads).start
    invalidations.bar_label(
        invalidations.bar(list(tiers), [tier["first_token_seconds"] for tier in tiers.values()]),
        fmt="%.2f",
    )
    invalidations.set(
        title=f"{length:,} tokens, {CACHED_SHARE:.0%} cached", ylabel="seconds to the first token"
    )
    for label, color, spans in (("compute", "C0", computes), ("load", "C1", loads)):
        rows, widths, starts = zip(
            *((s.layer, s.end - s.start, s.start - zero) for s in spans), strict=True
        )
        timeline.barh(rows, widths, left=starts, color=color, edgecolor=color, label=label)
    timeline.set(title="The first step of a hit on the host tier", xlabel="ms", ylabel="layer")
    timeline.legend()
    report.save(output, "prefix_cache", results, figure)
    return results


if __name__ == "__main__":
    report.start(lambda output: print(json.dumps(run(output, report.QUICK.value), indent=1)))
