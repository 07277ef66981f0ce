"""Writing a cache a page at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from kvstore.paged import NOWHERE, PagedCache, PageMapping

type CopyPages = Callable[[PagedCache, jax.Array, PagedCache, jax.Array, jax.Array], PagedCache]


def copy_pages(
    source: PagedCache,
    source_pages: jax.Array,
    target: PagedCache,
    target_pages: jax.Array,
    count: jax.Array,
) -> PagedCache:
    """Copies the first `count` of `source_pages` to `target_pages`, and gives the new target."""

    def copy_page(i: jax.Array, pool: jax.Array) -> jax.Array:
        page = source.pool[source.local_layer, source_pages[i]]
        start = (target.local_layer, target_pages[i], 0, 0)
        return lax.dynamic_update_slice(pool, page[None, None], start)

    return target._replace(pool=lax.fori_loop(0, count, copy_page, target.pool))


def write_whole_pages(
    cache: PagedCache, mapping: PageMapping, rows: jax.Array, copy: CopyPages
) -> PagedCache:
    """`cache.with_rows(mapping.rows, rows)`, but it builds the new pages and then copies them in.

    A TPU scatters one row at a time, and takes about as long for a page as for a row.
    """
    if not cache.packing:
        rows = cache.padded(rows)
    contents = rows.at[jnp.maximum(mapping.sources, 0)].get(mode="promise_in_bounds")
    is_new = jnp.broadcast_to(mapping.sources[..., None] >= 0, contents.shape)
    if cache.packing:
        contents = cache.packing.pages_of_words(contents)
        is_new = cache.packing.pages_of_words(is_new)
    contents = jnp.where(is_new, contents, cache.pages(mapping.pages))

    count = jnp.where(cache.local_layer == NOWHERE, 0, mapping.num_pages)
    built = PagedCache(contents[None], 0)
    return copy(built, jnp.arange(len(contents)), cache, mapping.pages, count)
