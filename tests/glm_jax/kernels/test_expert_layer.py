"""What the experts of a GLM-5.2-FP8 layer are made of, traced for 16 devices."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding

from experiments.chips import CHIPS
from experiments.cost.graph import equations
from glm_jax.kernels.choice import choose
from glm_jax.model import abstract_model, specs
from glm_jax.quantization import UNQUANTIZED
from kvstore.packed_rows import FP8
from sharding.mesh import BY_RANK, program
from tests.glm_jax.kernels.versions import GLM, slow

DEVICES = 16
ALL_TOKENS = 8192
# Its feed-forward layers are the same as GLM-5-FP8's.
GLM52 = GLM.replace(index_topk_freq=4, index_skip_topk_offset=3)


@functools.cache
def traced(chip="v7x", tp=1, tokens=ALL_TOKENS, **changes):
    """Every equation of the routed and the shared experts."""
    config = GLM52.replace(**changes)
    mesh = CHIPS[chip].mesh(DEVICES // tp, tp)
    with jax.sharding.use_abstract_mesh(mesh):
        model = abstract_model(config, mesh, choose("auto", config, 64, "tpu"))

        def layer(model, x, is_token):
            return model.decoder_layer.experts(x, 3, is_token)

        by_rank = NamedSharding(mesh, BY_RANK)
        x = jax.ShapeDtypeStruct((tokens, config.hidden_size), jnp.float32, sharding=by_rank)
        is_token = jax.ShapeDtypeStruct((tokens,), bool, sharding=by_rank)
        layer_program = program(layer, mesh, (specs(model), BY_RANK, BY_RANK), BY_RANK)
        return list(equations(layer_program.trace(model, x, is_token).jaxpr.jaxpr))


def named(name, found):
    return [equation for equation in found if equation.primitive.name == name]


def operand_types(found):
    """Of the products with weights, by kernel."""
    types = {}
    for call in named("pallas_call", found):
        for product in named("dot_general", equations(call.params["jaxpr"])):
            dtypes = types.setdefault(call.params["name"], set())
            dtypes.update(operand.aval.dtype for operand in product.invars)
    del types["experts_combine"]
    return types


def test_one_all_gather_carries_quantized_tokens_with_their_experts_and_gates():
    (gather,) = named("all_gather", traced())
    gathered = gather.outvars[0].aval
    scales_experts_and_gates = 4 * (48 + 8 + 8)
    assert gathered.shape == (ALL_TOKENS, GLM52.hidden_size + scales_experts_and_gates)
    assert gathered.dtype == jnp.uint8


@slow
def test_a_single_rank_neither_gathers_nor_packs():
    found = traced(tp=DEVICES, tokens=4)
    assert not named("all_gather", found) and not named("bitcast_convert_type", found)


@pytest.mark.parametrize(
    "changes", [{}, pytest.param({"quantization": UNQUANTIZED}, marks=slow)], ids=["fp8", "bf16"]
)
def test_the_experts_sum_is_never_float32_and_never_scattered(changes):
    found = traced(**changes)
    (reduction,) = named("reduce_scatter", found)
    assert reduction.invars[0].aval.dtype == jnp.bfloat16
    (body,) = named("shard_map", found)
    for equation in equations(body.params["jaxpr"]):
        for result in equation.outvars:
            if result.aval.shape[1:] == (GLM52.hidden_size,):
                assert equation.primitive.name != "scatter-add"
                has_other_ranks_tokens = result.aval.shape[0] > ALL_TOKENS // DEVICES
                assert not has_other_ranks_tokens or result.aval.dtype != jnp.float32


def test_v7x_multiplies_fp8_by_fp8():
    kernels = ("experts_swiglu", "experts", "packed_swiglu", "packed_matmul")
    assert operand_types(traced()) == {name: {jnp.dtype(FP8)} for name in kernels}


@slow
@pytest.mark.parametrize("options", [{"chip": "v6e"}, {"activation_scheme": None}], ids=str)
def test_other_chips_and_other_checkpoints_multiply_bfloat16(options):
    assert set().union(*operand_types(traced(**options)).values()) == {jnp.dtype("bfloat16")}
