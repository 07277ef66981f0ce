"""Latent attention (MLA), and the indexer that makes it sparse."""

import jax
import jax.numpy as jnp
from flax import nnx

from glm_jax.batch import Batch
from glm_jax.config import Config
from glm_jax.kernels.linear import Index
from glm_jax.kernels.numerics import rms_norm, rope
from glm_jax.kernels.xla import Kernels
from glm_jax.weights import MakeWeight, Stack, Weight
from kvstore.paged import PagedCache
from sharding.collectives import sum_over_tp
from sharding.partition import Split

PREFIX = "model.layers.{layer}.self_attn."


class RmsNorm(nnx.Module):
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
    """`x` is a layer's normed input, [tokens, hidden]. Heads are split over tp."""

    def __init__(self, config: Config, make: MakeWeight, kernels: Kernels) -> None:
        c = self.config = config
        self.kernels = kernels
        heads = c.num_attention_heads

        def linear(name: str, out: int, width: int, split: Split = Split.NONE) -> Weight:
            return make(Stack(f"{PREFIX}{name}.weight", c.layers, (out, width), split))

        self.q_a = linear("q_a_proj", c.q_lora_rank, c.hidden_size)
        self.q_norm = RmsNorm(c, make, PREFIX + "q_a_layernorm", c.layers, c.q_lora_rank)
        self.q_b = linear(
            "q_b_proj", heads * (c.qk_nope_head_dim + c.qk_rope_head_dim), c.q_lora_rank, Split.OUT
        )
        self.kv_a = linear("kv_a_proj_with_mqa", c.kv_lora_rank + c.qk_rope_head_dim, c.hidden_size)
        self.kv_norm = RmsNorm(c, make, PREFIX + "kv_a_layernorm", c.layers, c.kv_lora_rank)
        self.kv_b = linear(
            "kv_b_proj", heads * (c.qk_nope_head_dim + c.v_head_dim), c.kv_lora_rank, Split.OUT
        )
        self.out = linear("o_proj", c.hidden_size, heads * c.v_head_dim, Split.IN)

    def rows(self, x: jax.Array, layer: Index, batch: Batch) -> jax.Array:
        """What the cache keeps of each token: [tokens, kv_lora_rank + qk_rope_head_dim]."""
        latent, position = jnp.split(self.kv_a(x, layer), [self.config.kv_lora_rank], -1)
        return jnp.concatenate(
            [self.kv_norm(latent, layer), self._rotate(position, batch).astype(x.dtype)], -1
        )

    def query_latent(self, x: jax.Array, layer: Index) -> jax.Array:
        return self.q_norm(self.q_a(x, layer), layer)

    def __call__(
        self, latent: jax.Array, layer: Index, cache: PagedCache, chosen: jax.Array, batch: Batch
    ) -> jax.Array:
        """The keys' and values' projections are absorbed into the query and the output, so rows are never expanded."""
        c = self.config
        dtype = latent.dtype
        tokens = len(latent)
        head = c.qk_nope_head_dim + c.qk_rope_head_dim
        queries = self.q_b(latent, layer).reshape(tokens, -1, head) * head**-0.5
        content, position = jnp.split(queries, [c.qk_nope_head_dim], -1)
        absorbed = self.kernels.to_latent(content.astype(dtype), self.kv_b.arrays, layer)
        queries = jnp.concatenate([absorbed, self._rotate(position, batch)], -1).astype(dtype)
        mixed = self.kernels.attend(queries, cache, chosen, batch, c.kv_lora_rank)
        values = self.kernels.from_latent(mixed, self.kv_b.arrays, layer, c.v_head_dim).astype(
            dtype
        )
        return sum_over_tp(self.out(values.reshape(tokens, -1), layer))

    def _rotate(self, x: jax.Array, batch: Batch) -> jax.Array:
        return rope(x, batch.positions.ravel(), self.config.rope_theta, self.config.rope_interleave)


class Indexer(nnx.Module):
    """`index` counts only the layers that have an indexer."""

    KEY_NORM_EPS = 1e-6  # Fixed by the architecture: the config's eps does not apply.

    def __init__(self, config: Config, make: MakeWeight, kernels: Kernels) -> None:
        c = self.config = config
        self.kernels = kernels
        name = PREFIX + "indexer."
        layers = c.indexed_layers
        width = c.index_head_dim
        self.query = make(
            Stack(name + "wq_b.weight", layers, (c.index_n_heads * width, c.q_lora_rank))
        )
        self.key = make(Stack(name + "wk.weight", layers, (width, c.hidden_size)))
        self.key_gain = make(Stack(name + "k_norm.weight", layers, (width,), precision="float32"))
        self.key_bias = make(Stack(name + "k_norm.bias", layers, (width,), precision="float32"))
        self.heads = make(
            Stack(
                name + "weights_proj.weight",
                layers,
                (c.index_n_heads, c.hidden_size),
                precision="float32",
            )
        )

    def rows(self, x: jax.Array, index: Index, batch: Batch) -> jax.Array:
        """The keys, which the cache keeps: [tokens, index_head_dim]."""
        keys = self.key(x, index)
        keys = rms_norm(
            keys - keys.mean(-1, keepdims=True),
            self.key_gain.at(index, keys.dtype),
            self.KEY_NORM_EPS,
        )
        return self._rotate(keys + self.key_bias.at(index, keys.dtype), batch).astype(x.dtype)

    def __call__(
        self, x: jax.Array, query_latent: jax.Array, index: Index, cache: PagedCache, batch: Batch
    ) -> jax.Array:
        """The positions that each token attends to: [tokens, index_topk]."""
        c = self.config
        queries = self._rotate(
            self.query(query_latent, index).reshape(len(x), c.index_n_heads, -1), batch
        )
        weights = (
            self.heads(x.astype(jnp.float32), index) * (c.index_n_heads * c.index_head_dim) ** -0.5
        )
        return self.kernels.select(
            cache.padded(queries.astype(x.dtype)), weights, cache, batch, c.index_topk
        )

    def _rotate(self, x: jax.Array, batch: Batch) -> jax.Array:
        """The indexer rotates its first dimensions, where attention rotates its last."""
        c = self.config
        first, rest = jnp.split(x, [c.qk_rope_head_dim], -1)
        return jnp.concatenate(
            [rope(first, batch.positions.ravel(), c.rope_theta, c.indexer_rope_interleave), rest],
            -1,
        )
