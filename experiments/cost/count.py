"""Counts a traced program's work on one device, loop trips included, and estimates its time."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from experiments.cost import timeline
from experiments.cost.fusion import Operation, operations_of
from experiments.cost.graph import Block, Node, block_of, equations
from experiments.cost.rates import Rates
from experiments.cost.values import Lazy, Run, StandIn, unknown
from glm_jax.kernels.work import KernelWork, Work, matmul_flops

SHARED_HBM = "waiting for HBM"  # What units that work at once lose by sharing it.


@dataclass(frozen=True)
class Cost:
    calls: float = 0
    work: Work = field(default_factory=Work)
    seconds: float = 0  # If nothing overlapped.
    exposed_seconds: float = 0  # What is left after all that can overlap has.

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __mul__(self, times: float) -> "Cost":
        return Cost(**{name: value * times for name, value in vars(self).items()})


@dataclass
class Estimate:
    by_operation: dict[str, Cost] = field(default_factory=dict)

    @property
    def total(self) -> Cost:
        return sum(self.by_operation.values(), Cost())

    @property
    def seconds(self) -> float:
        return self.total.exposed_seconds

    def add(self, name: str, cost: Cost) -> None:
        self.by_operation[name] = self.by_operation.get(name, Cost()) + cost

    def include(self, other: "Estimate", times: float = 1) -> None:
        for name, cost in other.by_operation.items():
            self.add(name, cost * times)


class Counter:
    """For one traced program, which may be counted on many inputs."""

    def __init__(self, program: ClosedJaxpr, axis_sizes: Mapping[str, int], rates: Rates) -> None:
        self._block = block_of(program)
        self._rates = rates
        self._operations_of = functools.cache(lambda block: operations_of(block, axis_sizes))
        self._fixed_estimates: dict[Block, Estimate] = {}

    def count(
        self, arguments: Sequence[Any], stand_ins: Mapping[str, StandIn]
    ) -> tuple[Estimate, list[Lazy]]:
        """The estimate, and the program's results for a later program's `arguments`.

        `arguments` are flat. Each is a NumPy array, an earlier result, or else taken as unknown.
        """
        shapes = [array.aval.shape for array in self._block.inputs]
        run = Run(self._block, list(map(_first_shard, arguments, shapes)), stand_ins)
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return self._count_block(run), run.outputs

    def _count_block(self, run: Run) -> Estimate:
        if run.block in self._fixed_estimates:
            return self._fixed_estimates[run.block]
        estimate = Estimate()
        operations = self._operations_of(run.block)
        works = {}
        seconds = {}
        for operation in operations:
            node = operation.node
            if node.blocks:
                inner = self._count_runs(run.inner_runs(node))
                estimate.include(inner)
                seconds[operation] = inner.seconds
            else:
                works[operation] = _kernel_work(node, run) if node.is_kernel else operation.work
                seconds[operation] = self._rates.seconds(works[operation])

        exposed = timeline.exposed_seconds(seconds)
        for operation, work in works.items():
            estimate.add(operation.name, Cost(1, work, seconds[operation], exposed[operation]))
        hbm_seconds = estimate.total.work.hbm_bytes / self._rates.hbm_bytes_per_second
        if hbm_seconds > estimate.seconds * 1.0001:
            estimate.add(SHARED_HBM, Cost(exposed_seconds=hbm_seconds - estimate.seconds))

        if not any(map(_depends_on_values, operations)):
            self._fixed_estimates[run.block] = estimate
        return estimate

    def _count_runs(self, runs: Iterable[Run]) -> Estimate:
        estimate = Estimate()
        for run in runs:
            estimate.include(self._count_block(run))
        return estimate


def _first_shard(argument: Any, shape: tuple[int, ...]) -> Lazy:
    if isinstance(argument, np.ndarray):
        return lambda: argument[tuple(map(slice, shape))]
    return argument if callable(argument) else unknown


def _depends_on_values(operation: Operation) -> bool:
    return bool(operation.node.blocks) or operation.node.is_kernel


def _kernel_work(node: Node, run: Run) -> Work:
    metadata = node.params["metadata"] or {}
    if "work" not in metadata:
        return _work_of_blocks(node, run)
    stated = KernelWork.from_metadata(metadata)
    work = stated.fixed
    for place, unit in stated.per_scalar.items():
        scalars = node.inputs[node.params["grid_mapping"].num_dynamic_grid_bounds :]
        work += unit * float(np.sum(np.asarray(run.value(scalars[place]))))
    return work


def _work_of_blocks(node: Node, run: Run) -> Work:
    """For JAX's own kernels: at every point of the grid, each block moves and one product runs."""
    mapping = node.params["grid_mapping"]
    fixed_points = math.prod(size for size in mapping.grid if isinstance(size, int))
    traced_sizes = node.inputs[: mapping.num_dynamic_grid_bounds]
    points = fixed_points * math.prod(int(run.value(size)) for size in traced_sizes)

    blocks = [block.block_aval for block in mapping.block_mappings]
    block_bytes = sum(block.size * block.dtype.itemsize for block in blocks)
    body = equations(node.params["jaxpr"])
    product: Any = next(equation for equation in body if equation.primitive.name == "dot_general")
    left = product.invars[0].aval
    rows, columns = product.outvars[0].aval.shape
    flops = matmul_flops(rows, left.size // rows, columns, left.dtype)
    return Work(block_bytes, flops) * points
