"""GLM-5 as training needs it.

It runs whole sequences with no cache, applies the indexer's selection as a mask, and computes every
expert. Weights have the Hub's names, except that a layer's experts are one wide MLP, and the head
is the scaled embedding.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from glm_jax.attention import Indexer
from glm_jax.config import Config
from glm_jax.kernels.numerics import MASKED, rms_norm, rope

type Weights = dict[str, jax.Array]
# An array for each block of queries, over the keys up to the block's end: [batch, queries, keys].
type QueryBlocks = list[jax.Array]
type KeysAndValues = tuple[jax.Array, jax.Array]  # Each is [batch, heads, length, width].
# While the indexer is "learning", attention is still dense.
type Indexing = Literal["off", "learning", "on"]

EMBEDDING = "model.embed_tokens.weight"
QUERY_BLOCK = 384


class IndexerRecord(NamedTuple):
    """What one indexer did, and what it should learn to do."""

    scores: QueryBlocks  # Empty if indexing is off.
    masks: QueryBlocks  # The keys that each query may read.
    # For each layer that uses this indexer, its dense attention weights, averaged over heads.
    targets: list[QueryBlocks]


class Network:
    """One forward pass: read `logits`, and then `side_loss`."""

    def __init__(
        self, config: Config, weights: Weights, positions: jax.Array, indexing: Indexing
    ) -> None:
        self.config = config
        self.weights = weights
        self.positions = positions
        self.indexing = indexing
        length = positions.shape[1]
        starts = range(0, length, QUERY_BLOCK)
        self._blocks = [(start, min(start + QUERY_BLOCK, length)) for start in starts]
        self._indexers: list[IndexerRecord] = []
        self._balance_loss = jnp.zeros(())

    def logits(self, tokens: jax.Array, drafts: int) -> Iterator[jax.Array]:
        """The model's logits, and then each draft step's.

        Row i of the j-th array predicts token i + j + 1, given the tokens before that one.
        """
        config = self.config
        embedding = self.weights[EMBEDDING]
        head = embedding.T * config.hidden_size**-0.5
        hidden = embedding[tokens]
        for layer in range(config.num_hidden_layers):
            hidden, _ = self._layer(hidden, layer)
        final = self._norm(hidden, "model.norm")
        yield final @ head

        mtp_layer = config.num_hidden_layers
        prefix = f"model.layers.{mtp_layer}."
        first_step_kv = None
        for step in range(drafts):
            next_tokens = jnp.roll(tokens, -step - 1, 1)
            embedded = self._norm(embedding[next_tokens], prefix + "enorm")
            previous = self._norm(final, prefix + "hnorm")
            hidden = self._linear(jnp.concatenate([embedded, previous], -1), prefix + "eh_proj")
            hidden, first_step_kv = self._layer(hidden, mtp_layer, step, first_step_kv)
            final = self._norm(hidden, prefix + "shared_head.norm")
            yield final @ head

    def side_loss(self) -> jax.Array:
        """Teaches the indexers and balances the experts. Its gradient reaches no other weight."""
        total = self._balance_loss
        for indexer in self._indexers:
            for block, scores in enumerate(indexer.scores):
                target = sum(layer_targets[block] for layer_targets in indexer.targets)
                count = len(indexer.targets) * self.positions.size
                total -= jnp.sum(target * jax.nn.log_softmax(scores)) / count
        return total

    def _layer(
        self, hidden: jax.Array, layer: int, step: int = 0, kv: KeysAndValues | None = None
    ) -> tuple[jax.Array, KeysAndValues]:
        """A later draft `step` is given the first step's `kv`, and reuses that step's selection."""
        prefix = f"model.layers.{layer}."
        x = self._norm(hidden, prefix + "input_layernorm")
        attended, kv = self._attention(x, layer, step, kv)
        hidden += attended
        x = self._norm(hidden, prefix + "post_attention_layernorm")
        mlp = self._mlp if layer in self.config.dense_layers else self._experts
        return hidden + mlp(x, prefix + "mlp."), kv

    def _attention(
        self, x: jax.Array, layer: int, step: int, kv: KeysAndValues | None
    ) -> tuple[jax.Array, KeysAndValues]:
        prefix = f"model.layers.{layer}.self_attn."
        query_latent = self._norm(self._linear(x, prefix + "q_a_proj"), prefix + "q_a_layernorm")
        if kv is None:
            kv = self._keys_and_values(x, prefix)
            if layer in self.config.indexed_layers:
                detached = lax.stop_gradient((x, query_latent))
                self._indexers.append(self._select(*detached, prefix + "indexer."))
        queries = self._queries(query_latent, step, prefix)
        by_head = self._attend(queries, *kv)
        joined_heads = by_head.swapaxes(1, 2).reshape(*x.shape[:2], -1)
        return self._linear(joined_heads, prefix + "o_proj"), kv

    def _queries(self, query_latent: jax.Array, step: int, prefix: str) -> jax.Array:
        """[batch, heads, length, width], scaled for the softmax."""
        config = self.config
        queries = self._linear(query_latent, prefix + "q_b_proj")
        queries = _split_heads(queries, config.num_attention_heads)
        queries *= queries.shape[-1] ** -0.5
        content, position = jnp.split(queries, [config.qk_nope_head_dim], -1)
        return jnp.concatenate([content, self._rotate(position, step)], -1).swapaxes(1, 2)

    def _keys_and_values(self, x: jax.Array, prefix: str) -> KeysAndValues:
        config = self.config
        compressed = self._linear(x, prefix + "kv_a_proj_with_mqa")
        latent, position = jnp.split(compressed, [config.kv_lora_rank], -1)
        latent = self._norm(latent, prefix + "kv_a_layernorm")
        expanded = self._linear(latent, prefix + "kv_b_proj")
        by_head = _split_heads(expanded, config.num_attention_heads).swapaxes(1, 2)
        content, values = jnp.split(by_head, [config.qk_nope_head_dim], -1)
        position = self._rotate(position)[:, None].repeat(config.num_attention_heads, 1)
        return jnp.concatenate([content, position], -1), values

    def _attend(self, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        """Each is [batch, heads, length, width]. The latest indexer says which keys are read."""
        indexer = self._indexers[-1]
        outputs = []
        targets = []
        for (start, end), mask in zip(self._blocks, indexer.masks, strict=True):
            scores = queries[:, :, start:end] @ keys[:, :, :end].mT
            sparse = jax.nn.softmax(jnp.where(mask[:, None], scores, MASKED))
            outputs.append(sparse @ values[:, :, :end])
            causal_scores = jnp.where(_causal(start, end), lax.stop_gradient(scores), MASKED)
            dense_by_head = jax.nn.softmax(causal_scores).swapaxes(0, 1)
            targets.append(jnp.asarray(sum(dense_by_head)) / len(dense_by_head))
        indexer.targets.append(targets)
        return jnp.concatenate(outputs, 2)

    def _select(self, x: jax.Array, query_latent: jax.Array, prefix: str) -> IndexerRecord:
        config = self.config
        keys = self._index_keys(x, prefix)
        queries = _split_heads(self._linear(query_latent, prefix + "wq_b"), config.index_n_heads)
        queries = self._rotate_front(queries)
        scale = (config.index_n_heads * config.index_head_dim) ** -0.5
        head_weights = self._linear(x, prefix + "weights_proj") * scale

        def head_scores(head: int, start: int, end: int) -> jax.Array:
            weight = head_weights[:, start:end, head, None]
            return weight * jax.nn.relu(queries[:, start:end, head] @ keys[:, :end].mT)

        record = IndexerRecord(scores=[], masks=[], targets=[])
        for start, end in self._blocks:
            mask = _causal(start, end)[None]
            if self.indexing != "off":
                scores = sum(head_scores(head, start, end) for head in range(config.index_n_heads))
                record.scores.append(jnp.where(mask, scores, MASKED))
            if self.indexing == "on":
                k = min(config.index_topk, end)
                mask &= _top_k_mask(lax.stop_gradient(record.scores[-1]), k)
            record.masks.append(mask)
        return record

    def _index_keys(self, x: jax.Array, prefix: str) -> jax.Array:
        keys = self._linear(x, prefix + "wk")
        # A layer norm: centre, normalise, add the bias.
        keys -= keys.mean(-1, keepdims=True)
        keys = rms_norm(keys, self.weights[prefix + "k_norm.weight"], Indexer.KEY_NORM_EPS)
        keys += self.weights[prefix + "k_norm.bias"]
        return self._rotate_front(keys)

    def _experts(self, x: jax.Array, prefix: str) -> jax.Array:
        config = self.config
        bias = self.weights[prefix + "gate.e_score_correction_bias"]
        scores = jax.nn.sigmoid(self._linear(x, prefix + "gate"))
        is_chosen = _top_k_mask(lax.stop_gradient(scores + bias), config.num_experts_per_tok)
        chosen_scores = jnp.where(is_chosen, scores, 0)
        total = jnp.sum(chosen_scores, -1, keepdims=True)
        gates = chosen_scores * config.routed_scaling_factor / (total + 1e-20)
        # This term's gradient lowers the bias of an expert that gets more than its share of tokens.
        token_share = is_chosen.mean((0, 1))
        self._balance_loss += bias @ (token_share - token_share.mean())
        routed = self._mlp(x, prefix + "experts.", gates.repeat(config.moe_intermediate_size, -1))
        return routed + self._mlp(x, prefix + "shared_experts.")

    def _mlp(self, x: jax.Array, prefix: str, gates: jax.Array | float = 1.0) -> jax.Array:
        activation = jax.nn.silu(self._linear(x, prefix + "gate_proj"))
        hidden = activation * self._linear(x, prefix + "up_proj")
        return self._linear(hidden * gates, prefix + "down_proj")

    def _linear(self, x: jax.Array, name: str) -> jax.Array:
        rows = x.reshape(-1, x.shape[-1])
        projected = rows @ self.weights[name + ".weight"].T
        return projected.reshape(*x.shape[:-1], -1)

    def _norm(self, x: jax.Array, name: str) -> jax.Array:
        return rms_norm(x, self.weights[name + ".weight"], self.config.rms_norm_eps)

    def _rotate(self, x: jax.Array, step: int = 0) -> jax.Array:
        """Applies RoPE, as if each token were `step` positions later."""
        rows = x.reshape(-1, *x.shape[2:])
        positions = self.positions.ravel() + step
        return rope(rows, positions, self.config.rope_theta, interleaved=True).reshape(x.shape)

    def _rotate_front(self, x: jax.Array) -> jax.Array:
        """The indexer applies RoPE only to the first part of its queries and keys."""
        width = self.config.qk_rope_head_dim
        return jnp.concatenate([self._rotate(x[..., :width]), x[..., width:]], -1)


def _split_heads(x: jax.Array, heads: int) -> jax.Array:
    """From [batch, length, heads * width] to [batch, length, heads, width]."""
    return x.reshape(*x.shape[:2], heads, -1)


def _causal(start: int, end: int) -> jax.Array:
    return jnp.arange(end) <= jnp.arange(start, end)[:, None]


def _top_k_mask(scores: jax.Array, k: int) -> jax.Array:
    """Marks the `k` highest scores of each row. Ties go to the lower index."""
    rows = scores.reshape(-1, scores.shape[-1])
    values, indices = lax.optimization_barrier(lax.top_k(rows, k))
    kth_value = values[:, -1].reshape(*scores.shape[:-1], 1)
    kth_index = indices[:, -1].reshape(*scores.shape[:-1], 1)
    is_higher = scores > kth_value
    wins_tie = (scores == kth_value) & (jnp.arange(scores.shape[-1]) <= kth_index)
    return is_higher | wins_tie


def _expert_axis(name: str) -> int:
    """The axis of a wide MLP's matrix along which its experts lie side by side."""
    return 1 if "down_proj" in name else 0


def from_hub(tensors: dict[str, np.ndarray], experts: int) -> Weights:
    """Joins each layer's experts, and drops the head."""
    weights = {}
    for name, tensor in tensors.items():
        if ".experts." not in name and name != "lm_head.weight":
            weights[name] = tensor
    for name in tensors:
        if ".experts.0." in name:
            names = [name.replace(".experts.0.", f".experts.{index}.") for index in range(experts)]
            joined = np.concatenate([tensors[expert] for expert in names], _expert_axis(name))
            weights[name.replace(".experts.0.", ".experts.")] = joined
    return {name: jnp.asarray(weight, jnp.float32) for name, weight in weights.items()}


def to_hub(weights: Weights, experts: int) -> Iterator[tuple[str, np.ndarray]]:
    """The inverse of `from_hub`."""
    embedding = weights[EMBEDDING]
    yield "lm_head.weight", np.asarray(embedding * embedding.shape[1] ** -0.5)
    for name, weight in weights.items():
        if ".experts." in name:
            matrices = np.split(np.asarray(weight), experts, _expert_axis(name))
            for index, matrix in enumerate(matrices):
                yield name.replace(".experts.", f".experts.{index}."), np.ascontiguousarray(matrix)
        else:
            yield name, np.asarray(weight)
