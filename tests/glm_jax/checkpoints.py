"""Makes variants of the reference checkpoints, and checks what loading them gives."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

from glm_jax.checkpoint.files import INDEX
from glm_jax.checkpoint.load import load
from glm_jax.checkpoint.tensor import NUMPY_TYPES
from glm_jax.errors import SetupError
from glm_jax.weights import weights_of
from tests.models import GLM5

SCALE = "_scale_inv"
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def tensors_of(model):
    """Parsed by the safetensors package, and so independently of the loader."""
    tensors = {}
    for shard in Path(model).glob("*.safetensors"):
        for name, tensor in safetensors.deserialize(shard.read_bytes()):
            values = np.frombuffer(tensor["data"], NUMPY_TYPES[tensor["dtype"]])
            tensors[name] = values.reshape(tensor["shape"]).copy()
    return tensors


def copy_of(model, folder, tensors=None, **config):
    """With `tensors`, the copy has those in a single file."""
    ignore = shutil.ignore_patterns("*.safetensors", INDEX) if tensors else None
    shutil.copytree(model, folder, ignore=ignore)
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    original = json.loads(Path(model, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(original | config))
    return str(folder)


def sharded_copy_of(model, folder, shards, weight_map):
    """`shards` has each file's tensors. The index says `weight_map`, even if they disagree."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return str(folder)


def with_mtp_apart(folder):
    """glm5-mini, with its MTP layer in a file that the index does not name."""
    tensors = tensors_of(GLM5)
    mtp = {name: tensors.pop(name) for name in list(tensors) if name.startswith("model.layers.4.")}
    shards = {"a.safetensors": tensors, "mtp.safetensors": mtp}
    return sharded_copy_of(GLM5, folder, shards, dict.fromkeys(tensors, "a.safetensors"))


def with_last_value(tensor, value):
    changed = tensor.copy()
    changed.flat[-1] = value
    return changed


def expand(value, scale, block):
    if scale is None:
        return np.asarray(value, np.float32)
    spread = np.asarray(scale).repeat(block[0], -2).repeat(block[1], -1)
    return np.asarray(value, np.float32) * spread[..., : value.shape[-2], : value.shape[-1]]


def dequantized(tensors, name, block):
    """The float32 matrix that the tensors stand for, in any layout."""
    scale = tensors.get(name + SCALE, tensors.get(f"{name}_scale"))
    if scale is None:
        return np.asarray(tensors[name], np.float32)
    scale = scale.astype(np.float32)
    stored = tensors.get(name, tensors.get(f"{name}_packed"))
    if stored.dtype != np.uint8:
        is_by_row = scale.size == 1 or scale.shape == (len(stored), 1)
        return stored.astype(np.float32) * scale if is_by_row else expand(stored, scale, block)
    codes = np.stack([stored % 16, stored // 16], -1).reshape(len(stored), -1)
    values = E2M1[codes] * scale.repeat(16, 1)
    if name in tensors:
        return values * tensors[f"{name}_scale_2"]
    return values * (1 / tensors[f"{name}_global_scale"])


def assert_holds(model, tensors):
    """Every weight is exactly its tensor, which has its per-expert name in `tensors`."""
    block = model.config.quantization.fp8_block
    for weight in weights_of(model):
        for substack, matrices in weight.by_substack.items():
            stack = substack.stack
            expected = np.stack([dequantized(tensors, name, block) for name in stack.names])
            actual = jax.device_get(matrices)
            if actual.is_plain:
                actual = actual.values
            elif actual.block:
                actual = expand(actual.values, actual.block_scales, actual.block)
            else:
                actual = np.asarray(_dequantize(actual))
            expected = expected.astype(actual.dtype).reshape(stack.stacked_shape)
            np.testing.assert_array_equal(actual, expected, stack.name)


@jax.jit
def _dequantize(matrices):
    return matrices.dequantized(np.float32)


def formats_of(weight):
    """The layers that a device holds in each format."""
    return [(substack.format.kind, substack.stack.layers) for substack in weight.substacks]


def assert_same(model, other):
    assert model.config == other.config
    for actual, expected in zip(jax.tree.leaves(model), jax.tree.leaves(other), strict=True):
        assert actual.dtype == expected.dtype
        assert actual.shape == expected.shape
        assert actual.sharding == expected.sharding
        assert np.asarray(actual).tobytes() == np.asarray(expected).tobytes()


def fused(tensors, experts=8):
    """With the experts as transformers has them in memory."""

    def stacked(layer, projection, suffix):
        names = [f"{layer}.experts.{i}.{projection}.weight{suffix}" for i in range(experts)]
        return np.stack([tensors[name] for name in names])

    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors:
        layer, is_first_expert, suffix = name.partition(".experts.0.down_proj.weight")
        if is_first_expert:
            gate = stacked(layer, "gate_proj", suffix)
            up = stacked(layer, "up_proj", suffix)
            result[f"{layer}.experts.gate_up_proj{suffix}"] = np.concatenate([gate, up], 1)
            result[f"{layer}.experts.down_proj{suffix}"] = stacked(layer, "down_proj", suffix)
    return result


def unquantized(tensors, name, block=(16, 16)):
    """With one FP8 tensor in bfloat16."""
    result = dict(tensors)
    result[name] = expand(tensors[name], result.pop(name + SCALE), block).astype(
        NUMPY_TYPES["BF16"]
    )
    return result


def refusal(model_path, **options):
    with pytest.raises(SetupError) as caught:
        load(str(model_path), **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
