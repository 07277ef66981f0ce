"""Streams a request's live pages through VMEM, one block ahead of the work on them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.tpu.core import IN_HBM, Operand, one_at_a_time
from kvstore.paged import PagedCache


def operands(paged: PagedCache, tables: jax.Array) -> list[Operand]:
    """The pool, and the tile's own table: all of a step's tables would overflow SMEM at a long context."""
    return [(paged.pool, IN_HBM), one_at_a_time(tables[:, None], pltpu.SMEM)]


def scratch(paged: PagedCache, block: int) -> list[Any]:
    """Room for two blocks of `block` tokens, and a semaphore for each."""
    shape = (2, block // paged.page_size, *paged.pool.shape[2:])
    return [pltpu.VMEM(shape, paged.pool.dtype), pltpu.SemaphoreType.DMA((2,))]


def stream(
    pool: Any,
    table: Any,
    buffers: Any,
    arrived: Any,
    local_layer: Any,
    live: Any,
    visit: Callable[[Any, jax.Array], None],
) -> None:
    """Calls `visit(i, pages)` for each block of the first `live` pages. Past those, the last block holds anything."""
    size = buffers.shape[1]

    def copy(block: Any, act: Callable[[Any], None]) -> None:
        @pl.loop(0, jnp.clip(live - block * size, 0, size))
        def _(i: jax.Array) -> None:
            page = pool.at[local_layer, table[0, block * size + i]]
            act(pltpu.make_async_copy(page, buffers.at[block % 2, i], arrived.at[block % 2]))

    copy(0, lambda dma: dma.start())

    @pl.loop(0, pl.cdiv(live, size))
    def _(block: jax.Array) -> None:
        copy(block + 1, lambda dma: dma.start())
        copy(block, lambda dma: dma.wait())
        visit(block, buffers[block % 2])
