"""The logits of one sequence, with no server: the model on a cache that lasts for the call."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from glm_jax.batch import Batch
from glm_jax.model import Glm, specs
from sharding.mesh import EVERYWHERE, program

QUERY_TILE = 16  # Tokens in each tile of a prompt's `Batch`.


def logits(model: Glm, tokens: Sequence[int], fp8_cache: bool = False) -> jax.Array:
    """[len(tokens), vocab_size], in float32. Row i predicts token i + 1."""
    ids = np.asarray(tokens)
    vocab_size = model.config.vocab_size
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocab_size:
        raise ValueError(
            f"tokens must be one sequence of ids from 0 to {vocab_size - 1}, and not empty"
        )
    # Padding to a power of two lets all lengths share a few compiled programs.
    padded_length = max(QUERY_TILE, 1 << (len(ids) - 1).bit_length())
    padded = np.pad(ids.astype(np.int32), (0, padded_length - len(ids)), constant_values=-1)
    mesh = jax.tree.leaves(model)[0].sharding.mesh
    return _logits(model, padded.reshape(-1, QUERY_TILE), mesh, fp8_cache)[: len(tokens)]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _logits(model: Glm, tokens: jax.Array, mesh: Mesh, fp8_cache: bool) -> jax.Array:
    """`tokens` are [tiles, QUERY_TILE], with -1 for padding. Each tile fills one page."""

    def whole_sequence(model: Glm, tokens: jax.Array) -> jax.Array:
        layout = model.config.page_layout(QUERY_TILE, fp8_cache, model.kernels.needs_packed_rows)
        num_tiles = len(tokens)
        pools = {}
        for part in layout.parts:
            shape = (part.layers, *layout.block(part, num_tiles))
            pools[part.name] = jnp.zeros(shape, layout.stored_dtype(part))
        positions = jnp.where(tokens < 0, -1, jnp.arange(tokens.size).reshape(tokens.shape))
        tables = jnp.broadcast_to(jnp.arange(num_tiles), (num_tiles, num_tiles))
        final_states, _ = model(Batch(jnp.maximum(tokens, 0), positions, tables), pools, layout)
        return model.logits(final_states, same_on_all_ranks=True)

    return program(whole_sequence, mesh, (specs(model), EVERYWHERE), EVERYWHERE)(model, tokens)
