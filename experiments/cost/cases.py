"""Four loads that peers have published times for, and their estimates by operation."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from experiments.capacity import Slice
from experiments.cost.checksums import seconds_per_decode_step
from experiments.cost.count import Estimate
from experiments.cost.speeds import SHORT_CONTEXT, latency_mesh
from experiments.cost.steps import StepEstimator
from experiments.tracing import SlicePrograms
from glm_jax.config import Config
from serving.executor.sizing import SizeOptions
from serving.protocol.messages import Role

SMALLEST_SHARE = 0.003  # Operations below this share of a case's time are not printed.


@dataclass(frozen=True)
class Case:
    title: str
    role: Role
    context: int  # Once the case has run.
    size: int  # Decode's streams, which share their prefix, or prefill's new tokens.
    drafts: int = 0


CASES = {
    "A": Case("a step of 1 stream at 1K, with 3 drafts", "decode", SHORT_CONTEXT, 1, drafts=3),
    "B": Case("a step of 64 streams at 90K, with 5 drafts", "decode", 90_000, 64, drafts=5),
    "C": Case("110K tokens, cold", "prefill", 110_000, 110_000),
    "D": Case("7K new tokens on 63K cached", "prefill", 70_000, 7_000),
}


@dataclass(frozen=True)
class CaseResult:
    case: Case
    mesh: tuple[int, int]
    estimate: Estimate | None  # None if the mesh cannot hold the case.
    # Prefill's are part of the estimate. Of decode's, the checks between steps come on top.
    checksum_seconds: float = 0

    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"title": self.case.title, "mesh": list(self.mesh)}
        if self.estimate:
            costs = self.estimate.slowest_first()
            summary["estimated_seconds"] = self.estimate.seconds
            summary["estimated_checksum_seconds"] = self.checksum_seconds
            summary["total"] = asdict(self.estimate.total)
            summary["by_operation"] = {name: asdict(cost) for name, cost in costs.items()}
        return summary

    def __str__(self) -> str:
        heading = f"{self.case.title}, on a {self.mesh[0]} x {self.mesh[1]} mesh"
        if not self.estimate:
            return f"{heading}: it does not fit"
        share = self.checksum_seconds / self.estimate.seconds
        checksums = (
            f"  checksums   {self.checksum_seconds * 1e3:,.2f} ms, {share:.1%} of the estimate"
        )
        return "\n".join([heading, *_totals(self.estimate), checksums, *_table(self.estimate)])


def estimate_case(
    case: Case,
    roles: Sequence[Role],
    config: Config,
    tpu_slice: Slice,
    options: SizeOptions,
    tp: int | None = None,
) -> CaseResult:
    """On a mesh with these `roles`. Without `tp`, a lone stream gets the mesh for latency."""
    if case.role == "decode" and config.mtp_layers:
        options = replace(options, speculative_num_steps=case.drafts)
    if case.role == "decode" and case.size == 1:
        tp = latency_mesh(roles, config, tpu_slice, options, tp).tp
    programs = SlicePrograms(roles, config, tpu_slice, options, tp)
    sizes = programs.sizes[case.role]
    estimator = StepEstimator(programs)
    mesh = (programs.ranks, programs.tp)
    if case.context > sizes.context_length or (case.role == "decode" and case.size > sizes.step):
        return CaseResult(case, mesh, estimate=None)
    if case.role == "prefill":
        cached = case.context - case.size
        checksum_seconds = estimator.prefill_checksums(cached, case.size).seconds
        return CaseResult(case, mesh, estimator.prefill(cached, case.size), checksum_seconds)
    checksum_seconds = seconds_per_decode_step(estimator, case.size, case.context)
    return CaseResult(case, mesh, estimator.decode_step(case.size, case.context), checksum_seconds)


def _totals(estimate: Estimate) -> list[str]:
    total = estimate.total
    work = total.work
    return [
        f"  estimate    {estimate.seconds * 1e3:,.1f} ms, "
        f"or {total.seconds * 1e3:,.1f} ms if nothing overlapped",
        f"  a device    {work.hbm_bytes / 1e9:,.0f} GB of HBM traffic, "
        f"{work.matmul_flops / 1e12:,.1f} TFLOP with padding, "
        f"{work.expanded_weights / 1e9:,.1f}G weights expanded,",
        f"              {work.scattered_rows:,.0f} rows scattered, "
        f"{work.gathered_lines / 1e6:,.1f}M lines gathered, "
        f"{work.collectives:,.0f} collectives sending {work.link_bytes / 1e9:,.2f} GB",
    ]


def _table(estimate: Estimate) -> list[str]:
    lines = [f"  {'operation':32}{'calls':>9}{'exposed ms':>12}{'hidden ms':>12}"]
    for name, cost in estimate.slowest_first().items():
        if max(cost.seconds, cost.exposed_seconds) >= SMALLEST_SHARE * estimate.seconds:
            hidden = max(cost.seconds - cost.exposed_seconds, 0)
            times = f"{cost.exposed_seconds * 1e3:12.2f}{hidden * 1e3:12.2f}"
            lines.append(f"  {name:32}{cost.calls:9,.0f}{times}")
    return lines
