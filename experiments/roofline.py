"""The least time that one step can take on a chip: an estimate from peak rates, not a measurement.

Routing is taken to be even. The MTP layer is left out, and so is any gain from drafting.
"""

import math
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import AbstractMesh

from experiments.chips import Chip
from glm_jax.config import INDEX, LATENT, Config
from glm_jax.model import abstract_model
from glm_jax.weights import weights_of
from kvstore.layout import PageLayout
from sharding.arithmetic import ceil_div
from sharding.layer_split import LayerSplit
from sharding.mesh import DATA, TP

FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Work:
    """What one device does in a step."""

    flops: float = 0
    memory: float = 0  # Bytes read from HBM.
    network: float = 0  # Bytes to or from other devices.

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.flops + other.flops, self.memory + other.memory, self.network + other.network
        )

    def seconds(self, chip: Chip) -> dict[str, float]:
        """The time for each resource alone. With perfect overlap, a step takes the longest."""
        return {
            "compute": self.flops / chip.bf16_flops,
            "memory": self.memory / chip.hbm_bandwidth,
            "network": self.network / chip.ici_bandwidth,
        }


@dataclass(frozen=True)
class _StepShape:
    data: int
    tp: int
    context: int
    tokens: int
    one_request: bool

    @property
    def rank_tokens(self) -> int:
        return ceil_div(self.tokens, self.data)


def step_work(
    config: Config,
    mesh: tuple[int, int],
    layout: PageLayout,
    split: LayerSplit,
    context: int,
    tokens: int,
    one_request: bool,
) -> Work:
    """The work of a step of `tokens` over all ranks, each of which follows `context` others.

    With `one_request` the tokens are a prefill chunk. Otherwise each is of a different request.
    """
    config = config.replace(num_nextn_predict_layers=0)
    data, tp = mesh
    step = _StepShape(data, tp, context, tokens, one_request)
    row_bytes = {part.name: layout.layer_bytes(part) / layout.page_size for part in layout.parts}
    # One token's rows in all layers.
    latent_bytes = len(config.layers) * row_bytes[LATENT]
    index_bytes = len(config.indexed_layers) * row_bytes[INDEX]
    # Under LayerSplit a rank receives the context's rows of every layer that it does not store.
    broadcast = Work(network=context * (latent_bytes + index_bytes) * (1 - 1 / split.ways))
    return (
        _weights_work(config, step)
        + _attention_work(config, step, latent_bytes)
        + _indexer_work(config, step, index_bytes)
        + _collectives_work(config, step)
        + broadcast
    )


def _weights_work(config: Config, step: _StepShape) -> Work:
    """Reading the weights and multiplying by them."""
    routed_share = config.num_experts_per_tok / config.n_routed_experts
    used_expert_share = 1 - (1 - routed_share) ** step.tokens
    model = abstract_model(config, AbstractMesh((step.data, step.tp), (DATA, TP)))
    work = Work()
    for weight in weights_of(model):
        name = weight.stack.name
        if name.startswith("model.embed_tokens") and not config.tie_word_embeddings:
            continue  # It is only looked up in.
        arrays = [array for array in weight.arrays if array is not None]  # Values, then scales.
        flops_per_token = 2 * _shard_size(arrays[0])
        num_bytes = sum(_shard_size(array) * array.dtype.itemsize for array in arrays)
        is_head = "{layer}" not in name
        if weight.stack.experts:
            routed_tokens = step.tokens * routed_share
            work += Work(flops_per_token * routed_tokens, num_bytes * used_expert_share)
        elif is_head and step.one_request:
            work += Work(flops_per_token, num_bytes)  # A chunk needs only its last token's logits.
        else:
            work += Work(flops_per_token * step.rank_tokens, num_bytes)
    return work


def _shard_size(array: jax.Array) -> int:
    return math.prod(array.sharding.shard_shape(array.shape))


def _attention_work(config: Config, step: _StepShape, latent_bytes: float) -> Work:
    query_key_pairs = step.rank_tokens * min(step.context, config.index_topk)
    heads = config.num_attention_heads / step.tp
    flops_per_pair = 2 * heads * (2 * config.kv_lora_rank + config.qk_rope_head_dim)
    rows_read = query_key_pairs
    if step.one_request:  # A chunk's queries could share what they read. Requests cannot.
        rows_read = min(rows_read, step.context)
    return Work(len(config.layers) * query_key_pairs * flops_per_pair, rows_read * latent_bytes)


def _indexer_work(config: Config, step: _StepShape, index_bytes: float) -> Work:
    if step.context <= config.index_topk:
        return Work()  # Attention reads every token, so nothing needs a score.
    query_key_pairs = step.rank_tokens * step.context
    flops_per_pair = 2 * config.index_n_heads * config.index_head_dim
    rows_read = step.context if step.one_request else query_key_pairs
    flops = len(config.indexed_layers) * query_key_pairs * flops_per_pair
    return Work(flops, rows_read * index_bytes)


def _collectives_work(config: Config, step: _StepShape) -> Work:
    # An expert layer gathers the other ranks' tokens, and scatters float32 sums back to them.
    remote_values = (step.tokens - step.rank_tokens) * config.hidden_size
    expert_bytes = remote_values * (np.dtype(config.dtype).itemsize + FLOAT32_BYTES)
    # Every layer has two float32 all-reduces over tp.
    activation_bytes = step.rank_tokens * config.hidden_size * FLOAT32_BYTES
    all_reduce_bytes = 2 * activation_bytes * (step.tp - 1) / step.tp
    network = len(config.expert_layers) * expert_bytes + len(config.layers) * 2 * all_reduce_bytes
    return Work(network=network)
