import json
import tracemalloc
from collections import Counter
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from glm_jax.checkpoint import load as loader
from glm_jax.checkpoint.digest import digest
from glm_jax.checkpoint.files import INDEX
from glm_jax.checkpoint.load import load
from glm_jax.weights import weights_of
from kvstore.packed_rows import FP8
from sharding.mesh import make_mesh
from tests.glm_jax.checkpoints import (
    SCALE,
    assert_holds,
    copy_of,
    formats_of,
    fused,
    refusal,
    tensors_of,
    unquantized,
)
from tests.models import GLM5, GLM52, write_variant

both = pytest.mark.parametrize("model", [GLM5, GLM52], ids=["bf16", "fp8"])
EXPERT = "model.layers.2.mlp.experts.5.up_proj.weight"
SHARD = "model-00002-of-00003.safetensors"


@both
@pytest.mark.parametrize(("mesh", "dtype"), [((1, 1), None), ((2, 4), "float32")])
def test_every_tensor_arrives_exactly(model, mesh, dtype):
    loaded = load(model, dtype=dtype, mesh=make_mesh(*mesh))
    tensors = tensors_of(model)
    assert_holds(loaded, tensors)
    loaded_names = {name for weight in weights_of(loaded) for name in weight.stack.names}
    assert loaded_names == {name for name in tensors if SCALE not in name}
    assert loaded.embedding.arrays[0].dtype == (dtype or "bfloat16")
    assert loaded.decoder_layer.experts.bias.arrays[0].dtype == "float32"


@both
def test_fused_experts_in_a_single_file(model, tmp_path):
    tensors = tensors_of(model)
    assert_holds(
        load(copy_of(model, tmp_path / "m", fused(tensors)), mesh=make_mesh(2, 2)), tensors
    )


def test_fp8_stays_fp8():
    tensors = tensors_of(GLM52)
    for weight in weights_of(load(GLM52, dtype="float32")):
        assert (weight.arrays[0].dtype == FP8) == (tensors[weight.stack.names[0]].dtype == FP8)


def test_shards_that_cut_fp8_blocks_each_get_their_own_scales(tmp_path):
    """Blocks are not square, and most tensors end in a partial one.

    A quarter of a split width is never a whole number of blocks.
    """
    model = write_variant(
        tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [24, 64]}
    )
    loaded = load(model, mesh=make_mesh(1, 4))
    assert_holds(loaded, tensors_of(model))
    for value, scale, _ in (weight.arrays for weight in weights_of(loaded)):
        if scale is not None:
            value_shard = value.sharding.shard_shape(value.shape)
            scale_shard = scale.sharding.shard_shape(scale.shape)
            assert not np.any(np.mod(value_shard, scale_shard))


def test_one_expert_that_is_not_fp8_expands_only_that_matrix_of_its_layer(tmp_path):
    tensors = unquantized(tensors_of(GLM52), EXPERT)
    loaded = load(copy_of(GLM52, tmp_path / "m", tensors))
    assert_holds(loaded, tensors)
    experts = loaded.decoder_layer.experts
    assert formats_of(experts.up) == [("fp8_block", (1, 3, 4, 5, 6)), ("plain", (2,))]
    assert formats_of(experts.gate) == [("fp8_block", (1, 3, 4, 5, 6)), ("fp8_block", (2,))]


@pytest.mark.parametrize(
    ("dropped", "config"),
    [(True, {}), (True, {"num_nextn_predict_layers": 0}), (False, {"num_nextn_predict_layers": 0})],
)
def test_a_model_without_its_mtp_layer_has_none_in_its_pages(dropped, config, tmp_path):
    tensors = tensors_of(GLM5)
    if dropped:
        tensors = {name: tensor for name, tensor in tensors.items() if ".layers.4." not in name}
    loaded = load(copy_of(GLM5, tmp_path / "m", tensors, **config))
    assert_holds(loaded, tensors)
    assert loaded.mtp is None
    assert [part.layers for part in loaded.config.page_layout(16).parts] == [4, 4]


def test_a_weight_is_read_once_however_many_devices_hold_it(monkeypatch):
    counts = Counter()
    read_headers = loader.read_headers

    def counted(stored):
        def read(index):
            part = stored.read(index)
            counts[stored.name] += part.size
            return part

        return replace(stored, read=read)

    def read_counted_headers(folder):
        return {name: counted(tensor) for name, tensor in read_headers(folder).items()}

    monkeypatch.setattr(loader, "read_headers", read_counted_headers)
    load(GLM5, mesh=make_mesh(4, 2))
    assert counts == {name: tensor.size for name, tensor in tensors_of(GLM5).items()}


def test_the_host_holds_one_shard_at_a_time(tmp_path, monkeypatch):
    model = write_variant(tmp_path, moe_intermediate_size=1024)
    # A CPU device would keep the NumPy array itself.
    monkeypatch.setattr(
        jax, "device_put", lambda x, device, put=jax.device_put: put(x, device).copy()
    )
    load(model, mesh=make_mesh(4, 1))
    tracemalloc.start()
    loaded = load(model, mesh=make_mesh(4, 1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(leaf.nbytes for leaf in jax.tree.leaves(loaded)) / 3


def with_header(data, change):
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    change(next(entry for name, entry in header.items() if name != "__metadata__"))
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data[8 + length :]


def move_before_the_data(entry):
    entry["data_offsets"] = [entry["data_offsets"][0] - entry["data_offsets"][1], 0]


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        (SHARD, None, "is missing"),
        (SHARD, lambda data: data[:-1], "is truncated"),
        (SHARD, lambda data: data[:100], "is truncated"),
        (SHARD, lambda data: b"", "is truncated"),
        (
            SHARD,
            lambda data: b"version https://git-lfs.github.com/spec/v1\n",
            "not a safetensors file",
        ),
        (SHARD, lambda data: data[:8] + b"[" + data[9:], "damaged safetensors header"),
        (
            SHARD,
            lambda data: with_header(data, lambda entry: entry.update(shape=[1])),
            "damaged safetensors header",
        ),
        (SHARD, lambda data: with_header(data, move_before_the_data), "damaged safetensors header"),
        (INDEX, lambda data: data[:-9], "is not valid JSON"),
        (INDEX, lambda data: b"{}", "has no weight_map"),
        (INDEX, None, "nor model.safetensors"),
        ("config.json", None, "cannot read"),
        ("config.json", lambda data: b"[]", "does not hold a JSON object"),
    ],
)
def test_a_bad_file_is_named_in_one_line(file, change, cause, tmp_path):
    path = Path(copy_of(GLM52, tmp_path / "m"), file)
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    message = refusal(path.parent)
    assert cause in message and file in message


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (EXPERT, None, "is missing"),
        (EXPERT + SCALE, None, "is missing"),
        ("model.layers.6.eh_proj.weight", None, "is missing"),
        (
            EXPERT,
            lambda tensor: tensor.T.copy(),
            "has shape [96, 32], and the config gives [32, 96]",
        ),
        (
            EXPERT + SCALE,
            lambda tensor: tensor[:1],
            "has shape [1, 6], and the config gives [2, 6]",
        ),
        (EXPERT, lambda tensor: tensor.view(np.int8), "is I8"),
    ],
)
def test_a_bad_tensor_is_named_in_one_line(name, change, cause, tmp_path):
    tensors = tensors_of(GLM52)
    tensor = tensors.pop(name)
    if change:
        tensors[name] = change(tensor)
    assert f"tensor {name} {cause}" in refusal(copy_of(GLM52, tmp_path / "m", tensors))


def test_fp8_tensors_need_their_block_size(tmp_path):
    model = copy_of(GLM52, tmp_path / "m", quantization_config=None)
    assert "no weight_block_size" in refusal(model)


@pytest.mark.parametrize(
    ("mesh", "cause"), [((1, 3), "num_attention_heads"), ((3, 1), "n_routed_experts")]
)
def test_a_mesh_must_divide_the_model(mesh, cause):
    assert f"does not divide {cause}" in refusal(GLM5, mesh=make_mesh(*mesh))


def test_the_digest_is_the_same_on_any_mesh_and_under_either_naming(tmp_path):
    other = copy_of(GLM52, tmp_path / "m", fused(tensors_of(GLM52)))
    assert digest(load(GLM52)) == digest(load(other, mesh=make_mesh(2, 4)))


@pytest.mark.slow
def test_the_digest_changes_with_one_weight_one_scale_two_experts_swapped_or_the_config(tmp_path):
    def flipped(name):
        tensor = tensors[name].copy()
        tensor.view(np.uint8).flat[-tensor.itemsize] ^= 1
        return {name: tensor}

    tensors = tensors_of(GLM52)
    neighbour = EXPERT.replace("experts.5", "experts.6")
    swapped = {EXPERT: tensors[neighbour], neighbour: tensors[EXPERT]}
    partial_block = "model.layers.6.self_attn.kv_a_proj_with_mqa.weight" + SCALE
    changes = [{}, flipped(EXPERT), flipped(partial_block), flipped("model.norm.weight"), swapped]
    models = [
        copy_of(GLM52, tmp_path / str(i), tensors | change) for i, change in enumerate(changes)
    ]
    models.append(copy_of(GLM52, tmp_path / "config", index_topk=31))
    assert len({digest(load(model)) for model in models}) == len(models)
