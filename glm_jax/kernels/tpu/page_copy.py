"""Copies pages from one pool into another, in place, by DMA."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.kernels.tpu import pages
from glm_jax.kernels.tpu.core import IN_HBM, Core, Ref
from glm_jax.kernels.work import Work
from kvstore.paged import PagedCache

IN_FLIGHT = 32  # Copies under way at once.


def copy_pages(
    core: Core,
    source: PagedCache,
    source_pages: jax.Array,
    target: PagedCache,
    target_pages: jax.Array,
    count: jax.Array,
) -> PagedCache:
    """`page_writes.copy_pages`."""

    def kernel(
        source_layer: Ref,
        source_pages: Ref,
        target_layer: Ref,
        target_pages: Ref,
        count: Ref,
        source: Ref,
        _aliased_to_target: Ref,
        target: Ref,
        copied: Ref,
    ) -> None:
        def copy(i: jax.Array) -> Any:
            from_page = source.at[source_layer[0], source_pages[i]]
            to_page = target.at[target_layer[0], target_pages[i]]
            return pltpu.make_async_copy(from_page, to_page, copied)

        @pl.loop(0, count[0])
        def _(i: jax.Array) -> None:
            pl.when(i >= IN_FLIGHT)(lambda: copy(i - IN_FLIGHT).wait())
            copy(i).start()

        pl.loop(jnp.maximum(count[0] - IN_FLIGHT, 0), count[0])(lambda i: copy(i).wait())

    pool = core.call(
        "copy_pages",
        kernel,
        grid=(1,),
        scalars=[source.local_layer, source_pages, target.local_layer, target_pages, count],
        inputs=[(source.pool, IN_HBM), (target.pool, IN_HBM)],
        output=(jax.ShapeDtypeStruct(target.pool.shape, target.pool.dtype), IN_HBM),
        scratch=[pltpu.SemaphoreType.DMA(())],
        aliased_input=1,
        work=Work(),
        work_per_scalar={4: Work(hbm_bytes=2 * pages.page_bytes(target))},
    )
    return target._replace(pool=pool)
