"""The tokens of one step, in tiles. A tile's queries belong to one request, so they share its pages."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Batch(NamedTuple):
    """One rank's share. Padding has position -1, and comes last in a tile."""

    tokens: jax.Array  # [tiles, queries]
    positions: jax.Array  # [tiles, queries]
    tables: jax.Array  # [tiles, pages]: the request's pages, in order

    def map_tiles(
        self, function: Callable[..., Any], *arrays: jax.Array, live: jax.Array | None = None
    ) -> Any:
        """Calls `function(tile, *rows)` with each tile's rows of `arrays` [tokens, ...], and joins the results.

        Only the first `live` tiles cost any work; the rest give zeros. By default, up to the last with a token.
        """
        tiles, queries = self.positions.shape
        tiled = [x.reshape(tiles, queries, *x.shape[1:]) for x in arrays]
        one = jax.jit(
            lambda tile: function(tile, *(x[tile] for x in tiled))
        )  # Traced once for both uses.

        def step(tile: jax.Array, results: Any) -> Any:
            return jax.tree.map(lambda result, rows: result.at[tile].set(rows), results, one(tile))

        empty = jax.tree.map(
            lambda x: jnp.zeros((tiles, *x.shape), x.dtype), one.eval_shape(jnp.int32(0))
        )
        results = lax.fori_loop(0, self.live_tiles if live is None else live, step, empty)
        return jax.tree.map(lambda x: x.reshape(tiles * queries, *x.shape[2:]), results)

    @property
    def live_tiles(self) -> jax.Array:
        return jnp.max(jnp.where(self.positions[:, 0] >= 0, jnp.arange(len(self.positions)) + 1, 0))
