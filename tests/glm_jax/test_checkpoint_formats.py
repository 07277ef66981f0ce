"""NVFP4 and FP8 in each tool's layout, and stacks whose layers differ in format."""

import json
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

from experiments import random_checkpoint
from glm_jax.checkpoint.digest import digest
from glm_jax.checkpoint.load import load
from glm_jax.config import Config
from glm_jax.convert import convert
from glm_jax.errors import SetupError
from glm_jax.forward import logits
from glm_jax.kernels.cpu.kernels import CpuKernels
from glm_jax.kernels.matrices import Matrices
from glm_jax.model import abstract_model
from glm_jax.weights import weights_of
from sharding.mesh import make_mesh
from tests.glm_jax.checkpoints import (
    E2M1,
    assert_holds,
    assert_same,
    copy_of,
    dequantized,
    formats_of,
    refusal,
    tensors_of,
    with_last_value,
)
from tests.glm_jax.quantization_settings import FP4, FP8_BLOCK, FP8_CHANNEL, compressed_tensors
from tests.models import FLASH, NVFP4, REFERENCE, random_prompt, write_variant

EXPERT = "model.layers.2.mlp.experts.5.up_proj.weight"
FP8 = ml_dtypes.float8_e4m3fn


def modelopt(name, weight):
    return random_checkpoint.as_nvfp4(name, weight)


def packed(name, weight):
    """NVFP4 as compressed-tensors stores it."""
    stored = modelopt(name, weight)
    return {
        f"{name}_packed": stored[name],
        f"{name}_scale": stored[f"{name}_scale"],
        f"{name}_global_scale": 1 / stored[f"{name}_scale_2"].reshape(1),
        name.replace(".weight", ".input_global_scale"): np.ones(1, np.float32),
    }


def by_channel(name, weight):
    scales = (np.abs(weight).max(1, keepdims=True) / 400).astype(ml_dtypes.bfloat16)
    return {name: (weight / scales.astype(np.float32)).astype(FP8), f"{name}_scale": scales}


def by_block(name, weight):
    rows, columns = FP8_BLOCK["block_structure"]
    padded = np.pad(np.abs(weight), ((0, -len(weight) % rows), (0, -weight.shape[1] % columns)))
    scales = padded.reshape(len(padded) // rows, rows, -1, columns).max((1, 3), initial=1e-6) / 400
    spread = scales.repeat(rows, 0).repeat(columns, 1)[: len(weight), : weight.shape[1]]
    return {name: (weight / spread).astype(FP8), f"{name}_scale": scales}


def plain(name, weight):
    return {name: weight}


def requantized(model, layout_of):
    """The model's tensors, with every matrix but the embedding stored by `layout_of(name)`."""
    source = tensors_of(model)
    tensors = {}
    for name in sorted(name for name in source if "_scale" not in name):
        weight = dequantized(source, name, None)
        is_linear = weight.ndim == 2 and "embed_tokens" not in name
        tensors |= layout_of(name)(name, weight) if is_linear else {name: weight}
    return tensors


def a_mixture(name):
    """Formats change from layer to layer, and within an MLP."""
    layouts = [packed, by_block, plain, by_channel]
    layer = int(name.split(".")[2]) if ".layers." in name else 0
    return layouts[(layer + ("up_proj" in name)) % len(layouts)]


LAYOUTS = {
    "modelopt": (lambda _: modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
    "packed": (lambda _: packed, compressed_tensors(FP4), "nvfp4"),
    "channel": (lambda _: by_channel, compressed_tensors(FP8_CHANNEL), "fp8_row"),
    "block": (lambda _: by_block, compressed_tensors(FP8_BLOCK), "fp8_block"),
}
MIXED_SETTINGS = compressed_tensors(FP4, FP8_BLOCK, FP8_CHANNEL)


def test_every_code_times_every_scale_is_exact_in_bfloat16():
    scales = np.arange(256, dtype=np.uint8).view(FP8)
    scales = scales[np.isfinite(scales.astype(np.float32))]
    codes = np.arange(16, dtype=np.uint8)
    values = np.tile((codes[0::2] | codes[1::2] << 4)[:, None], len(scales))
    matrix = Matrices(values, scales[None], np.ones((1, len(scales)), np.float32))
    expanded = jax.jit(lambda matrix: matrix.expand("bfloat16"))(matrix)
    expected = scales.astype(np.float64)[:, None] * E2M1
    np.testing.assert_array_equal(np.asarray(expanded, np.float64), expected)


@pytest.mark.parametrize("name", ["glm52-mini-nvfp4", "glm47-flash-mini"])
def test_the_generator_remakes_the_reference_checkpoint(name, tmp_path):
    spec = json.loads((REFERENCE / "specs" / f"{name}.json").read_text())
    random_checkpoint.write(spec, tmp_path)
    for file in ("model-00001-of-00001.safetensors", "config.json"):
        assert (tmp_path / file).read_bytes() == (REFERENCE / name / file).read_bytes()


def test_a_plain_mtp_layer_leaves_the_other_layers_packed_as_the_config_foretells():
    mesh = make_mesh(2, 2)
    model = load(NVFP4, mesh=mesh)
    assert_holds(model, tensors_of(NVFP4))
    up = model.decoder_layer.experts.up
    assert formats_of(up) == [("nvfp4", (1, 2)), ("plain", (3,))]
    codes, scales, _ = up.parts()[0].arrays
    assert codes.nbytes + scales.nbytes == 2 * 8 * 32 * 96 * 9 // 16

    forecast = abstract_model(Config.read(Path(NVFP4)), mesh)
    for actual, expected in zip(jax.tree.leaves(model), jax.tree.leaves(forecast), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)


def test_modelopts_mixture_of_fp8_and_nvfp4_arrives_as_its_settings_foretell(tmp_path):
    """As in NVIDIA's GLM-5.3: the dense MLPs have one scale for each matrix."""
    tensors = tensors_of(NVFP4)
    modules = {f"model.layers.{layer}.mlp.experts": {"quant_algo": "NVFP4"} for layer in (1, 2)}
    for projection in ("gate_proj", "up_proj", "down_proj"):
        module = f"model.layers.0.mlp.{projection}"
        modules[module] = {"quant_algo": "FP8"}
        weight = tensors[f"{module}.weight"].astype(np.float32)
        scale = np.array(np.abs(weight).max() / 448, np.float32)
        tensors[f"{module}.weight"] = (weight / scale).astype(FP8)
        tensors[f"{module}.weight_scale"] = scale
        tensors[f"{module}.input_scale"] = np.array(1, np.float32)
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    settings["quantized_layers"] = modules
    source = copy_of(NVFP4, tmp_path / "m", tensors, quantization_config=settings)

    loaded = load(source)
    assert_holds(loaded, tensors)
    for model in (loaded, abstract_model(Config.read(Path(source)), make_mesh())):
        assert formats_of(model.decoder_layer.mlp.up) == [("fp8_row", (0,))]
        assert formats_of(model.decoder_layer.experts.up) == [("nvfp4", (1, 2)), ("plain", (3,))]


@pytest.mark.slow
def test_the_loop_over_layers_has_no_branch_for_the_mtp_layers_format():
    def branches(model):
        return str(jax.make_jaxpr(lambda: logits(model, [1, 2, 3]))()).count("cond[")

    model = load(NVFP4)
    without_mtp = Config.read(Path(NVFP4)).replace(num_nextn_predict_layers=0)
    weights = {weight.stack.name: weight.parts()[0] for weight in weights_of(model)}
    assert branches(model) == branches(type(model)(without_mtp, lambda stack: weights[stack.name]))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_matrix_arrives_exactly_and_stays_packed(layout, tmp_path):
    layout_of, settings, kind = LAYOUTS[layout]
    tensors = requantized(NVFP4, layout_of)
    source = copy_of(NVFP4, tmp_path / "m", tensors, quantization_config=settings)
    model = load(source, mesh=make_mesh(2, 2))
    assert_holds(model, tensors)
    for weight in weights_of(model):
        expected = kind if weight.stack.precision == "quantized" else "plain"
        assert formats_of(weight) == [(expected, weight.stack.layers)]


@pytest.mark.parametrize(
    ("base", "mesh", "kernels", "length"),
    [
        pytest.param(NVFP4, (2, 2), None, 100, marks=pytest.mark.slow),
        pytest.param(FLASH, (1, 1), CpuKernels(native_bf16=False), 3, marks=pytest.mark.soak),
    ],
    ids=["xla", "cpu"],
)
def test_mixed_formats_give_the_logits_of_their_dequantized_weights(
    base, mesh, kernels, length, tmp_path
):
    tensors = requantized(base, a_mixture)
    source = copy_of(base, tmp_path / "m", tensors, quantization_config=MIXED_SETTINGS)
    model = load(source, dtype="float32", mesh=make_mesh(*mesh))
    assert_holds(model, tensors)
    assert len(model.decoder_layer.attention.kv_b.substacks) == 4

    names = {name.removesuffix("_packed") for name in tensors if "_scale" not in name}
    block = FP8_BLOCK["block_structure"]
    expanded = {name: dequantized(tensors, name, block) for name in names}
    reference = load(copy_of(base, tmp_path / "plain", expanded), dtype="float32")
    prompt = random_prompt(0, length)
    actual = logits(model.using(kernels) if kernels else model, prompt)
    np.testing.assert_allclose(actual, logits(reference, prompt), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_mixed_formats_convert_and_have_one_digest_on_any_mesh(tmp_path):
    tensors = requantized(NVFP4, a_mixture)
    source = copy_of(NVFP4, tmp_path / "m", tensors, quantization_config=MIXED_SETTINGS)
    convert(source, str(tmp_path / "out"))
    model = load(source)
    assert_same(load(str(tmp_path / "out")), model)
    assert digest(model) == digest(load(source, mesh=make_mesh(2, 2)))


@pytest.mark.parametrize("suffix", ["", "_scale", "_scale_2"])
@pytest.mark.slow
def test_the_digest_sees_a_code_and_both_scales(suffix, tmp_path):
    tensors = tensors_of(NVFP4)
    tensors[EXPERT + suffix].reshape(-1).view(np.uint8)[0] ^= 1
    assert digest(load(copy_of(NVFP4, tmp_path / "m", tensors))) != digest(load(NVFP4))


def test_settings_that_only_modelopts_file_has_follow_a_conversion(tmp_path):
    source = copy_of(NVFP4, tmp_path / "m", quantization_config=None)
    ignore = json.loads(Path(NVFP4, "config.json").read_text())["quantization_config"]["ignore"]
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ignore}
    Path(source, "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    convert(source, str(tmp_path / "out"))
    assert_same(load(str(tmp_path / "out")), load(NVFP4))


@pytest.mark.parametrize(
    ("layout", "suffix", "change", "cause"),
    [
        (modelopt, "_scale", None, "is missing"),
        (modelopt, "_scale_2", None, "is missing"),
        (packed, "_global_scale", None, "is missing"),
        (modelopt, "_scale", lambda scales: scales[:, ::2], "has shape [32, 3]"),
        (modelopt, "_scale", lambda scales: scales.view(np.uint8), "is U8; only F8_E4M3"),
        (packed, "_packed", lambda codes: codes.view(np.int32), "is I32; only U8"),
        (modelopt, "_scale", lambda scales: with_last_value(scales, np.nan), "has a value that"),
        (modelopt, "_scale_2", lambda scale: with_last_value(scale, np.inf), "has a value that"),
        (packed, "_global_scale", np.zeros_like, "is 0"),
        (by_channel, "_scale", lambda scales: with_last_value(scales, np.nan), "has a value that"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(layout, suffix, change, cause, tmp_path):
    tensors = tensors_of(NVFP4)
    weight = dequantized(tensors, EXPERT, None)
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(EXPERT)}
    tensors |= layout(EXPERT, weight)
    tensor = tensors.pop(EXPERT + suffix)
    if change:
        tensors[EXPERT + suffix] = np.array(change(tensor))
    assert f"tensor {EXPERT}{suffix} {cause}" in refusal(copy_of(NVFP4, tmp_path / "m", tensors))


def test_a_global_scale_of_zero_stops_a_conversion(tmp_path):
    tensors = requantized(NVFP4, lambda _: packed)
    tensors[f"{EXPERT}_global_scale"][:] = 0
    source = copy_of(NVFP4, tmp_path / "m", tensors, quantization_config=compressed_tensors(FP4))
    with pytest.raises(SetupError, match=f"{EXPERT}_global_scale is 0"):
        convert(source, str(tmp_path / "out"))


def test_a_packed_matrix_that_ends_inside_a_group_is_refused(tmp_path):
    model = write_variant(tmp_path / "plain", moe_intermediate_size=24)
    name = "model.layers.1.mlp.experts.0.down_proj.weight"
    tensors = tensors_of(model)
    rows = len(tensors[name])
    tensors[name] = np.zeros((rows, 12), np.uint8)
    tensors[f"{name}_scale"] = np.ones((rows, 1), FP8)
    tensors[f"{name}_scale_2"] = np.ones((), np.float32)
    message = refusal(copy_of(model, tmp_path / "m", tensors))
    assert f"{name} is packed, and its 24 columns are not whole groups of 16" in message


def test_a_tp_size_that_cuts_a_group_of_codes_is_refused(tmp_path):
    tensors = requantized(NVFP4, lambda _: modelopt)
    message = refusal(copy_of(NVFP4, tmp_path / "m", tensors), mesh=make_mesh(1, 4))
    assert "NVFP4 needs a multiple of 16" in message
