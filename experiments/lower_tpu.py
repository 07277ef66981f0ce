"""Lowers the engine's prefill and decode programs for a TPU slice, from the model's config alone.

    python -m experiments.lower_tpu --model_path zai-org/GLM-5.2-FP8 --chip v7x --chips 8 --context_length 200000

It takes the workers' own flags. Lowering stops before XLA's and Mosaic's TPU compilers: it shows what the programs
are made of, and nothing of their tiling or their speed.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from absl import flags
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.sharding import NamedSharding

from experiments import plan, report
from experiments.capacity import ROLES, Slice, choose_tp
from experiments.chips import CHIPS
from glm_jax.checkpoint.load import read_config
from glm_jax.config import Config
from glm_jax.decode import decode_program
from glm_jax.kernels.choice import choose
from glm_jax.model import Glm, abstract_model
from glm_jax.prefill import PrefillPrograms
from kvstore.pool import pool_shape
from serving.executor.decode import decode_rows, empty_request_states
from serving.executor.packing import pack
from serving.executor.sizing import SizeOptions, Sizes
from serving.protocol.messages import Role
from serving.worker import launch
from sharding.mesh import BY_RANK, DATA, abstract_on

COLLECTIVES = ("psum", "all_gather", "reduce_scatter", "all_to_all", "ppermute")


@dataclass(frozen=True)
class Lowered:
    """One role's programs at their largest step."""

    mesh: Any
    sizes: Sizes
    traces: dict[str, Jaxpr]
    texts: dict[str, str]


def lower(
    role: Role, config: Config, where: Slice, options: SizeOptions, tp: int | None = None
) -> Lowered:
    with jax.sharding.use_abstract_mesh(where.chip.mesh()):
        kernels = choose(where.kernels, config, options.page_size, "tpu")
    tp = choose_tp(role, config, where, options, tp)
    mesh = where.chip.mesh(where.devices // tp, tp)
    sizes = where.size(role, config, tp, options)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = (_prefill if role == "prefill" else _decode)(
            abstract_model(config, mesh, kernels), mesh, sizes
        )
        texts = {
            name: each.lower(lowering_platforms=("tpu",)).as_text() for name, each in traced.items()
        }
    return Lowered(mesh, sizes, {name: each.jaxpr.jaxpr for name, each in traced.items()}, texts)


def _decode(model: Glm, mesh: Any, sizes: Sizes) -> dict[str, Any]:
    count = mesh.shape[DATA] * sizes.buckets[-1]
    inputs = abstract_on(
        (empty_request_states(model.config, count), decode_rows({}, count, sizes.context_pages)),
        mesh,
        BY_RANK,
    )
    step = decode_program(model, mesh, model.config.vocab_size, sizes.layout, sizes.drafts)
    return {"decode": step.trace(jax.tree.leaves(model), _pools(mesh, sizes), *inputs)}


def _prefill(model: Glm, mesh: Any, sizes: Sizes) -> dict[str, Any]:
    programs = PrefillPrograms(model, mesh, sizes.split, model.config.vocab_size, sizes.layout)
    packed = pack([], mesh.shape[DATA], sizes.buckets[-1], sizes)
    return programs.trace(_pools(mesh, sizes), packed.inputs)


def _pools(mesh: Any, sizes: Sizes) -> Any:
    layout = sizes.layout
    sharding = NamedSharding(mesh, BY_RANK)
    shape = functools.partial(
        pool_shape, layout, split=sizes.split, ranks=mesh.shape[DATA], pages=sizes.pages
    )
    return {
        p.name: jax.ShapeDtypeStruct(shape(p), layout.stored_dtype(p), sharding=sharding)
        for p in layout.parts
    }


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Those inside loops, branches and kernels too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def summarize(lowered: Lowered) -> dict[str, Any]:
    sizes = lowered.sizes
    (data, tp) = lowered.mesh.axis_sizes
    return {
        "mesh": [data, tp],
        "context_length": sizes.context_length,
        "step": sizes.step,
        "weight_bytes_per_device": sizes.weight_bytes,
        "cache_bytes_per_device": sizes.pool_bytes,
        "total_bytes_per_device": sizes.total_bytes,
        "programs": {name: _contents(lowered, name) for name in lowered.texts},
    }


def _contents(lowered: Lowered, name: str) -> dict[str, Any]:
    """A call counts once where it is written, however often a loop runs it."""
    in_module = set(re.findall(r'kernel_name = "(\w+)"', lowered.texts[name]))
    kernels: dict[str, Counter[str]] = {}
    collectives: dict[str, Counter[str]] = {}
    for equation in equations(lowered.traces[name]):
        params = equation.params
        if equation.primitive.name in COLLECTIVES:
            axes = jax.tree.leaves(params.get("axes") or params["axis_name"])
            if math.prod(lowered.mesh.shape[axis] for axis in axes) > 1:
                size = sum(v.aval.size * v.aval.dtype.itemsize for v in equation.invars)  # type: ignore[attr-defined]
                collectives.setdefault(equation.primitive.name, Counter()).update(
                    calls=1, input_bytes_per_device=size
                )
        elif "compiler_params" in params and (params.get("name") or "kernel") in in_module:
            kernel = kernels.setdefault(
                params["name"] or "megablox", Counter()
            )  # JAX's own kernel has no name.
            kernel["calls"] += 1
            kernel |= Counter(
                {memory: int(size) for memory, size in (params["metadata"] or {}).items()}
            )
    return {"file": f"{name}.mlir", "kernels": kernels, "collectives": collectives}


def describe(found: dict[str, Any]) -> str:
    lines = []
    for role in ROLES:
        r = found[role]
        weights, cache, total = (
            r[f"{name}_bytes_per_device"] / 1e9 for name in ("weight", "cache", "total")
        )
        lines.append(
            f"{role} on a {r['mesh'][0]} x {r['mesh'][1]} mesh, context {r['context_length']:,}: a device has "
            f"{weights:.1f} GB of weights, {cache:.1f} GB of cache, {total:.1f} GB in all"
        )
        for program in r["programs"].values():
            lines.append(f"  {program['file']}")
            for kind in ("kernels", "collectives"):
                calls = ", ".join(
                    f"{name} x{each['calls']}" for name, each in program[kind].items()
                )
                lines.append(f"    {kind:12}{calls or 'none'}")
    return "\n".join(
        [*lines, "Lowered only: no TPU compiler has seen these programs, and none was run."]
    )


def plot(found: dict[str, Any]) -> Any:
    figure = report.figure(2)
    figure.suptitle(f"{found['model_path']}, lowered for {found['chips']} {found['chip']} chips")
    for axes, role in zip(figure.axes, ROLES, strict=True):
        for program in found[role]["programs"].values():
            needs = {
                name: kernel["vmem_bytes"] / 2**20 for name, kernel in program["kernels"].items()
            }
            axes.barh(list(needs), list(needs.values()), color="C0")
        axes.set(title=role, xlabel="MiB of VMEM, computed from block shapes")
    return figure


def main(folder: Path) -> None:
    worker = launch.worker_config((), "")
    given = flags.FLAGS
    config = read_config(worker.model_path, worker.dtype)
    where = Slice(CHIPS[given.chip], given.chips, worker.kernels)
    lowered = {role: lower(role, config, where, worker.options, plan.given_tp()) for role in ROLES}
    found = {"model_path": worker.model_path, "chip": given.chip, "chips": where.chips}
    found |= {role: summarize(lowered[role]) for role in ROLES}
    print(describe(found))
    for each in lowered.values():
        for name, text in each.texts.items():
            (folder / f"{name}.mlir").write_text(text)
    report.save(folder, "lower_tpu", found, plot(found))


if __name__ == "__main__":
    plan.define_flags()
    report.start(main)
