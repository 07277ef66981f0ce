"""Reading and writing pages inside a program.

XLA updates a donated pool in place only if the program writes the pool before it reads it, and
does not slice a layer out of it. So a `PagedCache` holds the whole pool and a layer's number.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from kvstore.packed_rows import PackedRows

NOWHERE = 2**30  # A page or a layer past every pool's end: a write to it is dropped.


class RowMapping(NamedTuple):
    """Where the rows of some tokens go."""

    pages: jax.Array  # [tokens]
    offsets: jax.Array  # [tokens]


class PageMapping(NamedTuple):
    """Where the rows of some tokens go, both token by token and page by page."""

    rows: RowMapping
    pages: jax.Array  # [written pages]: each page that gets a row, once, and then padding
    sources: jax.Array  # [written pages, page_size]: whose row goes at each offset, or -1
    num_pages: jax.Array  # []: how many of `pages` are not padding


class PagedCache(NamedTuple):
    """One layer of one part of a pool."""

    pool: jax.Array  # [local layers, pages, page_size, width], or [..., *packing.page_shape]
    local_layer: jax.Array | int
    packing: PackedRows | None = None

    @property
    def page_size(self) -> int:
        return self.packing.page_size if self.packing else self.pool.shape[2]

    def pages(self, pages: jax.Array) -> jax.Array:
        """[n] -> those pages as they are stored."""
        return self.pool.at[self.local_layer, pages].get(mode="clip")

    def rows(self, table: jax.Array, positions: jax.Array) -> jax.Array:
        """The rows [..., width] at `positions` [...] of the request whose pages are `table`."""
        pages = table.at[positions // self.page_size].get(mode="clip")
        offsets = positions % self.page_size
        if not self.packing:
            return self.pool.at[self.local_layer, pages, offsets].get(mode="clip")
        lines, cells = self.packing.locate(offsets)
        words = [self.pool.at[self.local_layer, pages, line].get(mode="clip") for line in lines]
        return self.packing.rows_of_lines(words, cells[..., None])

    def with_rows(self, mapping: RowMapping, rows: jax.Array) -> "PagedCache":
        """Writes `rows`. If the cache has a `packing`, they must come from its `encode`."""
        if self.packing:
            pool = self.packing.write(
                self.pool, self.local_layer, mapping.pages, mapping.offsets, rows
            )
        else:
            target = self.pool.at[self.local_layer, mapping.pages, mapping.offsets]
            pool = target.set(self.padded(rows), mode="drop")
        return self._replace(pool=pool)

    def padded(self, rows: jax.Array) -> jax.Array:
        """Widens [..., width] to the rows of an unpacked pool. The zeros change no dot product."""
        padding = self.pool.shape[-1] - rows.shape[-1]
        if not padding:
            return rows
        return jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, padding)])

    def with_pages(self, pages: jax.Array, contents: jax.Array) -> "PagedCache":
        return self._replace(pool=self.pool.at[self.local_layer, pages].set(contents, mode="drop"))


def row_mapping(tables: jax.Array, positions: jax.Array, page_size: int) -> RowMapping:
    """Where `positions` [requests, tokens] go, given page `tables` [requests, pages].

    Position -1 is padding, and goes NOWHERE.
    """
    pages = jnp.take_along_axis(tables, jnp.maximum(positions, 0) // page_size, axis=1)
    pages = jnp.where(positions < 0, NOWHERE, pages)
    return RowMapping(pages.ravel(), (positions % page_size).ravel())
