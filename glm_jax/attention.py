"""Latent attention (MLA), and the indexer that makes it sparse (DSA)."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from glm_jax.batch import Batch
from glm_jax.config import Config
from glm_jax.kernels.matrices import Index
from glm_jax.kernels.numerics import rms_norm, rope
from glm_jax.kernels.xla import Kernels
from glm_jax.stack import Precision, Stack
from glm_jax.weights import MakeWeight, Weight, with_layer
from kvstore.paged import PagedCache
from sharding.collectives import sum_over_tp
from sharding.partition import Split

PREFIX = "model.layers.{layer}.self_attn."


class RmsNorm(nnx.Module):
    """`index` says which of `layers` a call means, counting from 0."""

    def __init__(
        self, config: Config, make: MakeWeight, name: str, layers: tuple[int, ...], width: int
    ) -> None:
        self.eps = config.rms_norm_eps
        self.dtype = config.dtype
        self.weight = make(Stack(f"{name}.weight", layers, (width,), precision="float32"))

    def __call__(self, x: jax.Array, index: Index = 0) -> jax.Array:
        return self.in_float32(x, index).astype(self.dtype)

    def in_float32(self, x: jax.Array, index: Index) -> jax.Array:
        return rms_norm(x, self.weight.at(index, jnp.dtype("float32")), self.eps)


class Attention(nnx.Module):
    """`x` is a layer's normed input, [tokens, hidden]. Heads are split over tp.

    A head's query and key each have a part without RoPE ("nope") and a part with it ("rope").
    """

    def __init__(self, config: Config, make: MakeWeight, kernels: Kernels) -> None:
        def linear(name: str, outputs: int, inputs: int, split: Split = Split.NONE) -> Weight:
            return make(Stack(f"{PREFIX}{name}.weight", config.layers, (outputs, inputs), split))

        def norm(name: str, width: int) -> RmsNorm:
            return RmsNorm(config, make, PREFIX + name, config.layers, width)

        self.config = config
        self.kernels = kernels
        heads = config.num_attention_heads
        query_width = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
        key_value_width = heads * (config.qk_nope_head_dim + config.v_head_dim)
        row_width = config.kv_lora_rank + config.qk_rope_head_dim

        self.q_a = linear("q_a_proj", config.q_lora_rank, config.hidden_size)
        self.q_norm = norm("q_a_layernorm", config.q_lora_rank)
        self.q_b = linear("q_b_proj", query_width, config.q_lora_rank, Split.OUT)
        self.kv_a = linear("kv_a_proj_with_mqa", row_width, config.hidden_size)
        self.kv_norm = norm("kv_a_layernorm", config.kv_lora_rank)
        self.kv_b = linear("kv_b_proj", key_value_width, config.kv_lora_rank, Split.OUT)
        self.out = linear("o_proj", config.hidden_size, heads * config.v_head_dim, Split.IN)

    def rows(self, x: jax.Array, layer: Index, batch: Batch) -> jax.Array:
        """What the cache keeps of each token: [tokens, kv_lora_rank + qk_rope_head_dim]."""
        latent, key_rope = jnp.split(self.kv_a(x, layer), [self.config.kv_lora_rank], -1)
        latent = self.kv_norm(latent, layer)
        key_rope = self._rotate(key_rope, batch).astype(x.dtype)
        return jnp.concatenate([latent, key_rope], -1)

    def query_latent(self, x: jax.Array, layer: Index) -> jax.Array:
        """[tokens, q_lora_rank]. Attention and the indexer both make their queries from it."""
        return self.q_norm(self.q_a(x, layer), layer)

    def __call__(
        self,
        query_latent: jax.Array,
        layer: Index,
        cache: PagedCache,
        topk_positions: jax.Array | None,
        batch: Batch,
    ) -> jax.Array:
        """Attends to the rows at `topk_positions`, or else to all: float32 [tokens, hidden].

        The key projection is absorbed into the queries and the value projection is applied to
        the result, so a cached row is never expanded into keys and values.
        """
        config = self.config
        dtype = query_latent.dtype
        num_tokens = len(query_latent)
        head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim

        queries = self.q_b(query_latent, layer).reshape(num_tokens, -1, head_dim) * head_dim**-0.5
        query_nope, query_rope = jnp.split(queries, [config.qk_nope_head_dim], -1)
        to_latent = functools.partial(self.kernels.to_latent, query_nope.astype(dtype))
        absorbed = with_layer(to_latent, self.kv_b, index=layer)
        queries = jnp.concatenate([absorbed, self._rotate(query_rope, batch).astype(dtype)], -1)

        latent_dim = config.kv_lora_rank
        if topk_positions is None:
            latents = self.kernels.attend_densely(queries, cache, batch, latent_dim)
        else:
            latents = self.kernels.attend(queries, cache, topk_positions, batch, latent_dim)
        from_latent = functools.partial(self.kernels.from_latent, latents, width=config.v_head_dim)
        values = with_layer(from_latent, self.kv_b, index=layer)
        return sum_over_tp(self.out(values.reshape(num_tokens, -1), layer))

    def _rotate(self, x: jax.Array, batch: Batch) -> jax.Array:
        return rope(x, batch.positions.ravel(), self.config.rope_theta, self.config.rope_interleave)


class Indexer(nnx.Module):
    """Picks the tokens that a query reads. `index` counts only the layers that have an indexer."""

    KEY_NORM_EPS = 1e-6  # Fixed by the architecture: the config's eps does not apply.

    def __init__(self, config: Config, make: MakeWeight, kernels: Kernels) -> None:
        def weight(name: str, shape: tuple[int, ...], precision: Precision = "quantized") -> Weight:
            name = f"{PREFIX}indexer.{name}"
            return make(Stack(name, config.indexed_layers, shape, precision=precision))

        self.config = config
        self.kernels = kernels
        heads = config.index_n_heads
        head_dim = config.index_head_dim
        self.query = weight("wq_b.weight", (heads * head_dim, config.q_lora_rank))
        self.key = weight("wk.weight", (head_dim, config.hidden_size))
        self.key_gain = weight("k_norm.weight", (head_dim,), "float32")
        self.key_bias = weight("k_norm.bias", (head_dim,), "float32")
        self.head_weights = weight("weights_proj.weight", (heads, config.hidden_size), "float32")

    def rows(self, x: jax.Array, index: Index, batch: Batch) -> jax.Array:
        """The index keys, which the cache keeps: [tokens, index_head_dim]."""
        keys = self._layer_norm(self.key(x, index), index)
        return self._rotate(keys, batch).astype(x.dtype)

    def __call__(
        self, x: jax.Array, query_latent: jax.Array, index: Index, cache: PagedCache, batch: Batch
    ) -> jax.Array:
        """The positions that each token attends to: [tokens, index_topk]."""
        config = self.config
        queries = self.query(query_latent, index).reshape(len(x), config.index_n_heads, -1)
        queries = self._rotate(queries, batch)
        scale = (config.index_n_heads * config.index_head_dim) ** -0.5
        head_weights = self.head_weights(x.astype(jnp.float32), index) * scale
        queries = cache.padded(queries.astype(x.dtype))
        return self.kernels.select(queries, head_weights, cache, batch, config.index_topk)

    def _layer_norm(self, keys: jax.Array, index: Index) -> jax.Array:
        centered = keys - keys.mean(-1, keepdims=True)
        normed = rms_norm(centered, self.key_gain.at(index, keys.dtype), self.KEY_NORM_EPS)
        return normed + self.key_bias.at(index, keys.dtype)

    def _rotate(self, x: jax.Array, batch: Batch) -> jax.Array:
        """The indexer rotates its first dimensions, where attention rotates its last."""
        config = self.config
        first, rest = jnp.split(x, [config.qk_rope_head_dim], -1)
        positions = batch.positions.ravel()
        first = rope(first, positions, config.rope_theta, config.indexer_rope_interleave)
        return jnp.concatenate([first, rest], -1)
