"""A tensor that would change the result is used, or refused by name. Other tensors are logged."""

import ml_dtypes
import numpy as np
import pytest

from glm_jax.checkpoint.load import load
from glm_jax.convert import convert
from tests.glm_jax.checkpoints import (
    SCALE,
    assert_holds,
    assert_same,
    copy_of,
    fused,
    refusal,
    tensors_of,
    with_last_value,
)
from tests.models import GLM5, GLM52

EXPERT = "model.layers.2.mlp.experts.5.up_proj.weight"
OUTPUT = "model.layers.1.self_attn.o_proj"
EMBEDDING = "model.embed_tokens.weight"
ONES = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    "config", [{}, {"quantization_config": None}], ids=["declared", "undeclared"]
)
def test_fp8_values_cast_to_bf16_with_their_scales_beside_them_are_refused(config, tmp_path):
    tensors = tensors_of(GLM52)
    for name, tensor in tensors.items():
        if name + SCALE in tensors:
            tensors[name] = tensor.astype(ml_dtypes.bfloat16)
    message = refusal(copy_of(GLM52, tmp_path / "m", tensors, **config))
    assert "is BF16" in message and SCALE in message


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (GLM5, f"{OUTPUT}.bias"),
        (GLM5, f"{OUTPUT}.weight_scale"),
        (GLM5, f"base_model.model.{OUTPUT}.lora_A.weight"),
        (GLM5, "lm_head.bias"),
        (GLM5, "model.norm.bias"),
        (GLM5, "model.layers.4.eh_proj.bias"),
        (GLM5, "model.layers.0.mlp.experts.0.up_proj.weight"),
        (GLM5, "model.layers.2.mlp.experts.8.up_proj.weight"),
        (GLM5, "model.layers.5.self_attn.o_proj.weight"),
        (GLM52, f"{OUTPUT}.scale"),
        (GLM52, f"{OUTPUT}.weight_scale_2"),
        (GLM52, f"{OUTPUT}.weight_zero_point"),
    ],
)
def test_a_tensor_with_no_place_in_its_layer_is_refused_by_name(model, name, tmp_path):
    message = refusal(copy_of(model, tmp_path / "m", tensors_of(model) | {name: ONES}))
    assert f"tensor {name} in" in message and "would change the result" in message


@pytest.mark.parametrize(
    ("config", "tensor", "cause"),
    [
        (
            {"num_hidden_layers": 3, "num_nextn_predict_layers": 0},
            "model.layers.3.",
            "num_hidden_layers is 3",
        ),
        ({"n_shared_experts": 0}, ".mlp.shared_experts.", "no place for it"),
    ],
)
def test_a_config_that_leaves_out_part_of_the_model_is_refused(config, tensor, cause, tmp_path):
    message = refusal(copy_of(GLM5, tmp_path / "m", **config))
    assert tensor in message and cause in message


def test_experts_that_are_stored_both_fused_and_apart_are_refused(tmp_path):
    tensors = tensors_of(GLM5)
    message = refusal(copy_of(GLM5, tmp_path / "m", tensors | fused(tensors)))
    assert "experts.down_proj and" in message and "experts.0.down_proj.weight" in message


@pytest.mark.parametrize(
    "name",
    [
        "step",
        "v_head.weight",
        "model.layers.4.shared_head.head.weight",
        "model.layers.4.embed_tokens.weight",
        "model.layers.5.eh_proj.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.layers.0.self_attn.k_global_scale",
        "model.layers.0.self_attn.k_zero_point",
        f"{OUTPUT}.input_scale",
        f"{OUTPUT}.input_zero_point",
    ],
)
def test_a_harmless_unused_tensor_is_named_in_the_log(name, tmp_path, caplog):
    tensors = tensors_of(GLM5)
    assert_holds(load(copy_of(GLM5, tmp_path / "m", tensors | {name: ONES})), tensors)
    assert repr(name) in caplog.text


@pytest.mark.parametrize(
    "config",
    [{"index_topk_pattern": "FSFF"}, {"indexer_types": ["full", "shared", "full", "full"]}],
)
def test_indexers_that_the_config_switches_off_are_named_in_the_log(config, tmp_path, caplog):
    model = load(copy_of(GLM5, tmp_path / "m", **config))
    assert model.config.indexed_layers == (0, 2, 3, 4)
    assert "model.layers.1.self_attn.indexer.wk.weight" in caplog.text


def test_the_log_stays_short_however_many_tensors_are_unused(tmp_path, caplog):
    extra = {f"optimizer.{i}.{'x' * 500}": ONES for i in range(1000)}
    load(copy_of(GLM5, tmp_path / "m", tensors_of(GLM5) | extra))
    assert "and 990 more" in caplog.text and len(caplog.text) < 2500


def test_a_promised_mtp_layer_that_is_not_there_is_logged(tmp_path, caplog):
    tensors = {
        name: tensor for name, tensor in tensors_of(GLM5).items() if ".layers.4." not in name
    }
    assert load(copy_of(GLM5, tmp_path / "m", tensors)).mtp is None
    assert "model.layers.4.*, so there will be no drafts" in caplog.text


def test_a_stored_head_is_used_although_the_config_ties_it(tmp_path):
    assert_same(load(copy_of(GLM5, tmp_path / "m", tie_word_embeddings=True)), load(GLM5))


def test_tied_tables_may_be_stored_as_the_head(tmp_path):
    tensors = tensors_of(GLM5)
    del tensors[EMBEDDING]
    model = load(copy_of(GLM5, tmp_path / "m", tensors, tie_word_embeddings=True))
    assert model.head is None
    assert_holds(model, tensors | {EMBEDDING: tensors["lm_head.weight"]})


@pytest.mark.parametrize("spelling", ["scale", "qscale_weight"])
def test_transformers_other_names_for_scales_load(spelling, tmp_path):
    tensors = {
        name.replace("weight" + SCALE, spelling): tensor
        for name, tensor in tensors_of(GLM52).items()
    }
    assert_same(load(copy_of(GLM52, tmp_path / "m", tensors)), load(GLM52))


def test_a_scale_under_an_unknown_name_is_named(tmp_path):
    tensors = tensors_of(GLM52)
    tensors[f"{OUTPUT}.weight_factor"] = tensors.pop(f"{OUTPUT}.weight{SCALE}")
    model = copy_of(GLM52, tmp_path / "m", tensors)
    assert f"has '{OUTPUT}.weight_factor' instead" in refusal(model)


def test_scales_stored_as_exponents_load_and_convert(tmp_path):
    tensors = tensors_of(GLM52)
    exponents = np.arange(118, 130, dtype=np.uint8).reshape(tensors[EXPERT + SCALE].shape)
    source = copy_of(GLM52, tmp_path / "m", tensors | {EXPERT + SCALE: exponents})
    convert(source, str(tmp_path / "out"))
    tensors[EXPERT + SCALE] = np.exp2(exponents.astype(np.float32) - 127)
    assert_holds(load(source), tensors)
    assert_holds(load(str(tmp_path / "out")), tensors)


def test_one_scale_for_each_whole_matrix_loads_and_converts(tmp_path):
    stored = tensors_of(GLM52)
    for name in [name for name in stored if name.endswith(SCALE)]:
        stored[name] = np.array(stored[name].max())
    settings = {"quant_method": "fp8", "weight_block_size": None}
    source = copy_of(GLM52, tmp_path / "m", stored, quantization_config=settings)
    convert(source, str(tmp_path / "out"))
    model = load(source)
    assert_holds(model, stored)
    assert model.decoder_layer.experts.up.arrays.values.dtype == ml_dtypes.float8_e4m3fn
    assert_same(load(str(tmp_path / "out")), model)


@pytest.mark.parametrize(
    ("model", "name", "dtype", "value"),
    [
        (GLM5, EXPERT, ml_dtypes.bfloat16, np.nan),
        (GLM5, EMBEDDING, np.float16, -np.inf),
        (GLM5, "model.norm.weight", np.float32, np.inf),
        (GLM5, EXPERT, np.float32, np.finfo(np.float32).max),  # Infinite once it is bfloat16.
        (GLM52, EXPERT, ml_dtypes.float8_e4m3fn, np.nan),
        (GLM52, EXPERT + SCALE, np.float32, np.inf),
    ],
)
def test_a_value_that_is_not_finite_is_refused_by_its_tensors_name(
    model, name, dtype, value, tmp_path
):
    tensors = tensors_of(model)
    tensors[name] = with_last_value(tensors[name].astype(dtype), value)
    message = refusal(copy_of(model, tmp_path / "m", tensors))
    assert f"tensor {name} has a value that is NaN or infinite" in message
