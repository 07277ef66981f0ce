"""Groups a block's nodes into the operations that XLA would run, and counts their work.

Elementwise and shape operations fuse into whatever reads them, so they cost only their traffic.
They run alone only where a kernel, a collective, a loop or the block's end needs their result in
memory. Every result is taken to go through HBM.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jax

from experiments.cost.graph import Array, Block, Node
from glm_jax.kernels.work import Work, matmul_flops, size_in_bytes
from kvstore.packed_rows import FP8, LANES, SUBLANES

CORE = "core"
SPARSE_CORE = "sparse core"
LINK = "link"

# How many times a collective sends each byte of its larger end, around a ring.
COLLECTIVES = {"psum": 2, "pmax": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}
# XLA drops these where they leave the values, and their order, as they are.
REARRANGEMENTS = ("reshape", "squeeze", "broadcast_in_dim", "pad", "slice", "convert_element_type")
SLICES = ("slice", "dynamic_slice", "split")
SORTS = ("sort", "top_k")
REDUCTIONS = ("reduce", "argm", "cum")  # The starts of their names.


@dataclass(eq=False)
class Operation:
    """What the device runs as one. The work of a kernel, a loop or a branch is counted later."""

    name: str
    node: Node
    units: list[str] = field(default_factory=lambda: [CORE])  # Those that it keeps busy.
    work: Work = field(default_factory=Work)
    waits_for: list["Operation"] = field(default_factory=list)


def operations_of(block: Block, axis_sizes: Mapping[str, int]) -> list[Operation]:
    """Each comes after those that it waits for."""
    fusion = _Fusion(axis_sizes)
    for node in block.nodes:
        fusion.add(node)
    for array in block.outputs:
        fusion.store(array)
    return list(fusion.operations.values())


class _Fusion:
    def __init__(self, axis_sizes: Mapping[str, int]) -> None:
        self._axis_sizes = axis_sizes
        # By the node that it runs or, for fused nodes that run alone, by the array that it stores.
        self.operations: dict[Node | Array, Operation] = {}

    def add(self, node: Node) -> None:
        operation = self._unfused(node)
        if operation:
            self.operations[node] = operation

    def store(self, array: Array) -> list[Operation]:
        """Has `array` written to memory, and gives the operation that does it, if one must."""
        node = array.producer
        if node is None:
            return []
        if node in self.operations:
            return [self.operations[node]]
        if self._moves_nothing(node):
            return self.store(node.inputs[0])
        if array not in self.operations:
            operation = Operation("xla elementwise", node, work=_written(array))
            self._read_fused(operation, [array])
            self.operations[array] = operation
        return [self.operations[array]]

    def _unfused(self, node: Node) -> Operation | None:
        """The operation for a node that cannot fuse into its readers."""
        stored: Sequence[Array] = node.inputs
        fused: Sequence[Array] = ()
        if node.is_kernel:
            unit = CORE if node.kind == "pallas_call" else SPARSE_CORE
            operation = Operation(node.params["name"], node, [unit])
        elif node.blocks:
            operation = Operation(node.kind, node, [CORE, LINK] if self._sends(node) else [CORE])
        elif node.kind in COLLECTIVES:
            if self._moves_nothing(node):
                return None
            name = f"{node.kind} over {' and '.join(_axes(node))}"
            operation = Operation(name, node, [LINK], _collective(node, self._devices(node)))
        elif node.kind in SORTS:
            operation = Operation("xla sort", node, work=_sort(node))
        elif node.kind == "gather":
            operation = Operation("xla gather", node, work=_gather(node))
            stored = node.inputs[:1]
            fused = node.inputs[1:]
        elif node.kind.startswith("scatter") or node.kind == "dynamic_update_slice":
            operation = Operation("xla scatter", node, work=_scatter(node))
            stored = node.inputs[:1]
            fused = node.inputs[1:]
        elif node.kind == "dot_general":
            operation = Operation("xla matmul", node, work=_product(node))
            stored = ()
            fused = node.inputs
        elif node.kind.startswith(REDUCTIONS):
            operation = Operation("xla reduction", node, work=_written(*node.outputs))
            stored = ()
            fused = node.inputs
        else:
            return None
        for array in stored:
            operation.waits_for += self.store(array)
        self._read_fused(operation, fused)
        return operation

    def _read_fused(self, operation: Operation, arrays: Sequence[Array]) -> None:
        """Adds the reading of whatever in memory the `arrays` are computed from."""
        seen = set()
        pending = [(array, 1.0) for array in arrays]  # Each with the share of it that is read.
        while pending:
            array, share = pending.pop()
            if array in seen or array.constant is not None:
                continue
            seen.add(array)
            node = array.producer
            if node is None or node in self.operations or array in self.operations:
                operation.waits_for += self.store(array)
                operation.work += Work(hbm_bytes=share * size_in_bytes(array.aval))
                continue
            if node.kind in SLICES:
                share *= array.aval.size / node.inputs[0].aval.size
            if node.kind == "convert_element_type" and node.inputs[0].aval.dtype == FP8:
                operation.work += Work(expanded_weights=share * array.aval.size)
            pending += [(operand, share) for operand in node.inputs]

    def _moves_nothing(self, node: Node) -> bool:
        if node.kind in COLLECTIVES:
            return self._devices(node) == 1
        if node.kind not in REARRANGEMENTS:
            return False
        before = node.inputs[0].aval
        after = node.outputs[0].aval
        if before.size != after.size or before.dtype != after.dtype:
            return False
        # Changing the lanes rearranges an array, unless it is all in one tile.
        return before.shape[-1:] == after.shape[-1:] or after.size <= SUBLANES * LANES

    def _sends(self, node: Node) -> bool:
        if node.kind in COLLECTIVES:
            return self._devices(node) > 1
        return any(self._sends(inner) for block in node.blocks for inner in block.nodes)

    def _devices(self, collective: Node) -> int:
        return math.prod(self._axis_sizes[axis] for axis in _axes(collective))


def _axes(collective: Node) -> list[str]:
    return jax.tree.leaves(collective.params.get("axes") or collective.params["axis_name"])


def _bytes(*arrays: Array) -> int:
    return size_in_bytes(*(array.aval for array in arrays))


def _written(*arrays: Array) -> Work:
    return Work(hbm_bytes=_bytes(*arrays))


def _collective(node: Node, devices: int) -> Work:
    larger_end = max(_bytes(*node.inputs), _bytes(*node.outputs))
    link_bytes = COLLECTIVES[node.kind] * larger_end * (devices - 1) / devices
    return Work(_bytes(*node.inputs, *node.outputs), collectives=1, link_bytes=link_bytes)


def _sort(node: Node) -> Work:
    """A bitonic sort's passes."""
    keys = node.inputs[0].aval
    levels = math.log2(max(keys.shape[-1], 2))
    values = len(node.outputs) * keys.size * levels * (levels + 1) / 2
    return Work(_bytes(*node.inputs, *node.outputs), vector_values=values)


def _num_indices(node: Node) -> int:
    return math.prod(node.inputs[1].aval.shape[:-1])


def _gather(node: Node) -> Work:
    return Work(2 * _bytes(*node.outputs), gathered_lines=_num_indices(node))


def _scatter(node: Node) -> Work:
    """The target is updated in place."""
    if node.kind == "dynamic_update_slice":
        return _written(node.inputs[1])
    passes = 1 if node.kind == "scatter" else 2  # The others read what they add to.
    return Work(passes * _bytes(node.inputs[2]), scattered_rows=_num_indices(node))


def _product(node: Node) -> Work:
    (contracted, _), (batched, _) = node.params["dimension_numbers"]
    left, right = (operand.aval for operand in node.inputs)
    inner = math.prod(left.shape[axis] for axis in contracted)
    batches = math.prod(left.shape[axis] for axis in batched)
    rows = left.size // (batches * inner)
    columns = right.size // (batches * inner)
    flops = batches * matmul_flops(rows, inner, columns, left.dtype)
    return _written(*node.outputs) + Work(matmul_flops=flops)
