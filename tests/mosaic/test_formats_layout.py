"""The products with every format of weights get through Mosaic's layout passes, and fit in VMEM."""

import jax
import jax.numpy as jnp
import pytest

from experiments.chips import CHIPS
from glm_jax.kernels.experts import sort_routes
from glm_jax.kernels.matrices import matrices_like
from glm_jax.kernels.tpu.kernels import PallasKernels
from glm_jax.quantization import FP8_BY_ROW, NVFP4, PLAIN, fp8_by_block
from tests.glm_jax.kernels.test_lowering import lower
from tests.glm_jax.kernels.versions import GLM, slow
from tests.mosaic.test_layout import GENERATIONS, needs_mosaic, verdicts

pytestmark = needs_mosaic

FLASH = GLM.replace(
    hidden_size=2048,
    intermediate_size=10_240,
    moe_intermediate_size=1536,
    q_lora_rank=768,
    num_attention_heads=20,
)
LAYERS = 3
EXPERTS = 16
FORMATS = {
    "nvfp4": (NVFP4, NVFP4),
    "fp8 by row": (FP8_BY_ROW, FP8_BY_ROW),
    "nvfp4 and plain": (NVFP4, PLAIN),
    "fp8 by block and nvfp4": (fp8_by_block(128, 128), NVFP4),
    "plain": (PLAIN, PLAIN),
}


def lowered_products(chip, config, tp, formats, dtype, tokens):
    """Every product of one device's share of a layer. Each up_proj has the second of `formats`."""
    format, up_format = formats
    hidden = config.hidden_size
    heads = config.num_attention_heads // tp
    head_rows = config.qk_nope_head_dim + config.v_head_dim

    def stack(*shape, format=format):
        return matrices_like(format, (LAYERS, *shape), dtype)

    def mlp(width, *experts):
        up = stack(*experts, width, hidden, format=up_format)
        return stack(*experts, width, hidden), up, stack(*experts, hidden, width)

    def products(layer, projections, kv_b, mlps, experts):
        kernels = PallasKernels.for_this_chip()
        x = jnp.ones((tokens, hidden), dtype)
        results = [
            kernels.project(jnp.ones((tokens, matrices.shape[-1]), dtype), matrices, layer)
            for matrices in projections
        ]
        queries = jnp.ones((tokens, heads, config.qk_nope_head_dim), dtype)
        latent = kernels.to_latent(queries, kv_b, layer)
        results.append(kernels.from_latent(latent, kv_b, layer, config.v_head_dim))
        for gate, up, down in mlps:
            results.append(kernels.project(kernels.swiglu(x, gate, up, layer), down, layer))
        routes = sort_routes(jnp.ones((tokens, 8), int), jnp.ones((tokens, 8)), EXPERTS)
        return results, kernels.experts(x, routes, experts, layer, tokens // 4)

    projections = [
        stack(config.q_lora_rank, hidden),
        stack(heads * (config.qk_nope_head_dim + config.qk_rope_head_dim), config.q_lora_rank),
        stack(config.kv_lora_rank + config.qk_rope_head_dim, hidden),
        stack(hidden, heads * config.v_head_dim),
        stack(config.index_head_dim, hidden),
    ]
    kv_b = stack(heads * head_rows, config.kv_lora_rank)
    mlps = [mlp(config.intermediate_size // tp), mlp(config.moe_intermediate_size // tp)]
    experts = mlp(config.moe_intermediate_size, EXPERTS)
    mesh = CHIPS[chip].mesh()
    with jax.sharding.use_abstract_mesh(mesh):
        layer = jax.ShapeDtypeStruct((), jnp.int32)
        return lower(jax.jit(products).trace(layer, projections, kv_b, mlps, experts), mesh)


def assert_laid_out(chip, texts, formats):
    results = verdicts(texts, chip)
    assert [(name, reason) for name, reason in results if reason] == []
    names = {"experts_swiglu", "experts", "experts_combine"}
    if formats != "plain":
        names |= {"packed_matmul", "packed_swiglu", "packed_per_head"}
    assert {name for name, _ in results} == names


@slow
@pytest.mark.parametrize(
    ("chip", "config", "tp", "formats", "dtype", "tokens"),
    [
        ("v7x", GLM, 1, "nvfp4", "bfloat16", 24),
        ("v5e", FLASH, 4, "nvfp4 and plain", "bfloat16", 4),
        ("v6e", FLASH, 2, "fp8 by row", "float32", 1024),
    ],
)
def test_some_shapes(chip, config, tp, formats, dtype, tokens):
    text = lowered_products(chip, config, tp, FORMATS[formats], dtype, tokens)
    assert_laid_out(chip, [text], formats)


@pytest.mark.soak
@pytest.mark.parametrize("formats", FORMATS)
@pytest.mark.parametrize("chip", GENERATIONS)
def test_every_format_on_every_chip(chip, formats):
    cases = [
        (GLM, 1, "bfloat16", 1024),
        (GLM, 1, "float32", 512),
        (GLM, 32, "bfloat16", 4),
        (FLASH, 1, "float32", 4),
        (FLASH, 4, "bfloat16", 4096),
    ]
    texts = [
        lowered_products(chip, config, tp, FORMATS[formats], dtype, tokens)
        for config, tp, dtype, tokens in cases
    ]
    assert_laid_out(chip, texts, formats)
