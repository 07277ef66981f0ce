"""What draft acceptance says about a damaged cache: Z.ai's published rule, beside ours with its audits.

    python -m experiments.monitor

On the bundled model in bfloat16. A damaged generation is "corrupted" if it differs from its clean run, else "unharmed".
"""

import contextlib
import functools
import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args
from unittest import mock

from experiments import report
from experiments.client import concurrently
from experiments.damage import Kind, damaging
from experiments.deployment import Deployment, compile_workers, few_programs, recording
from experiments.tiny.exams import Exam, Exams
from glm_jax.checkpoint.files import BUNDLED
from serving.executor.sizing import SizeOptions
from serving.scheduler.commands import RowErrors, StepResult
from serving.scheduler.monitor import AcceptanceWindow, MonitorRules, Tally
from serving.worker.base import WorkerConfig
from serving.worker.decode import DecodeWorker
from serving.worker.prefill import PrefillWorker

OURS = MonitorRules(audits_per_minute=1_000_000)
BARE = replace(OURS, min_repetition=0)
SILENT = replace(OURS, min_accept_length=1, max_accept_rate=1)
MIX = ("copy", "edit", "copy", "edit", "look up")
RAMBLING = 160  # Tokens that a generation may go on past its right length.


@dataclass(frozen=True)
class Generation:
    tokens: list[int] | None  # None if the request failed.
    steps: list[StepResult]
    tries: int  # The gateway runs a whole reply again when an audit finds corruption.

    @property
    def tally(self) -> Tally:
        return functools.reduce(Tally.plus, map(Tally.of, self.steps), Tally())

    def trips(self, rules: MonitorRules) -> bool:
        return any(map(AcceptanceWindow(rules).observe, self.steps))


@dataclass(frozen=True)
class Pass:
    generations: list[Generation]
    verdicts: dict[str, int]
    errors: list[tuple[str, float]]  # Each audit's verdict, and its pages' largest error.
    audit_share: float  # Tokens prefilled for audits, over those prefilled for prompts.


def generate(
    workers: tuple[PrefillWorker, DecodeWorker], rules: MonitorRules, exams: Sequence[Exam]
) -> Pass:
    """A request's seed is its number. The output is greedy, so the seed only names it."""

    def ask(i: int) -> list[int] | None:
        reply = server.complete(
            exams[i].prompt, len(exams[i].reply) + RAMBLING, ignore_eos=False, seed=i
        )
        return reply.json()["choices"][0]["token_ids"] if reply.is_success else None

    workers[1].config = replace(workers[1].config, monitor=rules)
    with recording(workers[1]) as steps, Deployment(*workers) as server, _judging(server) as errors:
        outputs = concurrently(ask, range(len(exams)), 16)
        verdicts = Counter[str]()
        for (_, verdict), count in server.decode.scheduler.stats()["monitor_trips_total"].items():
            verdicts[verdict] += count
        audits, prompts = (
            server.metric(f"{name}_tokens_total", "prefill") for name in ("monitor_audit", "prompt")
        )
    generations = [
        # The step that was queued behind a stop token is no part of the generation.
        Generation(
            output,
            [step for at, step in steps[i] if at + 1 < len(exam.prompt) + len(output or ())],
            sum(at == len(exam.prompt) for at, _ in steps[i]),
        )
        for i, (exam, output) in enumerate(zip(exams, outputs, strict=True))
    ]
    return Pass(generations, dict(verdicts), errors, audits / prompts)


@contextlib.contextmanager
def _judging(server: Deployment) -> Iterator[list[tuple[str, float]]]:
    monitor = server.decode.scheduler.monitor
    judged = list[tuple[str, float]]()

    def judge(errors: RowErrors) -> Any:
        finding = type(monitor).judge(monitor, errors)
        judged.append((finding.verdict, finding.largest_error))
        return finding

    with mock.patch.object(monitor, "judge", judge):
        yield judged


def run(output: Path, healthy: int, damaged: int, options: SizeOptions) -> dict[str, Any]:
    workers = compile_workers(WorkerConfig(BUNDLED, options=options))
    maker = Exams()
    draw = random.Random(0)
    exams = [maker.make(MIX[i % len(MIX)], i, draw.randint(140, 280)) for i in range(healthy)]
    # Ours seldom trips on healthy text. The bare rule does, and so puts the audit itself to the test.
    clean = generate(workers, BARE, exams)
    results: dict[str, Any] = {
        "healthy": {
            "generations": healthy,
            "failed": sum(g.tokens is None for g in clean.generations),
            "stopped_by_the_published_rule": sum(g.trips(BARE) for g in clean.generations),
            "paused_by_ours": sum(g.trips(OURS) for g in clean.generations),
            "verdicts_if_every_published_trip_is_audited": clean.verdicts,
            "largest_page_error": max((error for _, error in clean.errors), default=None),
            "audit_tokens_per_prompt_token": clean.audit_share,
        }
    }
    classes = {"healthy": clean.generations, "damaged, unharmed": []}
    for kind in get_args(Kind.__value__):
        pages = [(len(exam.prompt) - 1) // workers[0].limits.page_size for exam in exams[:damaged]]
        victims = {
            i: range(*sorted(draw.sample(range(count + 1), 2))) for i, count in enumerate(pages)
        }
        passes = []
        for rules in (SILENT, OURS):
            with damaging(workers[0], kind, victims):
                passes.append(generate(workers, rules, exams[:damaged]))
        rows = list(
            zip(clean.generations, passes[0].generations, passes[1].generations, strict=False)
        )
        classes["damaged, unharmed"] += [
            bad for right, bad, _ in rows if bad.tokens == right.tokens
        ]
        rows = [row for row in rows if row[1].tokens != row[0].tokens]
        caught = [watched.tokens == right.tokens for right, _, watched in rows if watched.tries > 1]
        classes[kind] = [bad for _, bad, _ in rows]
        results[kind] = {
            "damaged": damaged,
            "corrupted": len(rows),
            "shorter_than_the_window": sum(bad.tally.tokens < OURS.window for bad in classes[kind]),
            "stopped_by_the_published_rule": sum(bad.trips(BARE) for bad in classes[kind]),
            "caught": len(caught),
            "retried_to_the_clean_answer": sum(caught),
            "failed": sum(watched.tokens is None for *_, watched in rows),
            "verdicts": passes[1].verdicts,
            "smallest_error_of_a_corrupt_verdict": min(
                (e for v, e in passes[1].errors if v == "corrupt"), default=None
            ),
            "audit_tokens_per_prompt_token": passes[1].audit_share,
        }
    report.save(output, "monitor", results, plot(classes))
    return results


def plot(classes: dict[str, list[Generation]]) -> Any:
    figure = report.figure(2)
    points, spread = figure.axes
    for i, (name, generations) in enumerate(classes.items()):
        tallies = [g.tally for g in generations if g.tally.proposed]
        rates = [t.accept_rate for t in tallies]
        lengths = [t.accept_length for t in tallies]
        points.scatter(rates, lengths, s=9, alpha=0.5, label=f"{name} ({len(tallies)})")
        if lengths:
            spread.ecdf(lengths, color=f"C{i}")
    points.axhline(OURS.min_accept_length, color="gray", linestyle=":")
    points.axvline(OURS.max_accept_rate, color="gray", linestyle=":")
    points.set(xlabel="accept rate", ylabel="accept length", title="Whole generations, 3 drafts")
    points.legend()
    spread.axvline(OURS.min_accept_length, color="gray", linestyle=":")
    spread.set(xlabel="accept length", ylabel="share of the class at or below it")
    return figure


def main(output: Path) -> None:
    results = (
        run(output, 8, 4, few_programs(SizeOptions()))
        if report.QUICK.value
        else run(output, 1000, 100, SizeOptions())
    )
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    report.start(main)
