"""The tokens of one step, in tiles. A tile's queries belong to one request and share its pages."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Batch(NamedTuple):
    """One rank's share of a step. Padding has position -1, and comes last in a tile."""

    tokens: jax.Array  # [tiles, queries]
    positions: jax.Array  # [tiles, queries]
    tables: jax.Array  # [tiles, pages]: the page table of each tile's request

    def map_tiles[Result](
        self, function: Callable[..., Result], *arrays: jax.Array, live: jax.Array | None = None
    ) -> Result:
        """Calls `function(tile, *rows)` on each tile's rows of `arrays` [tokens, ...].

        The results, which may be trees of arrays, are joined into [tokens, ...] again. Only the
        first `live` tiles are computed, by default `live_tiles`. The others give zeros.
        """
        num_tiles, tile_queries = self.positions.shape
        tiled = [array.reshape(num_tiles, tile_queries, *array.shape[1:]) for array in arrays]

        @jax.jit  # So that `eval_shape` and the loop share one trace.
        def compute_tile(tile: jax.Array) -> Result:
            return function(tile, *(array[tile] for array in tiled))

        def store_tile(tile: jax.Array, results: Result) -> Result:
            rows = compute_tile(tile)
            return jax.tree.map(lambda result, new: result.at[tile].set(new), results, rows)

        tile_shapes = compute_tile.eval_shape(jnp.int32(0))
        empty = jax.tree.map(lambda x: jnp.zeros((num_tiles, *x.shape), x.dtype), tile_shapes)
        results = lax.fori_loop(0, self.live_tiles if live is None else live, store_tile, empty)
        return jax.tree.map(lambda x: x.reshape(num_tiles * tile_queries, *x.shape[2:]), results)

    @property
    def live_tiles(self) -> jax.Array:
        """The number of tiles up to and including the last one that has a token."""
        has_token = self.positions[:, 0] >= 0
        return jnp.max(jnp.where(has_token, jnp.arange(len(self.positions)) + 1, 0))
