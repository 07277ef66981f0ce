"""Sums the experts' results by token, as a product with a matrix of zeros and ones.

XLA's scatter would add them one row at a time. With the rows in their tokens' order that matrix is
a band, and the grid visits only the blocks that the band crosses:

                 chunks of rows
               x x . . .
    tiles of   . x . . .
    tokens     . x x x .
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.matrices import Index
from glm_jax.kernels.tpu.core import Core, Ref, dot, iota, pad_to
from glm_jax.kernels.work import Work, matmul_flops, size_in_bytes
from kvstore.packed_rows import LANES, SUBLANES
from kvstore.paged import NOWHERE
from sharding.arithmetic import ceil_div, round_up

CHUNK = 256  # Rows: the depth of the matrix unit.
TOKEN_TILE = 256
ONE_TILE = 384  # Up to this many tokens share a single tile, so their rows need no sorting.


class _Band(NamedTuple):
    """The blocks to visit, in order. Every tile of tokens has at least one."""

    tiles: jax.Array  # [most visits]
    chunks: jax.Array  # [most visits]
    num_visits: Index
    live_chunks: Index


@functools.partial(jax.jit, static_argnames=("core", "num_tokens"))
def combine(core: Core, rows: jax.Array, tokens: jax.Array, num_tokens: int) -> jax.Array:
    """[num_tokens, width]: the sum of each token's `rows`, in their dtype.

    `tokens` says whose each row is. A row whose token is NOWHERE may hold anything. A row that is
    not finite makes its own token's sum NaN, and no other's.
    """
    chunk = min(CHUNK, len(rows))
    num_chunks = ceil_div(len(rows), chunk)
    if num_tokens <= ONE_TILE:
        tile = round_up(num_tokens, 2 * SUBLANES)
        band = _whole_tile(num_chunks)
    else:
        tile = TOKEN_TILE
        tokens, order = lax.sort_key_val(tokens, jnp.arange(len(tokens)))
        rows = rows.at[order].get(mode="promise_in_bounds")
        band = _crossed_blocks(tokens, ceil_div(num_tokens, tile), chunk, num_chunks)
    tokens = pad_to(tokens, 0, chunk, NOWHERE).reshape(num_chunks, 1, chunk)
    return _sum_band(core, rows, tokens, band, round_up(num_tokens, tile), tile)[:num_tokens]


def _whole_tile(num_chunks: int) -> _Band:
    chunks = np.arange(num_chunks, dtype=np.int32)
    return _Band(jnp.asarray(np.zeros_like(chunks)), jnp.asarray(chunks), num_chunks, num_chunks)


def _crossed_blocks(sorted_tokens: jax.Array, num_tiles: int, chunk: int, num_chunks: int) -> _Band:
    bounds = jnp.sum(sorted_tokens < TOKEN_TILE * jnp.arange(num_tiles + 1)[:, None], 1)
    first_chunks = bounds[:-1] // chunk
    counts = jnp.maximum(ceil_div(bounds[1:], chunk) - first_chunks, 1)
    ends = jnp.cumsum(counts)
    visits = jnp.arange(num_tiles + num_chunks)
    tiles = jnp.sum(ends[:-1] <= visits[:, None], 1)
    chunks = visits + (first_chunks + counts - ends)[tiles]
    return _Band(tiles, jnp.minimum(chunks, num_chunks - 1), ends[-1], ceil_div(bounds[-1], chunk))


def _sum_band(
    core: Core, rows: jax.Array, tokens: jax.Array, band: _Band, num_tokens: int, tile: int
) -> jax.Array:
    """The grid is (cores, visits): each core takes a share of the columns."""
    chunk = tokens.shape[-1]
    width = rows.shape[1]
    num_cores = math.gcd(core.info.num_cores, max(width // LANES, 1))
    columns = width // num_cores

    def kernel(
        tiles: Ref, _chunks: Ref, _visits: Ref, _live: Ref, tokens: Ref, rows: Ref, *outputs: Ref
    ) -> None:
        out, total = outputs
        visit = pl.program_id(1)

        @pl.when((visit == 0) | (tiles[jnp.maximum(visit - 1, 0)] != tiles[visit]))
        def _() -> None:
            total[...] = jnp.zeros_like(total)

        is_own = tokens[...] == tiles[visit] * tile + iota((tile, chunk), 0)
        total[...] += _sum_own_rows(is_own, rows[...])
        out[...] = total[...].astype(out.dtype)

    def spec(
        shape: tuple[int | None, ...], index_of: Callable[..., tuple[Index, ...]]
    ) -> pl.BlockSpec:
        def index_map(
            share: jax.Array, visit: jax.Array, tiles: Ref, chunks: Ref, *_: Ref
        ) -> tuple[Index, ...]:
            return index_of(tiles[visit], chunks[visit], share)

        return pl.BlockSpec(shape, index_map)

    output = jax.ShapeDtypeStruct((num_tokens, width), rows.dtype)
    work_per_visit = Work(
        matmul_flops=matmul_flops(tile, chunk, width + LANES, rows.dtype),
        vector_values=(chunk + tile) * width,
    )
    return core.call(
        "experts_combine",
        kernel,
        grid=(num_cores, band.num_visits),
        scalars=band,
        inputs=[
            (tokens, spec((None, 1, chunk), lambda tile, chunk, share: (chunk, 0, 0))),
            (rows, spec((chunk, columns), lambda tile, chunk, share: (chunk, share))),
        ],
        output=(output, spec((tile, columns), lambda tile, chunk, share: (tile, share))),
        scratch=[pltpu.VMEM((tile, columns), jnp.float32)],
        temporary_bytes=4 * (chunk + tile) * columns,
        work=Work(hbm_bytes=size_in_bytes(output)),
        work_per_scalar={2: work_per_visit, 3: Work(hbm_bytes=chunk * width * rows.itemsize)},
    )


def _sum_own_rows(is_own: jax.Array, rows: jax.Array) -> jax.Array:
    """`is_own` [tokens, rows] times `rows`, in float32.

    Zero times NaN is NaN. So a row that is not finite is left out, and its token marked instead.
    """
    one_hot = jnp.where(is_own, 1.0, 0.0).astype(rows.dtype)
    values = rows.astype(jnp.float32)
    is_finite = jnp.abs(values) < jnp.inf
    sums = dot(one_hot, jnp.where(is_finite, values, 0).astype(rows.dtype))

    row_marks = jnp.max(jnp.where(is_finite, 0.0, 1.0), 1, keepdims=True)
    token_marks = dot(one_hot, jnp.broadcast_to(row_marks, (len(rows), LANES)).astype(rows.dtype))
    return sums + jnp.where(token_marks[:, :1] > 0, jnp.nan, 0)
