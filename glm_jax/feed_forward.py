"""The dense MLP and the mixture of experts. Each returns a partial sum, to be added up over tp."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from glm_jax.config import Config
from glm_jax.kernels.experts import sort_routes
from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.quantized import Rows, quantize
from glm_jax.kernels.xla import Kernels
from glm_jax.stack import Stack
from glm_jax.weights import MakeWeight, Weight, with_layer
from sharding.arithmetic import ceil_div
from sharding.collectives import all_tokens_together, expert_rank, is_one_rank, sum_to_own_tokens
from sharding.partition import Split

PREFIX = "model.layers.{layer}.mlp."


class Mlp(nnx.Module):
    """SwiGLU. `index` says which of `layers` a call means, counting from 0."""

    def __init__(
        self, make: MakeWeight, prefix: str, layers: tuple[int, ...], hidden: int, width: int
    ) -> None:
        self.gate = make(Stack(prefix + "gate_proj.weight", layers, (width, hidden), Split.OUT))
        self.up = make(Stack(prefix + "up_proj.weight", layers, (width, hidden), Split.OUT))
        self.down = make(Stack(prefix + "down_proj.weight", layers, (hidden, width), Split.IN))

    def __call__(self, x: jax.Array, index: Index) -> jax.Array:
        swiglu = functools.partial(self.gate.kernels.swiglu, x)
        return self.down(with_layer(swiglu, self.gate, self.up, index=index), index)


class Experts(nnx.Module):
    """The routed and the shared experts. `index` counts only the layers that have experts."""

    def __init__(self, config: Config, make: MakeWeight, kernels: Kernels) -> None:
        layers = config.expert_layers
        num_experts = config.n_routed_experts
        hidden = config.hidden_size
        width = config.moe_intermediate_size

        def router_weight(name: str, shape: tuple[int, ...]) -> Weight:
            return make(Stack(f"{PREFIX}gate.{name}", layers, shape, precision="float32"))

        def expert_weight(projection: str, shape: tuple[int, int]) -> Weight:
            name = f"{PREFIX}experts.{{expert}}.{projection}.weight"
            return make(Stack(name, layers, shape, Split.EXPERTS, experts=num_experts))

        self.config = config
        self.kernels = kernels
        self.router = router_weight("weight", (num_experts, hidden))
        # The released biases differ only slightly around a large common offset. Rounded to
        # bfloat16, they would send nearly every token to other experts.
        self.bias = router_weight("e_score_correction_bias", (num_experts,))
        self.gate = expert_weight("gate_proj", (width, hidden))
        self.up = expert_weight("up_proj", (width, hidden))
        self.down = expert_weight("down_proj", (hidden, width))
        shared = None
        if config.n_shared_experts:
            shared_width = width * config.n_shared_experts
            shared = Mlp(make, PREFIX + "shared_experts.", layers, hidden, shared_width)
        self.shared = nnx.data(shared)

    def __call__(self, x: jax.Array, index: Index, is_token: jax.Array) -> jax.Array:
        """`x` is float32. `is_token` [tokens] is false for padding, which visits no expert.

        Every device runs its own experts on the tokens of all ranks.
        """
        experts, gates = self.route(x, index)
        x = x.astype(self.config.dtype)
        experts = jnp.where(is_token[:, None], experts, -1)
        run_routed = functools.partial(self._routed, x, experts, gates)
        routed = with_layer(run_routed, self.gate, self.up, self.down, index=index)
        return routed if self.shared is None else routed + self.shared(x, index)

    def _routed(
        self,
        x: jax.Array,
        experts: jax.Array,
        gates: jax.Array,
        gate: Matrices,
        up: Matrices,
        down: Matrices,
        index: Index,
    ) -> jax.Array:
        num_local_experts = gate.shape[1]
        rows, experts, gates = all_tokens_together((self._to_send(x, gate, up), experts, gates))
        local_experts = experts - expert_rank() * num_local_experts
        routes = sort_routes(local_experts, gates, num_local_experts)
        tokens_per_expert = ceil_div(experts.size, self.config.n_routed_experts)
        partial = self.kernels.experts(
            rows, routes, [gate, up, down], jnp.asarray(index), tokens_per_expert
        )
        return sum_to_own_tokens(partial).astype(jnp.float32)

    def _to_send(self, x: jax.Array, gate: Matrices, up: Matrices) -> Rows:
        """If the experts will quantize `x`, doing it first halves the bytes that ranks exchange."""
        if is_one_rank() or not self.kernels.quantizes(x, gate, up):
            return x
        return quantize(x, gate)

    def route(self, x: jax.Array, index: Index) -> tuple[jax.Array, jax.Array]:
        """Each token's experts and their gates, both [tokens, num_experts_per_tok].

        The bias affects which experts are chosen, but not their gates. `x` is float32.
        """
        config = self.config
        scores = jax.nn.sigmoid(self.router(x, index))
        biased = scores + self.bias.at(index, x.dtype)
        if config.n_group > 1:
            biased = self._keep_best_groups(biased)
        _, experts = lax.top_k(biased, config.num_experts_per_tok)
        gates = jnp.take_along_axis(scores, experts, -1)
        if config.norm_topk_prob:
            gates /= gates.sum(-1, keepdims=True) + 1e-20
        return experts, gates * config.routed_scaling_factor

    def _keep_best_groups(self, scores: jax.Array) -> jax.Array:
        """Masks all but `topk_group` groups of experts. A group ranks by its two best scores."""
        groups = scores.reshape(len(scores), self.config.n_group, -1)
        best_two, _ = lax.top_k(groups, min(2, groups.shape[-1]))
        _, best_groups = lax.top_k(best_two.sum(-1), self.config.topk_group)
        is_kept = (best_groups[..., None] == jnp.arange(self.config.n_group)).any(1)
        return jnp.where(is_kept[..., None], groups, -jnp.inf).reshape(scores.shape)
