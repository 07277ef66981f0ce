"""The forward pass where each rank holds every layer of its own requests: for decode, and for logits with no server."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from glm_jax.batch import Batch
from glm_jax.config import INDEX
from glm_jax.kernels.linear import Index
from glm_jax.model import Glm, Layer, describe_layer, specs
from kvstore.layout import PageLayout
from kvstore.paged import PagedCache, SlotMapping, places
from sharding.mesh import EVERYWHERE, program

QUERY_TILE = 16
type Pools = dict[str, jax.Array]


class DirectCache:
    """Reads and writes the pool itself. Without a `layout`, rows are stored as they are."""

    def __init__(self, pools: Pools, where: SlotMapping, layout: PageLayout | None = None) -> None:
        self.pools = dict(pools)
        self.where = where
        self._packing = {part.name: layout.packing(part) for part in layout.parts} if layout else {}

    def write(self, part: str, layer: Index, rows: jax.Array) -> PagedCache:
        return self.put(part, layer, self.encode(part, rows))

    def encode(self, part: str, rows: jax.Array) -> jax.Array:
        return packing.encode(rows) if (packing := self._packing.get(part)) else rows

    def put(self, part: str, local_layer: Index, encoded: jax.Array) -> PagedCache:
        written = PagedCache(self.pools[part], local_layer, self._packing.get(part)).with_rows(
            self.where, encoded
        )
        self.pools[part] = written.pool
        return written


def run_layers(
    model: Glm, pools: Pools, batch: Batch, layout: PageLayout | None = None
) -> tuple[jax.Array, DirectCache]:
    """The final normed states [tokens, hidden]. The layers are one loop, so each kind is compiled once."""
    config = model.config
    where = places(batch.tables, batch.positions, pools[INDEX].shape[2])
    columns = list(
        zip(*(describe_layer(config, i) for i in range(config.num_hidden_layers)), strict=True)
    )

    def one_layer(
        i: jax.Array, carry: tuple[jax.Array, jax.Array, Pools]
    ) -> tuple[jax.Array, jax.Array, Pools]:
        h, chosen, pools = carry
        at = Layer(
            *(column[0] if len(set(column)) == 1 else jnp.array(column)[i] for column in columns)
        )
        cache = DirectCache(pools, where, layout)
        return *model.layer(h, chosen, at, batch, cache), cache.pools

    h = model.embed(batch.tokens)
    chosen = jnp.zeros((len(h), config.index_topk), jnp.int32)
    h, _, pools = lax.fori_loop(0, config.num_hidden_layers, one_layer, (h, chosen, pools))
    return model.final_norm(h), DirectCache(pools, where, layout)


def logits(model: Glm, tokens: Sequence[int], fp8_cache: bool = False) -> jax.Array:
    """[len(tokens), vocab_size], in float32. Row i predicts token i + 1."""
    ids = np.asarray(tokens)
    if (
        ids.ndim != 1
        or ids.dtype.kind not in "iu"
        or ids.min() < 0
        or ids.max() >= model.config.vocab_size
    ):
        raise ValueError(
            f"tokens must be one sequence of ids from 0 to {model.config.vocab_size - 1}, and not empty"
        )
    padded = max(
        QUERY_TILE, 1 << (len(ids) - 1).bit_length()
    )  # Lengths share a few compiled programs.
    mesh = jax.tree.leaves(model)[0].sharding.mesh
    ids = np.pad(ids.astype(np.int32), (0, padded - len(ids)), constant_values=-1).reshape(
        -1, QUERY_TILE
    )
    return _logits(model, ids, mesh, fp8_cache)[: len(tokens)]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _logits(model: Glm, tokens: jax.Array, mesh: Mesh, fp8_cache: bool) -> jax.Array:
    def whole_sequence(model: Glm, tokens: jax.Array) -> jax.Array:
        layout = model.config.page_layout(QUERY_TILE, fp8_cache, model.kernels.needs_packed_rows)
        tiles = len(tokens)
        pools = {
            p.name: jnp.zeros((p.layers, *layout.block(p, tiles)), layout.stored_dtype(p))
            for p in layout.parts
        }
        positions = jnp.where(tokens < 0, -1, jnp.arange(tokens.size).reshape(tokens.shape))
        batch = Batch(
            jnp.maximum(tokens, 0), positions, jnp.broadcast_to(jnp.arange(tiles), (tiles, tiles))
        )
        return model.logits(run_layers(model, pools, batch, layout)[0])

    return program(whole_sequence, mesh, (specs(model), EVERYWHERE), EVERYWHERE)(model, tokens)
