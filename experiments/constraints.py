"""What constraints and penalties cost in decode's speed, on the benchmark checkpoint.

    python -m experiments.constraints

One server runs 16 streams, of which none, one or all have a JSON schema or penalties. The kinds
take turns, so that a drift in the machine's speed affects all alike.
"""

import json
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from experiments import report, timing
from experiments.client import Client, concurrently
from experiments.deployment import Deployment, compile_runners, few_programs
from serving.engine.config import EngineConfig
from serving.executor.sizing import SizeOptions
from serving.scheduler.monitor import MonitorRules

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ROUNDS = 9
STREAMS = 16
PROMPT_TOKENS = 1024
TIMED_TOKENS = 48
BASELINE = "no constraint"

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
        BASELINE: [{}] * streams,
        "one has a schema": [SCHEMA] + [{}] * (streams - 1),
        "all have a schema": [SCHEMA] * streams,
        "all have penalties": [PENALTIES] * streams,
    }


def speeds_by_round(client: Client, model: str, quick: bool) -> dict[str, list[float]]:
    """Tokens a second, of all the streams together."""
    streams = 2 if quick else STREAMS
    length = 64 if quick else PROMPT_TOKENS
    prompts = [timing.random_tokens(model, seed, length) for seed in range(streams)]
    concurrently(lambda prompt: timing.time_request(client, prompt, 1), prompts, streams)

    batches = list(kinds(streams).items())
    speeds: dict[str, list[float]] = {name: [] for name, _ in batches}
    for number in range(2 if quick else ROUNDS):
        for name, options in reversed(batches) if number % 2 else batches:
            speeds[name].append(timing.decode_speed(client, prompts, 1024, TIMED_TOKENS, options))
    return speeds


def summarize(speeds: dict[str, list[float]]) -> dict[str, Any]:
    summary = {}
    for name, by_round in speeds.items():
        ratios = [speed / plain for speed, plain in zip(by_round, speeds[BASELINE], strict=True)]
        summary[name] = {
            "tokens_per_second": statistics.median(by_round),
            "quartiles_over_baseline": statistics.quantiles(ratios),
        }
    return summary


def run(output: Path, quick: bool) -> dict[str, Any]:
    results: dict[str, Any] = {
        "machine": timing.machine(),
        "by_drafts": {},
        "compilations_after_ready": 0,
    }
    with tempfile.TemporaryDirectory() as folder:
        model = timing.checkpoint(Path(folder), quick)
        for drafts in (3,) if quick else (0, 3):
            options = SizeOptions(speculative_num_steps=drafts)
            config = EngineConfig(model, options=few_programs(options) if quick else options)
            # Random weights accept few drafts, and audits would pause the streams.
            config = replace(config, monitor=MonitorRules(min_accept_length=1))
            with Deployment(*compile_runners(config)) as server:
                results["by_drafts"][drafts] = summarize(speeds_by_round(server, model, quick))
                results["compilations_after_ready"] += server.metric(
                    "compilations_after_ready_total", "decode"
                )
    report.save(output, "constraints", results, plot(results["by_drafts"]))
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
