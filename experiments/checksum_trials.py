"""Damages one page of a request, thousands of times, and counts what the clients see.

    python -m experiments.checksum_trials

Each trial sends a request to the bundled model through the gateway, with one damaged page in one
of five places, and then sends it again. A control arm repeats the first trials without checksums.
The exit status is 1 if, with checksums, any reply is wrong or has an error that is not retryable.
"""

import gc
import json
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from absl import flags

from experiments import report
from experiments.deployment import compile_runners, few_programs
from experiments.trials.bench import Outcome, Result, make_planner, open_bench
from experiments.trials.plans import TARGETS, Place, Planner
from experiments.unsafe import without_checksums
from glm_jax.checkpoint.files import BUNDLED
from serving.engine.config import EngineConfig
from serving.engine.runner import ModelRunner
from serving.executor.sizing import SizeOptions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Summary = dict[str, Any]

OPTIONS = SizeOptions(
    page_size=16, context_length=256, max_total_tokens=16384, chunked_prefill_size=128
)
QUESTIONS = 16  # For each way to end a reply.
CONTROL_SHARE = 0.1


def run_place(
    runners: tuple[ModelRunner, ModelRunner], planner: Planner, place: Place, num_trials: int
) -> Summary:
    trials = [planner.plan(place, number) for number in range(num_trials)]
    with (
        tempfile.TemporaryDirectory() as folder,
        open_bench(*runners, Path(folder) if place == "storage" else None) as bench,
    ):
        results = bench.run(trials)
        return summarize(results) | {"checksum_failures": bench.server.checksum_failures()}


def summarize(results: Sequence[Result]) -> Summary:
    groups = defaultdict[str, Counter[Outcome]](Counter)
    for result in results:
        trial = result.trial
        delivery = "streamed" if trial.is_streamed else "whole"
        for group in (trial.fault, trial.target, trial.ending, delivery):
            groups[group][result.outcome] += 1
    errors = [result for result in results if result.reply.error]
    return {
        "outcomes": Counter(result.outcome for result in results),
        "errors_after_wrong_tokens": sum(1 for result in errors if result.has_wrong_tokens),
        "next_request_not_right": sum(1 for result in results if not result.next_is_right),
        "outcomes_by_group": groups,
    }


def is_safe(summary: Summary) -> bool:
    outcomes = summary["outcomes"]
    return not (outcomes["wrong"] or outcomes["other error"] or summary["next_request_not_right"])


def run(output: Path, num_trials: int, quick: bool) -> dict[str, dict[Place, Summary]]:
    options = few_programs(OPTIONS) if quick else OPTIONS
    runners = compile_runners(EngineConfig(BUNDLED, options=options))
    planner = make_planner(*runners, num_questions=2 if quick else QUESTIONS)
    gc.freeze()  # As a server does. Full collections would go through all that compiling has left.
    num_controls = num_trials if quick else max(round(num_trials * CONTROL_SHARE), 1)

    def run_arm(count: int) -> dict[Place, Summary]:
        return {place: run_place(runners, planner, place, count) for place in TARGETS}

    results = {"with checksums": run_arm(num_trials)}
    with without_checksums():
        results["without checksums"] = run_arm(num_controls)
    report.save(output, "checksum_trials", results, plot(results))
    return results


def plot(results: dict[str, dict[Place, Summary]]) -> "Figure":
    figure = report.figure(len(results))
    for axes, (name, by_place) in zip(figure.axes, results.items(), strict=True):
        ends = dict.fromkeys(by_place, 0)
        for outcome in get_args(Outcome.__value__):
            counts = [summary["outcomes"][outcome] for summary in by_place.values()]
            axes.barh(list(by_place), counts, left=list(ends.values()), label=outcome)
            for place, count in zip(by_place, counts, strict=True):
                ends[place] += count
        axes.set(title=name, xlabel="trials")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def main(output: Path) -> None:
    quick = report.QUICK.value
    results = run(output, 25 if quick else flags.FLAGS.trials, quick)
    print(json.dumps(results, indent=1))
    if not all(map(is_safe, results["with checksums"].values())):
        sys.exit(1)


if __name__ == "__main__":
    flags.DEFINE_integer("trials", 1000, "Trials in each place.", lower_bound=1)
    report.start(main)
