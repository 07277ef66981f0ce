"""What checksums cost in throughput, on the benchmark checkpoint.

    python -m experiments.checksum_cost

Two servers run in this process, one of them with all work on checksums taken out. They take turns
at the same requests, so that a drift in the machine's speed affects both alike. That still leaves
much noise, so the programs that make and check checksums are also timed by themselves.
"""

import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest import mock

import jax

from experiments import report, timing
from experiments.client import concurrently
from experiments.deployment import Deployment, compile_runners, few_programs
from experiments.unsafe import without_checksums
from kvstore.pool_checks import Findings, PoolChecks
from serving.engine.config import EngineConfig
from serving.executor.sizing import SizeOptions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ROUNDS = 15


class Workload(NamedTuple):
    """The numbers of tokens are each stream's. The streams share their cached prefix."""

    streams: int
    cached: int
    new: int
    output: int

    def __str__(self) -> str:
        return f"{self.streams} x ({self.cached:,} cached, {self.new:,} new, {self.output} out)"


WORKLOADS = (
    Workload(streams=1, cached=0, new=4096, output=32),
    Workload(streams=16, cached=0, new=128, output=64),
    Workload(streams=1, cached=8192, new=128, output=128),
    Workload(streams=4, cached=8192, new=128, output=64),
)
QUICK_WORKLOADS = (Workload(streams=2, cached=128, new=16, output=8),)


class Server(NamedTuple):
    deployment: Deployment
    has_checksums: bool

    def seconds(self, prompts: list[list[int]], max_tokens: int) -> float:
        """From the first request to the end of the last reply."""

        def ask(prompt: list[int]) -> None:
            timing.time_request(self.deployment, prompt, max_tokens)

        with contextlib.nullcontext() if self.has_checksums else without_checksums():
            began = time.perf_counter()
            concurrently(ask, prompts, len(prompts))
            return time.perf_counter() - began


def make_prompts(model: str, workload: Workload, number: int) -> list[list[int]]:
    """Round `number` has new tokens of its own."""
    prefix = timing.random_tokens(model, 0, workload.cached)
    first_seed = hash((*workload, number)) % 2**31
    seeds = range(first_seed, first_seed + workload.streams)
    return [prefix + timing.random_tokens(model, seed, workload.new) for seed in seeds]


@contextlib.contextmanager
def timing_checksum_programs() -> Iterator[list[float]]:
    """Gives the seconds of each call. A call first waits for its pool, to be timed alone."""
    seconds: list[float] = []

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(checks: PoolChecks, *arguments: object) -> None:
            jax.block_until_ready(checks._pool.arrays)
            began = time.perf_counter()
            method(checks, *arguments)
            jax.block_until_ready(checks._pool.arrays)
            if isinstance(arguments[-1], Findings):
                arguments[-1].by_rank()
            seconds.append(time.perf_counter() - began)

        return call

    methods = {name: timed(getattr(PoolChecks, name)) for name in ("add", "check", "check_layer")}
    with mock.patch.multiple(PoolChecks, **methods):  # type: ignore[call-overload]
        yield seconds


def share_of_programs(server: Server, model: str, workload: Workload) -> float:
    """It leaves out the rows that decode's step adds, which are part of that step's program."""
    server.seconds(make_prompts(model, workload, ROUNDS)[:1], max_tokens=2)
    with timing_checksum_programs() as seconds:
        rounds = (make_prompts(model, workload, number) for number in (ROUNDS + 1, ROUNDS + 2))
        total = sum(server.seconds(prompts, workload.output) for prompts in rounds)
    return sum(seconds) / total


def time_ratios(servers: list[Server], model: str, workload: Workload, rounds: int) -> list[float]:
    """For each round, the time with checksums over the time without."""
    prefix = timing.random_tokens(model, 0, workload.cached)
    for server in servers:
        server.seconds([[*prefix, 0]], max_tokens=2)

    ratios = []
    for number in range(rounds):
        prompts = make_prompts(model, workload, number)
        seconds = {}
        for server in reversed(servers) if number % 2 else servers:
            seconds[server.has_checksums] = server.seconds(prompts, workload.output)
        ratios.append(seconds[True] / seconds[False])
    return ratios


def run(output: Path, quick: bool) -> dict[str, Any]:
    options = SizeOptions(speculative_num_steps=0)
    workloads = QUICK_WORKLOADS if quick else WORKLOADS
    rounds = 2 if quick else ROUNDS
    with tempfile.TemporaryDirectory() as folder:
        model = timing.checkpoint(Path(folder), quick)
        config = EngineConfig(model, options=few_programs(options) if quick else options)
        runners = compile_runners(config)
        with without_checksums():
            unsafe_runners = compile_runners(config)
        with Deployment(*runners) as safe, Deployment(*unsafe_runners) as unsafe:
            servers = [Server(safe, has_checksums=True), Server(unsafe, has_checksums=False)]
            ratios = {str(load): time_ratios(servers, model, load, rounds) for load in workloads}
            shares = {str(load): share_of_programs(servers[0], model, load) for load in workloads}

    results: dict[str, Any] = {
        "machine": timing.machine(),
        "share_of_time_in_their_programs": shares,
        "time_with_over_without": {},
    }
    for name, by_round in ratios.items():
        quartiles = statistics.quantiles(by_round)
        results["time_with_over_without"][name] = {"quartiles": quartiles, "rounds": by_round}
    report.save(output, "checksum_cost", results, plot(ratios))
    return results


def plot(ratios: dict[str, list[float]]) -> "Figure":
    figure = report.figure(1)
    (axes,) = figure.axes
    axes.boxplot(list(ratios.values()), tick_labels=list(ratios), orientation="horizontal")
    axes.axvline(1, color="gray")
    axes.set(xlabel="time with checksums / time without")
    return figure


def main(output: Path) -> None:
    print(json.dumps(run(output, report.QUICK.value), indent=1))


if __name__ == "__main__":
    report.start(main)
