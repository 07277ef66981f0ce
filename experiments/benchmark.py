"""This server's speed through its API, and that of transformers and llama.cpp.

    python -m experiments.benchmark --peer_python ENV/bin/python \\
        --llama_batched_bench BUILD/bin/llama-batched-bench

All three run the same checkpoint on the same machine.
"""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from absl import flags

from experiments import report, timing
from experiments.client import Client, concurrently
from experiments.processes import Process
from glm_jax.errors import SetupError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STEPS = 32
PEERS = Path(__file__).parent / "peers"
OURS = "glm-jax"
PHASES = ("prefill", "decode")
type Speeds = dict[str, float]  # Tokens a second, by phase.


class Shape(NamedTuple):
    streams: int
    length: int

    def __str__(self) -> str:
        return f"{self.streams} x {self.length:,}"


SHAPES = (Shape(1, 2048), Shape(1, 8192), Shape(16, 1024))
QUICK_SHAPES = (Shape(1, 640), Shape(2, 128))


def prefill_ranks() -> int:
    """A rank for each core, because XLA spreads one rank's small tiles poorly over several."""
    cores = os.cpu_count() or 1
    return max(ranks for ranks in (1, 2, 4, 8) if ranks <= cores)


@contextlib.contextmanager
def serve(model: str, logs: Path) -> Iterator[Client]:
    """Runs prefill, decode and the gateway as three processes."""
    gateway_flags: dict[str, Any] = {"model_path": model, "port": 0}
    decode_flags: dict[str, Any] = gateway_flags | {"speculative_num_steps": 0}
    prefill_flags: dict[str, Any] = decode_flags | {"cp_size": prefill_ranks()}
    with (
        Process("serving.prefill", logs / "prefill.log", **prefill_flags) as prefill,
        Process("serving.decode", logs / "decode.log", **decode_flags) as decode,
    ):
        gateway_flags |= {"prefill": prefill.ready(), "decode": decode.ready()}
        with Process("serving.gateway", logs / "gateway.log", **gateway_flags) as gateway:
            yield Client(gateway.ready())


def time_ours(client: Client, model: str, shape: Shape) -> Speeds:
    """The peers prefill every stream before they decode any.

    To match that, the prompts are sent twice: once to time prefill, and again, now cached, to time
    decode.
    """
    seeds = range(shape.length, shape.length + shape.streams)
    prompts = [timing.random_tokens(model, seed, shape.length) for seed in seeds]
    client.http.post("/flush_cache").raise_for_status()
    began = time.perf_counter()
    concurrently(lambda prompt: timing.time_request(client, prompt, 1), prompts, shape.streams)
    prefill_seconds = time.perf_counter() - began
    return {
        "prefill": shape.streams * shape.length / prefill_seconds,
        "decode": timing.decode_speed(client, prompts, 32 * STEPS, STEPS),
    }


def time_transformers(python: str, model: str, shapes: tuple[Shape, ...]) -> dict[Shape, Speeds]:
    """The better of float32 and bfloat16, in each phase.

    A dtype that loses both phases of a short trial is not run further.
    """
    script = PEERS / "time_transformers.py"

    def time_dtype(dtype: str, shape: Shape, steps: int) -> Speeds:
        lines = _run_peer(python, script, model, dtype, shape.length, shape.streams, steps)
        return lines[-1]

    trials = {dtype: time_dtype(dtype, Shape(1, 512), 4) for dtype in ("float32", "bfloat16")}
    dtypes = {max(trials, key=lambda dtype: trials[dtype][phase]) for phase in PHASES}

    def best_speeds(shape: Shape) -> Speeds:
        runs = [time_dtype(dtype, shape, STEPS) for dtype in dtypes]
        best = {}
        for phase in PHASES:
            best[phase] = max(speeds[phase] for speeds in runs)
        return best

    return {shape: best_speeds(shape) for shape in shapes}


def time_llama_cpp(
    python: str, program: str, model: str, gguf: Path, shapes: tuple[Shape, ...]
) -> dict[Shape, Speeds]:
    def time_shape(shape: Shape) -> Speeds:
        options = {
            "-m": gguf,
            "-t": os.cpu_count(),
            "-fa": "on",
            "-c": shape.streams * (shape.length + 256),
            "-npp": shape.length,
            "-ntg": STEPS,
            "-npl": shape.streams,
            "--output-format": "jsonl",
        }
        arguments: list[object] = []
        for name, value in options.items():
            arguments += [name, value]
        (row,) = _run_peer(program, *arguments)
        return {"prefill": row["speed_pp"], "decode": row["speed_tg"]}

    _run_peer(python, PEERS / "to_gguf.py", model, gguf)
    return {shape: time_shape(shape) for shape in shapes}


def _run_peer(program: str, *arguments: object) -> list[dict[str, Any]]:
    """Runs a command, and returns the JSON lines that it prints."""
    command = [program, *map(str, arguments)]
    try:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise SetupError(f"cannot run {program}: {error.strerror}") from error
    if process.returncode != 0:
        raise SetupError(f"{program} failed: {process.stderr[-500:]}")
    return [json.loads(line) for line in process.stdout.splitlines() if line.startswith("{")]


def _best_seconds(function: Callable[..., jax.Array], *arrays: jax.Array) -> float:
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        jax.jit(function)(*arrays).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def machine_limits() -> dict[str, float]:
    """The arithmetic speed and the memory bandwidth that XLA reaches here."""
    limits = {}
    width = 2048
    flops = 2 * width**3
    for dtype in ("float32", "bfloat16"):
        matrix = jnp.ones((width, width), dtype)
        limits[f"matmul_{dtype}_gflops"] = flops / _best_seconds(jnp.matmul, matrix, matrix) / 1e9
    large = jnp.ones((16384, 8192))
    limits["memory_gb_per_second"] = large.nbytes / _best_seconds(jnp.sum, large) / 1e9
    return limits


def tabulate(
    speeds: dict[str, dict[Shape, Speeds]], shapes: tuple[Shape, ...]
) -> dict[str, dict[str, float]]:
    """A row for each phase and shape, with a column for each system."""
    table = {}
    for phase in PHASES:
        for shape in shapes:
            table[f"{phase} {shape}"] = {system: speeds[system][shape][phase] for system in speeds}
    return table


def ours_over_peers(row: dict[str, float]) -> dict[str, float]:
    return {system: row[OURS] / speed for system, speed in row.items() if system != OURS}


def run(output: Path, quick: bool, python: str | None, llama: str | None) -> dict[str, Any]:
    shapes = QUICK_SHAPES if quick else SHAPES
    speeds = {}
    skipped = []
    with tempfile.TemporaryDirectory() as folder:
        model = timing.checkpoint(Path(folder, "model"), quick)
        with serve(model, Path(folder)) as client:
            warm_up_prompt = timing.random_tokens(model, 0, 64)
            timing.time_request(client, warm_up_prompt, 2)
            speeds[OURS] = {shape: time_ours(client, model, shape) for shape in shapes}
        # llama.cpp's speed is the closer to ours, so it runs next, before the machine's can drift.
        if python and llama and not quick:
            gguf = Path(folder, "model.gguf")
            speeds["llama.cpp"] = time_llama_cpp(python, llama, model, gguf, shapes)
        else:
            skipped.append(
                "llama.cpp: it needs --peer_python and --llama_batched_bench, and has no quick run"
            )
        if python:
            speeds["transformers"] = time_transformers(python, model, shapes)
        else:
            skipped.append("transformers: it needs --peer_python")
    table = tabulate(speeds, shapes)
    results = {
        "machine": timing.machine() | machine_limits(),
        "tokens_per_second": table,
        "ours_over": {name: ours_over_peers(row) for name, row in table.items()},
        "skipped": skipped,
    }
    report.save(output, "benchmark", results, plot(speeds, shapes))
    return results


def plot(speeds: dict[str, dict[Shape, Speeds]], shapes: tuple[Shape, ...]) -> "Figure":
    figure = report.figure(2)
    ticks = range(len(shapes))
    width = 1 / 4
    middle = (len(speeds) - 1) / 2
    for axes, phase in zip(figure.axes, PHASES, strict=True):
        for index, (system, by_shape) in enumerate(speeds.items()):
            offset = (index - middle) * width
            heights = [by_shape[shape][phase] for shape in shapes]
            bars = axes.bar([tick + offset for tick in ticks], heights, width, label=system)
            axes.bar_label(bars, fmt="%.0f")
        axes.set_xticks(ticks, map(str, shapes))
        axes.set(title=phase, xlabel="streams x prompt tokens", ylabel="tokens/s")
    figure.axes[1].legend()
    return figure


def main(output: Path) -> None:
    python = flags.FLAGS.peer_python
    llama = flags.FLAGS.llama_batched_bench
    print(json.dumps(run(output, report.QUICK.value, python, llama), indent=1))


if __name__ == "__main__":
    flags.DEFINE_string(
        "peer_python", None, "An interpreter that has torch, transformers and gguf."
    )
    flags.DEFINE_string(
        "llama_batched_bench", None, "That program, from a native build of llama.cpp."
    )
    report.start(main)
