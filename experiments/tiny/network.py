"""GLM-5 as training needs it: whole sequences, no cache, a mask for the chosen tokens, and every expert computed.

Weights have the Hub's names, except that a layer's experts are one wide MLP and the head is the scaled embedding.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from glm_jax.attention import Indexer
from glm_jax.config import Config
from glm_jax.kernels.numerics import MASKED, rms_norm, rope

type Weights = dict[str, jax.Array]
type Blocks = list[
    jax.Array
]  # Of queries, each with the keys up to its end: [transcripts, queries, keys].
type Indexing = Literal["off", "learning", "on"]  # While it is learning, attention is still dense.

EMBEDDING = "model.embed_tokens.weight"
BLOCK = 384


class Selection(NamedTuple):
    """What an indexer scored and chose, and where the layers that it serves would have attended without it."""

    scores: Blocks
    allowed: Blocks
    wanted: list[Blocks]


class Network:
    """One forward pass. `side_loss` then teaches the indexers and balances the experts, and reaches nothing else."""

    def __init__(
        self, config: Config, weights: Weights, positions: jax.Array, indexing: Indexing
    ) -> None:
        self.config = config
        self.weights = weights
        self.positions = positions
        self.indexing = indexing
        length = positions.shape[1]
        self._blocks = [(start, min(start + BLOCK, length)) for start in range(0, length, BLOCK)]
        self._selections: list[Selection] = []
        self._imbalance = jnp.zeros(())

    def logits(self, tokens: jax.Array, drafts: int) -> Iterator[jax.Array]:
        """The model's, then each draft step's. Row i of the j-th predicts token i + j + 1, given those before it."""
        c = self.config
        embedding = self.weights[EMBEDDING]
        head = embedding.T * c.hidden_size**-0.5
        h = embedding[tokens]
        for number in range(c.num_hidden_layers):
            h, _ = self._layer(h, number)
        final = self._norm(h, "model.norm")
        first = None
        name = f"model.layers.{c.num_hidden_layers}."
        yield final @ head
        for step in range(drafts):
            ahead = self._norm(embedding[jnp.roll(tokens, -step - 1, 1)], name + "enorm")
            joined = self._linear(
                jnp.concatenate([ahead, self._norm(final, name + "hnorm")], -1), name + "eh_proj"
            )
            h, first = self._layer(joined, c.num_hidden_layers, step, first)
            final = self._norm(h, name + "shared_head.norm")
            yield final @ head

    def side_loss(self) -> jax.Array:
        total = self._imbalance
        for scores, _, wanted in self._selections:
            for block, *targets in zip(scores, *wanted, strict=True) if scores else ():
                total -= jnp.sum(sum(targets) * jax.nn.log_softmax(block)) / (
                    len(targets) * self.positions.size
                )
        return total

    def _layer(
        self,
        h: jax.Array,
        number: int,
        step: int = 0,
        stored: tuple[jax.Array, jax.Array] | None = None,
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        """A later draft `step` reads the first one's `stored` keys and values, through the first one's selection."""
        c = self.config
        name = f"model.layers.{number}."
        x = self._norm(h, name + "input_layernorm")
        at = name + "self_attn."
        latent = self._norm(self._linear(x, at + "q_a_proj"), at + "q_a_layernorm")
        if stored is None:
            stored = self._keys_and_values(x, at)
            if number in c.indexed_layers:
                self._selections.append(
                    self._select(lax.stop_gradient(x), lax.stop_gradient(latent), at + "indexer.")
                )
        queries = self._linear(latent, at + "q_b_proj").reshape(
            *x.shape[:2], c.num_attention_heads, -1
        )
        content, position = jnp.split(queries * queries.shape[-1] ** -0.5, [c.qk_nope_head_dim], -1)
        mixed = self._attend(
            jnp.concatenate([content, self._rotate(position, step)], -1).swapaxes(1, 2), *stored
        )
        h += self._linear(mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1), at + "o_proj")
        y = self._norm(h, name + "post_attention_layernorm")
        return h + (self._mlp if number in c.dense_layers else self._experts)(
            y, name + "mlp."
        ), stored

    def _keys_and_values(self, x: jax.Array, name: str) -> tuple[jax.Array, jax.Array]:
        c = self.config
        latent, position = jnp.split(
            self._linear(x, name + "kv_a_proj_with_mqa"), [c.kv_lora_rank], -1
        )
        both = self._linear(self._norm(latent, name + "kv_a_layernorm"), name + "kv_b_proj")
        both = both.reshape(*x.shape[:2], c.num_attention_heads, -1).swapaxes(1, 2)
        keys, values = jnp.split(both, [c.qk_nope_head_dim], -1)
        return jnp.concatenate(
            [keys, self._rotate(position)[:, None].repeat(c.num_attention_heads, 1)], -1
        ), values

    def _attend(self, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        """Each is [transcripts, heads, length, width]."""
        selection = self._selections[-1]
        mixed = []
        wanted = list[Any]()
        for (start, end), allowed in zip(self._blocks, selection.allowed, strict=True):
            scores = queries[:, :, start:end] @ keys[:, :, :end].mT
            mixed.append(
                jax.nn.softmax(jnp.where(allowed[:, None], scores, MASKED)) @ values[:, :, :end]
            )
            dense = jax.nn.softmax(
                jnp.where(_causal(start, end), lax.stop_gradient(scores), MASKED)
            )
            wanted.append(sum(dense.swapaxes(0, 1)) / dense.shape[1])
        selection.wanted.append(wanted)
        return jnp.concatenate(mixed, 2)

    def _select(self, x: jax.Array, latent: jax.Array, name: str) -> Selection:
        c = self.config
        selection = Selection([], [], [])

        def rotate(x: jax.Array) -> jax.Array:
            return jnp.concatenate(
                [self._rotate(x[..., : c.qk_rope_head_dim]), x[..., c.qk_rope_head_dim :]], -1
            )

        keys = self._linear(x, name + "wk")
        keys = rms_norm(
            keys - keys.mean(-1, keepdims=True),
            self.weights[name + "k_norm.weight"],
            Indexer.KEY_NORM_EPS,
        )
        keys = rotate(keys + self.weights[name + "k_norm.bias"])
        queries = rotate(
            self._linear(latent, name + "wq_b").reshape(*x.shape[:2], c.index_n_heads, -1)
        )
        gains = (
            self._linear(x, name + "weights_proj") * (c.index_n_heads * c.index_head_dim) ** -0.5
        )
        for start, end in self._blocks:
            allowed = _causal(start, end)[None]
            if self.indexing != "off":
                heads = (
                    gains[:, start:end, head, None]
                    * jax.nn.relu(queries[:, start:end, head] @ keys[:, :end].mT)
                    for head in range(c.index_n_heads)
                )
                selection.scores.append(jnp.where(allowed, sum(heads), MASKED))
            if self.indexing == "on":
                allowed &= _best(lax.stop_gradient(selection.scores[-1]), min(c.index_topk, end))
            selection.allowed.append(allowed)
        return selection

    def _experts(self, x: jax.Array, name: str) -> jax.Array:
        c = self.config
        bias = self.weights[name + "gate.e_score_correction_bias"]
        scores = jax.nn.sigmoid(self._linear(x, name + "gate"))
        chosen = _best(lax.stop_gradient(scores + bias), c.num_experts_per_tok)
        gates = (
            scores
            * chosen
            * c.routed_scaling_factor
            / (jnp.sum(scores * chosen, -1, keepdims=True) + 1e-20)
        )
        load = chosen.mean((0, 1))
        self._imbalance += bias @ (
            load - load.mean()
        )  # Its gradient lowers the bias of a busy expert.
        routed = self._mlp(x, name + "experts.", gates.repeat(c.moe_intermediate_size, -1))
        return routed + self._mlp(x, name + "shared_experts.")

    def _mlp(self, x: jax.Array, name: str, gates: jax.Array | float = 1.0) -> jax.Array:
        hidden = jax.nn.silu(self._linear(x, name + "gate_proj")) * self._linear(
            x, name + "up_proj"
        )
        return self._linear(hidden * gates, name + "down_proj")

    def _linear(self, x: jax.Array, name: str) -> jax.Array:
        return (x.reshape(-1, x.shape[-1]) @ self.weights[name + ".weight"].T).reshape(
            *x.shape[:-1], -1
        )

    def _norm(self, x: jax.Array, name: str) -> jax.Array:
        return rms_norm(x, self.weights[name + ".weight"], self.config.rms_norm_eps)

    def _rotate(self, x: jax.Array, step: int = 0) -> jax.Array:
        flat = x.reshape(-1, *x.shape[2:])
        return rope(
            flat, self.positions.ravel() + step, self.config.rope_theta, interleaved=True
        ).reshape(x.shape)


def _causal(start: int, end: int) -> jax.Array:
    return jnp.arange(end) <= jnp.arange(start, end)[:, None]


def _best(scores: jax.Array, k: int) -> jax.Array:
    """Marks the `k` highest of each row. Ties go to the lower place."""
    values, places = lax.optimization_barrier(lax.top_k(scores.reshape(-1, scores.shape[-1]), k))
    cut, last = (array[:, -1].reshape(*scores.shape[:-1], 1) for array in (values, places))
    return (scores > cut) | ((scores == cut) & (jnp.arange(scores.shape[-1]) <= last))


def from_hub(tensors: dict[str, np.ndarray], experts: int) -> Weights:
    weights = {
        name: tensor
        for name, tensor in tensors.items()
        if ".experts." not in name and name != "lm_head.weight"
    }
    for name in (name for name in tensors if ".experts.0." in name):
        parts = [tensors[name.replace(".experts.0.", f".experts.{e}.")] for e in range(experts)]
        weights[name.replace(".experts.0.", ".experts.")] = np.concatenate(
            parts, int("down_proj" in name)
        )
    return {name: jnp.asarray(weight, jnp.float32) for name, weight in weights.items()}


def to_hub(weights: Weights, experts: int) -> Iterator[tuple[str, np.ndarray]]:
    yield "lm_head.weight", np.asarray(weights[EMBEDDING] * weights[EMBEDDING].shape[1] ** -0.5)
    for name, weight in weights.items():
        if ".experts." in name:
            for e, part in enumerate(
                np.split(np.asarray(weight), experts, int("down_proj" in name))
            ):
                yield name.replace(".experts.", f".experts.{e}."), np.ascontiguousarray(part)
        else:
            yield name, np.asarray(weight)
