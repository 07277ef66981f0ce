import re
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from glm_jax.checkpoint import hub as hub_module
from glm_jax.checkpoint.digest import digest
from glm_jax.checkpoint.files import INDEX, metadata_folder
from glm_jax.checkpoint.load import inspect_config, load
from sharding.mesh import make_mesh
from tests.glm_jax.checkpoints import (
    assert_same,
    copy_of,
    refusal,
    sharded_copy_of,
    tensors_of,
    with_mtp_apart,
)
from tests.glm_jax.two_hosts import load_on_two_hosts
from tests.mock_hub import MODEL_ID
from tests.models import GLM5, GLM52, NVFP4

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
    hub.files["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'
    assert "W4A8_AWQ" in refusal(MODEL_ID)
    assert not hub.shard_downloads


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_the_headers_settle_the_formats_with_no_download_and_then_with_no_hub(
    hub, monkeypatch, honours_ranges
):
    monkeypatch.setattr(hub_module, "FIRST_REQUEST_BYTES", 100)  # Less than any header.
    hub.serve(NVFP4)
    hub.honours_ranges = honours_ranges
    expected = inspect_config(NVFP4)
    assert expected.stored_formats
    assert inspect_config(MODEL_ID) == expected
    assert not hub.shard_downloads
    hub.stop()
    assert inspect_config(MODEL_ID) == expected


def test_a_mirror_whose_info_has_no_sizes(hub):
    hub.info_has_sizes = False
    assert inspect_config(MODEL_ID) == inspect_config(GLM5)


def test_a_header_that_breaks_off_is_fetched_again_but_not_for_ever(hub):
    hub.serve(NVFP4)
    hub.ranges_to_break_off = 5
    assert "could not be fetched" in refusal(MODEL_ID)
    assert hub.ranges_to_break_off == 2
    assert inspect_config(MODEL_ID) == inspect_config(NVFP4)


@pytest.mark.parametrize("others", [[], ["config.json"]])
def test_gguf_is_refused_by_name(hub, others, tmp_path):
    hub.files = {name: hub.files[name] for name in others} | {"model-Q4_K_M.gguf": b"GGUF"}
    assert f"{MODEL_ID} is in GGUF" in refusal(MODEL_ID)
    for name, contents in hub.files.items():
        (tmp_path / name).write_bytes(contents)
    assert "is in GGUF" in refusal(str(tmp_path))


def test_a_missing_tensor_is_found_before_any_download(hub, tmp_path):
    tensors = tensors_of(GLM5)
    del tensors["model.norm.weight"]
    hub.serve(copy_of(GLM5, tmp_path / "m", tensors))
    assert "model.norm.weight is missing" in refusal(MODEL_ID)
    assert not hub.shard_downloads


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "is truncated: it has"),
        (lambda data: b"not a shard", "not a safetensors file"),
        (lambda data: data[:8] + b"?" + data[9:], "damaged safetensors header"),
    ],
)
def test_a_damaged_shard_is_found_before_any_download(hub, damage, cause):
    hub.files[SHARDS[1]] = damage(hub.files[SHARDS[1]])
    assert re.search(f"{SHARDS[1]} .*{cause}", refusal(MODEL_ID))
    assert not hub.shard_downloads


def test_a_large_file_that_is_no_shard_is_not_fetched_as_a_header(hub):
    hub.files[SHARDS[1]] = (10**10).to_bytes(8, "little")
    hub.claimed_sizes = {SHARDS[1]: 10**11}
    assert "its header has 10000000000 bytes" in refusal(MODEL_ID)
    assert hub.partial_downloads.count(SHARDS[1]) == 1


def test_a_mirror_that_ignores_the_range_is_not_read_to_the_end():
    shard = iter([b"abcd"] * 1000)
    assert hub_module._at_most(6, shard) == b"abcdab"
    assert len(list(shard)) == 998


def test_a_cache_that_another_program_filled_needs_no_hub(hub, tmp_path):
    first = load(MODEL_ID)
    (kept,) = tmp_path.glob("hub/*/glm-jax")
    shutil.rmtree(kept)
    hub.stop()
    assert_same(load(MODEL_ID), first)


def sharded_by(shard_of, model, folder, **more_tensors):
    tensors = tensors_of(model) | more_tensors
    weight_map = {name: f"{shard_of(name)}.safetensors" for name in tensors}
    shards = defaultdict(dict)
    for name, shard in weight_map.items():
        shards[shard][name] = tensors[name]
    return sharded_copy_of(model, folder, shards, weight_map)


def test_a_shard_that_no_device_reads_takes_no_download_and_no_disk(hub, tmp_path):
    unused = {"model.layers.0.self_attn.rotary_emb.inv_freq": tensors_of(GLM5)["model.norm.weight"]}
    hub.serve(
        sharded_by(lambda name: "b" if name in unused else "a", GLM5, tmp_path / "m", **unused)
    )
    hub.claimed_sizes = {"b.safetensors": 10**15}
    assert_same(load(MODEL_ID), load(GLM5))
    assert hub.shard_downloads == ["a.safetensors"]
    hub.stop()
    assert_same(load(MODEL_ID), load(GLM5))


def by_host(name):
    """Of two hosts, each has four experts. Their scales are in a shard of their own."""
    expert = re.search(r"\.experts\.(\d+)", name)
    if not expert:
        return "common"
    return f"{'scales' if 'scale' in name else 'values'}-{int(expert[1]) // 4}"


@pytest.fixture
def homes(hub, tmp_path):
    """The Hugging Face folders of two hosts, for a model whose shards follow `by_host`."""
    hub.serve(sharded_by(by_host, GLM52, tmp_path / "m"))
    return [tmp_path / "host-0", tmp_path / "host-1"]


@pytest.mark.slow
def test_each_host_downloads_only_what_it_reads_and_another_mesh_fetches_the_rest(
    hub, homes, monkeypatch
):
    expected = digest(load(GLM52))
    reports = load_on_two_hosts(MODEL_ID, environments=[hub.environment(home) for home in homes])
    assert [report["digest"] for (report,) in reports] == [expected, expected]
    for rank, home in enumerate(homes):
        shards = {path.stem for path in home.glob("hub/*/snapshots/*/*.safetensors")}
        assert shards == {"common", f"scales-{rank}", f"values-{rank}"}

    hub.downloads.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(homes[0] / "hub"))
    assert digest(load(MODEL_ID)) == expected
    assert hub.shard_downloads == ["scales-1.safetensors", "values-1.safetensors"]


@pytest.mark.soak
def test_two_hosts_start_again_without_the_hub_but_never_on_different_commits(hub, homes):
    online = [hub.environment(home) for home in homes]
    offline = [environment | {"HF_HUB_OFFLINE": "1"} for environment in online]
    reports = load_on_two_hosts(MODEL_ID, environments=online)
    assert all("digest" in report for (report,) in reports)
    hub.requests.clear()
    assert load_on_two_hosts(MODEL_ID, environments=offline) == reports
    assert not hub.requests

    hub.commit = "c1" * 20
    for (report,) in load_on_two_hosts(MODEL_ID, environments=[offline[0], online[1]]):
        assert "the hosts have different commits" in report["error"]
