"""Counts a traced program's work on one device, loop trips included, and estimates its time."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from experiments.cost import timeline
from experiments.cost.fusion import operations_of
from experiments.cost.graph import Block, Node, block_of
from experiments.cost.rates import Rates
from experiments.cost.values import Evaluator, Lazy, Run, StandIn, unknown
from glm_jax.kernels.work import KernelWork, Work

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


@dataclass(eq=False)
class Estimate:
    by_operation: dict[str, Cost] = field(default_factory=dict)

    @property
    def total(self) -> Cost:
        return sum(self.by_operation.values(), Cost())

    @property
    def seconds(self) -> float:
        return self.total.exposed_seconds

    def slowest_first(self) -> dict[str, Cost]:
        return dict(sorted(self.by_operation.items(), key=lambda item: -item[1].exposed_seconds))

    def add(self, name: str, cost: Cost) -> None:
        self.by_operation[name] = self.by_operation.get(name, Cost()) + cost

    def include(self, other: "Estimate", times: float = 1) -> None:
        for name, cost in other.by_operation.items():
            self.add(name, cost * times)


# Each distinct trip of a loop, and how often it runs.
type Trips = tuple[tuple[Estimate, int], ...]


class ProgramCounter:
    """For one traced program, which may be counted on many inputs."""

    def __init__(self, program: ClosedJaxpr, axis_sizes: Mapping[str, int], rates: Rates) -> None:
        self._block = block_of(program)
        self._rates = rates
        self._operations_of = functools.cache(lambda block: operations_of(block, axis_sizes))
        self._estimate = functools.cache(self._schedule)  # Most trips of a loop are alike.

    def count(
        self, arguments: Sequence[Any], stand_ins: Mapping[str, StandIn]
    ) -> tuple[Estimate, list[Lazy]]:
        """The estimate, and the program's results for a later program's `arguments`.

        `arguments` are flat. Each is a NumPy array, an earlier result, or else taken as unknown.
        """
        shapes = [array.aval.shape for array in self._block.inputs]
        run = Run(self._block, list(map(_first_shard, arguments, shapes)), Evaluator(stand_ins))
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return self._count_block(run), run.outputs

    def _count_block(self, run: Run) -> Estimate:
        dynamic_costs: list[Work | Trips] = []
        for operation in self._operations_of(run.block):
            if operation.node.blocks:
                trips = map(self._count_block, run.inner_runs(operation.node))
                dynamic_costs.append(tuple(collections.Counter(trips).items()))
            elif operation.node.is_kernel:
                dynamic_costs.append(_kernel_work(operation.node, run))
        return self._estimate(run.block, tuple(dynamic_costs))

    def _schedule(self, block: Block, dynamic_costs: Sequence[Work | Trips]) -> Estimate:
        """`dynamic_costs` are those of the block's kernels, loops and branches, in order."""
        estimate = Estimate()
        remaining = iter(dynamic_costs)
        works = {}
        seconds = {}
        for operation in self._operations_of(block):
            is_dynamic = operation.node.blocks or operation.node.is_kernel
            cost = next(remaining) if is_dynamic else operation.work
            if isinstance(cost, Work):
                works[operation] = cost
                seconds[operation] = self._rates.seconds(cost)
                continue
            seconds[operation] = sum(trip.seconds * times for trip, times in cost)
            for trip, times in cost:
                estimate.include(trip, times)

        exposed = timeline.exposed_seconds(seconds)
        for operation, work in works.items():
            estimate.add(operation.name, Cost(1, work, seconds[operation], exposed[operation]))
        hbm_seconds = estimate.total.work.hbm_bytes / self._rates.hbm_bytes_per_second
        if hbm_seconds > estimate.seconds and not math.isclose(hbm_seconds, estimate.seconds):
            estimate.add(SHARED_HBM, Cost(exposed_seconds=hbm_seconds - estimate.seconds))
        return estimate


def _first_shard(argument: Any, shape: tuple[int, ...]) -> Lazy:
    if isinstance(argument, np.ndarray):
        shard = np.asarray(argument[tuple(map(slice, shape))])
        return lambda: shard
    return argument if callable(argument) else unknown


def _kernel_work(node: Node, run: Run) -> Work:
    stated = KernelWork.from_metadata(node.params["metadata"])
    work = stated.fixed
    for place, unit in stated.per_scalar.items():
        work += unit * float(run.value(node.scalars[place]).sum())
    return work
