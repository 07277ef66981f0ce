"""The bundled model's accuracy on held-out questions, and its speed with and without drafts.

    python -m experiments.eval_tiny

Both are measured through the server.
"""

import json
import statistics
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from absl import flags

from experiments import report, timing
from experiments.client import Client, concurrently
from experiments.deployment import Deployment, compile_runners, few_programs
from experiments.tiny.exams import TASKS, Exam, Exams
from glm_jax.checkpoint.files import BUNDLED
from serving.engine.config import EngineConfig
from serving.executor.sizing import SizeOptions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SIZES = {"look up": 2048, "copy": 160, "edit": 160}
DEFAULT_SIZE = 20
STREAMS = 16


class GradedReply(NamedTuple):
    is_correct: bool
    decoded_tokens: int
    accepted_drafts: int


def grade_reply(client: Client, exam: Exam) -> GradedReply:
    """A reply is correct only if every token is, including its thinking and its stop token."""
    response = client.complete(exam.prompt, len(exam.reply), ignore_eos=False)
    reply = response.raise_for_status().json()
    tokens = reply["choices"][0]["token_ids"]
    details = reply["usage"]["completion_tokens_details"]
    return GradedReply(
        is_correct=tokens == exam.reply,
        decoded_tokens=len(tokens) - 1,  # Prefill samples the first token.
        accepted_drafts=details["accepted_prediction_tokens"],
    )


def grade(client: Client, exams: list[Exam]) -> dict[str, float]:
    replies = concurrently(lambda exam: grade_reply(client, exam), exams, STREAMS)
    num_correct = sum(1 for reply in replies if reply.is_correct)
    decoded_tokens = sum(reply.decoded_tokens for reply in replies)
    accepted_drafts = sum(reply.accepted_drafts for reply in replies)
    decode_steps = decoded_tokens - accepted_drafts
    return {"right": num_correct / len(exams), "accept_length": decoded_tokens / decode_steps}


def grade_tasks(client: Client, exam_maker: Exams, questions: int) -> dict[str, dict[str, float]]:
    grades = {}
    for task in TASKS:
        size = SIZES.get(task, DEFAULT_SIZE)
        exams = [exam_maker.make(task, number, size) for number in range(questions)]
        grades[task] = grade(client, exams)
    return grades


def decode_speeds(client: Client, exams: list[Exam]) -> dict[str, float]:
    """Tokens a second, for one exam at a time and for all of them at once."""

    def speed(batch: list[Exam]) -> float:
        prompts = [exam.prompt for exam in batch]
        max_tokens = min(len(exam.reply) for exam in batch)
        return timing.decode_speed(client, prompts, max_tokens, max_tokens // 3)

    # With the prompts cached, the streams begin close together.
    concurrently(lambda exam: client.complete(exam.prompt, 1), exams, len(exams))
    return {
        "1 stream": statistics.median(speed([exam]) for exam in exams),
        f"{len(exams)} streams": speed(exams),
    }


def run(output: Path, model: str, quick: bool) -> dict[str, Any]:
    options = few_programs(SizeOptions()) if quick else SizeOptions()
    streams = options.max_running_requests or STREAMS
    questions = 5 if quick else 100
    exam_maker = Exams(model)
    copy_exams = [exam_maker.make("copy", number, 240) for number in range(streams)]
    speeds = {}
    grades = {}
    for drafts in (3, 0):
        config = EngineConfig(model, options=replace(options, speculative_num_steps=drafts))
        with Deployment(*compile_runners(config)) as server:
            if drafts > 0:
                grades = grade_tasks(server, exam_maker, questions)
            speeds[f"{drafts} drafts"] = decode_speeds(server, copy_exams)
    results = {
        "machine": timing.machine(),
        "questions": questions,
        "tasks": grades,
        "tokens_per_second": speeds,
    }
    report.save(output, "eval_tiny", results, plot(grades, speeds))
    return results


def plot(grades: dict[str, dict[str, float]], speeds: dict[str, dict[str, float]]) -> "Figure":
    figure = report.figure(3)
    *grade_axes, speed_axes = figure.axes
    for axes, measure in zip(grade_axes, ("right", "accept_length"), strict=True):
        bars = axes.barh(list(grades), [task[measure] for task in grades.values()])
        axes.bar_label(bars, fmt="%.2f")
        axes.set(xlabel=measure.replace("_", " "))

    speed_by_label = {}
    for drafts, speed_by_streams in speeds.items():
        for streams, speed in speed_by_streams.items():
            speed_by_label[f"{streams}, {drafts}"] = speed
    labels = sorted(speed_by_label)
    bars = speed_axes.barh(labels, [speed_by_label[label] for label in labels])
    speed_axes.bar_label(bars, fmt="%.0f")
    speed_axes.set(xlabel="tokens/s, copying")
    return figure


def main(output: Path) -> None:
    results = run(output, flags.FLAGS.trained, report.QUICK.value)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    flags.DEFINE_string("trained", BUNDLED, "A model that experiments.train_tiny wrote.")
    report.start(main)
