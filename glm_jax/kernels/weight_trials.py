"""Trials of the products with weights, on random matrices of a model's shapes and formats."""

import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax.config import Config
from glm_jax.forward import QUERY_TILE
from glm_jax.kernels.experts import sort_routes
from glm_jax.kernels.matrices import Matrices
from glm_jax.kernels.quantized import quantize
from glm_jax.kernels.trials import LOCAL_LAYER, TOLERANCE, Trial, normal
from glm_jax.kernels.work import MATMUL_ROWS
from glm_jax.kernels.xla import Kernels
from glm_jax.model import Glm
from glm_jax.weights import Weight, weights_of
from sharding.arithmetic import ceil_div

MANY_TOKENS = 4096  # An expert's fill several chunks of rows, and their sums several tiles.


def of_model(model: Glm) -> Iterator[Trial]:
    """Every product of the abstract `model`, in every format that one of its layers has."""
    config = model.config
    experts = model.decoder_layer.experts
    if experts:
        rng = np.random.default_rng(0)
        for weights in by_format(experts.gate, experts.up, experts.down):
            # Experts 0 and 1 are on this device, and the others are not.
            choices = rng.integers(-1, 3, (2 * QUERY_TILE, config.num_experts_per_tok))
            yield mixture(config, weights, choices, 2)
            choices = rng.integers(config.n_routed_experts, size=(MANY_TOKENS, choices.shape[1]))
            yield mixture(config, weights, choices, 2, from_other_ranks=True)
    for mlp in (model.decoder_layer.mlp, experts.shared if experts else None):
        if mlp:
            for gate, up in by_format(mlp.gate, mlp.up):
                for tokens in _token_counts(gate, up):
                    yield swiglu(config, gate, up, tokens)

    kv_b = model.decoder_layer.attention.kv_b
    for part in kv_b.parts():
        yield absorption(config, part, QUERY_TILE)

    packed_by_kind = {}
    for weight in weights_of(model):
        if weight.stack.experts or weight is kv_b:
            continue
        for substack, part in zip(weight.substacks, weight.parts(), strict=True):
            if not part.arrays.is_plain:
                packed_by_kind[weight.stack.shape, weight.stack.split, substack.format] = part
    for weight in packed_by_kind.values():
        for tokens in _token_counts(weight):
            yield projection(config, weight, tokens)


def by_format(*weights: Weight) -> Iterator[tuple[Weight, ...]]:
    """The parts of an MLP's weights that are used together."""
    return zip(*(weight.parts() for weight in weights), strict=True)


def _token_counts(*weights: Weight) -> list[int]:
    """The formats with row scales are expanded in one way for few tokens, and another for many."""
    has_row_scales = any(weight.arrays.row_scales is not None for weight in weights)
    return [QUERY_TILE, 2 * MATMUL_ROWS] if has_row_scales else [QUERY_TILE]


def mixture(
    config: Config,
    weights: Sequence[Weight],
    choices: np.ndarray,
    num_experts: int,
    from_other_ranks: bool = False,
) -> Trial:
    """`weights` give the shapes of gate, up and down, and `choices` [tokens, k] the routing.

    The device has only experts 0 to `num_experts` - 1. Tokens `from_other_ranks` arrive already
    quantized, if the kernels quantize them.
    """
    rng = np.random.default_rng(3)
    tokens_per_expert = ceil_div(choices.size, config.n_routed_experts)

    def run(
        kernels: Kernels,
        x: jax.Array,
        choices: jax.Array,
        gates: jax.Array,
        matrices: list[Matrices],
    ) -> jax.Array:
        routes = sort_routes(choices, gates, num_experts)
        gate, up, _ = matrices
        rows = quantize(x, gate) if from_other_ranks and kernels.quantizes(x, gate, up) else x
        return kernels.experts(rows, routes, matrices, LOCAL_LAYER, tokens_per_expert)

    matrices = [_matrices(rng, weight, num_experts) for weight in weights]
    x = normal(rng, (len(choices), config.hidden_size), config.dtype)
    gates = normal(rng, choices.shape, "float32")
    local_choices = choices[(choices >= 0) & (choices < num_experts)]
    expert_values = 3 * config.hidden_size * config.moe_intermediate_size
    expert_bytes = sum(matrix.at(LOCAL_LAYER, 0).nbytes for matrix in matrices)
    return Trial(
        "experts",
        run,
        (x, jnp.asarray(choices), gates, matrices),
        tolerance=TOLERANCE[config.dtype],
        flops=2 * len(local_choices) * expert_values,
        bytes=len(np.unique(local_choices)) * expert_bytes,
    )


def projection(config: Config, weight: Weight, tokens: int) -> Trial:
    rng = np.random.default_rng(4)

    def run(kernels: Kernels, x: jax.Array, matrices: Matrices) -> jax.Array:
        return kernels.project(x, matrices, LOCAL_LAYER)

    matrices = _matrices(rng, weight)
    matrix = matrices.at(LOCAL_LAYER)
    x = normal(rng, (tokens, matrix.shape[-1]), config.dtype)
    if matrices.is_block_fp8:
        # Near FP8's own values, no input rounds another way if a division differs in its last bit.
        x = quantize(x, matrices).in_float32().astype(x.dtype)
    return Trial(
        weight.stack.name.split(".")[-2],
        run,
        (x, matrices),
        tolerance=TOLERANCE["float32"],
        flops=2 * tokens * math.prod(matrix.shape),
        bytes=matrix.nbytes,
    )


def swiglu(config: Config, gate: Weight, up: Weight, tokens: int) -> Trial:
    rng = np.random.default_rng(7)

    def run(kernels: Kernels, x: jax.Array, gate: Matrices, up: Matrices) -> jax.Array:
        return kernels.swiglu(x, gate, up, LOCAL_LAYER)

    matrices = [_matrices(rng, weight) for weight in (gate, up)]
    layers = [matrix.at(LOCAL_LAYER) for matrix in matrices]
    return Trial(
        "swiglu",
        run,
        (normal(rng, (tokens, config.hidden_size), config.dtype), *matrices),
        tolerance=TOLERANCE[config.dtype],
        flops=2 * tokens * sum(math.prod(layer.shape) for layer in layers),
        bytes=sum(layer.nbytes for layer in layers),
    )


def absorption(config: Config, weight: Weight, tokens: int) -> Trial:
    """Queries into the latent space, and out through the values' rows. `weight` is kv_b_proj."""
    rng = np.random.default_rng(5)

    def run(kernels: Kernels, x: jax.Array, matrices: Matrices) -> jax.Array:
        latent = kernels.to_latent(x, matrices, LOCAL_LAYER)
        return kernels.from_latent(latent, matrices, LOCAL_LAYER, config.v_head_dim)

    matrices = _matrices(rng, weight)
    matrix = matrices.at(LOCAL_LAYER)
    heads = matrix.shape[0] // (config.qk_nope_head_dim + config.v_head_dim)
    x = normal(rng, (tokens, heads, config.qk_nope_head_dim), config.dtype)
    return Trial(
        "kv_b_proj",
        run,
        (x, matrices),
        tolerance=TOLERANCE[config.dtype],
        flops=2 * tokens * math.prod(matrix.shape),
        bytes=matrix.nbytes,
    )


def random_matrices(rng: np.random.Generator, like: Matrices, stack: tuple[int, ...]) -> Matrices:
    """NumPy arrays for a `stack` of matrices like one device's share of the abstract `like`."""

    def stacked_shard(array: jax.Array) -> jax.ShapeDtypeStruct:
        shape = (*stack, *array.sharding.shard_shape(array.shape)[-2:])
        return jax.ShapeDtypeStruct(shape, array.dtype)

    def from_palette(palette: np.ndarray, array: jax.ShapeDtypeStruct) -> np.ndarray:
        """Looked up by random bytes, because drawing this many one by one takes seconds."""
        random_bytes = np.frombuffer(rng.bytes(array.size), np.uint8)
        return palette.astype(array.dtype)[random_bytes].reshape(array.shape)

    def scales(array: jax.ShapeDtypeStruct | None) -> np.ndarray | None:
        if array is None:
            return None
        return (rng.uniform(0.5, 1.5, array.shape) * gain / 64).astype(np.float32)

    shard = jax.tree.map(stacked_shard, like)
    gain = shard.shape[-1] ** -0.5
    if shard.is_nvfp4:
        codes = from_palette(np.arange(256), shard.values)
        block_scales = from_palette(rng.uniform(4, 36, 256), shard.block_scales)
        return Matrices(codes, block_scales, scales(shard.row_scales))
    half = rng.standard_normal(128)
    palette = np.concatenate([half, -half]) * (gain if shard.is_plain else 64)
    values = from_palette(palette, shard.values)
    return Matrices(values, scales(shard.block_scales), scales(shard.row_scales))


def _matrices(rng: np.random.Generator, weight: Weight, *experts: int) -> Matrices:
    matrices = random_matrices(rng, weight.arrays, (LOCAL_LAYER + 1, *experts))
    floats = matrices.block_scales if matrices.is_nvfp4 else matrices.values
    floats[:LOCAL_LAYER] = np.nan
    return jax.device_put(matrices)
