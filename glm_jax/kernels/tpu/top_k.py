"""Exact top-k on the TensorCore: a search for the k-th largest score, then counting with matmuls to list the rest.

A row is laid out as lines of 128 scores, so it fills every vector register however few queries a step has.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.top_k import LOWEST, largest, ranked
from glm_jax.kernels.tpu.core import IN_HBM, Core, dot, iota, one_at_a_time
from kvstore.packed_rows import LANES, SUBLANES

SQUARE = (LANES, LANES)
CHUNK = LANES * LANES  # Scores in one step of every loop.


def top_k(core: Core, scores: jax.Array, lengths: jax.Array, k: int) -> jax.Array:
    """Of each row's first `lengths` scores, the positions of the `k` largest: [rows, k], ascending and then -1.

    `scores` is [rows, lines, LANES], in whole chunks. Ties go to the lower position. A row of at most `k` is not read.
    """
    shape = (-(-k // LANES), LANES)

    def kernel(lengths: Any, scores: Any, out: Any, loaded: Any, keys: Any, arrived: Any) -> None:
        row = pl.program_id(0)
        length = lengths[row]
        places = iota(shape, 0) * LANES + iota(shape, 1)
        out[...] = jnp.where(places < length, places, -1)

        def copy(chunk: jax.Array) -> Any:
            lines = pl.ds(pl.multiple_of(chunk * LANES, LANES), LANES)
            return pltpu.make_async_copy(scores.at[row, lines], loaded.at[chunk], arrived)

        @pl.when(length > k)
        def _() -> None:
            chunks = pl.cdiv(length, CHUNK)
            pl.loop(0, chunks)(lambda chunk: copy(chunk).start())
            pl.loop(0, chunks)(lambda chunk: copy(chunk).wait())

            @pl.loop(0, chunks)
            def _(chunk: jax.Array) -> None:
                positions = chunk * CHUNK + iota(SQUARE, 0) * LANES + iota(SQUARE, 1)
                keys[chunk] = jnp.where(positions < length, ranked(loaded[chunk]), LOWEST)

            _choose(keys, chunks, k, out)

    row = (scores.shape[1] // LANES, *SQUARE)
    scratch = [
        pltpu.VMEM(row, jnp.float32),
        pltpu.VMEM(row, jnp.int32),
        pltpu.SemaphoreType.DMA(()),
    ]
    output = one_at_a_time(jax.ShapeDtypeStruct((len(scores), *shape), jnp.int32))
    chosen = core.call(
        "topk",
        kernel,
        (len(scores),),
        [lengths],
        [(scores, IN_HBM)],
        output,
        scratch,
        16 * 4 * CHUNK,
    )
    return chosen.reshape(len(scores), -1)[:, :k]


def _choose(keys: Any, chunks: jax.Array, k: int, out: Any) -> None:
    """Counts are float32, which is exact below 2**24 and is what the matmuls give."""

    def count(holds: Any) -> jax.Array:
        def add(chunk: jax.Array, total: jax.Array) -> jax.Array:
            return total + jnp.where(holds(keys[chunk]), 1.0, 0.0).reshape(-1, SUBLANES, LANES).sum(
                0
            )

        return lax.fori_loop(0, chunks, add, jnp.zeros((SUBLANES, LANES))).sum()

    cut = largest(lambda trial: count(lambda keys: keys >= trial) >= k, jnp.int32(LOWEST), 32)

    def one_chunk(
        chunk: jax.Array, so_far: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        listed, room = so_far
        values = keys[chunk]
        ties = jnp.where(values == cut, 1.0, 0.0)
        within, before, _ = _running_counts(ties)
        taken = jnp.where(values > cut, 1.0, jnp.where(before + within <= room, ties, 0.0))
        return _append(taken, chunk * CHUNK, listed, out), room - ties.sum()

    lax.fori_loop(0, chunks, one_chunk, (jnp.int32(0), k - count(lambda keys: keys > cut)))


def _running_counts(marks: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """At each place of a square of 0 and 1: the marks in its line up to it, in earlier lines, and in its whole line."""
    rows = iota(SQUARE, 0)
    columns = iota(SQUARE, 1)
    in_line = _count(marks, jnp.ones(SQUARE))
    return (
        _count(marks, jnp.where(rows <= columns, 1.0, 0.0)),
        _count(jnp.where(columns < rows, 1.0, 0.0), in_line),
        in_line,
    )


def _append(marks: jax.Array, first: jax.Array, listed: jax.Array, out: Any) -> jax.Array:
    """Lists the positions of the marks after the `listed` ones in `out`, and gives the new count."""
    within, before, in_line = _running_counts(marks)
    by_lane = within.T
    end = listed + marks.sum().astype(jnp.int32)

    @pl.loop(listed // LANES, pl.cdiv(end, LANES))
    def _(i: jax.Array) -> None:
        # Each column stands for one place of `out`, and looks for the mark that has `wanted` others before it.
        places = i * LANES + iota((1, LANES), 1)
        wanted = (places - listed).astype(jnp.float32)
        passed = before + in_line <= wanted
        line, skipped = (
            jnp.where(passed, each, 0.0).sum(0, keepdims=True) for each in (1.0, in_line)
        )
        own_counts = _count(by_lane, jnp.where(iota(SQUARE, 0) == line.astype(jnp.int32), 1.0, 0.0))
        lane = jnp.where(own_counts <= wanted - skipped, 1.0, 0.0).sum(0, keepdims=True)
        found = first + (line * LANES + lane).astype(jnp.int32)
        out[pl.ds(i, 1)] = jnp.where((listed <= places) & (places < end), found, out[pl.ds(i, 1)])

    return end


def _count(a: jax.Array, b: jax.Array) -> jax.Array:
    """No entry is above 128, so bfloat16 holds them exactly."""
    return dot(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
