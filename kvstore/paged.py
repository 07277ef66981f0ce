"""Reading and writing pages inside a program.

XLA updates a donated pool in place only if a program writes it before it reads it, and never slices a layer out of it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

NOWHERE = 2**30  # A page or a shelf past every pool's end: a write to it is dropped.


class Places(NamedTuple):
    """Where the rows of some tokens go."""

    pages: jax.Array  # [tokens]
    offsets: jax.Array  # [tokens]


class Paged(NamedTuple):
    """One layer of one part of a pool."""

    pool: jax.Array  # [shelves, pages, page_size, width]
    shelf: jax.Array | int

    @property
    def page_size(self) -> int:
        return self.pool.shape[2]

    def pages(self, pages: jax.Array) -> jax.Array:
        """[n] -> [n, page_size, width]."""
        return self.pool.at[self.shelf, pages].get(mode="clip")

    def rows(self, table: jax.Array, positions: jax.Array) -> jax.Array:
        """The rows [..., width] at `positions` [...] of the request whose pages are `table`."""
        pages = table.at[positions // self.page_size].get(mode="clip")
        return self.pool.at[self.shelf, pages, positions % self.page_size].get(mode="clip")

    def with_rows(self, places: Places, rows: jax.Array) -> "Paged":
        return self._replace(pool=self.pool.at[self.shelf, places.pages, places.offsets].set(rows, mode="drop"))

    def with_pages(self, pages: jax.Array, contents: jax.Array) -> "Paged":
        return self._replace(pool=self.pool.at[self.shelf, pages].set(contents, mode="drop"))


def places(tables: jax.Array, positions: jax.Array, page_size: int) -> Places:
    """For `positions` [requests, tokens], in which -1 is padding, of requests with `tables` [requests, pages]."""
    pages = jnp.take_along_axis(tables, jnp.maximum(positions, 0) // page_size, axis=1)
    return Places(jnp.where(positions < 0, NOWHERE, pages).ravel(), (positions % page_size).ravel())
