"""The forward pass where each rank holds every layer of its own requests: decode's step, and logits with no server."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from glm_jax.batch import Batch
from glm_jax.model import Glm, Layer, describe_layer, specs
from glm_jax.sampling import Scores, Settings, mask_unused, sample
from glm_jax.weights import Index
from kvstore.paged import Paged, Places, places
from sharding.collectives import all_tokens
from sharding.mesh import BY_RANK, EVERYWHERE, program

QUERY_TILE = 16
type Pools = dict[str, jax.Array]


class DirectCache:
    """Reads and writes the pool itself."""

    def __init__(self, pools: Pools, where: Places) -> None:
        self.pools, self.where = dict(pools), where

    def write(self, part: str, layer: Index, rows: jax.Array) -> Paged:
        written = Paged(self.pools[part], layer).with_rows(self.where, rows)
        self.pools[part] = written.pool
        return written


def run_layers(model: Glm, pools: Pools, batch: Batch) -> tuple[jax.Array, DirectCache]:
    """The final normed states [tokens, hidden]. The layers are one loop, so each kind is compiled once."""
    config = model.config
    where = places(batch.tables, batch.positions, next(iter(pools.values())).shape[2])
    columns = list(zip(*(describe_layer(config, i) for i in range(config.num_hidden_layers)), strict=True))

    def one_layer(i: jax.Array, carry: tuple[jax.Array, jax.Array, Pools]) -> tuple[jax.Array, jax.Array, Pools]:
        h, chosen, pools = carry
        at = Layer(*(column[0] if len(set(column)) == 1 else jnp.array(column)[i] for column in columns))
        cache = DirectCache(pools, where)
        return *model.layer(h, chosen, at, batch, cache), cache.pools

    h = model.embed(batch.tokens)
    chosen = jnp.zeros((len(h), config.index_topk), jnp.int32)
    h, _, pools = lax.fori_loop(0, config.num_hidden_layers, one_layer, (h, chosen, pools))
    return model.final_norm(h), DirectCache(pools, where)


def decode_program(model: Glm, mesh: Mesh, vocabulary: int) -> Any:
    """(model's leaves, pools, batch, settings) -> (pools, scores). One token a request; `pools` is donated."""
    structure = jax.tree.structure(model)

    def decode(leaves: list[jax.Array], pools: Pools, batch: Batch, settings: Settings) -> tuple[Pools, Scores]:
        model = jax.tree.unflatten(structure, leaves)
        final, cache = run_layers(model, pools, batch)
        scores = sample(mask_unused(model.logits(final), vocabulary), settings, batch.positions.ravel() + 1)
        model.store_mtp_rows(final, scores.tokens, batch, cache)
        return cache.pools, jax.tree.map(all_tokens, scores)

    inputs = (jax.tree.leaves(specs(model)), BY_RANK, BY_RANK, BY_RANK)
    return program(decode, mesh, inputs, (BY_RANK, EVERYWHERE), donate=[1])


def logits(model: Glm, tokens: Sequence[int]) -> jax.Array:
    """[len(tokens), vocab_size], in float32. Row i predicts token i + 1."""
    ids = np.asarray(tokens)
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= model.config.vocab_size:
        raise ValueError(f"tokens must be one sequence of ids from 0 to {model.config.vocab_size - 1}, and not empty")
    padded = max(QUERY_TILE, 1 << (len(ids) - 1).bit_length())  # Lengths share a few compiled programs.
    mesh = jax.tree.leaves(model)[0].sharding.mesh
    ids = np.pad(ids.astype(np.int32), (0, padded - len(ids)), constant_values=-1).reshape(-1, QUERY_TILE)
    return _logits(model, ids, mesh)[: len(tokens)]


@functools.partial(jax.jit, static_argnums=2)
def _logits(model: Glm, tokens: jax.Array, mesh: Mesh) -> jax.Array:
    def whole_sequence(model: Glm, tokens: jax.Array) -> jax.Array:
        layout, tiles = model.config.page_layout(QUERY_TILE), len(tokens)
        pools = {part.name: jnp.zeros((part.layers, *layout.block(part, tiles)), layout.dtype) for part in layout.parts}
        positions = jnp.where(tokens < 0, -1, jnp.arange(tokens.size).reshape(tokens.shape))
        batch = Batch(jnp.maximum(tokens, 0), positions, jnp.broadcast_to(jnp.arange(tiles), (tiles, tiles)))
        return model.logits(run_layers(model, pools, batch)[0])

    return program(whole_sequence, mesh, (specs(model), EVERYWHERE), EVERYWHERE)(model, tokens)
