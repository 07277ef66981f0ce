"""What catches a damaged cache: checksums, Z.ai's published rule, and our rules with audits.

    python -m experiments.monitor

It runs the bundled model in bfloat16. A generation from damaged pages is "corrupted" if it differs
from its clean run, and otherwise "unharmed". The same damage is done in two ways: after the pages
were computed, which checksums can see, and as a wrong computation, which only the monitor can.
"""

import contextlib
import functools
import json
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_args
from unittest import mock

from experiments import report
from experiments.client import concurrently
from experiments.damage import Kind, damaging
from experiments.deployment import (
    Deployment,
    compile_runners,
    few_programs,
    recording,
    recording_chunks,
    was_computed_again,
)
from experiments.tiny.exams import Exam, Exams
from glm_jax.checkpoint.files import BUNDLED
from serving.engine.config import EngineConfig
from serving.engine.runner import ModelRunner
from serving.executor.sizing import SizeOptions
from serving.scheduler.commands import Chunk, RowErrors, StepResult
from serving.scheduler.monitor import AcceptanceWindow, MonitorRules, Tally

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Runners = tuple[ModelRunner, ModelRunner]

OUR_RULES = MonitorRules(audits_per_minute=1_000_000)
PUBLISHED_RULES = replace(OUR_RULES, min_repetition=0)
NEVER_TRIP = replace(OUR_RULES, min_accept_length=1, max_accept_rate=1)
TASK_MIX = ("copy", "edit", "copy", "edit", "look up")
EXTRA_TOKENS = 160  # How far a generation may go past the length of the correct reply.
CLIENTS = 16


@dataclass(frozen=True)
class Generation:
    tokens: list[int] | None  # None if the request failed.
    steps: list[StepResult]
    tries: int  # The gateway runs a whole reply again when an audit finds corruption.
    was_computed_again: bool  # By prefill, for any reason.

    @property
    def tally(self) -> Tally:
        return functools.reduce(Tally.plus, map(Tally.of, self.steps), Tally())

    def trips(self, rules: MonitorRules) -> bool:
        window = AcceptanceWindow(rules)
        return any(window.observe(step) for step in self.steps)


class AuditRecord(NamedTuple):
    verdict: str
    largest_error: float  # Of any of the request's pages.


@dataclass(frozen=True)
class MonitorRun:
    """A set of exams, generated under one set of rules."""

    generations: list[Generation]
    verdicts: dict[str, int]
    audits: list[AuditRecord]
    audit_share: float  # Tokens prefilled for audits, over those prefilled for prompts.
    checksum_failures: dict[str, int]


class Variants(NamedTuple):
    """One exam's four generations."""

    clean: Generation
    unmonitored: Generation  # From damaged pages, with rules that never trip.
    monitored: Generation  # From the same damaged pages, with our rules.
    checked: Generation  # The same damage, after the checksums were made. No rule trips.

    @property
    def is_corrupted(self) -> bool:
        return self.unmonitored.tokens != self.clean.tokens


def generate(runners: Runners, rules: MonitorRules, exams: Sequence[Exam]) -> MonitorRun:
    """An exam's index is its request's seed. Sampling is greedy, so the seed is only a label."""

    def ask(seed: int) -> list[int] | None:
        exam = exams[seed]
        max_tokens = len(exam.reply) + EXTRA_TOKENS
        reply = server.complete(exam.prompt, max_tokens, ignore_eos=False, seed=seed)
        return reply.json()["choices"][0]["token_ids"] if reply.is_success else None

    prefill, decode = runners
    decode.config = replace(decode.config, monitor=rules)
    with (
        recording(decode) as steps,
        recording_chunks(prefill) as chunks,
        Deployment(*runners) as server,
        _recording_audits(server) as audits,
    ):
        outputs = concurrently(ask, range(len(exams)), CLIENTS)
        trips = server.decode.scheduler.stats()["monitor_trips_total"]
        audit_tokens = server.metric("monitor_audit_tokens_total", "prefill")
        prompt_tokens = server.metric("prompt_tokens_total", "prefill")
        failures = server.checksum_failures()

    assert isinstance(trips, dict)
    verdicts = Counter[str]()
    for (_rule, verdict), count in trips.items():
        verdicts[verdict] += count
    generations = [
        _generation(len(exam.prompt), outputs[seed], steps[seed], chunks[seed])
        for seed, exam in enumerate(exams)
    ]
    return MonitorRun(generations, dict(verdicts), audits, audit_tokens / prompt_tokens, failures)


def _generation(
    prompt_length: int,
    output: list[int] | None,
    steps: list[tuple[int, StepResult]],
    chunks: list[Chunk],
) -> Generation:
    """`steps` has each of the request's decode steps, with the position that it started from."""
    last_position = prompt_length + len(output or ()) - 1
    # A step that was already queued when the stop token came is no part of the generation.
    useful_steps = [step for position, step in steps if position < last_position]
    tries = sum(1 for position, _ in steps if position == prompt_length)
    return Generation(output, useful_steps, tries, was_computed_again(chunks))


@contextlib.contextmanager
def _recording_audits(server: Deployment) -> Iterator[list[AuditRecord]]:
    monitor = server.decode.scheduler.monitor
    judge = monitor.judge
    audits: list[AuditRecord] = []

    def judge_and_record(errors: RowErrors) -> Any:
        finding = judge(errors)
        audits.append(AuditRecord(finding.verdict, finding.largest_error))
        return finding

    with mock.patch.object(monitor, "judge", judge_and_record):
        yield audits


def choose_victims(exams: Sequence[Exam], page_size: int, rng: random.Random) -> dict[int, range]:
    """A random run of each prompt's whole pages, by the request's seed."""
    victims = {}
    for seed, exam in enumerate(exams):
        num_pages = (len(exam.prompt) - 1) // page_size
        start, stop = sorted(rng.sample(range(num_pages + 1), 2))
        victims[seed] = range(start, stop)
    return victims


def _count(generations: Iterable[Generation], condition: Callable[[Generation], bool]) -> int:
    return sum(1 for generation in generations if condition(generation))


def _failed(generation: Generation) -> bool:
    return generation.tokens is None


def _trips_published_rule(generation: Generation) -> bool:
    return generation.trips(PUBLISHED_RULES)


def _trips_our_rule(generation: Generation) -> bool:
    return generation.trips(OUR_RULES)


def _is_shorter_than_window(generation: Generation) -> bool:
    return generation.tally.tokens < OUR_RULES.window


def summarize_healthy(clean: MonitorRun) -> dict[str, Any]:
    return {
        "generations": len(clean.generations),
        "failed": _count(clean.generations, _failed),
        "stopped_by_the_published_rule": _count(clean.generations, _trips_published_rule),
        "paused_by_ours": _count(clean.generations, _trips_our_rule),
        "verdicts_if_every_published_trip_is_audited": clean.verdicts,
        "largest_page_error": max((audit.largest_error for audit in clean.audits), default=None),
        "audit_tokens_per_prompt_token": clean.audit_share,
        "checksum_failures": clean.checksum_failures,
    }


def summarize_damaged(corrupted: list[Variants], monitored: MonitorRun) -> dict[str, Any]:
    unmonitored = [variants.unmonitored for variants in corrupted]
    caught = [variants for variants in corrupted if variants.monitored.tries > 1]
    repaired = [
        variants for variants in caught if variants.monitored.tokens == variants.clean.tokens
    ]
    errors = [audit.largest_error for audit in monitored.audits if audit.verdict == "corrupt"]
    return {
        "damaged": len(monitored.generations),
        "corrupted": len(corrupted),
        "shorter_than_the_window": _count(unmonitored, _is_shorter_than_window),
        "stopped_by_the_published_rule": _count(unmonitored, _trips_published_rule),
        "caught": len(caught),
        "retried_to_the_clean_answer": len(repaired),
        "failed": _count((variants.monitored for variants in corrupted), _failed),
        "verdicts": monitored.verdicts,
        "smallest_error_of_a_corrupt_verdict": min(errors, default=None),
        "audit_tokens_per_prompt_token": monitored.audit_share,
    }


def summarize_checked(corrupted: list[Variants], checked: MonitorRun) -> dict[str, Any]:
    """With no audits and a pool that holds every request, only a checksum has work done again."""
    caught = [variants for variants in corrupted if variants.checked.was_computed_again]
    repaired = [variants for variants in caught if variants.checked.tokens == variants.clean.tokens]
    return {
        "caught": len(caught),
        "share_caught": len(caught) / max(len(corrupted), 1),
        "gave_the_clean_answer": len(repaired),
        "retried_by_the_gateway": sum(1 for variants in caught if variants.checked.tries > 1),
        "failed": _count(checked.generations, _failed),
        "checksum_failures": checked.checksum_failures,
    }


def run(output: Path, num_healthy: int, num_damaged: int, options: SizeOptions) -> dict[str, Any]:
    runners = compile_runners(EngineConfig(BUNDLED, options=options))
    prefill, _ = runners
    exam_maker = Exams()
    rng = random.Random(0)
    exams = []
    for number in range(num_healthy):
        task = TASK_MIX[number % len(TASK_MIX)]
        exams.append(exam_maker.make(task, number, rng.randint(140, 280)))

    # Our rule seldom trips on healthy text. The published one does, so it also tests the audit.
    clean = generate(runners, PUBLISHED_RULES, exams)
    results = {"healthy": summarize_healthy(clean)}
    classes = {"healthy": clean.generations, "damaged, unharmed": []}

    damaged_exams = exams[:num_damaged]
    for kind in get_args(Kind.__value__):
        victims = choose_victims(damaged_exams, prefill.limits["prefill"].page_size, rng)
        with damaging(prefill, kind, victims):
            unmonitored = generate(runners, NEVER_TRIP, damaged_exams)
        with damaging(prefill, kind, victims):
            monitored = generate(runners, OUR_RULES, damaged_exams)
        with damaging(prefill, kind, victims, computed_wrongly=False):
            checked = generate(runners, NEVER_TRIP, damaged_exams)
        runs = (clean, unmonitored, monitored, checked)
        by_exam = map(Variants, *(each.generations for each in runs))
        corrupted = []
        for variants in by_exam:
            if variants.is_corrupted:
                corrupted.append(variants)
            else:
                classes["damaged, unharmed"].append(variants.unmonitored)
        classes[kind] = [variants.unmonitored for variants in corrupted]
        results[kind] = summarize_damaged(corrupted, monitored)
        results[kind]["after_the_computation"] = summarize_checked(corrupted, checked)
    report.save(output, "monitor", results, plot(classes))
    return results


def plot(classes: dict[str, list[Generation]]) -> "Figure":
    figure = report.figure(2)
    scatter, distribution = figure.axes
    for index, (name, generations) in enumerate(classes.items()):
        tallies = [generation.tally for generation in generations if generation.tally.proposed]
        rates = [tally.accept_rate for tally in tallies]
        lengths = [tally.accept_length for tally in tallies]
        scatter.scatter(rates, lengths, s=9, alpha=0.5, label=f"{name} ({len(tallies)})")
        if lengths:
            distribution.ecdf(lengths, color=f"C{index}")
    scatter.axhline(OUR_RULES.min_accept_length, color="gray", linestyle=":")
    scatter.axvline(OUR_RULES.max_accept_rate, color="gray", linestyle=":")
    scatter.set(xlabel="accept rate", ylabel="accept length", title="Whole generations, 3 drafts")
    scatter.legend()
    distribution.axvline(OUR_RULES.min_accept_length, color="gray", linestyle=":")
    distribution.set(xlabel="accept length", ylabel="share of the class at or below it")
    return figure


def main(output: Path) -> None:
    if report.QUICK.value:
        results = run(output, num_healthy=8, num_damaged=4, options=few_programs(SizeOptions()))
    else:
        results = run(output, num_healthy=1000, num_damaged=100, options=SizeOptions())
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    report.start(main)
