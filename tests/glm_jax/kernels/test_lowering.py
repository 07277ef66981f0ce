"""Pallas refuses here what it cannot express for a TPU. Mosaic's own compiler does not run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from experiments.chips import CHIPS
from experiments.lower_tpu import equations
from glm_jax.batch import Batch
from glm_jax.cache import DirectCache
from glm_jax.errors import SetupError
from glm_jax.kernels.tpu.kernels import PallasKernels
from glm_jax.kernels.xla import XLA
from glm_jax.model import abstract_model, describe_layer, specs
from kvstore.paged import slot_mapping
from sharding.mesh import EVERYWHERE, program
from tests.glm_jax.kernels.versions import GLM, slow

KERNELS = {
    "indexer", "topk", "sparse_mla_masked", "sparse_mla_pages", "sparse_mla_gather", "sparse_mla",
    "experts", "fp8_matmul", "fp8_per_head",
}  # fmt: skip


def trace_layer(
    chip, each, context=200_000, page_size=64, fp8=False, config=GLM, tp=1, kernels=None
):
    """A whole layer with an indexer and experts, on 32 tiles."""
    mesh = CHIPS[chip].mesh(16, tp)
    with jax.sharding.use_abstract_mesh(mesh):
        model = abstract_model(config, mesh, kernels or PallasKernels.for_this_chip())
        layout = config.page_layout(page_size, fp8, model.kernels.needs_packed_rows)
        pages = -(-context // page_size)

        def layer(model, pools, batch):
            cache = DirectCache(
                pools, slot_mapping(batch.tables, batch.positions, page_size), layout
            )
            h, _ = model.layer(
                model.embed(batch.tokens), None, describe_layer(config, 6), batch, cache
            )
            return model.logits(model.final_norm(h)), cache.pools

        pools = {
            p.name: jax.ShapeDtypeStruct(
                (p.layers, *layout.block(p, pages)), layout.stored_dtype(p)
            )
            for p in layout.parts
        }
        batch = Batch(
            *(jax.ShapeDtypeStruct((32, width), jnp.int32) for width in (each, each, pages))
        )
        traced = program(layer, mesh, (specs(model), EVERYWHERE, EVERYWHERE), EVERYWHERE).trace(
            model, pools, batch
        )
        return traced.jaxpr.jaxpr, lambda: lower(traced, mesh)


def lower(traced, mesh):
    with jax.sharding.use_abstract_mesh(mesh):
        return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("chip", "each", "options"),
    [
        ("v7x", 6, {"fp8": True}),
        pytest.param("v7x", 16, {"context": 1 << 20, "page_size": 16}, marks=slow),
        pytest.param("v7x", 16, {"config": GLM.replace(dtype="float32")}, marks=slow),
        pytest.param(
            "v7x", 16, {"tp": 16}, marks=slow
        ),  # Few heads favour the mask, which must still fit.
        pytest.param("v6e", 1, {"fp8": True, "tp": 16}, marks=slow),
        pytest.param("v5p", 16, {"context": 1 << 20, "page_size": 512}, marks=slow),
    ],
)
def test_every_kernel_lowers_and_fits_the_chip(chip, each, options):
    jaxpr, text = trace_layer(chip, each, **options)
    text = text()
    assert {name for name in KERNELS if f'kernel_name = "{name}"' in text} == KERNELS

    with jax.sharding.use_abstract_mesh(CHIPS[chip].mesh()):
        info = pltpu.get_tpu_info()
    for call in (e.params for e in equations(jaxpr) if e.primitive.name == "pallas_call"):
        # Counted again, from the references that the kernel's body is given.
        refs = [v.aval for v in call["jaxpr"].invars]
        stated = call["metadata"]
        sizes = {"vmem": 0, "smem": 0}
        blocks = call["grid_mapping"].slice_block_ops
        for i, ref in enumerate(refs):
            if (space := str(ref.memory_space or "vmem").replace("default", "vmem")) in sizes:
                sizes[space] += (
                    ref.size * ref.dtype.itemsize * (2 if i in range(len(refs))[blocks] else 1)
                )
        assert 0 < sizes["vmem"] <= int(stated["vmem_bytes"]) <= info.vmem_capacity_bytes, call[
            "name"
        ]
        assert sizes["smem"] <= int(stated["smem_bytes"]) <= info.smem_capacity_bytes, call["name"]


@pytest.mark.parametrize(
    "chip", ["v7x", pytest.param("v6e", marks=slow), pytest.param("v5p", marks=slow)]
)
def test_experts_that_are_not_fp8_run_on_jaxs_grouped_matmul(chip):
    jaxpr, text = trace_layer(chip, 16, config=GLM.replace(fp8_block=None))
    calls = [e for e in equations(jaxpr) if e.primitive.name == "jit" and e.params["name"] == "gmm"]
    assert len(calls) == 3 and 'kernel_name = "kernel"' in text()
    for call in calls:  # It reads the whole stack where it lies, and accumulates in float32.
        assert (
            call.invars[1].aval.shape[0] == len(GLM.expert_layers) * 16
            and call.outvars[0].aval.dtype == np.float32
        )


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


@pytest.mark.parametrize("kernels", [XLA, None], ids=["xla", "pallas"])
def test_every_product_accumulates_in_float32_and_float32_inputs_keep_their_precision(kernels):
    """A CPU does both by itself, so no output shows it. On v7x the default made GLM-5 repeat itself."""
    jaxpr, _ = trace_layer("v7x", 1, kernels=kernels)
    products = [e for e in equations(jaxpr) if e.primitive.name == "dot_general"]
    precise = [e for e in products if e.invars[0].aval.dtype == np.float32]
    assert {e.params["preferred_element_type"] for e in products} == {np.dtype("float32")}
    assert {e.outvars[0].aval.shape[1] for e in precise} == {
        GLM.n_routed_experts,
        GLM.index_n_heads,
    }
    assert {e.params["precision"] for e in precise} == {(jax.lax.Precision.HIGHEST,) * 2}
