import jax
import pytest

from experiments.capacity import glm52_fp8
from glm_jax.checkpoint.load import load, read_config
from glm_jax.decode import DecodePrograms
from glm_jax.errors import SetupError
from kvstore.host_pool import HostPool
from kvstore.pool import DevicePool
from serving.engine.config import EngineConfig
from serving.engine.machine import host_memory
from serving.engine.runner import ModelRunner
from serving.executor.decode import DecodeExecutor, decode_rows, empty_request_states
from serving.executor.footprint import step_bytes
from serving.executor.sizing import Machine, SizeOptions, size
from sharding.layer_split import LayerSplit
from sharding.mesh import make_mesh
from tests.glm_jax.checkpoints import copy_of, tensors_of, unquantized
from tests.mock_hub import MODEL_ID
from tests.models import FLASH, GLM5, GLM52, shared

MB = 10**6
GB = 10**9
V7X = Machine(960 * GB, 103 * GB, 8)


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Sets the process's groups, and the limit files under the cgroup root."""

    def limit(own, files):
        for name, text in (files | {"own": own}).items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(f"{text}\n")

    monkeypatch.setattr("serving.engine.machine.CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr("serving.engine.machine.OWN_CGROUPS", tmp_path / "cgroup" / "own")
    return limit


def start(kind, model, **options):
    return ModelRunner(EngineConfig(model, options=SizeOptions(**options)), make_mesh(), [kind])


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": MB}),
        (
            "0::/a/b:c",
            {
                "memory.max": "max",
                "a/memory.max": MB,
                "a/b:c/memory.max": 2 * MB,
                "other/memory.max": 1,
            },
        ),
        (
            "5:cpu:/\n4:memory:/a",
            {"memory/memory.limit_in_bytes": 2**63, "memory/a/memory.limit_in_bytes": MB},
        ),
        ("4:memory:/as/the/host/sees/it", {"memory/memory.limit_in_bytes": MB}),
    ],
)
def test_host_memory_is_the_lowest_limit_above_the_process(cgroup, own, files):
    assert host_memory() > GB
    cgroup(own, files)
    assert host_memory() == MB


@pytest.mark.parametrize("layer_split", [True, False])
def test_the_host_tier_with_all_its_parts_stays_within_the_hosts_memory(layer_split):
    machine = Machine(256 * MB, GB, local_ranks=4)
    options = SizeOptions(layer_split=layer_split)
    sizes = size("prefill", read_config(GLM52), 4, 2, options, machine)
    host_pool = HostPool(
        DevicePool(sizes.layout, sizes.split, make_mesh(4, 2), pages=1), sizes.host_pages
    )
    assert 128 * MB < host_pool.nbytes == sizes.host_bytes < 256 * MB


@pytest.mark.parametrize(
    ("kind", "limit", "options", "cause"),
    [
        (
            "prefill",
            256 * MB,
            {"hicache_ratio": 40},
            r"--hicache_ratio 40 needs 0.7 GB of host memory, .* 0.2 GB",
        ),
        ("prefill", 256 * MB, {"hicache_ratio": float("inf")}, "--hicache_ratio inf"),
        ("prefill", GB, {"max_total_tokens": 10**7}, r"needs \d+.\d GB a device .* has 1.0 GB"),
        ("decode", MB, {}, "decode on a 1 x 1 mesh needs"),
        ("decode", GB, {"max_running_requests": 10**5}, "GB to work on 100000 requests a step"),
        ("prefill", GB, {"chunked_prefill_size": 10**6}, "GB to work on 1000000 tokens a step"),
        ("decode", GB, {"context_length": 10**6}, "more than the model's 202752"),
        (
            "decode",
            GB,
            {"context_length": 200, "max_total_tokens": 128},
            "more than the 128 tokens",
        ),
        ("decode", GB, {"max_total_tokens": 63}, "less than one page"),
    ],
)
def test_a_worker_that_cannot_fit_says_so_before_it_downloads_weights(
    hub, cgroup, kind, limit, options, cause
):
    cgroup("0::/", {"memory.max": limit})
    with pytest.raises(SetupError, match=cause):
        start(kind, MODEL_ID, **options)
    assert "config.json" in hub.downloads and not hub.shard_downloads


def test_weights_that_must_be_expanded_are_counted_before_they_are_loaded(
    cgroup, tmp_path, monkeypatch
):
    model = copy_of(
        GLM52,
        tmp_path / "m",
        unquantized(tensors_of(GLM52), "model.layers.6.mlp.experts.0.up_proj.weight"),
    )
    options = {"max_total_tokens": 64, "max_running_requests": 1}
    # A step needs less than its share here, so the memory that is just enough is a fixed point.
    memory = 10 * MB
    for _ in range(20):
        memory = size(
            "decode", read_config(model), 1, 1, SizeOptions(**options), Machine(memory)
        ).total_bytes
    cgroup("0::/", {"memory.max": memory})
    monkeypatch.setattr(jax, "device_put", None)
    with pytest.raises(SetupError, match="decode on a 1 x 1 mesh needs"):
        start("decode", model, **options)


def test_a_step_that_only_the_compiler_finds_too_large_is_refused_with_the_numbers(monkeypatch):
    monkeypatch.setattr(DecodeExecutor, "compile_steps", lambda *_: [])
    monkeypatch.setattr(
        DecodeExecutor, "warm_up", lambda _: jax.numpy.zeros(2**60, "int8").block_until_ready()
    )
    with pytest.raises(
        SetupError,
        match=r"a step of 16 at --context_length 32768 does not fit .*RESOURCE_EXHAUSTED",
    ):
        start("decode", GLM5)


@pytest.mark.slow
def test_the_room_for_a_step_covers_what_the_compiler_takes_at_the_largest_batch_and_context():
    model = load(GLM52)
    mesh = make_mesh()
    pages = 202752 // 64
    pool = DevicePool(model.config.page_layout(64), LayerSplit(), mesh, pages)
    programs = DecodePrograms(model, mesh, 384, pool.layout, 3)
    inputs = (empty_request_states(model.config, 512), decode_rows({}, 512, pages))
    for traced in programs.trace(pool.arrays, *inputs).values():
        memory = traced.lower().compile().memory_analysis()
        taken = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        assert taken < step_bytes("decode", model.config, 1, 1, 512, pages, 3)


@pytest.mark.parametrize(
    ("role", "layer_split"), [("decode", True), ("prefill", True), ("prefill", False)]
)
@pytest.mark.parametrize("context_length", [None, 16384])
def test_the_default_pool_takes_all_the_memory_that_is_left(role, layer_split, context_length):
    options = SizeOptions(context_length=context_length, layer_split=layer_split)
    sizes = size(role, read_config(str(shared("glm5/GLM-5.2-FP8"))), 16, 1, options, V7X)
    assert 0 <= V7X.device_bytes - sizes.total_bytes < 2 * sizes.layout.page_bytes(sizes.split)


@pytest.mark.parametrize("devices", [16, 64])
def test_the_broadcasts_buckets_double_up_to_the_scratch_and_its_buffers_have_room(devices):
    config = glm52_fp8()
    sizes = size("prefill", config, devices, 1, SizeOptions(), V7X)
    *doubling, largest = sizes.broadcast_buckets
    assert doubling == [16 << i for i in range(len(doubling))]
    assert doubling[-1] < largest == sizes.scratch_pages <= 2 * doubling[-1]

    activations = step_bytes("prefill", config, devices, 1, sizes.step, sizes.context_pages)
    activations += 3 * 64 * sizes.layout.page_bytes()  # The exports that have not run yet.
    sent = largest * sum(map(sizes.layout.layer_bytes, sizes.layout.parts))
    assert sizes.working_bytes >= activations + 2 * sent
    assert sizes.working_bytes <= 1.001 * max(activations + 2 * sent, V7X.device_bytes / 10)
    assert sizes.total_bytes <= V7X.device_bytes


def test_only_layer_split_on_an_accelerator_has_broadcast_buckets():
    def buckets(role, ranks, machine, **options):
        sizes = size(role, read_config(GLM5), ranks, 1, SizeOptions(**options), machine)
        return sizes.broadcast_buckets

    assert buckets("prefill", 2, V7X)
    assert not buckets("prefill", 2, Machine(1000 * GB))
    assert not buckets("prefill", 2, V7X, layer_split=False)
    assert not buckets("prefill", 1, V7X)
    assert not buckets("decode", 2, V7X)


@pytest.mark.parametrize(
    ("role", "flag", "limit"),
    [("prefill", "chunked_prefill_size", 32768), ("decode", "max_running_requests", 4096)],
)
def test_an_absurd_step_is_refused_although_memory_would_hold_it(role, flag, limit):
    with pytest.raises(SetupError, match=f"--{flag} is 100000; the limit is {limit} for each"):
        size(role, read_config(GLM5), 1, 1, SizeOptions(**{flag: 100000}), Machine(1000 * GB))


@pytest.mark.parametrize(("model", "has_buffers"), [(FLASH, True), (GLM52, False)])
def test_only_xlas_dense_attention_gets_room_for_its_blocks(model, has_buffers):
    def working_bytes(streams_rows):
        machine = Machine(10**10, device_bytes=2 * 10**9, streams_rows=streams_rows)
        return size("prefill", read_config(model), 1, 1, SizeOptions(), machine).working_bytes

    assert (working_bytes(False) > working_bytes(True)) == has_buffers
