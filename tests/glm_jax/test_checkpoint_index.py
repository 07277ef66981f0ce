"""The index says where a tensor is."""

import shutil
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from glm_jax.checkpoint.files import INDEX
from glm_jax.checkpoint.load import load
from tests.glm_jax.checkpoints import (
    assert_holds,
    assert_same,
    copy_of,
    refusal,
    sharded_copy_of,
    tensors_of,
    with_mtp_apart,
)
from tests.models import GLM5

NORM = "model.norm.weight"
MAIN = "b.safetensors"


@pytest.fixture
def tensors():
    return tensors_of(GLM5)


@pytest.fixture
def with_second_shard(tensors, tmp_path):
    """Moves the head to `file`, beside a stale final norm.

    `changes` are made to the index. A value of None leaves that name out.
    """

    def write(file, changes=None):
        shards = {MAIN: dict(tensors)}
        shards[file] = {"lm_head.weight": shards[MAIN].pop("lm_head.weight"), NORM: -tensors[NORM]}
        weight_map = dict.fromkeys(tensors, MAIN) | {"lm_head.weight": file} | (changes or {})
        listed = {name: shard for name, shard in weight_map.items() if shard is not None}
        return sharded_copy_of(GLM5, tmp_path / "m", shards, listed)

    return write


@pytest.mark.parametrize("file", ["a.safetensors", "c.safetensors"])
def test_a_stale_copy_in_another_shard_is_logged_and_not_used(
    with_second_shard, tensors, file, caplog
):
    assert_holds(load(with_second_shard(file)), tensors)
    assert f"{NORM} in {file}" in caplog.text


def test_a_tensor_that_its_shard_lacks_is_not_taken_from_another(with_second_shard):
    name = "model.embed_tokens.weight"
    message = refusal(with_second_shard("c.safetensors", {name: "c.safetensors"}))
    assert f"tensor {name} is missing from" in message and "c.safetensors" in message


def test_a_tensor_that_the_index_leaves_out_is_used_if_there_is_one_copy(
    with_second_shard, tensors
):
    assert_holds(
        load(with_second_shard("c.safetensors", {"model.embed_tokens.weight": None})), tensors
    )


def test_two_copies_that_the_index_leaves_out_are_refused(with_second_shard):
    message = refusal(with_second_shard("c.safetensors", {NORM: None}))
    assert f"tensor {NORM} is in {MAIN} and c.safetensors" in message


@pytest.mark.parametrize("file", ["../c.safetensors", "{folder}/c.safetensors"])
def test_a_shard_outside_the_folder_is_refused(with_second_shard, file, tmp_path):
    file = file.format(folder=tmp_path)
    assert f"{file!r}, which is not a file inside its folder" in refusal(with_second_shard(file))


@pytest.mark.parametrize("shard", [7, ["a"], "", "a\0b"])
def test_what_is_no_file_name_is_refused(with_second_shard, shard):
    model = with_second_shard("c.safetensors", {NORM: shard})
    assert f"{shard!r}, which is not a file" in refusal(model)


def test_an_mtp_file_outside_the_index_is_loaded(tmp_path):
    assert_same(load(with_mtp_apart(tmp_path / "m")), load(GLM5))


def test_an_mtp_file_beside_a_single_file_adds_to_it_and_replaces_nothing(tensors, tmp_path):
    mtp = {name: tensors.pop(name) for name in list(tensors) if name.startswith("model.layers.4.")}
    model = copy_of(GLM5, tmp_path / "m", tensors)
    save_file(mtp | {NORM: -tensors[NORM]}, Path(model, "mtp.safetensors"))
    assert_same(load(model), load(GLM5))


def test_other_files_outside_the_index_are_logged_and_not_read(tensors, tmp_path, caplog):
    model = copy_of(GLM5, tmp_path / "m")
    save_file({NORM: -tensors[NORM]}, Path(model, "model.safetensors"))
    assert_holds(load(model), tensors)
    assert "'model.safetensors'" in caplog.text


def test_an_index_whose_shards_were_replaced_by_one_file_is_passed_over(tensors, tmp_path):
    model = copy_of(GLM5, tmp_path / "m", tensors)
    shutil.copy(Path(GLM5, INDEX), model)
    assert_holds(load(model), tensors)
