"""Sums the words of pages for their checksums, reading each page once and in place."""

import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.tpu import pages as paging
from glm_jax.kernels.tpu.core import IN_HBM, Core, Ref, iota, one_at_a_time, pad_to
from glm_jax.kernels.work import Work
from kvstore.checksums import PageRows, WordTables, scrambled_words
from kvstore.packed_rows import LANES, SUBLANES
from sharding.arithmetic import ceil_div

BLOCK_BYTES = 4 << 20  # Being copied while the block before is summed.
OPERATIONS_PER_WORD = {"int32": 4, "bfloat16": 6, "float32": 7}  # Of the vector unit.


def sum_pages(
    core: Core,
    array: jax.Array,
    first: jax.Array | int,
    count: int,
    pages: PageRows,
    tables: WordTables,
) -> jax.Array:
    """`checksums.sum_pages`.

    A point of the grid takes a group of layers, which share one copy and one mask for each page.
    """
    group = min(count, SUBLANES)
    num_groups = ceil_div(count, group)
    # The last group overlaps the one before it, so that it ends with the last layer.
    group_starts = jnp.minimum(jnp.arange(num_groups) * group, count - group)
    page_shape = array.shape[2:]
    group_words = group * math.prod(page_shape)
    group_bytes = group_words * array.dtype.itemsize
    block_pages = max(BLOCK_BYTES // group_bytes, 1)
    slots = pad_to(pages.slots, 0, LANES)
    lines_of_sums = len(slots) // LANES

    def kernel(
        first_layers: Ref,
        num_pages: Ref,
        first_rows: Ref,
        end_rows: Ref,
        pool: Ref,
        slots: Ref,
        weights: Ref,
        rows: Ref,
        sums: Ref,
        buffers: Ref,
        arrived: Ref,
    ) -> None:
        sums[...] = jnp.zeros_like(sums)

        def sum_block(block: jax.Array, buffer: Ref) -> None:
            start = block * block_pages

            @pl.loop(start, jnp.minimum(start + block_pages, num_pages[0]))
            def _(page: jax.Array) -> None:
                is_counted = (first_rows[page] <= rows[...]) & (rows[...] < end_rows[page])
                counted_weights = jnp.where(is_counted, weights[...], 0)
                by_lane = (scrambled_words(buffer[page - start]) * counted_weights).sum(1)
                by_layer = by_lane.sum(1, keepdims=True)
                is_its_lane = iota((group, LANES), 1) == page % LANES
                sums[page // LANES] += jnp.where(is_its_lane, by_layer, 0)

        layers = pl.ds(first_layers[pl.program_id(0)], group)
        paging.stream(pool, slots, buffers, arrived, layers, num_pages[0], sum_block)

    whole_page = pl.BlockSpec(page_shape, lambda *_: (0, 0))
    all_slots = pl.BlockSpec((1, len(slots)), lambda *_: (0, 0), memory_space=pltpu.SMEM)
    result = jax.ShapeDtypeStruct((num_groups, lines_of_sums, group, LANES), jnp.int32)
    vector_values = group_words * (OPERATIONS_PER_WORD[array.dtype.name] + 4 / group)
    sums = core.call(
        "sum_pages",
        kernel,
        grid=(num_groups,),
        scalars=[first + group_starts, pages.num_pages, pages.first_rows, pages.end_rows],
        inputs=[
            (array, IN_HBM),
            (slots[None], all_slots),
            (jnp.asarray(tables.weights), whole_page),
            (jnp.asarray(tables.rows), whole_page),
        ],
        output=one_at_a_time(result),
        scratch=[
            pltpu.VMEM((2, block_pages, group, *page_shape), array.dtype),
            pltpu.SemaphoreType.DMA((2,)),
        ],
        temporary_bytes=2 * 4 * group_words,
        work=Work(),
        work_per_scalar={1: Work(group_bytes, vector_values=vector_values) * num_groups},
    )
    by_layer = sums.swapaxes(1, 2).reshape(num_groups * group, -1)[:, : len(pages.slots)]
    num_whole = (num_groups - 1) * group
    return jnp.concatenate([by_layer[:num_whole], by_layer[num_whole - count :]])
