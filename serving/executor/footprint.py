"""The bytes that the weights and a step's activations take on one device."""

import functools
import math

import jax
from jax.sharding import AbstractMesh

from glm_jax.config import Config
from glm_jax.forward import QUERY_TILE
from glm_jax.kernels import dense_mla
from glm_jax.model import abstract_model
from glm_jax.prefill import STEP_REQUESTS
from glm_jax.steering import table_shapes
from kvstore import parcels
from kvstore.layout import PageLayout
from serving.protocol.messages import Role
from serving.scheduler.storage.save import WRITES_AT_ONCE
from sharding.arithmetic import ceil_div
from sharding.layer_split import LayerSplit
from sharding.mesh import DATA, TP


@functools.cache
def weight_bytes(config: Config, data: int, tp: int) -> int:
    """The bytes of the weights on one device."""
    model = abstract_model(config, AbstractMesh((data, tp), (DATA, TP)))
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(model)
    )


def broadcast_bytes(layout: PageLayout, pages: int) -> int:
    """LayerSplit's broadcast of one layer's pages: what a device sends, and what it receives."""
    return 2 * pages * sum(layout.layer_bytes(part) for part in layout.parts)


def socket_bytes(role: Role, layout: PageLayout, transit_pages: int) -> int:
    """The whole parcels that every device of a separate worker holds, beside those in transit."""
    sizes = parcels.sizes_within(transit_pages)
    # Decode has a parcel of zeros of each size, for the devices that a real one is not for.
    pages = sum(sizes) if role == "decode" else (parcels.EXPORTS_AHEAD + 1) * max(sizes)
    return pages * layout.page_bytes()


def storage_bytes(layout: PageLayout, split: LayerSplit) -> int:
    """The parcels on their way to the storage tier: as they are read, and with all layers."""
    page_bytes = layout.page_bytes(split) + layout.page_bytes()
    return WRITES_AT_ONCE * max(parcels.SIZES) * page_bytes


def step_bytes(
    role: Role, config: Config, data: int, tp: int, step: int, context_pages: int, drafts: int = 0
) -> int:
    """A generous count of what the largest step keeps on a device, beside weights and cache."""
    if role == "decode":
        tokens = step * (1 + drafts)
        rank_tokens = ceil_div(tokens, data)
        page_tables = rank_tokens
        sampled_tokens = rank_tokens
        # The penalty tables have a row for each request, which is read out for each of its tokens.
        table_rows = ceil_div(step, data) + rank_tokens
    else:
        tokens = step
        rank_tokens = ceil_div(tokens, data)
        page_tables = ceil_div(rank_tokens, QUERY_TILE)
        sampled_tokens = page_tables * data + QUERY_TILE
        table_rows = STEP_REQUESTS

    head_width = 2 * config.kv_lora_rank + config.qk_nope_head_dim + config.v_head_dim
    attention_width = config.num_attention_heads // tp * head_width
    indexer_width = config.index_n_heads * config.index_head_dim + config.index_topk
    mlp_width = config.intermediate_size // tp
    values = rank_tokens * (attention_width + indexer_width + mlp_width)
    values += tokens * config.hidden_size  # The experts see the tokens of every rank.
    values += sampled_tokens * config.vocab_size
    values += page_tables * context_pages
    tables = table_shapes(table_rows, config.vocab_size)
    table_bytes = sum(table.size * table.dtype.itemsize for table in tables)
    # Every value is counted as a float32, and four times over to allow for intermediates.
    return values * 4 * 4 + table_bytes


def dense_attention_bytes(
    role: Role, config: Config, data: int, tp: int, step: int, drafts: int
) -> int:
    """What XLA's dense attention adds to `step_bytes`."""
    if role == "decode":
        tile_queries = 1 + drafts
        num_tiles = ceil_div(step, data)
    else:
        tile_queries = QUERY_TILE
        num_tiles = ceil_div(step, data * QUERY_TILE)
    tile_heads = tile_queries * config.num_attention_heads // tp
    row_width = config.kv_lora_rank + config.qk_rope_head_dim
    return dense_mla.trip_bytes(num_tiles, tile_heads, row_width)
