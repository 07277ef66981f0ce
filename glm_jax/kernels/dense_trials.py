"""Random inputs for comparing dense attention's versions with its reference."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax.batch import Batch
from glm_jax.config import Config
from glm_jax.kernels.trials import TOLERANCE, Trial, batch_of, stored
from glm_jax.kernels.xla import Kernels
from kvstore.layout import PageLayout
from kvstore.paged import PagedCache

DENSE_CONTEXT = 2048  # A block or two of every version.


def context_unit(config: Config) -> int:
    """A context beyond which attention works differently. Checks use multiples of it."""
    return config.index_topk or DENSE_CONTEXT


def dense_attention(
    config: Config,
    layout: PageLayout,
    lengths: Sequence[int],
    tile_queries: int,
    tp: int = 1,
    tiles_per_request: int = 1,
) -> Trial:
    """The last tokens of a request of each length. A length of 0 gives tiles of padding."""
    rng = np.random.default_rng(8)
    (part,) = layout.parts
    heads = config.num_attention_heads // tp

    def run(kernels: Kernels, queries: jax.Array, latent: PagedCache, batch: Batch) -> jax.Array:
        mixed = kernels.attend_densely(queries, latent, batch, config.kv_lora_rank)
        return jnp.where(batch.positions.reshape(-1, 1, 1) < 0, 0, mixed)

    requests = batch_of(lengths, tiles_per_request * tile_queries, layout.page_size)
    rows = rng.standard_normal((len(lengths), max(lengths), part.width), np.float32)
    latent = stored(layout, part, requests, rows)
    batch = Batch(
        requests.tokens.reshape(-1, tile_queries),
        requests.positions.reshape(-1, tile_queries),
        requests.tables.repeat(tiles_per_request, 0),
    )
    positions = np.asarray(batch.positions, np.int64)
    queries = rng.normal(scale=3 * part.width**-0.5, size=(positions.size, heads, part.width))
    return Trial(
        "dense_mla",
        run,
        (jnp.asarray(queries.astype(config.dtype)), latent, batch),
        tolerance=TOLERANCE[config.dtype],
        flops=2 * int((positions + 1).sum()) * heads * (part.width + config.kv_lora_rank),
        bytes=sum(lengths) * layout.layer_bytes(part) / layout.page_size,
    )
