"""Four loads that peers have published times for, on 8 v7x chips with GLM-5.2-FP8.

    python -m experiments.cost.cases

prints their estimates by operation. `experiments.lower_tpu` gives them for any model and slice.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from experiments.capacity import Slice, glm52_fp8
from experiments.chips import CHIPS
from experiments.cost.count import Estimate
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
    context: int  # For prefill, the cached tokens.
    size: int  # Decode's streams, or prefill's new tokens.
    drafts: int | None = None


CASES = {
    "A": Case("a step of 1 stream at 1K, with 3 drafts", "decode", 1024, 1, drafts=3),
    "B": Case("a step of 64 streams at 90K, with 5 drafts", "decode", 90_000, 64, drafts=5),
    "C": Case("110K tokens, cold", "prefill", 0, 110_000),
    "D": Case("7K new tokens on 63K cached", "prefill", 63_000, 7_000),
}


def estimate_case(
    case: Case,
    config: Config,
    tpu_slice: Slice,
    options: SizeOptions,
    tp: int | None = None,
    roles: Sequence[Role] | None = None,
) -> Estimate:
    options = replace(options, speculative_num_steps=case.drafts)
    estimator = StepEstimator(SlicePrograms(roles or [case.role], config, tpu_slice, options, tp))
    if case.role == "decode":
        return estimator.decode_step(case.size, case.context)
    return estimator.prefill(case.context, case.size)


def summarize(estimate: Estimate) -> dict[str, Any]:
    by_operation = {name: asdict(cost) for name, cost in estimate.by_operation.items()}
    return {"estimated_seconds": estimate.seconds, "total": asdict(estimate.total)} | {
        "by_operation": by_operation
    }


def describe(estimate: Estimate) -> str:
    total = estimate.total
    work = total.work
    lines = [
        f"  estimate {estimate.seconds * 1e3:,.1f} ms; {total.seconds * 1e3:,.1f} ms if serial",
        f"  {work.hbm_bytes / 1e9:,.0f} GB of HBM, {work.matmul_flops / 1e12:,.1f} TFLOP padded, "
        f"{work.expanded_weights / 1e9:,.1f}G weights expanded, "
        f"{work.scattered_rows:,.0f} rows scattered, {work.gathered_lines / 1e6:,.1f}M lines "
        f"gathered, {work.collectives:,.0f} collectives sending {work.link_bytes / 1e9:,.2f} GB",
        f"    {'operation':32}{'calls':>9}{'exposed ms':>12}{'hidden ms':>12}",
    ]
    by_time = sorted(estimate.by_operation.items(), key=lambda item: -item[1].exposed_seconds)
    for name, cost in by_time:
        if max(cost.seconds, cost.exposed_seconds) >= SMALLEST_SHARE * estimate.seconds:
            hidden = max(cost.seconds - cost.exposed_seconds, 0)
            times = f"{cost.exposed_seconds * 1e3:12.2f}{hidden * 1e3:12.2f}"
            lines.append(f"    {name:32}{cost.calls:9,.0f}{times}")
    return "\n".join(lines)


if __name__ == "__main__":
    import sys
    import time

    for name in sys.argv[1:] or ["A16", *"BCD"]:
        began = time.time()
        estimate = estimate_case(
            CASES[name[0]], glm52_fp8(), Slice(CHIPS["v7x"], 8), SizeOptions(), int(name[1:] or 1)
        )
        print(name, CASES[name[0]].title, f"({time.time() - began:.0f} s)")
        print(describe(estimate), flush=True)
