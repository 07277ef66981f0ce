"""Moves a prefill step's pages between the pool and the scratch, a layer at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax.cache import Pools, is_owner
from glm_jax.kernels.matrices import Index
from glm_jax.kernels.xla import Kernels
from kvstore.paged import NOWHERE, PagedCache, PageMapping
from sharding.arithmetic import ceil_div
from sharding.layer_split import LayerSplit
from sharding.mesh import DATA

# The most pages in one call of `copy_pages`: a TPU holds their numbers in 1 MiB of scalar memory.
PAGES_PER_COPY = 1 << 15

type CacheLayers = Mapping[str, Index]  # For some of the parts: one of its layers, or NOWHERE.


class PrefillPaging(NamedTuple):
    """Where a prefill step's rows are, in the pool and in the scratch. The same on every rank.

    The scratch numbers its pages from 0, with the prefix pages first: those that already hold
    rows from the cache or from earlier steps.
    """

    scratch_mapping: PageMapping  # Of all ranks' tokens.
    token_pages: jax.Array  # [all tokens]: the pool's numbers for `scratch_mapping.rows.pages`
    written_pages: jax.Array  # [written pages]: the pool's numbers for `scratch_mapping.pages`
    prefix_pages: jax.Array  # [scratch pages]: each prefix page's number in the pool, then padding
    num_prefix_pages: jax.Array  # []

    @property
    def pool_mapping(self) -> PageMapping:
        rows = self.scratch_mapping.rows._replace(pages=self.token_pages)
        return self.scratch_mapping._replace(rows=rows, pages=self.written_pages)


class Broadcast(NamedTuple):
    """How the prefix pages of one layer of one part travel under LayerSplit.

    XLA overlaps a collective only with work in the same computation, so one in a loop hides behind
    nothing. Without a loop there must be a program for each size.
    """

    pages: int  # In one collective.
    is_looped: bool  # If not, `pages` must be at least the step's prefix pages.


@dataclass(frozen=True)
class PageMover:
    """The moves of one step, inside a program. Parts that `layers` does not name are untouched."""

    paging: PrefillPaging
    split: LayerSplit
    kernels: Kernels

    def store(self, scratch: Pools, pools: Pools, layers: CacheLayers) -> Pools:
        """Copies the pages that the step wrote to the pools of the owners of `layers`."""
        written = self.paging.scratch_mapping
        pools = dict(pools)
        for part, layer in layers.items():
            pools[part] = self._copy(
                PagedCache(scratch[part], 0),
                written.pages,
                self._in_pool(pools[part], layer),
                self.paging.written_pages,
                jnp.where(is_owner(self.split, layer), written.num_pages, 0),
            )
        return pools

    def fetch(
        self, pools: Pools, scratch: Pools, layers: CacheLayers, broadcast: Broadcast
    ) -> Pools:
        """Copies the step's prefix pages of `layers` from their owners to every rank's scratch."""
        scratch = dict(scratch)
        for part, layer in layers.items():
            scratch[part] = self._fetch_part(pools[part], scratch[part], layer, broadcast)
        return scratch

    def _fetch_part(
        self, pool: jax.Array, scratch: jax.Array, layer: Index, broadcast: Broadcast
    ) -> jax.Array:
        source = self._in_pool(pool, layer)
        prefix_pages = self.paging.prefix_pages
        num_pages = jnp.where(layer == NOWHERE, 0, self.paging.num_prefix_pages)
        if self.split.ways == 1:
            scratch_pages = jnp.arange(len(prefix_pages))
            target = PagedCache(scratch, 0)
            return self._copy(source, prefix_pages, target, scratch_pages, num_pages)

        block_pages = jnp.arange(broadcast.pages)

        def send(first_page: Index, pool_pages: jax.Array, scratch: jax.Array) -> jax.Array:
            """Only the owner fills its block, so the sum of all ranks' blocks is the owner's."""
            count = jnp.minimum(num_pages - first_page, broadcast.pages)
            own_count = jnp.where(is_owner(self.split, layer), count, 0)
            block = jnp.zeros((1, broadcast.pages, *pool.shape[2:]), pool.dtype)
            block = self._copy(source, pool_pages, PagedCache(block, 0), block_pages, own_count)
            received = PagedCache(lax.psum(block, DATA), 0)
            target = PagedCache(scratch, 0)
            return self._copy(received, block_pages, target, first_page + block_pages, count)

        def send_block(block: jax.Array, scratch: jax.Array) -> jax.Array:
            first_page = block * broadcast.pages
            pool_pages = prefix_pages.at[first_page + block_pages].get(mode="clip")
            return send(first_page, pool_pages, scratch)

        if broadcast.is_looped:
            return lax.fori_loop(0, ceil_div(num_pages, broadcast.pages), send_block, scratch)
        return send(0, prefix_pages[: broadcast.pages], scratch)

    def _in_pool(self, pool: jax.Array, layer: Index) -> PagedCache:
        return PagedCache(pool, self.split.local_layer(layer))

    def _copy(
        self,
        source: PagedCache,
        source_pages: jax.Array,
        target: PagedCache,
        target_pages: jax.Array,
        count: jax.Array,
    ) -> jax.Array:
        """`Kernels.copy_pages` for any number of pages. It gives the target's pool."""
        for start in range(0, len(source_pages), PAGES_PER_COPY):
            span = slice(start, start + PAGES_PER_COPY)
            span_count = jnp.clip(count - start, 0, PAGES_PER_COPY)
            target = self.kernels.copy_pages(
                source, source_pages[span], target, target_pages[span], span_count
            )
        return target.pool
