"""Z.ai's ablation: the same load with no guard, with each race fixed, and with every guard.

    python -m experiments.races

One more run has checksums alone.

Every reply is compared with the reply to the same prompt from an idle server. The load is look-ups
on the bundled model, from more clients than decode has space for, on more documents than prefill's
pool holds. Copies between CPU devices are too quick to race, so two delays are injected, the same
in every run.
"""

import contextlib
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
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest import mock

import psutil
from absl import flags

from experiments import report, timing
from experiments.client import concurrently, wait_until
from experiments.deployment import Deployment, compile_runners, few_programs
from experiments.tiny.exams import Exam, Exams
from experiments.unsafe import NoAnswerNoGeneration, NoIndexWait, without_checksums
from glm_jax.checkpoint.files import BUNDLED
from glm_jax.config import INDEX
from kvstore.host_pool import LayerwiseLoad
from kvstore.layout import Part
from serving.engine.config import EngineConfig
from serving.engine.runner import ModelRunner
from serving.executor.sizing import SizeOptions
from serving.scheduler.commands import AnyCommand, Pull
from serving.scheduler.receiver import Receiver

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Delays = dict[str, dict[str, float]]  # For each kind of copy, a "chance" and its "seconds".


class Guards(NamedTuple):
    receiver_type: type[Receiver]
    load_type: type[LayerwiseLoad]
    has_checksums: bool


ARMS = {
    "none": Guards(NoAnswerNoGeneration, NoIndexWait, has_checksums=False),
    "abort fix": Guards(Receiver, NoIndexWait, has_checksums=False),
    "load fix": Guards(NoAnswerNoGeneration, LayerwiseLoad, has_checksums=False),
    "checksums": Guards(NoAnswerNoGeneration, NoIndexWait, has_checksums=True),
    "all": Guards(Receiver, LayerwiseLoad, has_checksums=True),
}
DOCUMENTS = 24
DOCUMENT_TOKENS = 260
QUESTIONS = 4
CLIENTS = 20
OPTIONS = SizeOptions(
    max_total_tokens=4096, chunked_prefill_size=256, hicache_ratio=2.5, max_running_requests=CLIENTS
)
PREFILL_TIMEOUT = 2
MAX_TRIES = 20
DELAYS = {
    "pull": {"chance": 0.005, "seconds": PREFILL_TIMEOUT + 0.5},
    "index_keys_load": {"chance": 0.005, "seconds": 0.1},
}


@contextlib.contextmanager
def slow_copies(prefill: ModelRunner, decode: ModelRunner, delays: Delays) -> Iterator[None]:
    """Delays some of decode's pulls, and some of prefill's loads of index keys."""
    assert prefill.prefill_executor
    rng = random.Random(0)
    run = decode.run
    fetch = prefill.prefill_executor.host_pool.fetch

    def draw_delay(name: str) -> float:
        if rng.random() < delays[name]["chance"]:
            return delays[name]["seconds"]
        return 0.0

    def slow_run(command: AnyCommand) -> object:
        result = run(command)
        if not isinstance(command, Pull):
            return result
        seconds = draw_delay("pull")
        if seconds == 0:
            return result
        assert isinstance(result, Future)
        late_result = Future[bool]()
        threading.Timer(seconds, lambda: late_result.set_result(result.result())).start()
        return late_result

    def slow_fetch(part: Part, *arguments: Any) -> Any:
        time.sleep(draw_delay("index_keys_load") if part.name == INDEX else 0)
        return fetch(part, *arguments)

    with (
        mock.patch.object(decode, "run", slow_run),
        mock.patch.object(prefill.prefill_executor.host_pool, "fetch", slow_fetch),
    ):
        yield


def answer(server: Deployment, exam: Exam) -> list[int] | None:
    """None if the server refuses the request."""
    reply = server.complete(exam.prompt, len(exam.reply), logprobs=None)
    return reply.json()["choices"][0]["token_ids"] if reply.is_success else None


def under_load(
    server: Deployment,
    exams: Sequence[Exam],
    clean_replies: Sequence[list[int] | None],
    requests: int,
) -> dict[str, Any]:
    resident_megabytes: list[float] = []
    memory_interval = max(requests // 10, 1)

    def send(number: int) -> list[str]:
        """The outcome of each try. Like a real client, it tries again when it is refused."""
        if number % memory_interval == 0:
            resident_megabytes.append(round(psutil.Process().memory_info().rss / 2**20))
        index = random.Random(number).randrange(len(exams))
        outcomes = []
        for _ in range(MAX_TRIES):
            tokens = answer(server, exams[index])
            if tokens is not None:
                outcomes.append("right" if tokens == clean_replies[index] else "wrong")
                break
            outcomes.append("refused")
            time.sleep(PREFILL_TIMEOUT / 4)
        return outcomes

    def device_pages_in_use() -> float:
        return sum(server.metric("kv_pages_in_use", role) for role in ("prefill", "decode"))

    outcomes_by_request = concurrently(send, range(requests), CLIENTS)
    counts = Counter(itertools.chain.from_iterable(outcomes_by_request))
    # Pages that are still in use after this wait are reported as leaked.
    with contextlib.suppress(TimeoutError):
        wait_until(server.is_idle)
    answered = counts["right"] + counts["wrong"]
    return {
        "right": counts["right"],
        "wrong": counts["wrong"],
        "refused": counts["refused"],
        "anomalies_in_10000": 1e4 * counts["wrong"] / max(answered, 1),
        "leaked_pages": device_pages_in_use() + server.metric("kv_host_pages_in_use", "prefill"),
        "compilations_after_ready": server.metric("compilations_after_ready_total", "decode"),
        "resident_megabytes": resident_megabytes,
        "attempts_aborted": server.metric("num_aborted_requests_total", "decode"),
        "preemptions": server.metric("num_retracted_requests_total", "decode"),
        "tokens_loaded_from_the_host": server.metric("load_back_tokens_total", "prefill"),
        "stale_writes_dropped": server.metric("stale_writes_dropped_total", "decode"),
        "checksum_failures": server.checksum_failures(),
    }


def run(output: Path, requests: int, quick: bool = False) -> dict[str, Any]:
    exam_maker = Exams()
    questions = 1 if quick else QUESTIONS
    exams: list[Exam] = []
    for document in range(DOCUMENTS):
        exams += exam_maker.on_one_document(document, DOCUMENT_TOKENS, questions)

    options = few_programs(OPTIONS) if quick else OPTIONS
    prefill, decode = compile_runners(EngineConfig(BUNDLED, "float32", options))
    with Deployment(prefill, decode) as server:
        began = time.perf_counter()
        clean_replies = [answer(server, exam) for exam in exams]
        seconds_per_request = (time.perf_counter() - began) / len(exams)

    if quick:
        # A quick run has too few requests for aborts to race, so it delays only loads. The delay
        # is half of a request's time, so that loads race on a machine of any speed.
        delays = {
            "pull": {"chance": 0.0, "seconds": 0.0},
            "index_keys_load": {"chance": 0.25, "seconds": seconds_per_request / 2},
        }
    else:
        delays = DELAYS
        decode.config = replace(decode.config, prefill_timeout=PREFILL_TIMEOUT)
    runs = {}
    for name, guards in ARMS.items():
        with (
            contextlib.nullcontext() if guards.has_checksums else without_checksums(),
            mock.patch.object(prefill.prefill_executor, "load_type", guards.load_type),
            slow_copies(prefill, decode, delays),
            Deployment(prefill, decode, guards.receiver_type) as server,
        ):
            runs[name] = under_load(server, exams, clean_replies, requests)
    results = {
        "machine": timing.machine(),
        "prefill_timeout": decode.config.prefill_timeout,
        "injected_delays": delays,
        "runs": runs,
    }
    report.save(output, "races", results, plot(runs))
    return results


def plot(runs: dict[str, dict[str, Any]]) -> "Figure":
    figure = report.figure(1)
    (axes,) = figure.axes
    labels = []
    for name, counts in runs.items():
        answered = counts["wrong"] + counts["right"]
        labels.append(f"{name}\n{counts['wrong']} of {answered:,}")
    bars = axes.bar(labels, [counts["anomalies_in_10000"] for counts in runs.values()])
    axes.bar_label(bars, fmt="%.0f")
    axes.tick_params("x", labelsize="x-small")
    axes.set(title="Guards under load, with slow copies injected", ylabel="wrong replies in 10,000")
    return figure


def main(output: Path) -> None:
    quick = report.QUICK.value
    requests = 60 if quick else flags.FLAGS.requests
    print(json.dumps(run(output, requests, quick), indent=1))


if __name__ == "__main__":
    flags.DEFINE_integer(
        "requests",
        10_000,
        "Requests in each run. A thousand have too few aborts to be sure to show race 1.",
        lower_bound=1,
    )
    report.start(main)
