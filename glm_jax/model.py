"""GLM-5. Every method runs on one device's shards, inside a program of `sharding.mesh`."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import AbstractMesh, Mesh

from glm_jax.attention import Attention, Indexer, RmsNorm
from glm_jax.batch import Batch
from glm_jax.config import INDEX, LATENT, Config
from glm_jax.feed_forward import PREFIX, Experts, Mlp
from glm_jax.kernels.linear import Index
from glm_jax.kernels.xla import XLA, Kernels
from glm_jax.weights import MakeWeight, Stack, Weight, abstract_weight, weights_of
from kvstore.paged import NOWHERE, PagedCache
from sharding.collectives import broadcast, sum_over_tp
from sharding.mesh import TP
from sharding.partition import Split

LAYER = "model.layers.{layer}."
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Cache(Protocol):
    """Prefill and decode keep their pages in different places. This is all that the model sees of either."""

    def write(self, part: str, layer: Index, rows: jax.Array) -> PagedCache:
        """Stores the batch's new `rows` [tokens, width], and returns that layer with them in it."""


class Layer(NamedTuple):
    """A layer's place in each stack, and its kind. A kind that is a bool is compiled in; an array is a branch."""

    number: Index
    indexer: Index  # NOWHERE if it has none
    feed_forward: Index  # among the dense layers, or among the expert layers
    has_indexer: Any
    has_experts: Any


def describe_layer(config: Config, number: int) -> Layer:
    indexed = number in config.indexed_layers
    sparse = number in config.expert_layers
    indexer = config.indexed_layers.index(number) if indexed else NOWHERE
    return Layer(
        number,
        indexer,
        (config.expert_layers if sparse else config.dense_layers).index(number),
        indexed,
        sparse,
    )


class Mtp(nnx.Module):
    """What the MTP layer has beyond a decoder layer, whose weights are the last in the model's stacks."""

    def __init__(self, config: Config, make: MakeWeight) -> None:
        layers = config.mtp_layers
        hidden = config.hidden_size
        self.token_norm = RmsNorm(config, make, LAYER + "enorm", layers, hidden)
        self.hidden_norm = RmsNorm(config, make, LAYER + "hnorm", layers, hidden)
        self.join = make(
            Stack(LAYER + "eh_proj.weight", layers, (hidden, 2 * hidden), precision="compute")
        )
        self.final_norm = RmsNorm(config, make, LAYER + "shared_head.norm", layers, hidden)

    def __call__(self, next_embedded: jax.Array, final: jax.Array) -> jax.Array:
        return self.join(
            jnp.concatenate([self.token_norm(next_embedded), self.hidden_norm(final)], -1)
        )


class Glm(nnx.Module):
    """The residual stream `h` [tokens, hidden] is float32; matmuls and the cache are in `config.dtype`."""

    def __init__(self, config: Config, make_weight: MakeWeight, kernels: Kernels = XLA) -> None:
        def make(stack: Stack) -> Weight:
            return Weight(stack, *make_weight(stack).arrays, kernels)

        c = self.config = config
        self.kernels = kernels
        hidden = c.hidden_size
        table = (c.vocab_size, c.hidden_size)
        self.embedding = make(Stack(EMBEDDING, (0,), table, Split.OUT, "compute"))
        self.attention_norm = RmsNorm(c, make, LAYER + "input_layernorm", c.layers, hidden)
        self.attention = Attention(c, make, kernels)
        self.indexer = Indexer(c, make, kernels)
        self.feed_forward_norm = RmsNorm(
            c, make, LAYER + "post_attention_layernorm", c.layers, hidden
        )
        self.dense = nnx.data(
            Mlp(make, PREFIX, c.dense_layers, hidden, c.intermediate_size)
            if c.dense_layers
            else None
        )
        self.experts = nnx.data(Experts(c, make, kernels) if c.expert_layers else None)
        self.final_norm = RmsNorm(c, make, "model.norm", (0,), hidden)
        head = Stack(HEAD, (0,), table, Split.OUT, "compute")
        self.head = nnx.data(None if c.tie_word_embeddings else make(head))
        self.mtp = nnx.data(Mtp(c, make) if c.mtp_layers else None)

    def using(self, kernels: Kernels) -> "Glm":
        """The same weights, run by other kernels."""
        return Glm(
            self.config, {weight.stack: weight for weight in weights_of(self)}.__getitem__, kernels
        )

    def embed(self, tokens: jax.Array) -> jax.Array:
        table, _ = self.embedding.arrays
        owner, row = jnp.divmod(tokens.ravel(), table.shape[1])
        return broadcast(
            table[0, row].astype(jnp.float32), (owner == lax.axis_index(TP))[:, None], TP
        )

    def layer(
        self, h: jax.Array, chosen: jax.Array, at: Layer, batch: Batch, cache: Cache
    ) -> tuple[jax.Array, jax.Array]:
        """One decoder layer. `chosen` [tokens, index_topk] passes on to the layers that have no indexer."""
        x = self.attention_norm(h, at.number)
        latent, keys = self._store(x, at, batch, cache)
        query = self.attention.query_latent(x, at.number)
        if keys is not None:
            chosen = _branch(
                at.has_indexer,
                lambda: self.indexer(x, query, at.indexer, keys, batch),
                lambda: chosen,
            )
        h += self.attention(query, at.number, latent, chosen, batch)
        y = self.feed_forward_norm.precise(h, at.number)
        dense = self.dense
        sparse = self.experts
        real = batch.positions.ravel() >= 0
        added = _branch(
            at.has_experts,
            lambda: sparse(y, at.feed_forward, real),  # type: ignore[misc]
            lambda: dense(y.astype(x.dtype), at.feed_forward),  # type: ignore[misc]
        )
        return h + sum_over_tp(added), chosen

    def logits(self, final: jax.Array) -> jax.Array:
        """The output of `final_norm` -> [tokens, vocab_size]."""
        return lax.all_gather((self.head or self.embedding)(final), TP, axis=1, tiled=True)

    def store_mtp_rows(
        self, final: jax.Array, next_tokens: jax.Array, batch: Batch, cache: Cache
    ) -> None:
        """Completes the batch's pages. MTP row i comes from the final state at i and the token at i + 1."""
        if self.mtp is not None:
            at = describe_layer(self.config, self.config.num_hidden_layers)
            self._store(
                self.attention_norm(self.mtp(self.embed(next_tokens), final), at.number),
                at,
                batch,
                cache,
            )

    def _store(
        self, x: jax.Array, at: Layer, batch: Batch, cache: Cache
    ) -> tuple[PagedCache, PagedCache | None]:
        latent = cache.write(LATENT, at.number, self.attention.rows(x, at.number, batch))
        if at.has_indexer is False:
            return latent, None
        # A write inside a branch would copy the pool. So a traced layer with no indexer writes too, to NOWHERE.
        return latent, cache.write(INDEX, at.indexer, self.indexer.rows(x, at.indexer, batch))


def _branch(condition: Any, yes: Callable[[], jax.Array], no: Callable[[], jax.Array]) -> jax.Array:
    if isinstance(condition, bool):
        return yes() if condition else no()
    return lax.cond(condition, yes, no)


def abstract_model(config: Config, mesh: Mesh | AbstractMesh, kernels: Kernels = XLA) -> Glm:
    """The model with shapes in place of arrays."""
    return Glm(config, lambda stack: abstract_weight(stack, config, mesh), kernels)


def specs(model: Glm) -> Glm:
    """The model with each array's partition in its place."""

    def of(weight: Weight) -> Weight:
        return jax.tree.map(lambda _: weight.stack.split.value, weight)

    return jax.tree.map(of, model, is_leaf=lambda node: isinstance(node, Weight))
