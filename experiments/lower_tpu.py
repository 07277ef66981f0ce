"""Lowers the engine's prefill and decode programs for a TPU slice, from the model's config alone.

    python -m experiments.lower_tpu --model_path zai-org/GLM-5.2-FP8 --chip v7x --chips 8 --colocate

It takes the planner's flags. With --colocate both roles are lowered for one mesh, along with the
programs that move pages between their pools. Lowering stops before XLA's and Mosaic's TPU
compilers: it shows what the programs are made of, and nothing of their tiling or their speed.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import jax
import numpy as np
from absl.flags import FLAGS
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.sharding import Mesh, NamedSharding
from jax.stages import Traced

from experiments import plan, report
from experiments.capacity import Slice, choose_tp
from experiments.chips import CHIPS
from glm_jax.checkpoint.load import read_config
from glm_jax.config import Config
from glm_jax.decode import decode_program
from glm_jax.kernels.choice import choose
from glm_jax.model import Glm, abstract_model
from glm_jax.prefill import PrefillPrograms
from kvstore import parcels
from kvstore.collective import collective_programs
from kvstore.commit import target_pages
from kvstore.pool import pool_shape, read_program
from serving.executor.decode import decode_rows, empty_request_states
from serving.executor.packing import pack
from serving.executor.sizing import SizeOptions, Sizes
from serving.protocol.messages import BOTH_ROLES, Role
from sharding.mesh import BY_RANK, DATA, EVERYWHERE, abstract_on

if TYPE_CHECKING:  # matplotlib is slow to import.
    from matplotlib.figure import Figure

COLLECTIVES = ("psum", "all_gather", "reduce_scatter", "all_to_all", "ppermute")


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
    with jax.sharding.use_abstract_mesh(tpu_slice.chip.mesh()):
        kernels = choose(tpu_slice.kernels, config, options.page_size, "tpu")
    tp = choose_tp(roles, config, tpu_slice, options, tp)
    sizes = tpu_slice.size_roles(roles, config, tp, options)
    abstract_mesh = tpu_slice.chip.mesh(tpu_slice.devices // tp, tp)
    mesh = cast(Mesh, abstract_mesh)  # Tracing needs only a mesh's shape, not its devices.

    with jax.sharding.use_abstract_mesh(abstract_mesh):
        model = abstract_model(config, abstract_mesh, kernels)
        traced: dict[Role, dict[str, Traced]] = {}
        if "prefill" in roles:
            traced["prefill"] = _trace_prefill(model, mesh, sizes["prefill"])
        if "decode" in roles:
            traced["decode"] = _trace_decode(model, mesh, sizes["decode"])
        if len(roles) > 1:
            for role, programs in _trace_handoff(mesh, sizes["prefill"], sizes["decode"]).items():
                traced[role] |= programs
        return {role: _lower_for_tpu(traced[role], mesh, sizes[role]) for role in roles}


def _lower_for_tpu(programs: dict[str, Traced], mesh: Mesh, sizes: Sizes) -> Lowered:
    traces = {}
    texts = {}
    for name, program in programs.items():
        traces[name] = program.jaxpr.jaxpr
        texts[name] = program.lower(lowering_platforms=("tpu",)).as_text()
    return Lowered(mesh, sizes, traces, texts)


def _trace_prefill(model: Glm, mesh: Mesh, sizes: Sizes) -> dict[str, Traced]:
    programs = PrefillPrograms(
        model, mesh, sizes.split, model.config.vocab_size, sizes.layout, sizes.broadcast_buckets
    )
    empty_step = pack([], mesh.shape[DATA], sizes.buckets[-1], sizes)
    return programs.trace(_abstract_pool(mesh, sizes), empty_step.inputs)


def _trace_decode(model: Glm, mesh: Mesh, sizes: Sizes) -> dict[str, Traced]:
    num_requests = mesh.shape[DATA] * sizes.buckets[-1]
    states = abstract_on(empty_request_states(model.config, num_requests), mesh, BY_RANK)
    rows = abstract_on(decode_rows({}, num_requests, sizes.context_pages), mesh, BY_RANK)
    step = decode_program(model, mesh, model.config.vocab_size, sizes.layout, sizes.drafts)
    pool = _abstract_pool(mesh, sizes)
    return {"decode": step.trace(jax.tree.leaves(model), pool, states, rows)}


def _trace_handoff(mesh: Mesh, prefill: Sizes, decode: Sizes) -> dict[Role, dict[str, Traced]]:
    """The programs that take the largest parcel from prefill's pool to decode's, on one mesh."""
    pages = range(max(parcels.SIZES))
    source_pages = abstract_on(np.array(pages, np.int32), mesh, EVERYWHERE)
    read = read_program(mesh).trace(_abstract_pool(mesh, prefill), source_pages)

    parcel = abstract_on(read.out_info, mesh, BY_RANK)
    targets = abstract_on(target_pages(mesh.shape[DATA], 0, pages), mesh, BY_RANK)
    decode_pool = _abstract_pool(mesh, decode)
    programs = collective_programs(prefill.layout, prefill.split, mesh)
    return {
        "prefill": {"handoff_read": read},
        "decode": {
            "handoff_commit": programs.commit.trace(decode_pool, targets, parcel),
            "handoff_compare": programs.compare.trace(decode_pool, targets, parcel),
        },
    }


def _abstract_pool(mesh: Mesh, sizes: Sizes) -> dict[str, Any]:
    """What stands in for `DevicePool.arrays`, with nothing allocated."""
    layout = sizes.layout
    sharding = NamedSharding(mesh, BY_RANK)
    pool = {}
    for part in layout.parts:
        shape = pool_shape(layout, part, sizes.split, mesh.shape[DATA], sizes.pages)
        pool[part.name] = jax.ShapeDtypeStruct(shape, layout.stored_dtype(part), sharding=sharding)
    return pool


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, including those inside loops, branches and kernels."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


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
        # JAX's own megablox kernel has no name, and the module calls it "kernel".
        name = params.get("name")
        if (name or "kernel") not in in_module:
            continue
        counts = kernels[name or "megablox"]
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
    lines.append("Lowered only: no TPU compiler has seen these programs, and none was run.")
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
    tpu_slice = Slice(CHIPS[FLAGS.chip], FLAGS.chips, engine.kernels)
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
    report.save(folder, "lower_tpu", summary, plot(summary))


if __name__ == "__main__":
    plan.define_flags()
    report.start(main)
