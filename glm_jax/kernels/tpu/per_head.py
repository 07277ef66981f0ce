"""Each head's product with some rows of its share of a packed matrix, which is read in place."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.tpu.core import Core, Operand, Ref, dot
from glm_jax.kernels.tpu.expansion import Expansion, Nvfp4, expansion_of
from glm_jax.kernels.tpu.matmul import readable_in_place
from glm_jax.kernels.work import Work, matmul_flops, size_in_bytes
from kvstore.packed_rows import LANES

# The rows of all heads in one step: enough to hide the fixed cost of a step.
HEAD_ROWS = 2048
MOST_HEADS = 8


@dataclass(frozen=True)
class _Heads:
    count: int
    per_step: int
    rows: int  # Of the matrix, for each head.
    start: int  # Of those that are multiplied.
    stop: int


class _Strips:
    """FP8, of which only the wanted rows are fetched."""

    def __init__(self, matrices: Matrices, expansion: Expansion, heads: _Heads) -> None:
        self._matrices = matrices
        self._expansion = expansion
        self._heads = heads
        # A block of scales may straddle two heads. A strip of this many rows lies within one block.
        block_rows, _ = matrices.block or (heads.rows, None)
        self._size = math.gcd(block_rows, heads.rows, heads.start, heads.stop)
        self._starts = range(heads.start, heads.stop, self._size)
        self.fetched_bytes = heads.count * (heads.stop - heads.start) * matrices.values.shape[-1]

    def operands(self, layer: Index) -> list[Operand]:
        values, scales, _ = self._matrices
        num_layers, _, width = values.shape
        by_head = values.reshape(num_layers, self._heads.count, self._heads.rows, width)

        def strip(row: int) -> Operand:
            shape = (None, self._heads.per_step, self._size, width)
            return by_head, pl.BlockSpec(
                shape, lambda i, layer: (layer[0], i, row // self._size, 0)
            )

        strips = [strip(row) for row in self._starts]
        if scales is None:
            return strips
        layer_scales = scales[layer].reshape(1, -1)
        spec = pl.BlockSpec(layer_scales.shape, lambda *_: (0, 0), memory_space=pltpu.SMEM)
        return [*strips, (layer_scales, spec)]

    def expand(self, refs: Sequence[Ref], first_head: jax.Array, head: jax.Array, out: Ref) -> None:
        scales = refs[-1] if self._matrices.block else None
        for i, row in enumerate(self._starts):
            first_row = (first_head + head) * self._heads.rows + row
            target = out.at[pl.ds(row - self._heads.start, self._size)]
            self._expansion.expand(Matrices(refs[i].at[head], scales), first_row, target)


class _Runs:
    """NVFP4, whose heads lie side by side in the lanes and may start inside a tile.

    So whole heads are fetched, in runs that end where a tile does, or else all at once.
    """

    def __init__(self, matrices: Matrices, expansion: Nvfp4, heads: _Heads) -> None:
        self._arrays = jax.tree.leaves((matrices.values, matrices.block_scales))
        self._expansion = expansion
        self._heads = heads
        aligned = LANES // math.gcd(LANES, heads.rows)
        self._run = heads.count if heads.count % aligned else aligned
        self._fetched = math.lcm(self._run, heads.per_step)
        self.fetched_bytes = size_in_bytes(*self._arrays) // len(matrices.values)

    def operands(self, layer: Index) -> list[Operand]:
        def index_map(i: jax.Array, layer: Ref) -> tuple[Index, ...]:
            return layer[0], 0, i * self._heads.per_step // self._fetched

        lanes = self._fetched * self._heads.rows
        return [
            (array, pl.BlockSpec((None, array.shape[1], lanes), index_map))
            for array in self._arrays
        ]

    def expand(self, refs: Sequence[Ref], first_head: jax.Array, head: jax.Array, out: Ref) -> None:
        heads = self._heads
        place = (first_head + head) % self._fetched
        if self._run < self._fetched:
            run_lanes = self._run * heads.rows
            first_lane = pl.multiple_of(place // self._run * run_lanes, run_lanes)
            refs = [ref.at[:, pl.ds(first_lane, run_lanes)] for ref in refs]

        width = heads.stop - heads.start
        for i in range(self._run):  # Mosaic must know a slice's offset within a tile.
            lanes = pl.Slice(i * heads.rows + heads.start, width)
            expand = functools.partial(
                self._expansion.expand_panel, Matrices(*refs), lanes, out, pl.Slice(0, width)
            )
            pl.when(place % self._run == i)(expand)


@functools.partial(jax.jit, static_argnames=("core", "rows", "transposed"))
def multiply(
    core: Core, x: jax.Array, matrices: Matrices, layer: Index, rows: slice, transposed: bool
) -> jax.Array:
    """Each head of `x` [tokens, heads, width] times the `rows` of its share of a packed matrix.

    The rows are expanded to the dtype of `x`, which the result has.
    """
    (matrices,), layer = readable_in_place([matrices], layer)
    tokens, num_heads, _ = x.shape
    all_rows, width = matrices.shape[-2:]
    head_rows = all_rows // num_heads
    start, stop, _ = rows.indices(head_rows)
    per_step = max(n for n in range(1, MOST_HEADS + 1) if _fits(n, num_heads, tokens))
    heads = _Heads(num_heads, per_step, head_rows, start, stop)
    expansion = expansion_of(core, matrices)
    assert expansion is not None
    reader = (
        _Runs(matrices, expansion, heads)
        if isinstance(expansion, Nvfp4)
        else _Strips(matrices, expansion, heads)
    )
    row_scales = None
    if matrices.row_scales is not None:
        row_scales = matrices.row_scales[layer].reshape(num_heads, 1, head_rows)[..., rows]
    head_arrays, structure = jax.tree.flatten((x.swapaxes(0, 1), row_scales))

    def kernel(_layer: Ref, *refs: Ref) -> None:
        x, row_scales = jax.tree.unflatten(structure, refs[: len(head_arrays)])
        *weights, out, expanded = refs[len(head_arrays) :]
        first_head = pl.program_id(0) * per_step

        @pl.loop(0, per_step)
        def _(head: jax.Array) -> None:
            reader.expand(weights, first_head, head, expanded)
            inputs = x[head]
            if row_scales is not None and not transposed:  # This product sums over the rows.
                inputs = (inputs.astype(jnp.float32) * row_scales[head]).astype(x.dtype)
            product = dot(inputs, expanded[...], transposed != expansion.is_transposed)
            if row_scales is not None and transposed:
                product *= row_scales[head]
            out[head] = product.astype(out.dtype)

    def heads_operand(array: jax.Array | jax.ShapeDtypeStruct) -> Operand:
        return array, pl.BlockSpec((per_step, *array.shape[1:]), lambda i, _: (i, 0, 0))

    out_width = stop - start if transposed else width
    output = jax.ShapeDtypeStruct((num_heads, tokens, out_width), x.dtype)
    work = Work(
        hbm_bytes=size_in_bytes(*head_arrays, output) + reader.fetched_bytes,
        matmul_flops=num_heads * matmul_flops(tokens, stop - start, width, x.dtype),
        expanded_weights=expansion.cost * num_heads * (stop - start) * width,
    )
    products = core.call(
        "packed_per_head",
        kernel,
        grid=(num_heads // per_step,),
        scalars=[layer],
        inputs=[*map(heads_operand, head_arrays), *reader.operands(layer)],
        output=heads_operand(output),
        scratch=[expansion.scratch(stop - start, width, x.dtype)],
        temporary_bytes=4 * tokens * width,
        work=work,
    )
    return products.swapaxes(0, 1)


def _fits(step_heads: int, heads: int, tokens: int) -> bool:
    """Whether a step can take this many heads."""
    return step_heads == 1 or (heads % step_heads == 0 and step_heads * tokens <= HEAD_ROWS)
