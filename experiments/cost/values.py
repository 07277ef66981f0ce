"""Computes the few values of a program that decide its work: trips, branches, kernels' scalars.

They follow from a step's positions and page counts, so the program's own operations compute them,
on the CPU, and only when one is asked for. The weights and the pools are never needed. Values are
those of the first device, and the other devices are taken to have the same.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from experiments.cost.graph import Array, Block, Node

type Lazy = Callable[[], np.ndarray]
type Operands = Sequence[np.ndarray]
# Gives typical results for a named call or kernel whose real ones depend on the weights. It is
# given the call and, if that is a kernel, its scalars.
type StandIn = Callable[[JaxprEqn, Operands], Sequence[np.ndarray]]


class UnknownValue(Exception):
    """The work depends on the weights or the cache, and nothing stands in for them."""


def unknown() -> np.ndarray:
    raise UnknownValue


class Evaluator:
    """Computes nodes. It remembers the results, since a loop's trips mostly repeat them."""

    def __init__(self, stand_ins: Mapping[str, StandIn]) -> None:
        self.stand_ins = stand_ins
        # Operands are known by their identity, and kept so that no other can take it.
        self._known: dict[tuple[Any, ...], tuple[Operands, list[np.ndarray]]] = {}

    def results(self, node: Node, operands: Operands) -> list[np.ndarray]:
        key = (node, *map(id, operands))
        if key not in self._known:
            self._known[key] = (operands, list(map(np.asarray, self._compute(node, operands))))
        return self._known[key][1]

    def _compute(self, node: Node, operands: Operands) -> Sequence[Any]:
        if node.is_kernel:
            return self.stand_ins[node.params["name"]](node.equation, operands)
        if node.kind == "axis_index":
            return [np.int32(0)]
        if node.kind == "pmax":
            return operands
        params = dict(node.params)
        for key in params.keys() & {"sharding", "out_sharding"}:
            params[key] = None  # It names the slice's mesh, which is not here.
        primitive = node.equation.primitive
        results = primitive.bind(*operands, **params)
        return results if primitive.multiple_results else [results]


class Run:
    """One execution of a block."""

    def __init__(self, block: Block, inputs: Sequence[Lazy], evaluator: Evaluator) -> None:
        self.block = block
        self._inputs = dict(zip(block.inputs, inputs, strict=True))
        self._evaluator = evaluator
        self._values: dict[Array, np.ndarray] = {}
        self._inner_runs: dict[Node, list[Run]] = {}

    @property
    def outputs(self) -> list[Lazy]:
        return self._lazy(self.block.outputs)

    def value(self, array: Array) -> np.ndarray:
        if array not in self._values:
            self._values[array] = self._compute(array)
        return self._values[array]

    def inner_runs(self, node: Node) -> list["Run"]:
        """Each trip of a loop's body, or the branch that a `cond` takes."""
        if node not in self._inner_runs:
            runs = {"while": self._run_while, "scan": self._run_scan, "cond": self._run_cond}
            self._inner_runs[node] = runs[node.kind](node, self._lazy(node.inputs))
        return self._inner_runs[node]

    def _lazy(self, arrays: Sequence[Array]) -> list[Lazy]:
        return [functools.partial(self.value, array) for array in arrays]

    def _compute(self, array: Array) -> np.ndarray:
        node = array.producer
        if node is None:
            return self._inputs[array]() if array.constant is None else array.constant
        for call, place in array.result_of:
            if stand_in := self._evaluator.stand_ins.get(call.params["name"]):
                return stand_in(call, [])[place]
        place = node.outputs.index(array)
        if node.blocks:
            runs = self.inner_runs(node)
            if runs:
                return runs[-1].outputs[place]()
            return self.value(node.inputs[place - len(node.outputs)])  # A loop of no trips.
        operands = node.scalars if node.is_kernel else node.inputs
        return self._evaluator.results(node, list(map(self.value, operands)))[place]

    def _run_cond(self, node: Node, inputs: list[Lazy]) -> list["Run"]:
        branch, *operands = inputs
        return [Run(node.blocks[int(branch())], operands, self._evaluator)]

    def _run_while(self, node: Node, inputs: list[Lazy]) -> list["Run"]:
        condition, body = node.blocks
        first_body_constant = node.params["cond_nconsts"]
        first_carried = first_body_constant + node.params["body_nconsts"]
        condition_constants = inputs[:first_body_constant]
        body_constants = inputs[first_body_constant:first_carried]
        carried = inputs[first_carried:]
        trips = []
        while Run(condition, condition_constants + carried, self._evaluator).outputs[0]():
            trips.append(Run(body, body_constants + carried, self._evaluator))
            carried = trips[-1].outputs
        return trips

    def _run_scan(self, node: Node, inputs: list[Lazy]) -> list["Run"]:
        """A `fori_loop` of a fixed length, which carries all that it gives."""
        first_carried = len(inputs) - len(node.outputs)
        carried = inputs[first_carried:]
        trips = []
        for _ in range(node.params["length"]):
            trips.append(Run(node.blocks[0], inputs[:first_carried] + carried, self._evaluator))
            carried = trips[-1].outputs
        return trips
