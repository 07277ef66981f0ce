"""How well the bundled model answers held-out questions through the server, and what drafts do to its speed.

python -m experiments.eval_tiny
"""

import json
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from absl import flags

from experiments import report, timing
from experiments.client import Client, concurrently
from experiments.deployment import Deployment, compile_workers, few_programs
from experiments.tiny.exams import TASKS, Exam, Exams
from glm_jax.checkpoint.files import BUNDLED
from serving.executor.sizing import SizeOptions
from serving.worker.base import WorkerConfig

SIZES = {"look up": 2048, "copy": 160, "edit": 160}
STREAMS = 16


def grade(client: Client, exams: list[Exam]) -> dict[str, float]:
    """A reply is right only if every token is, the thinking's and the stop token included."""

    def take(exam: Exam) -> tuple[bool, int, int]:
        reply = (
            client.complete(exam.prompt, len(exam.reply), ignore_eos=False)
            .raise_for_status()
            .json()
        )
        tokens = reply["choices"][0]["token_ids"]
        details = reply["usage"]["completion_tokens_details"]
        return (
            tokens == exam.reply,
            len(tokens) - 1,
            details["accepted_prediction_tokens"],
        )  # The first is prefill's.

    right, decoded, accepted = map(sum, zip(*concurrently(take, exams, STREAMS), strict=True))
    return {"right": right / len(exams), "accept_length": decoded / (decoded - accepted)}


def decode_speeds(client: Client, exams: list[Exam]) -> dict[str, float]:
    """Tokens a second while copying. The prompts are cached first, so that the streams begin close together."""

    def speed(*some: Exam) -> float:
        length = min(len(exam.reply) for exam in some)
        return timing.decode_speed(client, [exam.prompt for exam in some], length, length // 3)

    concurrently(lambda exam: client.complete(exam.prompt, 1), exams, len(exams))
    return {
        "1 stream": statistics.median(map(speed, exams)),
        f"{len(exams)} streams": speed(*exams),
    }


def run(output: Path, model: str, quick: bool) -> dict[str, Any]:
    options = few_programs(SizeOptions()) if quick else SizeOptions()
    streams = options.max_running_requests or STREAMS
    questions = 5 if quick else 100
    exams = Exams(model)
    speeds = {}
    tasks = {}
    for drafts in (3, 0):
        config = WorkerConfig(model, options=replace(options, speculative_num_steps=drafts))
        with Deployment(*compile_workers(config)) as server:
            for task in TASKS if drafts else ():
                tasks[task] = grade(
                    server, [exams.make(task, i, SIZES.get(task, 20)) for i in range(questions)]
                )
            speeds[f"{drafts} drafts"] = decode_speeds(
                server, [exams.make("copy", i, 240) for i in range(streams)]
            )
    results = {
        "machine": timing.machine(),
        "questions": questions,
        "tasks": tasks,
        "tokens_per_second": speeds,
    }

    figure = report.figure(3)
    for axes, name in zip(figure.axes, ("right", "accept_length"), strict=False):
        axes.bar_label(axes.barh(list(tasks), [task[name] for task in tasks.values()]), fmt="%.2f")
        axes.set(xlabel=name.replace("_", " "))
    invalidations = {
        f"{load}, {drafts}": speed
        for drafts, each in speeds.items()
        for load, speed in each.items()
    }
    figure.axes[2].bar_label(
        figure.axes[2].barh(
            sorted(invalidations), [invalidations[name] for name in sorted(invalidations)]
        ),
        fmt="%.0f",
    )
    figure.axes[2].set(xlabel="tokens/s, copying")
    report.save(output, "eval_tiny", results, figure)
    return results


if __name__ == "__main__":
    MODEL = flags.DEFINE_string("trained", BUNDLED, "A model that experiments.train_tiny wrote.")
    report.start(
        lambda output: print(json.dumps(run(output, MODEL.value, report.QUICK.value), indent=1))
    )
