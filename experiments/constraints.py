"""What constraints and penalties cost in decode's speed, on the benchmark checkpoint.

    python -m experiments.constraints [--baseline_dir ANOTHER_CHECKOUT]

Each kind of batch has a server of its own, whose streams run throughout. All servers but one are
stopped, and they take turns every half second. So a drift in the machine's speed, which is larger
than the differences, affects all alike.
"""

import contextlib
import json
import math
import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from experiments import report, timing
from experiments.client import Client, wait_until
from experiments.processes import Process

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINE_DIR = flags.DEFINE_string(
    "baseline_dir", None, "Another checkout, whose speed with no constraint is the baseline."
)

TURNS = 60
TURN_SECONDS = 0.5
SETTLE_SECONDS = 0.02  # For the tokens that a server sent just before it was stopped.
STREAMS = 16
PROMPT_TOKENS = 256
MAX_TOKENS = 1700  # The streams fit in a CPU's default pool.
# Random weights accept few drafts, and audits would pause the streams.
NO_MONITOR = {"monitor_min_accept_length": 1, "monitor_max_accept_rate": 1}

# It never ends, and has every kind of value, so that masks of all kinds are timed.
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "kind": {"enum": ["file", "folder", "link"]},
        "size": {"type": "integer", "minimum": 0, "maximum": 99999},
        "is_open": {"type": "boolean"},
    },
    "required": ["name", "kind", "size", "is_open"],
    "additionalProperties": False,
}
SCHEMA = {"json_schema": {"type": "array", "items": RECORD, "minItems": 100}}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}

type Options = dict[str, Any]


def kinds(streams: int) -> dict[str, list[Options]]:
    """Each stream's options, for each kind of batch."""
    return {
        "no constraint": [{}] * streams,
        "one has a schema": [SCHEMA] + [{}] * (streams - 1),
        "all have a schema": [SCHEMA] * streams,
        "all have penalties": [PENALTIES] * streams,
    }


class Load:
    """Streams on one server. It counts their tokens, and lets the server run only in its turn."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self.client = Client(process.ready())
        self._counts: dict[int, int] = {}  # By stream.
        self._is_done = threading.Event()

    @contextlib.contextmanager
    def streaming(self, prompts: list[list[int]], options: list[Options]) -> Iterator[None]:
        with ThreadPoolExecutor(len(prompts)) as threads:
            streams = [
                threads.submit(self._follow, index, prompt, options[index])
                for index, prompt in enumerate(prompts)
            ]
            try:
                wait_until(lambda: len(self._counts) == len(prompts), seconds=600)
                self._process.signal(signal.SIGSTOP)
                yield
            finally:
                self._is_done.set()
                self._process.signal(signal.SIGCONT)
        for stream in streams:
            stream.result()

    def take_turn(self, seconds: float) -> float:
        """Gives the tokens a second."""
        tokens_before = sum(self._counts.values())
        began = time.perf_counter()
        self._process.signal(signal.SIGCONT)
        time.sleep(seconds)
        self._process.signal(signal.SIGSTOP)
        elapsed = time.perf_counter() - began
        time.sleep(SETTLE_SECONDS)
        return (sum(self._counts.values()) - tokens_before) / elapsed

    def _follow(self, index: int, prompt: list[int], options: Options) -> None:
        event = None
        for event in self.client.stream(prompt, MAX_TOKENS, logprobs=None, **options):
            num_tokens = sum(len(choice["token_ids"]) for choice in event.get("choices", []))
            self._counts[index] = self._counts.get(index, 0) + num_tokens
            if self._is_done.is_set():
                return
        raise RuntimeError(f"a stream ended before the last turn: {event}")


def measure(model: str, drafts: int, logs: Path, quick: bool) -> dict[str, Any]:
    streams = 2 if quick else STREAMS
    prompts = [timing.random_tokens(model, seed, PROMPT_TOKENS) for seed in range(streams)]
    batches = kinds(streams)
    checkouts: dict[str, Path] = {}
    if BASELINE_DIR.value:
        batches = {"baseline": batches["no constraint"]} | batches
        checkouts["baseline"] = Path(BASELINE_DIR.value).expanduser()
    server_flags: Options = {"model_path": model, "port": 0, "speculative_num_steps": drafts}

    loads: dict[str, Load] = {}
    speeds: dict[str, list[float]] = {name: [] for name in batches}
    with contextlib.ExitStack() as servers:
        with contextlib.ExitStack() as running:
            for name, options in batches.items():
                log = logs / f"constraints-{drafts}-{len(loads)}.log"
                process = Process(
                    "serving", log, cwd=checkouts.get(name), **server_flags | NO_MONITOR
                )
                loads[name] = Load(servers.enter_context(process))
                running.enter_context(loads[name].streaming(prompts, options))
            for turn in range(4 if quick else TURNS):
                for name in reversed(loads) if turn % 2 else loads:
                    speeds[name].append(loads[name].take_turn(0.1 if quick else TURN_SECONDS))
        baseline = next(iter(speeds.values()))
        return {name: summarize(loads[name].client, speeds[name], baseline) for name in loads}


def summarize(client: Client, speeds: list[float], baseline: list[float]) -> dict[str, float]:
    differences = [speed - other for speed, other in zip(speeds, baseline, strict=True)]
    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    return {
        "tokens_per_second": statistics.mean(speeds),
        "over_baseline": sum(speeds) / sum(baseline),
        "standard_error": standard_error / statistics.mean(baseline),
        "accept_length": client.metric("spec_accept_length", "decode"),
        "compilations_after_ready": client.metric("compilations_after_ready_total", "decode"),
    }


def run(output: Path, quick: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        model = timing.checkpoint(Path(folder), quick)
        counts = (0,) if quick else (0, 3)
        by_drafts = {drafts: measure(model, drafts, output, quick) for drafts in counts}
    results = {"machine": timing.machine(), "by_drafts": by_drafts}
    report.save(output, "constraints", results, plot(by_drafts))
    return results


def plot(by_drafts: dict[int, dict[str, Any]]) -> "Figure":
    figure = report.figure(len(by_drafts))
    for axes, (drafts, summary) in zip(figure.axes, by_drafts.items(), strict=True):
        axes.barh(list(summary), [kind["tokens_per_second"] for kind in summary.values()])
        axes.set(xlabel="tokens a second", title=f"{drafts} drafts")
    return figure


def main(output: Path) -> None:
    print(json.dumps(run(output, report.QUICK.value), indent=1))


if __name__ == "__main__":
    report.start(main)
