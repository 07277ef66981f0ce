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
from glm_jax.checkpoint.tensor import DTYPES
from glm_jax.errors import SetupError
from glm_jax.weights import weights_of
from tests.models import GLM5

SCALE = "_scale_inv"


def tensors_of(model):
    """Parsed by the safetensors package, and so independently of the loader."""
    tensors = {}
    for shard in Path(model).glob("*.safetensors"):
        for name, tensor in safetensors.deserialize(shard.read_bytes()):
            values = np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]])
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


def assert_holds(model, tensors):
    """Every weight is exactly its tensor, which has its per-expert name in `tensors`."""
    block = model.config.fp8_block
    for weight in weights_of(model):
        stack = weight.stack
        value, scale = weight.arrays
        expected = np.stack(
            [expand(tensors[name], tensors.get(name + SCALE), block) for name in stack.names]
        )
        if scale is None:
            actual = np.asarray(value)
            expected = expected.astype(value.dtype)
        else:
            actual = expand(value, scale, np.floor_divide(value.shape[-2:], scale.shape[-2:]))
        np.testing.assert_array_equal(actual, expected.reshape(stack.stacked_shape), stack.name)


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
    result[name] = expand(tensors[name], result.pop(name + SCALE), block).astype(DTYPES["BF16"])
    return result


def refusal(model_path, **options):
    with pytest.raises(SetupError) as caught:
        load(str(model_path), **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
