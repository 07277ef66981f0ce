"""What each tool's settings foretell, and which are refused."""

import jax
import pytest
from jax.sharding import AbstractMesh

from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.model import abstract_model
from glm_jax.quantization import FP8_BY_ROW, NVFP4, PLAIN, fp8_by_block
from glm_jax.quantization_settings import read_settings
from sharding.mesh import DATA, TP
from tests.glm_jax.checkpoints import formats_of
from tests.glm_jax.quantization_settings import FP4, FP8_BLOCK, FP8_CHANNEL, compressed_tensors
from tests.models import shared

EXPERT = "model.layers.12.mlp.experts.0.up_proj"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def mixed(modules):
    layers = {module: {"quant_algo": algorithm} for module, algorithm in modules.items()}
    return MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def test_the_real_nvfp4_config_gives_the_published_size():
    config = Config.read(shared("glm5/GLM-5.2-NVFP4"))
    model = abstract_model(config, AbstractMesh((1, 1), (DATA, TP)))
    assert formats_of(model.decoder_layer.experts.down) == [
        ("nvfp4", tuple(range(3, 78))),
        ("plain", (78,)),
    ]
    size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(model))
    assert size == pytest.approx(465e9, rel=0.005)


@pytest.mark.parametrize(
    ("settings", "format"),
    [
        ({}, PLAIN),
        (MODELOPT, NVFP4),
        (MODELOPT | {"quant_method": "modelopt_fp4", "quant_algo": "W4A16_NVFP4"}, NVFP4),
        (MODELOPT | {"ignore": ["model.layers.12.*"]}, PLAIN),
        (MODELOPT | {"ignore": ["model.layers.1.*", "model.layers.1"]}, NVFP4),
        ({"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*.experts*"]}}, PLAIN),
        ({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, PLAIN),
        (MODELOPT | {"quant_algo": "FP8"}, FP8_BY_ROW),
        (mixed({"model.layers.1": "FP8", "model.layers.12.mlp.experts": "NVFP4"}), NVFP4),
        (mixed({EXPERT: "FP8", "model.layers.1": "NVFP4"}), FP8_BY_ROW),
        (mixed({"model.layers.1": "NVFP4"}), PLAIN),
        ({"quant_method": "fp8"}, fp8_by_block(128, 128)),
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.12"]}, PLAIN),
        (compressed_tensors(FP4), NVFP4),
        (compressed_tensors(FP4, ignore=[r"re:.*layers\.12\."]), PLAIN),
        (compressed_tensors(FP4 | {"targets": ["re:.*self_attn"]}), PLAIN),
        (compressed_tensors(FP8_BLOCK, FP4 | {"targets": ["re:.*experts"]}), NVFP4),
        (compressed_tensors(FP8_BLOCK), fp8_by_block(32, 16)),
        (compressed_tensors(FP8_CHANNEL), FP8_BY_ROW),
    ],
)
def test_an_experts_format_follows_the_settings(settings, format):
    assert read_settings(settings).quantization.format_of(EXPERT) == format


@pytest.mark.parametrize(
    ("weights", "scheme"),
    [
        (FP8_BLOCK | {"inputs": {"dynamic": True}}, "dynamic"),
        (FP8_BLOCK | {"inputs": {"dynamic": False}}, None),
        (FP8_BLOCK, None),
        (FP8_CHANNEL | {"inputs": {"dynamic": True}}, None),
    ],
)
def test_activations_are_quantized_only_by_block_and_only_if_asked(weights, scheme):
    assert read_settings(compressed_tensors(weights)).activation_scheme == scheme


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        ({"quant_method": "mxfp4"}, "quant_method is 'mxfp4'"),
        ({"load_in_4bit": True}, "load_in_4bit"),
        ({"group_size": 64, "bits": 4}, "'bits': 4"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ({"quantization": {"quant_algo": "W4A16_AWQ"}}, "quant_algo is 'W4A16_AWQ'"),
        (mixed({"lm_head": "FP8", EXPERT: "MXFP8"}), "up_proj', ModelOpt's quant_algo is 'MXFP8'"),
        (mixed({}), "'MIXED_PRECISION', with no quantized_layers"),
        (MODELOPT | {"group_size": 32}, "group_size is 32"),
        (MODELOPT | {"ignore": "lm_head"}, "ignore is 'lm_head'"),
        (compressed_tensors(FP4 | {"type": "int"}, format="pack-quantized"), "int4 .*pack-quant"),
        (compressed_tensors(FP4 | {"group_size": 32}), "float4 weights .*group_size 32"),
        (compressed_tensors(FP8_CHANNEL | {"type": "int"}), "int8 weights"),
        (compressed_tensors(FP8_CHANNEL | {"strategy": "group"}), "strategy 'group'"),
        (compressed_tensors(FP4, FP8_CHANNEL | {"symmetric": False}), "'group_1' has asymmetric"),
        (compressed_tensors(FP8_BLOCK | {"block_structure": [0, 1]}), r"structure is \[0, 1\]"),
        (compressed_tensors(FP8_BLOCK, FP8_BLOCK | {"block_structure": [8, 8]}), "several sizes"),
        (compressed_tensors(FP4, transform_config={"config_groups": {"u": {}}}), "transform"),
        (compressed_tensors(FP4, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed_tensors(FP4, ignore=["re:("]), "invalid pattern 're:"),
        (compressed_tensors(config_groups={"W4A16": ["Linear"]}), "'W4A16'"),
    ],
)
def test_any_other_quantization_is_one_line_that_names_it(settings, cause):
    with pytest.raises(SetupError, match=cause) as caught:
        read_settings(settings)
    assert "\n" not in str(caught.value)
