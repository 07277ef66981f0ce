"""Lowers the engine's prefill and decode programs for a TPU slice, from the model's config alone.

    python -m experiments.lower_tpu --model_path zai-org/GLM-5.2-FP8 --chip v7x --chips 8 --colocate

It takes the planner's flags. With --colocate both roles are lowered for one mesh, along with the
programs that move pages between their pools. Lowering stops before XLA's and Mosaic's TPU
compilers: it shows what the programs are made of, and nothing of their tiling. The times that it
prints for --cases are estimates, from `experiments.cost`.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import jax
from absl import flags
from absl.flags import FLAGS
from jax.extend.core import Jaxpr
from jax.sharding import Mesh
from jax.stages import Traced

from experiments import plan, report
from experiments.capacity import Slice
from experiments.cost.cases import CASES, estimate_case
from experiments.cost.fusion import COLLECTIVES
from experiments.cost.graph import equations
from experiments.tracing import SlicePrograms
from glm_jax.checkpoint.load import read_config
from glm_jax.config import Config
from serving.executor.packing import pack
from serving.executor.sizing import SizeOptions, Sizes
from serving.protocol.messages import BOTH_ROLES, Role

if TYPE_CHECKING:  # matplotlib is slow to import.
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Lowered:
    """One role's programs at their largest step, by name."""

    mesh: Mesh
    sizes: Sizes
    traces: dict[str, Jaxpr]
    texts: dict[str, str]


def lower(
    roles: Sequence[Role],
    config: Config,
    tpu_slice: Slice,
    options: SizeOptions,
    tp: int | None = None,
) -> dict[Role, Lowered]:
    """The programs of one role, or of both, on a mesh that covers `tpu_slice`."""
    programs = SlicePrograms(roles, config, tpu_slice, options, tp)
    traced = programs.handoff() if len(roles) > 1 else {roles[0]: {}}
    lowered = {}
    for role in roles:
        by_name = _largest_step(role, programs) | programs.checksums(role) | traced[role]
        traces = {name: program.jaxpr.jaxpr for name, program in by_name.items()}
        texts = {name: programs.lower(program) for name, program in by_name.items()}
        lowered[role] = Lowered(programs.mesh, programs.sizes[role], traces, texts)
    return lowered


def _largest_step(role: Role, programs: SlicePrograms) -> dict[str, Traced]:
    sizes = programs.sizes[role]
    if role == "decode":
        return programs.decode(sizes.buckets[-1])
    empty_step = pack([], programs.ranks, sizes.buckets[-1], sizes)
    return programs.prefill(empty_step.inputs, programs.prefill_programs.broadcasts[-1])


def summarize(lowered: Lowered) -> dict[str, Any]:
    """A call counts once where it is written, however often a loop runs it."""
    programs = {}
    for name, trace in lowered.traces.items():
        programs[name] = {
            "file": f"{name}.mlir",
            "kernels": _count_kernels(trace, lowered.texts[name]),
            "collectives": _count_collectives(trace, lowered.mesh),
        }
    sizes = lowered.sizes
    return {
        "mesh": list(lowered.mesh.axis_sizes),
        "context_length": sizes.context_length,
        "step": sizes.step,
        "weight_bytes_per_device": sizes.weight_bytes,
        "cache_bytes_per_device": sizes.pool_bytes,
        "total_bytes_per_device": sizes.total_bytes,
        "programs": programs,
    }


def _count_kernels(trace: Jaxpr, module_text: str) -> dict[str, Counter[str]]:
    """For each kernel in the module: its calls, and the most of each memory that one needs."""
    in_module = set(re.findall(r'kernel_name = "(\w+)"', module_text))
    kernels: dict[str, Counter[str]] = defaultdict(Counter)
    for equation in equations(trace):
        params = equation.params
        if "compiler_params" not in params:
            continue
        name = params.get("name", "")
        if name not in in_module:
            continue
        counts = kernels[name]
        counts["calls"] += 1
        for memory in ("vmem_bytes", "smem_bytes"):
            counts[memory] = max(counts[memory], int((params["metadata"] or {}).get(memory, 0)))
    return kernels


def _count_collectives(trace: Jaxpr, mesh: Mesh) -> dict[str, Counter[str]]:
    """For each kind of collective: the calls that span several devices, and their input bytes."""
    collectives: dict[str, Counter[str]] = defaultdict(Counter)
    for equation in equations(trace):
        name = equation.primitive.name
        if name not in COLLECTIVES:
            continue
        axes = jax.tree.leaves(equation.params.get("axes") or equation.params["axis_name"])
        if math.prod(mesh.shape[axis] for axis in axes) == 1:
            continue
        inputs = [cast(jax.core.ShapedArray, variable.aval) for variable in equation.invars]
        input_bytes = sum(array.size * array.dtype.itemsize for array in inputs)
        collectives[name].update(calls=1, input_bytes_per_device=input_bytes)
    return collectives


def describe(summary: dict[str, Any]) -> str:
    lines = []
    if summary["colocate"]:
        lines.append(_describe_mesh(summary, BOTH_ROLES))
    for role in BOTH_ROLES:
        if not summary["colocate"]:
            lines.append(_describe_mesh(summary, [role]))
        for program in summary[role]["programs"].values():
            lines.append(f"  {program['file']}")
            for kind in ("kernels", "collectives"):
                calls = [f"{name} x{counts['calls']}" for name, counts in program[kind].items()]
                lines.append(f"    {kind:12}{', '.join(calls) or 'none'}")
    return "\n".join(lines)


def _describe_mesh(summary: dict[str, Any], roles: Sequence[Role]) -> str:
    data, tp = summary[roles[0]]["mesh"]
    context = summary[roles[0]]["context_length"]
    memory = plan.describe_memory([summary[role] for role in roles])
    return (
        f"{' and '.join(roles)} on a {data} x {tp} mesh, context {context:,}: a device has {memory}"
    )


def plot(summary: dict[str, Any]) -> "Figure":
    figure = report.figure(2)
    chips = f"{summary['chips']} {summary['chip']} chips"
    figure.suptitle(f"{summary['model_path']}, lowered for {chips}")
    for axes, role in zip(figure.axes, BOTH_ROLES, strict=True):
        for program in summary[role]["programs"].values():
            kernels = program["kernels"]
            vmem_mib = [kernel["vmem_bytes"] / 2**20 for kernel in kernels.values()]
            axes.barh(list(kernels), vmem_mib, color="C0")
        axes.set(title=role, xlabel="MiB of VMEM, computed from block shapes")
    return figure


def main(folder: Path) -> None:
    engine = plan.requested_engine()
    tp = plan.requested_tp()
    config = read_config(engine.model_path, engine.dtype)
    tpu_slice = plan.requested_slice(engine)
    roles_by_mesh = [BOTH_ROLES] if FLAGS.colocate else [(role,) for role in BOTH_ROLES]
    lowered: dict[Role, Lowered] = {}
    for roles in roles_by_mesh:
        lowered |= lower(roles, config, tpu_slice, engine.options, tp)

    summary = {
        "model_path": engine.model_path,
        "chip": FLAGS.chip,
        "chips": tpu_slice.chips,
        "colocate": FLAGS.colocate,
    }
    for role in BOTH_ROLES:
        summary[role] = summarize(lowered[role])
        for name, text in lowered[role].texts.items():
            (folder / f"{name}.mlir").write_text(text)
    print(describe(summary))

    summary["rates"] = asdict(tpu_slice.chip.rates)
    summary["cases"] = {}
    for name in FLAGS.cases:
        roles = plan.roles_beside(CASES[name].role, FLAGS.colocate)
        result = estimate_case(CASES[name], roles, config, tpu_slice, engine.options, tp)
        summary["cases"][name] = result.summary()
        print(f"\n{name}. {result}", flush=True)
    print(f"\nTimes are estimates, at these assumed rates for a device:\n{tpu_slice.chip.rates}")
    print("Lowered only: no TPU compiler has seen these programs, and none was run.")
    report.save(folder, "lower_tpu", summary, plot(summary))


if __name__ == "__main__":
    plan.define_flags()
    flags.DEFINE_list("cases", list(CASES), "The loads to estimate: see docs/estimates.md.")
    flags.register_validator(
        "cases", lambda names: set(names) <= set(CASES), f"the cases are {', '.join(CASES)}"
    )
    report.start(main)
