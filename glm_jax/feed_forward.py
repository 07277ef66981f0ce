"""The dense MLP and the mixture of experts. Each returns a partial sum, to be added up over tp."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from glm_jax.config import Config
from glm_jax.kernels.experts import sort_routes
from glm_jax.kernels.linear import Index
from glm_jax.kernels.xla import Kernels
from glm_jax.weights import MakeWeight, Stack, Weight
from sharding.collectives import all_tokens, expert_rank, sum_to_own_tokens
from sharding.partition import Split

PREFIX = "model.layers.{layer}.mlp."


class Mlp(nnx.Module):
    def __init__(
        self, make: MakeWeight, prefix: str, layers: tuple[int, ...], hidden: int, width: int
    ) -> None:
        self.gate = make(Stack(prefix + "gate_proj.weight", layers, (width, hidden), Split.OUT))
        self.up = make(Stack(prefix + "up_proj.weight", layers, (width, hidden), Split.OUT))
        self.down = make(Stack(prefix + "down_proj.weight", layers, (hidden, width), Split.IN))

    def __call__(self, x: jax.Array, index: Index) -> jax.Array:
        return self.down(
            (jax.nn.silu(self.gate(x, index)) * self.up(x, index)).astype(x.dtype), index
        )


class Experts(nnx.Module):
    """`index` counts only the layers that have experts."""

    def __init__(self, config: Config, make: MakeWeight, kernels: Kernels) -> None:
        c = self.config = config
        layers = c.expert_layers
        count = c.n_routed_experts
        hidden = c.hidden_size
        width = c.moe_intermediate_size

        def experts(name: str, shape: tuple[int, int]) -> Weight:
            return make(
                Stack(
                    f"{PREFIX}experts.{{expert}}.{name}.weight",
                    layers,
                    shape,
                    Split.EXPERTS,
                    experts=count,
                )
            )

        self.kernels = kernels
        self.router = make(
            Stack(PREFIX + "gate.weight", layers, (count, hidden), precision="float32")
        )
        # Real biases are a narrow band on a large offset. In bf16 nearly every token would choose other experts.
        self.bias = make(
            Stack(PREFIX + "gate.e_score_correction_bias", layers, (count,), precision="float32")
        )
        self.gate = experts("gate_proj", (width, hidden))
        self.up = experts("up_proj", (width, hidden))
        self.down = experts("down_proj", (hidden, width))
        shared = width * c.n_shared_experts
        self.shared = nnx.data(
            Mlp(make, PREFIX + "shared_experts.", layers, hidden, shared) if shared else None
        )

    def route(self, x: jax.Array, index: Index) -> tuple[jax.Array, jax.Array]:
        """Each token's experts and their gates, both [tokens, num_experts_per_tok]. `x` is float32."""
        c = self.config
        scores = jax.nn.sigmoid(self.router(x, index))
        biased = scores + self.bias.at(index, x.dtype)
        if c.n_group > 1:
            groups = biased.reshape(len(x), c.n_group, -1)
            _, best = lax.top_k(
                lax.top_k(groups, min(2, groups.shape[-1]))[0].sum(-1), c.topk_group
            )
            kept = (best[..., None] == jnp.arange(c.n_group)).any(1)
            biased = jnp.where(kept[..., None], groups, -jnp.inf).reshape(biased.shape)
        _, experts = lax.top_k(biased, c.num_experts_per_tok)
        gates = jnp.take_along_axis(scores, experts, -1)
        if c.norm_topk_prob:
            gates /= gates.sum(-1, keepdims=True) + 1e-20
        return experts, gates * c.routed_scaling_factor

    def __call__(self, x: jax.Array, index: Index, real: jax.Array) -> jax.Array:
        """`x` is float32. `real` [tokens] is false for padding, which visits no expert."""
        c = self.config
        matrices = [weight.arrays for weight in (self.gate, self.up, self.down)]
        experts, gates = self.route(x, index)
        x = x.astype(c.dtype)
        count = matrices[0][0].shape[1]
        experts = all_tokens(jnp.where(real[:, None], experts, -1)) - expert_rank() * count
        routes = sort_routes(experts, all_tokens(gates), count)
        load = -(-experts.size // c.n_routed_experts)
        routed = sum_to_own_tokens(
            self.kernels.experts(all_tokens(x), routes, matrices, jnp.asarray(index), load)
        )
        return routed if self.shared is None else routed + self.shared(x, index)
