"""Makes checkpoints that differ from the reference ones in one way, and says what loading them must give."""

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
    return {
        name: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"]).copy()
        for shard in Path(model).glob("*.safetensors")
        for name, tensor in safetensors.deserialize(shard.read_bytes())
    }


def copy_of(model, folder, tensors=None, **config):
    """With `tensors`, the copy has those in a single file."""
    shutil.copytree(
        model, folder, ignore=shutil.ignore_patterns("*.safetensors", INDEX) if tensors else None
    )
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(json.loads(Path(model, "config.json").read_text()) | config)
    )
    return str(folder)


def sharded_copy_of(model, folder, shards, weight_map):
    """`shards` has each file's tensors, and the index says `weight_map`, whether or not they agree."""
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
        (value, scale) = weight.arrays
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
    for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(other), strict=True):
        assert (ours.dtype, ours.shape, ours.sharding) == (
            theirs.dtype,
            theirs.shape,
            theirs.sharding,
        )
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def fused(tensors, experts=8):
    """With the experts as transformers has them in memory."""
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors:
        layer, found, suffix = name.partition(".experts.0.down_proj.weight")
        if found:
            gate, up, down = (
                np.stack(
                    [
                        tensors[f"{layer}.experts.{e}.{part}_proj.weight{suffix}"]
                        for e in range(experts)
                    ]
                )
                for part in ("gate", "up", "down")
            )
            result[f"{layer}.experts.gate_up_proj{suffix}"] = np.concatenate([gate, up], 1)
            result[f"{layer}.experts.down_proj{suffix}"] = down
    return result


def unquantized(tensors, name, block=(16, 16)):
    """With one FP8 tensor in bfloat16."""
    result = tensors | {
        name: expand(tensors[name], tensors[name + SCALE], block).astype(DTYPES["BF16"])
    }
    del result[name + SCALE]
    return result


def refusal(model_path, **options):
    with pytest.raises(SetupError) as caught:
        load(str(model_path), **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
