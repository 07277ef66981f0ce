"""Pallas refuses here what it cannot express for a TPU. Mosaic's own compiler does not run."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import jaxprs_in_params

from experiments.chips import CHIPS
from experiments.cost.graph import equations
from glm_jax.batch import Batch
from glm_jax.cache import DirectCache
from glm_jax.errors import SetupError
from glm_jax.kernels.choice import choose
from glm_jax.kernels.xla import XLA
from glm_jax.model import abstract_model, describe_layer, specs
from glm_jax.quantization import FP8_BY_ROW, NVFP4, UNQUANTIZED, Quantization, Scheme
from kvstore.paged import row_mapping
from sharding.arithmetic import ceil_div
from sharding.mesh import EVERYWHERE, program
from tests.glm_jax.kernels.versions import GLM, slow

KERNELS = {
    "indexer", "topk", "sparse_mla_masked", "sparse_mla_pages", "sparse_mla_gather", "sparse_mla",
    "experts_swiglu", "experts", "experts_combine",
    "packed_swiglu", "packed_matmul", "packed_per_head",
}  # fmt: skip


def glm_in(format):
    return GLM.replace(quantization=Quantization((Scheme(format),)))


def trace_layer(
    chip, tile_queries, context=200_000, page_size=64, fp8=False, config=GLM, tp=1, kernels=None
):
    """A whole layer with an indexer and experts, on 32 tiles."""
    mesh = CHIPS[chip].mesh(16, tp)
    with jax.sharding.use_abstract_mesh(mesh):
        model = abstract_model(config, mesh, kernels or choose("auto", config, page_size, "tpu"))
        layout = config.page_layout(page_size, fp8, model.kernels.needs_packed_rows)
        pages = ceil_div(context, page_size)

        def layer(model, pools, batch):
            mapping = row_mapping(batch.tables, batch.positions, page_size)
            cache = DirectCache(pools, mapping, layout)
            activations = model.first_activations(batch.tokens)
            activations = model.decoder_layer(activations, describe_layer(config, 6), batch, cache)
            return model.logits(model.final_norm(activations.hidden)), cache.pools

        pools = {}
        for part in layout.parts:
            shape = (part.layers, *layout.block(part, pages))
            pools[part.name] = jax.ShapeDtypeStruct(shape, layout.stored_dtype(part))
        tokens = jax.ShapeDtypeStruct((32, tile_queries), jnp.int32)
        batch = Batch(tokens, tokens, jax.ShapeDtypeStruct((32, pages), jnp.int32))
        layer_program = program(layer, mesh, (specs(model), EVERYWHERE, EVERYWHERE), EVERYWHERE)
        traced = layer_program.trace(model, pools, batch)
        return traced.jaxpr.jaxpr, lambda: lower(traced, mesh)


def lower(traced, mesh):
    with jax.sharding.use_abstract_mesh(mesh):
        return traced.lower(lowering_platforms=("tpu",)).as_text()


def argument_bytes(call):
    """A kernel's VMEM and SMEM, counted independently from the references that its body gets."""
    refs = [variable.aval for variable in call["jaxpr"].invars]
    double_buffered = range(len(refs))[call["grid_mapping"].slice_block_ops]
    sizes = Counter()
    for i, ref in enumerate(refs):
        space = str(ref.memory_space or "vmem").replace("default", "vmem")
        if space in ("vmem", "smem"):
            copies = 2 if i in double_buffered else 1
            sizes[space] += copies * ref.size * ref.dtype.itemsize
    return sizes["vmem"], sizes["smem"]


@pytest.mark.parametrize(
    ("chip", "tile_queries", "options"),
    [
        ("v7x", 6, {"fp8": True}),
        pytest.param("v7x", 16, {"context": 1 << 20, "page_size": 16}, marks=slow),
        pytest.param("v7x", 16, {"config": GLM.replace(dtype="float32")}, marks=slow),
        # Few heads favour the mask, which must still fit.
        pytest.param("v7x", 16, {"tp": 16}, marks=slow),
        pytest.param("v7x", 16, {"config": GLM.replace(activation_scheme=None)}, marks=slow),
        pytest.param("v6e", 1, {"fp8": True, "tp": 16}, marks=slow),
        pytest.param("v5p", 16, {"context": 1 << 20, "page_size": 512}, marks=slow),
        pytest.param("v7x", 16, {"config": glm_in(NVFP4).replace(dtype="float32")}, marks=slow),
        pytest.param("v6e", 6, {"config": glm_in(FP8_BY_ROW), "tp": 4}, marks=slow),
    ],
)
def test_every_kernel_lowers_and_fits_the_chip(chip, tile_queries, options):
    jaxpr, lowered_text = trace_layer(chip, tile_queries, **options)
    text = lowered_text()
    assert {name for name in KERNELS if f'kernel_name = "{name}"' in text} == KERNELS

    with jax.sharding.use_abstract_mesh(CHIPS[chip].mesh()):
        info = pltpu.get_tpu_info()
    for call in (
        equation.params for equation in equations(jaxpr) if equation.primitive.name == "pallas_call"
    ):
        vmem, smem = argument_bytes(call)
        stated = call["metadata"]
        assert 0 < vmem <= int(stated["vmem_bytes"]) <= info.vmem_capacity_bytes, call["name"]
        assert smem <= int(stated["smem_bytes"]) <= info.smem_capacity_bytes, call["name"]


@pytest.mark.parametrize(
    "config",
    [GLM.replace(quantization=UNQUANTIZED), pytest.param(glm_in(NVFP4), marks=slow)],
    ids=["bf16", "nvfp4"],
)
def test_nothing_but_a_kernel_reads_a_whole_stack_of_experts(config):
    jaxpr, _ = trace_layer("v7x", 16, config=config)
    stack = (len(GLM.expert_layers), 16)
    readers = {
        equation.params.get("name", equation.primitive.name)
        for equation in equations(jaxpr)
        if any(operand.aval.shape[:2] == stack for operand in equation.invars)
        and (equation.primitive.name == "pallas_call" or not any(jaxprs_in_params(equation.params)))
    }
    assert readers == {"experts_swiglu", "experts"}


@pytest.mark.parametrize(
    ("context", "page_size", "message"),
    [
        (1 << 22, 16, "indexer kernel needs 2,0.* of SMEM.*1,048,576"),
        (1 << 23, 512, "topk kernel needs 6.* of VMEM"),
    ],
)
def test_a_context_that_overflows_the_core_is_refused_with_the_numbers(context, page_size, message):
    with pytest.raises(SetupError, match=message):
        trace_layer("v7x", 1, context, page_size)


@slow
def test_the_two_products_with_kv_b_together_fetch_it_once():
    jaxpr, _ = trace_layer("v7x", 16)
    fetched = []
    for equation in equations(jaxpr):
        if equation.params.get("name") == "packed_per_head":
            mapping = equation.params["grid_mapping"]
            blocks = [block.block_aval for block in mapping.block_mappings]
            weights = sum(block.size for block in blocks if block.dtype.itemsize == 1)
            fetched.append(weights * np.prod(mapping.grid))
    assert fetched == [64 * 192 * 512, 64 * 256 * 512]


@pytest.mark.parametrize("kernels", [XLA, None], ids=["xla", "pallas"])
def test_every_product_accumulates_in_float32_and_float32_inputs_keep_their_precision(kernels):
    """A CPU does both anyway, so no output shows it. The default made GLM-5 loop on v7x."""
    jaxpr, _ = trace_layer("v7x", 1, kernels=kernels)
    products = [
        equation for equation in equations(jaxpr) if equation.primitive.name == "dot_general"
    ]
    precise = [equation for equation in products if equation.invars[0].aval.dtype == np.float32]
    assert {equation.params["preferred_element_type"] for equation in products} == {
        np.dtype("float32")
    }
    precise_widths = {equation.outvars[0].aval.shape[1] for equation in precise}
    assert precise_widths == {GLM.n_routed_experts, GLM.index_n_heads}
    assert {equation.params["precision"] for equation in precise} == {
        (jax.lax.Precision.HIGHEST,) * 2
    }
