"""Replays a load against the server, keeping its arrival times and its prefix sharing.

    python -m experiments.replay --trace PATH --scale 64 --speed 10

Without --trace the load is synthetic agents. Without --url it starts `python -m serving` on --model_path.
"""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from absl import flags

from experiments import report, timing, traces
from experiments.client import Client
from experiments.processes import Process
from glm_jax.checkpoint.files import metadata_folder, read_tokenizer
from glm_jax.errors import SetupError
from serving import flags as common

PERCENTILES = (50, 90, 99)
MOST_AT_ONCE = 1024


def send(
    client: Client, calls: Iterable[traces.Call], speed: float
) -> tuple[list[timing.RequestTimes | str], float]:
    """Each call's times or its error, and the seconds that all took. A call never waits for an earlier one."""

    def one(call: traces.Call) -> timing.RequestTimes | str:
        try:
            return timing.time_request(client, call.prompt, call.max_tokens)
        except (RuntimeError, httpx.HTTPError) as error:
            return str(error).partition(":")[0]

    began = time.perf_counter()
    sent = []
    with ThreadPoolExecutor(MOST_AT_ONCE) as threads:
        for call in calls:
            time.sleep(max(began + call.arrival / speed - time.perf_counter(), 0))
            sent.append(threads.submit(one, call))
    return [each.result() for each in sent], time.perf_counter() - began


def replay(
    client: Client, workers: Sequence[Client], calls: Sequence[traces.Call], speed: float
) -> dict[str, Any]:
    """`workers` have the workers' metrics. Hits are shares of the prompt tokens of the requests that were served."""

    def counted(name: str, role: str) -> float:
        return sum(sum(worker.series(name, role)) for worker in workers)

    counters = {
        "host": ("load_back_tokens_total", "prefill"),
        "sent": ("kv_transfer_tokens_total", "decode"),
    }
    before = {name: counted(*series) for name, series in counters.items()}
    outcomes, seconds = send(client, calls, speed)
    served = [
        (call, times)
        for call, times in zip(calls, outcomes, strict=True)
        if not isinstance(times, str)
    ]
    errors = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
    if not served:
        raise SetupError(f"no request was served: {dict(errors)}")
    prompts = sum(len(call.prompt) for call, _ in served)
    outputs = sum(1 + len(times.gaps) for _, times in served)
    hits = {"prefill": sum(times.cached_tokens for _, times in served) / prompts}
    if any(worker.series(*counters["host"]) for worker in workers):
        host, sent = (
            (counted(*series) - before[name]) / prompts for name, series in counters.items()
        )
        hits |= {
            "prefill_device": hits["prefill"] - host,
            "prefill_host": host,
            "decode": max(1 - sent, 0),
        }
    latencies = {
        "first_token_seconds": [times.first_token for _, times in served],
        "inter_token_seconds": [gap for _, times in served for gap in times.gaps],
        "mean_inter_token_seconds_of_a_request": [
            float(np.mean(times.gaps)) for _, times in served if times.gaps
        ],
    }
    return {
        "requests": len(calls),
        "errors": errors,
        "seconds": seconds,
        "per_second": {
            "requests": len(served) / seconds,
            "prompt_tokens": prompts / seconds,
            "output_tokens": outputs / seconds,
        },
        **{
            name: {f"p{p}": float(np.percentile(of, p)) for p in PERCENTILES if of}
            for name, of in latencies.items()
        },
        "hits": hits,
    }


def plot(results: dict[str, Any]) -> Any:
    figure = report.figure(3)
    for axes, name in zip(
        figure.axes, ("first_token_seconds", "inter_token_seconds", "hits"), strict=True
    ):
        axes.bar_label(axes.bar(list(results[name]), list(results[name].values())), fmt="%.3f")
        axes.set(title=name.replace("_", " "))
    return figure


def main(output: Path) -> None:
    given = flags.FLAGS
    model = common.MODEL_PATH.value
    entries = (
        traces.read(Path(given.trace).expanduser())
        if given.trace
        else traces.agents(given.sessions)
    )
    vocabulary = read_tokenizer(metadata_folder(model)).get_vocab_size()
    calls = traces.calls(entries, given.scale, vocabulary)[
        : 12 if report.QUICK.value else given.max_requests
    ]
    print(
        f"{len(calls):,} requests will arrive over {calls[-1].arrival / given.speed:,.0f} s.",
        flush=True,
    )
    with contextlib.ExitStack() as stack:
        passed_on = dict(flag.partition("=")[::2] for flag in given.server_flag)
        url = (
            given.url
            or stack.enter_context(
                Process("serving", output / "server.log", model_path=model, port=0, **passed_on)
            ).ready()
        )
        client = Client(url, next(iter(common.api_keys()), None))
        workers = [Client(url, common.worker_key()) for url in given.worker_url] or [client]
        if unready := next(
            (each.url for each in (client, *workers) if not each.is_healthy()), None
        ):
            raise SetupError(f"{unready} is not a server that is ready")
        results = {"machine": timing.machine(), "scale": given.scale} | replay(
            client, workers, calls, given.speed
        )
    print(json.dumps(results, indent=1))
    report.save(output, "replay", results, plot(results))


if __name__ == "__main__":
    flags.DEFINE_string(
        "trace", None, "A Mooncake .jsonl file, or a coding agent's .json file or a folder of them."
    )
    flags.DEFINE_integer("sessions", 8, "Of the synthetic load.", 1)
    flags.DEFINE_integer("scale", 64, "Lengths are divided by this.", 1)
    flags.DEFINE_float("speed", 1, "Arrival times are divided by this.", 1e-6)
    flags.DEFINE_integer("max_requests", None, "Only the first so many.", 1)
    flags.DEFINE_string(
        "url", None, "A gateway that is running, on --model_path. It gets --api_key."
    )
    flags.DEFINE_multi_string(
        "worker_url", [], "Its workers, if they are apart, for the hits by tier. Repeats."
    )
    flags.DEFINE_multi_string(
        "server_flag", [], "NAME=VALUE, for the server that this starts. Repeats."
    )
    report.start(main)
