"""Dense attention, at GLM-4.7-Flash's size, gets through the layout passes of an older Mosaic."""

import jax
import jax.numpy as jnp
import pytest

from experiments.chips import CHIPS
from glm_jax.batch import Batch
from glm_jax.forward import QUERY_TILE
from glm_jax.kernels.tpu.kernels import PallasKernels
from kvstore.paged import PagedCache
from tests.glm_jax.kernels.test_lowering import lower
from tests.glm_jax.kernels.versions import FLASH
from tests.mosaic import test_layout

pytestmark = test_layout.pytestmark

TILES = 32
PAGE = 64
# (heads on a device, queries in a tile, whether the cache is FP8)
SHAPES = [(20, QUERY_TILE, False), (5, QUERY_TILE, True), (10, 1, True), (5, 6, False)]


def lowered(chip, heads, tile_queries, fp8):
    layout = FLASH.page_layout(PAGE, fp8, packed=True)
    (part,) = layout.parts
    pages = FLASH.max_position_embeddings // PAGE
    positions = jax.ShapeDtypeStruct((TILES, tile_queries), jnp.int32)
    batch = Batch(positions, positions, jax.ShapeDtypeStruct((TILES, pages), jnp.int32))
    queries = jax.ShapeDtypeStruct((positions.size, heads, part.width), jnp.bfloat16)
    pool = jax.ShapeDtypeStruct((part.layers, *layout.block(part, pages)), jnp.int32)
    latent = PagedCache(pool, 1, layout.packing(part))

    mesh = CHIPS[chip].mesh()
    with jax.sharding.use_abstract_mesh(mesh):
        attend = jax.jit(PallasKernels.for_this_chip().attend_densely, static_argnums=3)
        traced = attend.trace(queries, latent, batch, FLASH.kv_lora_rank)
    return lower(traced, mesh)


@pytest.mark.parametrize("chip", test_layout.GENERATIONS)
def test_dense_attention_is_laid_out_for_every_share_of_the_heads(chip):
    texts = [lowered(chip, *shape) for shape in SHAPES]
    assert test_layout.verdicts(texts, chip) == [("dense_mla", None)] * len(SHAPES)
