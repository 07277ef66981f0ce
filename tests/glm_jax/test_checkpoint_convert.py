import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from fsspec.implementations.memory import MemoryFileSystem

from glm_jax import convert as converter
from glm_jax.checkpoint.digest import digest
from glm_jax.checkpoint.files import MANIFEST, metadata_folder, store_of
from glm_jax.checkpoint.load import load
from glm_jax.convert import convert
from glm_jax.errors import SetupError
from glm_jax.weights import weights_of
from serving.routing.model import read_model
from sharding.mesh import make_mesh
from tests.glm_jax.checkpoints import (
    assert_holds,
    assert_same,
    copy_of,
    fused,
    refusal,
    tensors_of,
    unquantized,
    with_last_value,
    with_mtp_apart,
)
from tests.glm_jax.two_hosts import load_on_two_hosts
from tests.mock_hub import MODEL_ID
from tests.models import GLM5, GLM52, REFERENCE, ROOT, assert_matches, cases, write_variant
from tests.serving.workers.harness import decode_runner, deploy, prefill_runner

VERSION_1 = REFERENCE / "converted-v1" / "checkpoint"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    convert(GLM52, folder := str(tmp_path_factory.mktemp("converted")))
    return folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "cache")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_templates_in_a_subfolder_follow_the_model_to_a_conversion_and_a_url(tmp_path):
    source = Path(copy_of(GLM52, tmp_path / "source"))
    (source / "additional_chat_templates").mkdir()
    files = {
        "additional_chat_templates/tool_use.jinja": "{{ bos_token }}",
        "special_tokens_map.json": "{}",
    }
    for name, text in files.items():
        (source / name).write_text(text)
    convert(str(source), str(tmp_path / "converted"))
    folder = metadata_folder((tmp_path / "converted").as_uri())
    assert {name: (folder / name).read_text() for name in files} == files


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "dtype"), [((1, 1), None), ((2, 4), "float32")])
def test_it_restores_the_same_arrays_on_any_mesh_and_in_either_dtype(converted, mesh, dtype):
    assert_same(*(load(model, dtype=dtype, mesh=make_mesh(*mesh)) for model in (converted, GLM52)))


@pytest.mark.slow
def test_converted_workers_give_the_reference_output_and_pair_with_unconverted_ones(converted):
    workers = prefill_runner(Path(converted).as_uri()), decode_runner(converted)
    for pair in (workers, (workers[0], decode_runner(GLM52))):
        with deploy(*pair) as server:
            for case in cases(GLM52, longest=300).values():
                assert_matches(server.complete(case["prompt"], 32), case)


def test_format_version_1_still_opens(caplog):
    """The fixture is never made again: a new format gets a new one beside it."""
    assert_holds(load(str(VERSION_1), mesh=make_mesh(2, 2)), tensors_of(VERSION_1.parent))
    assert not caplog.text  # Which would name any tensor that was left out.


def test_so_does_one_with_nvfp4_in_both_layouts_and_fp8_by_channel_and_by_block():
    fixture = REFERENCE / "converted-v1-packed"
    model = load(str(fixture / "checkpoint"))
    assert_holds(model, tensors_of(fixture))
    kinds = {part.format.kind for weight in weights_of(model) for part in weight.substacks}
    assert kinds == {"plain", "nvfp4", "fp8_row", "fp8_block"}


def test_orbax_itself_restores_it(converted):
    tree = ocp.PyTreeCheckpointer().restore(Path(converted, "weights"))
    tensors = tensors_of(GLM52)
    name = "model.layers.2.mlp.experts.{}.up_proj.weight"
    assert tree[name.format("all")][5].tobytes() == tensors[name.format(5)].tobytes()
    assert sum(array.nbytes for array in tree.values()) == sum(
        tensor.nbytes for tensor in tensors.values()
    )


def test_no_chunk_has_two_experts(converted):
    name = "model.layers.2.mlp.experts.all.up_proj.weight"
    store = {"driver": "ocdbt", "base": Path(converted, "weights").as_uri() + "/", "path": name}
    assert ts.open(
        {"driver": "zarr3", "kvstore": store}
    ).result().chunk_layout.read_chunk.shape == (1, 32, 96)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        fused,
        lambda tensors: unquantized(tensors, "model.layers.2.mlp.experts.7.up_proj.weight"),
        lambda tensors: (
            {n: t for n, t in tensors.items() if ".layers.6." not in n}
            | {"step": np.ones(1, np.int64)}
        ),
    ],
    ids=["fused", "partly-fp8", "no-mtp"],
)
def test_every_layout_that_loads_converts(change, tmp_path):
    convert(
        source := copy_of(GLM52, tmp_path / "m", change(tensors_of(GLM52))), str(tmp_path / "out")
    )
    assert_same(load(str(tmp_path / "out")), load(source))


def test_an_mtp_file_outside_the_index_is_converted(tmp_path):
    convert(with_mtp_apart(tmp_path / "m"), str(tmp_path / "out"))
    assert_same(load(str(tmp_path / "out")), load(GLM5))


def test_a_tensor_that_matters_is_refused_even_if_its_type_could_not_be_converted(tmp_path):
    extra = {"model.layers.0.self_attn.o_proj.bias": np.ones(96, np.float64)}
    with pytest.raises(SetupError, match=r"o_proj\.bias"):
        convert(copy_of(GLM5, tmp_path / "m", tensors_of(GLM5) | extra), str(tmp_path / "out"))


def test_nan_stops_a_conversion(tmp_path):
    tensors = tensors_of(GLM52)
    name = "model.layers.2.mlp.experts.5.up_proj.weight"
    tensors[name] = with_last_value(tensors[name], np.nan)
    with pytest.raises(SetupError, match=f"tensor {name} has a value that is NaN"):
        convert(copy_of(GLM52, tmp_path / "m", tensors), str(tmp_path / "out"))


@pytest.mark.parametrize("suffix", ["weight", "weight_scale_inv"])
def test_nan_in_a_converted_checkpoint_is_named_with_its_expert(converted, suffix, tmp_path):
    folder = shutil.copytree(converted, tmp_path / "m")
    name = "model.layers.2.mlp.experts.{}.up_proj." + suffix
    store = {
        "driver": "ocdbt",
        "base": (folder / "weights").as_uri() + "/",
        "path": name.format("all"),
    }
    array = ts.open({"driver": "zarr3", "kvstore": store}).result()
    array[5] = with_last_value(array[5].read().result(), np.nan)
    assert f"tensor {name.format(5)} has a value that is NaN" in refusal(folder)


def test_a_hub_model_converts(hub, tmp_path):
    convert(MODEL_ID, str(tmp_path / "out"))
    assert_same(load(str(tmp_path / "out")), load(GLM5))


def test_two_workers_in_one_process_restore_from_a_url_at_once(converted):
    meshes = make_mesh(2, 1), make_mesh(2, 2, jax.devices()[8:])
    with ThreadPoolExecutor(2) as threads:
        models = list(threads.map(lambda mesh: load(Path(converted).as_uri(), mesh=mesh), meshes))
    for model in models:
        assert_holds(model, tensors_of(GLM52))


@pytest.mark.slow
def test_every_host_stops_for_what_only_one_can_see(tmp_path):
    tensors = tensors_of(GLM52)
    name = "model.layers.2.mlp.experts.5.up_proj.weight"
    tensors[name] = with_last_value(tensors[name], np.nan)
    with_nan = copy_of(GLM52, tmp_path / "m", tensors)
    with_mtp_apart(tmp_path / "copy-0")
    Path(with_mtp_apart(tmp_path / "copy-1"), "mtp.safetensors").unlink()

    healthy, faulty = load_on_two_hosts(with_nan, tmp_path / "copy-{rank}")
    assert faulty[0]["error"].startswith(f"tensor {name} has a value that is NaN")
    assert healthy[0]["error"] == f"on host 1: {faulty[0]['error']}"
    assert "different copies" in healthy[1]["error"] and "different copies" in faulty[1]["error"]


@pytest.mark.slow
def test_each_host_reads_only_its_own_experts_in_either_format_and_all_agree_on_the_digest(
    converted,
):
    reports = load_on_two_hosts(GLM52, converted)
    expected = digest(load(GLM52))
    assert reports == [
        [{"digest": expected, "experts": experts}] * 2 for experts in ([0, 1, 2, 3], [4, 5, 6, 7])
    ]


def test_the_gateway_reads_a_url_without_jax(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = (
        "import sys, serving.gateway, serving.routing.model as m; "
        "print(m.read_model(sys.argv[1]).template is not None, 'jax' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, VERSION_1.as_uri()], cwd=ROOT)
        == b"True False\n"
    )


def test_a_url_is_never_answered_from_an_older_copy(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "a folder")
    assert read_model(folder.as_uri() + "/").template
    (folder / "chat_template.jinja").unlink()
    assert read_model(folder.as_uri()).template is None


def test_a_url_must_name_a_converted_checkpoint():
    assert f"has no {MANIFEST}" in refusal(Path(GLM5).as_uri())


def test_a_later_format_is_refused_by_workers_and_gateway(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "m")
    (folder / MANIFEST).write_text('{"format_version": 2}')
    with pytest.raises(SetupError, match="format version 2, and this release reads 1"):
        metadata_folder(str(folder))


@pytest.mark.parametrize("damage", ["deleted", "truncated", "chunk", "no weights"])
def test_an_incomplete_copy_is_an_error_and_not_zeros(converted, damage, tmp_path):
    folder = shutil.copytree(converted, tmp_path / "m")
    largest = max(contents(folder), key=lambda path: path.stat().st_size)
    match damage:
        case "deleted":
            largest.unlink()
        case "truncated":
            largest.write_bytes(largest.read_bytes()[:1000])
        case "chunk":
            store = ts.KvStore.open(
                {"driver": "ocdbt", "base": (folder / "weights").as_uri() + "/"}
            ).result()
            del store["lm_head.weight/c/0/0"]
        case "no weights":
            shutil.rmtree(folder / "weights")
    assert "cannot read tensor" in (message := refusal(folder)) and len(message) < 1000


@pytest.mark.slow
def test_memory_follows_the_batch_and_not_the_model(tmp_path, monkeypatch):
    source = write_variant(tmp_path / "m", moe_intermediate_size=2048)
    monkeypatch.setattr(converter, "BATCH_BYTES", 1 << 20)
    tracemalloc.start()
    convert(source, str(tmp_path / "out"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(map(len, contents(source).values())) / 4
    assert_same(load(str(tmp_path / "out")), load(source))


@pytest.mark.parametrize("step", ["_InBatches._write", "Manifest.model_dump_json"])
def test_an_interrupted_run_is_refused_and_can_be_run_again(step, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    output = str(tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(f"glm_jax.convert.{step}", full_disk)
        with pytest.raises(SetupError, match=r"cannot write .*No space left"):
            convert(str(VERSION_1), output)
    assert "has not finished" in refusal(output)
    assert "has not finished" in refusal(Path(output).as_uri())
    convert(GLM5, output)
    assert_same(load(output), load(GLM5))
    assert read_model(output).template is None


def test_a_bucket_gets_the_files_and_is_never_taken_for_a_local_folder(tmp_path, monkeypatch):
    """The bucket is in memory. Orbax would open a real one, so it is only asked for the path."""

    class Bucket(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

    bucket = Bucket()
    saved = []
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.setattr("etils.epath.backend.fsspec_backend.fs", lambda _: bucket)
    monkeypatch.setattr(
        converter, "_save", lambda _, path: saved.append((str(path), bucket.find("gs://b")))
    )
    monkeypatch.chdir(tmp_path)
    convert(GLM5, "gs://b/model/")
    assert saved == [(store_of("gs://b/model/", "weights").rstrip("/"), ["/b/model/UNFINISHED"])]
    names = {Path(path).name for path in bucket.find("gs://b/model")}
    assert names == {MANIFEST, "config.json", "generation_config.json", "tokenizer.json"}
    assert not list(tmp_path.iterdir())
    with pytest.raises(SetupError, match="is not empty"):
        convert(GLM5, "gs://b/model")


def test_a_relative_folder_is_not_taken_for_a_hub_id(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    convert(str(VERSION_1), "owner/name")
    assert_holds(load("owner/name"), tensors_of(VERSION_1.parent))


def test_nothing_is_written_over(converted, tmp_path):
    source = copy_of(GLM5, tmp_path / "m")
    for output in (source, converted):
        before = contents(output)
        with pytest.raises(SetupError, match="is not empty"):
            convert(source, output)
        assert contents(output) == before


def test_a_bad_source_writes_nothing(tmp_path):
    with pytest.raises(SetupError, match="has shape"):
        convert(copy_of(GLM5, tmp_path / "m", hidden_size=64), str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_command_converts_once_and_then_refuses_in_one_line(tmp_path):
    command = [
        sys.executable,
        "-m",
        "glm_jax.convert",
        "--model_path",
        GLM5,
        "--output_dir",
        tmp_path / "out",
    ]
    first, second = (
        subprocess.run(command, cwd=ROOT, capture_output=True, text=True) for _ in range(2)
    )
    assert first.returncode == 0 and "100%" in first.stderr
    assert (second.returncode, second.stderr) == (
        1,
        f"error: {tmp_path / 'out'} is not empty; choose a new folder\n",
    )
