"""The least time that one step can take on a chip. These are estimates from peak rates: nothing here was measured."""

import math
from dataclasses import dataclass

import numpy as np
from jax.sharding import AbstractMesh

from experiments.chips import Chip
from glm_jax.config import INDEX, LATENT, Config
from glm_jax.model import abstract_model
from glm_jax.weights import weights_of
from kvstore.layout import PageLayout
from sharding.layer_split import LayerSplit
from sharding.mesh import DATA, TP


@dataclass(frozen=True)
class Work:
    """What one device does in a step."""

    flops: float
    memory: float  # Bytes read from HBM.
    network: float  # Bytes to or from other devices.

    def seconds(self, chip: Chip) -> dict[str, float]:
        """For each resource alone. With perfect overlap, a step takes the longest of them."""
        return {
            "compute": self.flops / chip.bf16_flops,
            "memory": self.memory / chip.hbm_bandwidth,
            "network": self.network / chip.ici_bandwidth,
        }


def step_work(
    config: Config,
    mesh: tuple[int, int],
    layout: PageLayout,
    split: LayerSplit,
    context: int,
    tokens: int,
    one_request: bool,
) -> Work:
    """`tokens` over all ranks, each after `context` others: a chunk of `one_request`, or a request each.

    Routing is taken as even. The MTP layer is left out, and so is any gain from drafting.
    """
    c = config.replace(num_nextn_predict_layers=0)
    (data, tp) = mesh
    own = -(-tokens // data)
    share = c.num_experts_per_tok / c.n_routed_experts
    flops = memory = 0.0
    model = abstract_model(c, AbstractMesh(mesh, (DATA, TP)))
    for weight in weights_of(model):
        if weight.stack.name.startswith("model.embed_tokens") and not c.tie_word_embeddings:
            continue
        shards = [
            (math.prod(a.sharding.shard_shape(a.shape)), a.dtype.itemsize)
            for a in weight.arrays
            if a is not None
        ]
        size = sum(count * itemsize for count, itemsize in shards)
        if weight.stack.experts:
            flops = flops + 2 * shards[0][0] * tokens * share
            memory = memory + size * (1 - (1 - share) ** tokens)
        else:
            is_head = (
                "{layer}" not in weight.stack.name
            )  # A chunk needs the logits of its last token only.
            flops = flops + 2 * shards[0][0] * (1 if is_head and one_request else own)
            memory = memory + size

    layers = len(c.layers)
    indexers = len(c.indexed_layers)
    chosen = min(context, c.index_topk)
    rows = {part.name: layout.layer_bytes(part) / layout.page_size for part in layout.parts}
    flops += (
        2
        * own
        * layers
        * chosen
        * c.num_attention_heads
        / tp
        * (2 * c.kv_lora_rank + c.qk_rope_head_dim)
    )
    flops += (
        2 * own * indexers * context * c.index_n_heads * c.index_head_dim * (context > c.index_topk)
    )
    # A chunk's queries could share what they read; requests cannot.
    memory += layers * rows[LATENT] * (min(context, own * chosen) if one_request else own * chosen)
    memory += (
        indexers * rows[INDEX] * context * (1 if one_request else own) * (context > c.index_topk)
    )

    # Experts gather every rank's tokens and scatter float32 sums back. Over tp, a layer has two float32 sums.
    network = (
        len(c.expert_layers) * (tokens - own) * c.hidden_size * (np.dtype(c.dtype).itemsize + 4.0)
    )
    network += 2 * layers * own * c.hidden_size * 4 * 2 * (tp - 1) / tp
    network += context * (layers * rows[LATENT] + indexers * rows[INDEX]) * (1 - 1 / split.ways)
    return Work(flops, memory, network)
