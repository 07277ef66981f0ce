from concurrent.futures import ThreadPoolExecutor

import pytest

from glm_jax.checkpoint.files import INDEX, metadata_folder
from glm_jax.checkpoint.load import load
from sharding.mesh import make_mesh
from tests.glm_jax.checkpoints import assert_same, copy_of, refusal, tensors_of, with_mtp_apart
from tests.mock_hub import MODEL_ID
from tests.models import GLM5

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def test_each_shard_is_downloaded_once_for_two_workers_and_a_later_load(hub):
    with ThreadPoolExecutor(2) as threads:
        models = [*threads.map(load, [MODEL_ID] * 2), load(MODEL_ID)]
    for model in models:
        assert_same(model, load(GLM5))
    assert hub.shard_downloads == SHARDS
    assert "expected.json" not in hub.downloads


def test_a_single_file_model(hub, tmp_path):
    hub.serve(copy_of(GLM5, tmp_path / "m", tensors_of(GLM5)))
    assert_same(load(MODEL_ID), load(GLM5))


def test_a_full_cache_loads_without_the_hub(hub):
    first = load(MODEL_ID)
    hub.stop()
    assert_same(load(MODEL_ID), first)


def test_a_cache_without_the_weights_needs_the_hub(hub):
    metadata_folder(MODEL_ID)
    hub.stop()
    assert f"the weights of {MODEL_ID} could not be fetched" in refusal(MODEL_ID)


def test_a_model_too_large_for_the_disk_is_refused_before_it_downloads(hub):
    hub.claimed_sizes = dict.fromkeys(SHARDS, 10**15)
    assert "needs 2000000.0 GB of disk" in refusal(MODEL_ID)
    assert not hub.shard_downloads


def test_a_bad_mesh_is_refused_before_it_downloads(hub):
    assert "does not divide" in refusal(MODEL_ID, mesh=make_mesh(3, 1))
    assert not hub.shard_downloads


def test_a_shard_that_the_hub_lacks_is_named_before_the_others_download(hub):
    del hub.files[SHARDS[1]]
    assert refusal(MODEL_ID) == f"shard {SHARDS[1]} is missing from {MODEL_ID}"
    assert not hub.shard_downloads


def test_a_name_that_could_be_a_folder_or_a_hub_id_is_refused_as_both(hub):
    message = refusal("models/glm")
    assert "models/glm is not a folder, and could not be fetched from the Hub" in message


@pytest.mark.parametrize(
    "path", ["/no/such", "./glm", "~/no-such-glm", "a/b/c", "glm", "", "s3://a/b", __file__]
)
def test_a_mistyped_local_path_is_not_sent_to_the_hub(hub, path):
    assert f"{path!r} is not a folder" in refusal(path)
    assert not hub.requests


def test_a_new_commit_needs_disk_only_for_the_shards_that_it_changed(hub):
    first = load(MODEL_ID)
    hub.claimed_sizes = dict.fromkeys(SHARDS, 10**15)
    hub.files["README.md"] = b"A new model card."
    hub.commit = "c1" * 20
    assert_same(load(MODEL_ID), first)
    assert hub.shard_downloads == SHARDS

    hub.files[SHARDS[1]] += b" "
    hub.commit = "c2" * 20
    assert "needs 1000000.0 GB of disk" in refusal(MODEL_ID)


def test_an_mtp_file_outside_the_index_is_downloaded_and_then_needs_no_hub(hub, tmp_path):
    hub.serve(with_mtp_apart(tmp_path / "m"))
    assert_same(load(MODEL_ID), load(GLM5))
    hub.stop()
    assert_same(load(MODEL_ID), load(GLM5))


def test_an_index_whose_shards_were_replaced_by_one_file_is_passed_over(hub, tmp_path):
    index = hub.files[INDEX]
    hub.serve(copy_of(GLM5, tmp_path / "m", tensors_of(GLM5)))
    hub.files[INDEX] = index
    assert_same(load(MODEL_ID), load(GLM5))


def test_a_method_that_only_modelopts_file_names_is_refused_before_it_downloads(hub):
    hub.files["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "NVFP4"}}'
    assert "quant_algo is 'NVFP4'" in refusal(MODEL_ID)
    assert not hub.shard_downloads
