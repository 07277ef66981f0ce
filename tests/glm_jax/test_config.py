import json
import math
from pathlib import Path

import pytest
from jax.sharding import AbstractMesh

from experiments.random_checkpoint import SPECS
from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.model import abstract_model
from glm_jax.weights import weights_of
from sharding.arithmetic import ceil_div
from sharding.mesh import DATA, TP
from tests.models import FLASH, GLM5, shared


@pytest.fixture
def read(tmp_path):
    def changed(encoding="utf-8", model=GLM5, **changes):
        original = json.loads(Path(model, "config.json").read_text())
        body = original | {"num_hidden_layers": 8} | changes
        (tmp_path / "config.json").write_text(json.dumps(body), encoding)
        return Config.read(tmp_path)

    return changed


def stored_sizes(weight, block):
    """The bytes of each tensor that a release has for one of the weight's names."""
    stack = weight.stack
    count = math.prod(weight.stack.shape)
    if not weight.arrays.is_plain:
        blocks = ceil_div(stack.shape[0], block[0]) * ceil_div(stack.shape[1], block[1])
        return [count, 4 * blocks]
    value_bytes = 4 if stack.name.endswith("correction_bias") else 2
    return [count * value_bytes]


@pytest.mark.parametrize(
    ("release", "parameters", "without_mtp", "tensors", "size"),
    [
        ("GLM-5", 753_864_139_008, 743_911_218_432, 59_870, 1_507_728_316_928),
        ("GLM-5-FP8", 753_864_139_008, 743_911_218_432, 119_028, 756_162_687_872),
        ("GLM-5.2", 753_329_940_480, 743_377_019_904, 59_585, 1_506_659_919_872),
        ("GLM-5.2-FP8", 753_329_940_480, 743_377_019_904, 118_629, 755_617_140_416),
    ],
)
def test_the_real_configs_give_the_published_counts(
    release, parameters, without_mtp, tensors, size
):
    def weights(config):
        return weights_of(abstract_model(config, AbstractMesh((16, 1), (DATA, TP))))

    def count(config):
        return sum(weight.arrays.values.size for weight in weights(config))

    config = Config.read(shared(f"glm5/{release}"))
    assert count(config) == parameters
    assert count(config.replace(num_nextn_predict_layers=0)) == without_mtp
    sizes = []
    for weight in weights(config):
        sizes += stored_sizes(weight, config.quantization.fp8_block) * len(set(weight.stack.names))
    assert len(sizes) == tensors
    assert sum(sizes) == size


def test_glm52s_list_of_indexers_and_its_rule_agree():
    config = Config.read(shared("glm5/GLM-5.2"))
    expected = (0, 1, *range(2, 79, 4))
    assert config.indexed_layers == expected
    assert config.replace(indexer_types=None).indexed_layers == expected


RULE = {"index_topk_freq": 4, "index_skip_topk_offset": 3}
PATTERN = {"index_topk_pattern": "FSSFSSFS"}


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({}, tuple(range(8))),
        ({"index_topk_freq": 3}, (0, 1, 4, 7)),
        (RULE | {"index_topk_pattern": None}, (0, 1, 2, 6)),
        (RULE | PATTERN, (0, 3, 6)),
        ({"index_topk_pattern": list("FSSFSSFS")}, (0, 3, 6)),
        ({"index_topk_pattern": ["full", "shared"] * 4}, (0, 2, 4, 6)),
        ({"index_topk_freq": 0}, tuple(range(8))),
        (RULE | PATTERN | {"indexer_types": ["full"] + ["shared"] * 7}, (0,)),
    ],
)
def test_the_list_beats_the_pattern_which_beats_the_rule_and_the_mtp_layer_always_has_an_indexer(
    read, changes, layers
):
    assert read(**changes).indexed_layers == (*layers, 8)


def test_listed_layer_types_beat_the_count_of_dense_layers(read):
    config = read(mlp_layer_types=["sparse", "dense"] * 4)
    assert (config.dense_layers, config.expert_layers) == ((1, 3, 5, 7), (0, 2, 4, 6, 8))


def test_older_spellings_and_windows_encodings_give_the_same_config(read):
    older = {
        "rope_parameters": None,
        "rope_theta": 1e6,
        "rope_scaling": None,
        "dtype": None,
        "torch_dtype": "float32",
    }
    assert read(dtype="float32") == read("utf-8-sig", **older) == read("utf-16", **older)


@pytest.mark.parametrize(
    ("changes", "field", "value"),
    [
        ({"n_routed_experts": None, "num_experts": 16}, "n_routed_experts", 16),
        ({"n_routed_experts": 256, "num_experts": 16}, "n_routed_experts", 16),
        ({"num_experts": 16, "num_local_experts": 32}, "n_routed_experts", 32),
        ({"rope_scaling": {"rope_type": "default", "rope_theta": 5e5}}, "rope_theta", 5e5),
        (
            {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}},
            "activation_scheme",
            "dynamic",
        ),
        ({"activation_scheme": "dynamic"}, "activation_scheme", None),
        ({"hidden_act": "swish"}, "hidden_act", "swish"),
    ],
)
def test_other_spellings_mean_what_they_do_to_transformers(read, changes, field, value):
    assert getattr(read(**changes), field) == value


def test_fields_that_are_left_out_have_transformers_defaults(tmp_path):
    body = {
        "model_type": "glm_moe_dsa",
        "num_nextn_predict_layers": 1,
        "quantization_config": {"quant_method": "fp8"},
    }
    (tmp_path / "config.json").write_text(json.dumps(body))
    released = Config.read(SPECS / "glm-5-fp8")
    assert Config.read(tmp_path) == released.replace(rope_theta=10000, activation_scheme=None)


def test_glm47_flash_has_defaults_of_its_own(tmp_path):
    body = {"model_type": "glm4_moe_lite", "routed_scaling_factor": None}
    (tmp_path / "config.json").write_text(json.dumps(body))
    config = Config.read(tmp_path)
    assert (config.indexed_layers, config.dense_layers) == ((), (0,))
    assert config.routed_scaling_factor == 1.8
    released = Config.read(shared("glm5/GLM-4.7-Flash"))
    assert config == released.replace(rope_theta=10000, num_nextn_predict_layers=0)


def test_float16_is_computed_in_bfloat16_unless_a_dtype_is_asked_for(read, tmp_path):
    assert read(dtype="float16").dtype == "bfloat16"
    assert Config.read(tmp_path, "float32").dtype == "float32"
    with pytest.raises(SetupError, match="must be bfloat16 or float32"):
        Config.read(tmp_path, "float16")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "glm5_next"}, "GLM-5.3-Flash"),
        ({"model_type": "glm_loop"}, "model_type 'glm_loop' .GLM-5.4"),
        ({"model_type": ["glm_moe_dsa"]}, "model_type .'glm_moe_dsa'."),
        ({"index_topk": None}, "index_topk is null"),
        ({"index_topk": 0}, "index_topk is 0"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"model": FLASH, "q_lora_rank": None}, "q_lora_rank is null"),
        ({"model": FLASH, "index_topk": 64}, "index_topk is 64, but glm4_moe_lite has no indexer"),
        ({"model": FLASH, "head_dim": 4}, "head_dim is 4; it must equal qk_rope_head_dim"),
        ({"model": FLASH, "num_key_value_heads": 2}, "num_key_value_heads is 2"),
        ({"model_type": "llama"}, "model_type 'llama'"),
        ({"model_type": None}, "model_type None"),
        ({"kv_lora_rank": None}, "kv_lora_rank is null"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"routed_scaling_factor": math.nan}, "routed_scaling_factor"),
        (
            {"rope_parameters": {"rope_theta": 1e6, "rope_type": "yarn"}},
            "rope_parameters.rope_type is 'yarn'",
        ),
        ({"rope_parameters": {"rope_theta": 1e6, "type": "yarn"}}, "rope_parameters.type"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling.type"),
        (
            {"quantization_config": {"quant_method": "awq"}},
            "quantization_config.quant_method is 'awq'",
        ),
        ({"quantization_config": {"load_in_4bit": True}}, "load_in_4bit"),
        ({"quantization_config": "fp8"}, "quantization_config is 'fp8'"),
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"is_causal": False}, "is_causal is False"),
        ({"per_layer_config": {"1": {"index_topk": 4}}}, "per_layer_config"),
        ({"layer_types": ["sliding_attention"] * 8}, "'sliding_attention'"),
        ({"transformers_weights": "other.safetensors"}, "'other.safetensors'"),
        (
            {"rope_parameters": {"indexed_attention": {"rope_theta": 1e6}}},
            "rope_parameters.indexed_attention",
        ),
        ({"rope_scaling": {"rope_type": "default"}}, "rope_scaling hides it"),
        ({"index_topk_pattern": ["full", "half"] * 4}, "index_topk_pattern is .*'half'"),
        ({"index_topk_pattern": "SFFFFFFF"}, "layer 0 has no indexer"),
        ({"index_topk_pattern": "FS"}, "index_topk_pattern has 2 entries for 8 layers"),
        ({"indexer_types": ["full"] * 9}, "indexer_types has 9 entries for 8 layers"),
        ({"n_group": 3}, "n_group must divide"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"index_head_dim": 4}, "index_head_dim"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_in_one_line(read, changes, cause):
    with pytest.raises(SetupError, match=cause) as caught:
        read(**changes)
    assert "config.json" in str(caught.value) and "\n" not in str(caught.value)
