"""Loops inside a kernel, over slices whose alignment Mosaic knows."""

import math
from collections.abc import Callable

import jax
from jax import lax
from jax.experimental import pallas as pl

# Blocks in each trip of the loop over a row. Within a trip, one block's scaling can overlap the
# next one's product. Unrolling all of them would only lengthen the lowering.
UNROLL = 8


def for_slices(
    length: int, size: int, count: jax.Array | None = None
) -> Callable[[Callable[[pl.Slice], None]], None]:
    """Runs the decorated function on the first `count` slices of an axis, or on all of them.

    There is always at least one.
    """

    def run(body: Callable[[pl.Slice], None]) -> None:
        if size == length:
            body(pl.Slice(0, size))
            return

        @pl.loop(0, length // size if count is None else count)
        def _(i: jax.Array) -> None:
            body(slice_at(i, size, length))

    return run


def fold_blocks[T](num_blocks: int, step: Callable[[jax.Array, T], T], initial: T) -> T:
    """`lax.fori_loop`, partly unrolled."""
    unroll = math.gcd(num_blocks, UNROLL)

    def one_trip(trip: jax.Array, carry: T) -> T:
        def one_block(i: jax.Array, carry: T) -> T:
            return step(trip * unroll + i, carry)

        return lax.fori_loop(0, unroll, one_block, carry, unroll=True)

    return lax.fori_loop(0, num_blocks // unroll, one_trip, initial)


def slice_at(i: jax.Array, size: int, length: int) -> pl.Slice:
    """Slice i of an axis. Mosaic must know its alignment, so an only slice has a static start."""
    return pl.Slice(0 if size == length else pl.multiple_of(i * size, size), size)
