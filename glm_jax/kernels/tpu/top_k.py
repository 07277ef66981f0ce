"""Exact top-k on the TensorCore.

It searches for the k-th largest score, and then lists the scores above it by counting with matmuls.
A row is laid out as lines of 128 scores, so it fills every vector register however few queries a
step has.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.top_k import LOWEST, largest, ranked
from glm_jax.kernels.tpu.core import IN_HBM, Core, Ref, dot, iota, one_at_a_time
from glm_jax.kernels.work import Work, matmul_flops
from kvstore.packed_rows import LANES, SUBLANES
from sharding.arithmetic import ceil_div

SQUARE = (LANES, LANES)
CHUNK = LANES * LANES  # Scores in one step of every loop.


def top_k(core: Core, scores: jax.Array, lengths: jax.Array, k: int) -> jax.Array:
    """The positions of the `k` largest of each row's first `lengths` scores: [rows, k].

    They are ascending, and followed by -1 if there are too few. Ties go to the lower position.
    `scores` is [rows, lines, LANES], in whole chunks. A row of at most `k` scores is not read.
    """
    out_shape = (ceil_div(k, LANES), LANES)

    def kernel(lengths: Ref, scores: Ref, out: Ref, loaded: Ref, keys: Ref, arrived: Ref) -> None:
        row = pl.program_id(0)
        length = lengths[row]
        first_k = iota(out_shape, 0) * LANES + iota(out_shape, 1)
        out[...] = jnp.where(first_k < length, first_k, -1)

        def copy_in(chunk: jax.Array) -> Any:
            lines = pl.ds(pl.multiple_of(chunk * LANES, LANES), LANES)
            return pltpu.make_async_copy(scores.at[row, lines], loaded.at[chunk], arrived)

        @pl.when(length > k)
        def _() -> None:
            num_chunks = pl.cdiv(length, CHUNK)
            pl.loop(0, num_chunks)(lambda chunk: copy_in(chunk).start())
            pl.loop(0, num_chunks)(lambda chunk: copy_in(chunk).wait())

            @pl.loop(0, num_chunks)
            def _(chunk: jax.Array) -> None:
                positions = chunk * CHUNK + iota(SQUARE, 0) * LANES + iota(SQUARE, 1)
                keys[chunk] = jnp.where(positions < length, ranked(loaded[chunk]), LOWEST)

            _choose(keys, num_chunks, k, out)

    row_shape = (scores.shape[1] // LANES, *SQUARE)
    # A chunk is passed over once for each bit, and a few times more to load and list it. Listing
    # takes six products a chunk, and one product and a few passes for each line of the result.
    product = matmul_flops(LANES, LANES, LANES, jnp.bfloat16)
    work_per_score = Work(hbm_bytes=4, matmul_flops=6 * product / CHUNK, vector_values=32 + 8)
    work_per_line = Work(hbm_bytes=4 * LANES, matmul_flops=product, vector_values=4 * CHUNK)
    chosen = core.call(
        "topk",
        kernel,
        grid=(len(scores),),
        scalars=[lengths],
        inputs=[(scores, IN_HBM)],
        output=one_at_a_time(jax.ShapeDtypeStruct((len(scores), *out_shape), jnp.int32)),
        scratch=[
            pltpu.VMEM(row_shape, jnp.float32),
            pltpu.VMEM(row_shape, jnp.int32),
            pltpu.SemaphoreType.DMA(()),
        ],
        temporary_bytes=16 * 4 * CHUNK,
        work=work_per_line * (len(scores) * out_shape[0]),
        work_per_scalar={0: work_per_score},
    )
    return chosen.reshape(len(scores), -1)[:, :k]


def _choose(keys: Ref, num_chunks: jax.Array, k: int, out: Ref) -> None:
    """Lists the positions of the `k` largest `keys` in `out`.

    Counts are float32, which is what the matmuls give, and is exact below 2**24.
    """

    def count(holds: Callable[[jax.Array], jax.Array]) -> jax.Array:
        def add_chunk(chunk: jax.Array, total: jax.Array) -> jax.Array:
            marks = _marks(holds(keys[chunk]))
            return total + marks.reshape(-1, SUBLANES, LANES).sum(0)

        return lax.fori_loop(0, num_chunks, add_chunk, jnp.zeros((SUBLANES, LANES))).sum()

    def k_keys_reach(trial: jax.Array) -> jax.Array:
        return count(lambda values: values >= trial) >= k

    threshold = largest(k_keys_reach, jnp.int32(LOWEST), 32)

    def list_chunk(
        chunk: jax.Array, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        num_listed, room_for_ties = carry
        values = keys[chunk]
        ties = _marks(values == threshold)
        up_to_lane, in_earlier_lines, _ = _running_counts(ties)
        is_above = values > threshold
        taken_ties = jnp.where(in_earlier_lines + up_to_lane <= room_for_ties, ties, 0.0)
        taken = jnp.where(is_above, 1.0, taken_ties)
        num_listed = _append(taken, chunk * CHUNK, num_listed, out)
        return num_listed, room_for_ties - ties.sum()

    room_for_ties = k - count(lambda values: values > threshold)
    lax.fori_loop(0, num_chunks, list_chunk, (jnp.int32(0), room_for_ties))


def _running_counts(marks: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Three counts for each entry of a square of 0s and 1s.

    They are the marks in its line up to and including it, in earlier lines, and in its whole line.
    """
    rows = iota(SQUARE, 0)
    columns = iota(SQUARE, 1)
    in_line = _count(marks, jnp.ones(SQUARE))
    up_to_lane = _count(marks, _marks(rows <= columns))
    in_earlier_lines = _count(_marks(columns < rows), in_line)
    return up_to_lane, in_earlier_lines, in_line


def _append(
    marks: jax.Array, first_position: jax.Array, num_listed: jax.Array, out: Ref
) -> jax.Array:
    """Lists the marks' positions in `out` after its first `num_listed`, and gives the new count."""
    up_to_lane, in_earlier_lines, in_line = _running_counts(marks)
    counts_by_lane = up_to_lane.T
    end = num_listed + marks.sum().astype(jnp.int32)

    @pl.loop(num_listed // LANES, pl.cdiv(end, LANES))
    def _(i: jax.Array) -> None:
        # Each column stands for one entry in line i of `out`. It looks for the mark that has
        # `wanted` others before it: first for that mark's line, and then for its lane.
        entries = i * LANES + iota((1, LANES), 1)
        wanted = (entries - num_listed).astype(jnp.float32)
        is_earlier_line = in_earlier_lines + in_line <= wanted
        line = _marks(is_earlier_line).sum(0, keepdims=True)
        skipped = jnp.where(is_earlier_line, in_line, 0.0).sum(0, keepdims=True)
        counts_in_line = _count(counts_by_lane, _marks(iota(SQUARE, 0) == line.astype(jnp.int32)))
        lane = _marks(counts_in_line <= wanted - skipped).sum(0, keepdims=True)
        positions = first_position + (line * LANES + lane).astype(jnp.int32)
        is_new = (num_listed <= entries) & (entries < end)
        out[pl.ds(i, 1)] = jnp.where(is_new, positions, out[pl.ds(i, 1)])

    return end


def _marks(condition: jax.Array) -> jax.Array:
    return jnp.where(condition, 1.0, 0.0)


def _count(a: jax.Array, b: jax.Array) -> jax.Array:
    """a @ b for counts. No entry of either is above 128, so bfloat16 holds them exactly."""
    return dot(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
