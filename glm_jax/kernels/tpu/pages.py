"""Streams a request's live pages through VMEM, one block ahead of the work on them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.tpu.core import IN_HBM, Operand, Ref, one_at_a_time
from kvstore.paged import PagedCache


def page_bytes(paged: PagedCache) -> int:
    return math.prod(paged.pool.shape[2:]) * paged.pool.dtype.itemsize


def operands(paged: PagedCache, tables: jax.Array) -> list[Operand]:
    """The pool, and one tile's page table. At a long context, all tables would overflow SMEM."""
    return [(paged.pool, IN_HBM), one_at_a_time(tables[:, None], pltpu.SMEM)]


def scratch(paged: PagedCache, block: int) -> list[pl.MemoryRef]:
    """Space for two blocks of `block` tokens, and a semaphore for each."""
    shape = (2, block // paged.page_size, *paged.pool.shape[2:])
    return [pltpu.VMEM(shape, paged.pool.dtype), pltpu.SemaphoreType.DMA((2,))]


def stream(
    pool: Ref,
    table: Ref,
    buffers: Ref,
    arrived: Ref,
    local_layer: jax.Array | pl.Slice,
    live_pages: jax.Array,
    visit: Callable[[jax.Array, Ref], None],
) -> None:
    """Calls `visit(block, buffer)` for each block of the table's first `live_pages`.

    The rest of the last block holds arbitrary values. `buffers` and `arrived` are from `scratch`.
    """
    block_pages = buffers.shape[1]

    def for_each_copy(block: jax.Array | int, act: Callable[[Any], None]) -> None:
        @pl.loop(0, jnp.clip(live_pages - block * block_pages, 0, block_pages))
        def _(i: jax.Array) -> None:
            page = pool.at[local_layer, table[0, block * block_pages + i]]
            act(pltpu.make_async_copy(page, buffers.at[block % 2, i], arrived.at[block % 2]))

    for_each_copy(0, lambda dma: dma.start())

    @pl.loop(0, pl.cdiv(live_pages, block_pages))
    def _(block: jax.Array) -> None:
        for_each_copy(block + 1, lambda dma: dma.start())
        for_each_copy(block, lambda dma: dma.wait())
        visit(block, buffers.at[block % 2])
