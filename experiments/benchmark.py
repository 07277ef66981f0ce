"""This server, through its API, beside transformers and llama.cpp on the same checkpoint and machine.

python -m experiments.benchmark --peer_python ENV/bin/python --llama_batched_bench BUILD/bin/llama-batched-bench
"""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from absl import flags

from experiments import report, timing
from experiments.client import Client, concurrently
from experiments.processes import Process
from glm_jax.errors import SetupError

STEPS = 32
PEERS = Path(__file__).parent / "peers"
OURS = "glm-jax"
type Speeds = dict[str, float]  # Tokens a second, of "prefill" and of "decode".


class Shape(NamedTuple):
    streams: int
    length: int

    def __str__(self) -> str:
        return f"{self.streams} x {self.length:,}"


SHAPES = (Shape(1, 2048), Shape(1, 8192), Shape(16, 1024))
QUICK_SHAPES = (Shape(1, 640), Shape(2, 128))


@contextlib.contextmanager
def serve(model: str, logs: Path) -> Iterator[Client]:
    """Three processes. On a CPU prefill gets a rank for each core, since XLA spreads one rank's small tiles poorly."""
    worker_flags: Any = {"model_path": model, "port": 0, "speculative_num_steps": 0}
    cp_size = min(1 << (os.cpu_count() or 1).bit_length() - 1, 8)
    with (
        Process(
            "serving.prefill", logs / "prefill.log", cp_size=cp_size, **worker_flags
        ) as prefill,
        Process("serving.decode", logs / "decode.log", **worker_flags) as decode,
    ):
        urls: dict[str, Any] = {"prefill": prefill.ready(), "decode": decode.ready()}
        with Process(
            "serving.gateway", logs / "gateway.log", model_path=model, port=0, **urls
        ) as gateway:
            yield Client(gateway.ready())


def time_ours(client: Client, model: str, shape: Shape) -> Speeds:
    """As the peers do, it prefills every stream before it decodes any. So the prompts are sent twice."""
    prompts = [
        timing.random_tokens(model, shape.length + i, shape.length) for i in range(shape.streams)
    ]
    client.http.post("/flush_cache").raise_for_status()
    began = time.perf_counter()
    concurrently(lambda prompt: timing.time_request(client, prompt, 1), prompts, shape.streams)
    prefill = shape.streams * shape.length / (time.perf_counter() - began)
    return {"prefill": prefill, "decode": timing.decode_speed(client, prompts, 32 * STEPS, STEPS)}


def time_transformers(python: str, model: str, shapes: tuple[Shape, ...]) -> dict[Shape, Speeds]:
    """The better of float32 and bfloat16. One that loses both halves of a short trial is not run further."""

    def timed(dtype: str, shape: Shape, steps: int) -> Speeds:
        return _run(
            python, PEERS / "time_transformers.py", model, dtype, shape.length, shape.streams, steps
        )[-1]

    trials = {dtype: timed(dtype, Shape(1, 512), 4) for dtype in ("float32", "bfloat16")}
    dtypes = {max(trials, key=lambda dtype: trials[dtype][work]) for work in ("prefill", "decode")}
    runs = {shape: [timed(dtype, shape, STEPS) for dtype in dtypes] for shape in shapes}
    return {
        shape: {work: max(run[work] for run in each) for work in each[0]}
        for shape, each in runs.items()
    }


def time_llama_cpp(
    python: str, program: str, model: str, gguf: Path, shapes: tuple[Shape, ...]
) -> dict[Shape, Speeds]:
    def timed(shape: Shape) -> Speeds:
        sizes = (
            "-c",
            shape.streams * (shape.length + 256),
            "-npp",
            shape.length,
            "-ntg",
            STEPS,
            "-npl",
            shape.streams,
        )
        (row,) = _run(
            program,
            "-m",
            gguf,
            "-t",
            os.cpu_count(),
            "-fa",
            "on",
            *sizes,
            "--output-format",
            "jsonl",
        )
        return {"prefill": row["speed_pp"], "decode": row["speed_tg"]}

    _run(python, PEERS / "to_gguf.py", model, gguf)
    return {shape: timed(shape) for shape in shapes}


def _run(*command: Any) -> list[Any]:
    """The JSON lines that a peer prints."""
    try:
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise SetupError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        raise SetupError(f"{command[0]} failed: {done.stderr[-500:]}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def machine_limits() -> dict[str, float]:
    def fastest(function: Callable[..., jax.Array], *arrays: jax.Array) -> float:
        def once() -> float:
            began = time.perf_counter()
            jax.jit(function)(*arrays).block_until_ready()
            return time.perf_counter() - began

        return min(once() for _ in range(5))

    squares = (jnp.ones((2048, 2048), dtype) for dtype in ("float32", "bfloat16"))
    large = jnp.ones((16384, 8192))
    limits = {
        f"matmul_{a.dtype}_gflops": 2 * len(a) ** 3 / fastest(jnp.matmul, a, a) / 1e9
        for a in squares
    }
    return limits | {"memory_gb_per_second": large.nbytes / fastest(jnp.sum, large) / 1e9}


def run(output: Path, quick: bool, python: str | None, llama: str | None) -> dict[str, Any]:
    shapes = QUICK_SHAPES if quick else SHAPES
    speeds = {}
    skipped = []
    with tempfile.TemporaryDirectory() as folder:
        model = timing.checkpoint(Path(folder, "model"), quick)
        with serve(model, Path(folder)) as client:
            timing.time_request(client, timing.random_tokens(model, 0, 64), 2)
            speeds[OURS] = {shape: time_ours(client, model, shape) for shape in shapes}
        # The closer peer goes first, while the machine is most as it was.
        if python and llama and not quick:
            speeds["llama.cpp"] = time_llama_cpp(
                python, llama, model, Path(folder, "model.gguf"), shapes
            )
        else:
            skipped.append(
                "llama.cpp: it needs --peer_python and --llama_batched_bench, and has no quick run"
            )
        if python:
            speeds["transformers"] = time_transformers(python, model, shapes)
        else:
            skipped.append("transformers: it needs --peer_python")
    table = {
        f"{work} {shape}": {name: own[shape][work] for name, own in speeds.items()}
        for work in ("prefill", "decode")
        for shape in shapes
    }
    ratios = {
        row: {name: each[OURS] / each[name] for name in each if name != OURS}
        for row, each in table.items()
    }
    results = {
        "machine": timing.machine() | machine_limits(),
        "tokens_per_second": table,
        "ours_over": ratios,
    }
    report.save(
        output, "benchmark", results := results | {"skipped": skipped}, plot(speeds, shapes)
    )
    return results


def plot(speeds: dict[str, dict[Shape, Speeds]], shapes: tuple[Shape, ...]) -> Any:
    figure = report.figure(2)
    for axes, work in zip(figure.axes, ("prefill", "decode"), strict=True):
        for i, (name, own) in enumerate(speeds.items()):
            places = [j + (i - (len(speeds) - 1) / 2) / 4 for j in range(len(shapes))]
            axes.bar_label(
                axes.bar(places, [own[shape][work] for shape in shapes], 1 / 4, label=name),
                fmt="%.0f",
            )
        axes.set_xticks(range(len(shapes)), map(str, shapes))
        axes.set(title=work, xlabel="streams x prompt tokens", ylabel="tokens/s")
    figure.axes[1].legend()
    return figure


if __name__ == "__main__":
    PYTHON = flags.DEFINE_string(
        "peer_python", None, "An interpreter that has torch, transformers and gguf."
    )
    LLAMA = flags.DEFINE_string(
        "llama_batched_bench", None, "That program, from a native build of llama.cpp."
    )
    report.start(
        lambda output: print(
            json.dumps(run(output, report.QUICK.value, PYTHON.value, LLAMA.value), indent=1)
        )
    )
