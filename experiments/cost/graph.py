"""A traced program as flat blocks of operations.

Calls are inlined and unused results are dropped, as XLA does. Only a loop or a branch keeps blocks
of its own, and those matter: nothing inside one overlaps anything else inside another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "shard_map")


@dataclass(eq=False)
class Array:
    """One device's share of a value."""

    aval: Any
    producer: "Node | None" = None  # None for a constant, or for an input of the block.
    constant: np.ndarray | None = None
    # The inlined calls that return it, each with its place among their results.
    result_of: list[tuple[JaxprEqn, int]] = field(default_factory=list)


@dataclass(eq=False)
class Node:
    equation: JaxprEqn
    inputs: list[Array]
    outputs: list[Array] = field(default_factory=list)
    # A `while`'s condition and body, a `scan`'s body, or a `cond`'s branches.
    blocks: list["Block"] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def is_kernel(self) -> bool:
        return "compiler_params" in self.params

    @property
    def scalars(self) -> list[Array]:
        """A TensorCore kernel's scalar arguments, which follow the traced sizes of its grid."""
        mapping = self.params["grid_mapping"]
        return self.inputs[mapping.num_dynamic_grid_bounds :][: mapping.num_index_operands]


@dataclass(eq=False)
class Block:
    inputs: list[Array]
    nodes: list[Node]  # Each comes after those that it reads.
    outputs: list[Array]


def block_of(jaxpr: Jaxpr | ClosedJaxpr) -> Block:
    inputs = [Array(variable.aval) for variable in jaxpr.invars]
    nodes: list[Node] = []
    outputs = _inline(jaxpr, inputs, nodes)
    return Block(inputs, _used(nodes, outputs), outputs)


def _inline(jaxpr: Any, inputs: Sequence[Array], nodes: list[Node]) -> list[Array]:
    """Appends the operations of `jaxpr` to `nodes`, and gives its results."""
    arrays = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True):
        arrays[variable] = _constant(variable.aval, constant)

    def array_of(atom: Any) -> Array:
        return _constant(atom.aval, atom.val) if isinstance(atom, Literal) else arrays[atom]

    for equation in jaxpr.eqns:
        operands = [array_of(atom) for atom in equation.invars]
        if equation.primitive.name in CALLS:
            results = _inline_call(equation, operands, nodes)
        else:
            node = Node(equation, operands, blocks=_blocks_in(equation))
            node.outputs = [Array(variable.aval, node) for variable in equation.outvars]
            nodes.append(node)
            results = node.outputs
        arrays.update(zip(equation.outvars, results, strict=True))
    return [array_of(atom) for atom in jaxpr.outvars]


def _inline_call(equation: JaxprEqn, operands: Sequence[Array], nodes: list[Node]) -> list[Array]:
    callee = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    if equation.primitive.name == "shard_map":
        for operand, shard in zip(operands, callee.invars, strict=True):
            operand.aval = shard.aval
    results = _inline(callee, operands, nodes)
    if equation.primitive.name == "jit":
        for place, result in enumerate(results):
            result.result_of.append((equation, place))
    return results


def _constant(aval: Any, value: Any) -> Array:
    return Array(aval, constant=np.asarray(value, aval.dtype))


def _blocks_in(equation: JaxprEqn) -> list[Block]:
    params = equation.params
    match equation.primitive.name:
        case "while":
            return [block_of(params["cond_jaxpr"]), block_of(params["body_jaxpr"])]
        case "scan":
            return [block_of(params["jaxpr"])]
        case "cond":
            return [block_of(branch) for branch in params["branches"]]
    return []


def _used(nodes: Sequence[Node], outputs: Sequence[Array]) -> list[Node]:
    needed = {array.producer for array in outputs}
    for node in reversed(nodes):
        if node in needed:
            needed.update(array.producer for array in node.inputs)
    return [node for node in nodes if node in needed]


def equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Every equation, including those inside loops, branches and kernels."""
    found = []
    for equation in jaxpr.eqns:
        found.append(equation)
        for inner in jaxprs_in_params(equation.params):
            found += equations(inner)
    return found
