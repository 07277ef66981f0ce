"""Z.ai's ablation: one load with neither fix, with each, and with both. Each reply is compared with its clean one.

    python -m experiments.races

The load is look-ups on the bundled model, from more clients than decode has room for, on more documents than prefill's
pool holds. Copies between CPU devices are too quick to race, so two delays are injected, the same in every run.
"""

import contextlib
import functools
import itertools
import json
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from absl import flags

from experiments import report, timing
from experiments.client import concurrently, wait_until
from experiments.deployment import Deployment, compile_workers, few_programs
from experiments.tiny.exams import Exam, Exams
from experiments.unsafe import NoAnswerNoGeneration, NoIndexWait
from glm_jax.checkpoint.files import BUNDLED
from glm_jax.config import INDEX
from kvstore.host_pool import LayerwiseLoad
from kvstore.layout import Part
from serving.executor.sizing import SizeOptions
from serving.scheduler.commands import Command, Pull
from serving.scheduler.receiver import Receiver
from serving.worker.base import WorkerConfig
from serving.worker.decode import DecodeWorker
from serving.worker.prefill import PrefillWorker

FIXES = {
    "neither fix": (NoAnswerNoGeneration, NoIndexWait),
    "abort fix": (Receiver, NoIndexWait),
    "load fix": (NoAnswerNoGeneration, LayerwiseLoad),
    "both fixes": (Receiver, LayerwiseLoad),
}
DOCUMENTS = 24
DOCUMENT_TOKENS = 260
QUESTIONS = 4
CLIENTS = 20
OPTIONS = SizeOptions(
    max_total_tokens=4096, chunked_prefill_size=256, hicache_ratio=2.5, max_running_requests=CLIENTS
)
TIMEOUT = 2
MOST_TRIES = 20
DELAYS = {
    "pull": {"chance": 0.005, "seconds": TIMEOUT + 0.5},
    "index_keys_load": {"chance": 0.005, "seconds": 0.1},
}
type Delays = dict[str, dict[str, float]]


@contextlib.contextmanager
def slow_copies(prefill: PrefillWorker, decode: DecodeWorker, delays: Delays) -> Iterator[None]:
    draw = random.Random(0)
    run = decode.executor.run
    fetch = prefill.executor.host_pool.fetch

    def delay(name: str) -> float:
        return delays[name]["seconds"] * (draw.random() < delays[name]["chance"])

    def slow_run(command: Command) -> Any:
        result = run(command)
        late = Future[bool]()
        if not (isinstance(command, Pull) and (seconds := delay("pull"))):
            return result
        threading.Timer(seconds, lambda: late.set_result(result.result())).start()
        return late

    def slow_fetch(part: Part, *where: Any) -> Any:
        time.sleep(delay("index_keys_load") if part.name == INDEX else 0)
        return fetch(part, *where)

    with (
        mock.patch.object(decode.executor, "run", slow_run),
        mock.patch.object(prefill.executor.host_pool, "fetch", slow_fetch),
    ):
        yield


def answer(server: Deployment, exam: Exam) -> list[int] | None:
    reply = server.complete(exam.prompt, len(exam.reply), logprobs=None)
    return reply.json()["choices"][0]["token_ids"] if reply.is_success else None


def under_load(
    server: Deployment, exams: Sequence[Exam], clean: Sequence[Any], requests: int
) -> dict[str, Any]:
    memory: list[float] = []

    def one(number: int) -> list[str]:
        """A client tries again when it is refused."""
        if number % max(requests // 10, 1) == 0:
            memory.append(round(psutil.Process().memory_info().rss / 2**20))
        i = random.Random(number).randrange(len(exams))
        for refusals in range(MOST_TRIES):
            if (tokens := answer(server, exams[i])) is not None:
                return ["refused"] * refusals + ["right" if tokens == clean[i] else "wrong"]
            time.sleep(TIMEOUT / 4)
        return ["refused"] * MOST_TRIES

    def total(name: str, *roles: str) -> float:
        return sum(server.metric(name, role) for role in roles)

    counts = Counter(itertools.chain(*concurrently(one, range(requests), CLIENTS)))
    held = functools.partial(total, "kv_pages_in_use", "prefill", "decode")
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not held() and not server.decode.scheduler.receiver.staging.used)
    return {name: counts[name] for name in ("right", "wrong", "refused")} | {
        "anomalies_in_10000": 1e4 * counts["wrong"] / max(counts["wrong"] + counts["right"], 1),
        "leaked_pages": held() + total("kv_host_pages_in_use", "prefill"),
        "compilations_after_ready": total("compilations_after_ready_total", "decode"),
        "resident_megabytes": memory,
        "attempts_aborted": total("num_aborted_requests_total", "decode"),
        "preemptions": total("num_retracted_requests_total", "decode"),
        "tokens_loaded_from_the_host": total("load_back_tokens_total", "prefill"),
        "stale_writes_dropped": total("stale_writes_dropped_total", "decode"),
    }


def run(output: Path, requests: int, quick: bool = False) -> dict[str, Any]:
    maker = Exams()
    questions = 1 if quick else QUESTIONS
    exams = [
        exam
        for i in range(DOCUMENTS)
        for exam in maker.on_one_document(i, DOCUMENT_TOKENS, questions)
    ]
    prefill, decode = compile_workers(
        WorkerConfig(BUNDLED, "float32", few_programs(OPTIONS) if quick else OPTIONS)
    )
    with Deployment(prefill, decode) as server:
        began = time.perf_counter()
        clean = [answer(server, exam) for exam in exams]
        seconds_a_request = (time.perf_counter() - began) / len(exams)

    if quick:
        # Too few requests for aborts to race. Loads are late by half a request, so they race at any machine's speed.
        delays = {
            "pull": {"chance": 0.0, "seconds": 0.0},
            "index_keys_load": {"chance": 0.25, "seconds": seconds_a_request / 2},
        }
    else:
        delays = DELAYS
        decode.config = replace(decode.config, prefill_timeout=TIMEOUT)
    runs = {}
    for name, (receiver, load) in FIXES.items():
        with (
            mock.patch.object(decode, "receiver_type", receiver),
            mock.patch.object(prefill.executor, "load_type", load),
            slow_copies(prefill, decode, delays),
            Deployment(prefill, decode) as server,
        ):
            runs[name] = under_load(server, exams, clean, requests)
    results = {
        "machine": timing.machine(),
        "prefill_timeout": decode.config.prefill_timeout,
        "injected_delays": delays,
        "runs": runs,
    }

    figure = report.figure(1)
    (axes,) = figure.axes
    names = [
        f"{name}\n{run['wrong']} of {run['wrong'] + run['right']:,}" for name, run in runs.items()
    ]
    axes.bar_label(
        axes.bar(names, [run["anomalies_in_10000"] for run in runs.values()]), fmt="%.0f"
    )
    axes.set(title="Under load, with slow copies injected", ylabel="wrong replies in 10,000")
    report.save(output, "races", results, figure)
    return results


def main(output: Path) -> None:
    results = (
        run(output, 60, quick=True) if report.QUICK.value else run(output, flags.FLAGS.requests)
    )
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    flags.DEFINE_integer(
        "requests",
        10_000,
        "In each run. A thousand have too few aborts to be sure to show race 1.",
        1,
    )
    report.start(main)
