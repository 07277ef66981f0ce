"""The workers' flags, and what their commands do before a worker exists."""

import importlib.util
import ipaddress
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, NoReturn

import jax
import platformdirs
from absl import flags
from jax.sharding import Mesh

from glm_jax.config import DTYPES
from glm_jax.errors import SetupError
from glm_jax.kernels.choice import CHOICES
from glm_jax.limits import MOST_DRAFTS
from serving import flags as common
from serving import http
from serving.executor.sizing import LARGEST_PAGE, SizeOptions
from serving.metrics import Metrics
from serving.scheduler.monitor import MonitorRules
from serving.worker.base import Worker, WorkerConfig
from serving.worker.hosts import SILENCE
from sharding.mesh import make_mesh

MOST_DEVICES = 1024  # In one command's meshes. A mesh divides the experts, and GLM-5 has 256.

DTYPE = flags.DEFINE_enum(
    "dtype", None, DTYPES, "Of compute and cache. By default, the checkpoint's."
)
flags.DEFINE_enum(
    "kv_cache_dtype", "auto", ["auto", "fp8"], "Of the cache's latent rows. By default, --dtype."
)
KERNELS = flags.DEFINE_enum(
    "kernels",
    "auto",
    CHOICES,
    "auto is Pallas on a TPU; xla_gather is that without the SparseCore; xla is no Pallas.",
)
flags.DEFINE_integer("page_size", 64, "Tokens a page.", 1, LARGEST_PAGE)
flags.DEFINE_integer(
    "context_length", None, "The longest prompt plus output. By default, all that fits.", 2
)
flags.DEFINE_integer(
    "max_total_tokens", None, "Tokens in the device pool; on decode, in each dp rank's.", 1
)
flags.DEFINE_integer("chunked_prefill_size", None, "Tokens a prefill step.", 1)
flags.DEFINE_integer("max_running_requests", None, "Requests a decode step.", 1)
flags.DEFINE_float(
    "hicache_ratio",
    None,
    "The host tier's size over the device pool's. By default 2, if it fits.",
    0,
)
flags.DEFINE_bool(
    "layer_split", True, "Partition prefill's cache by layer, instead of replicating it."
)
flags.DEFINE_integer(
    "speculative_num_steps", None, "Drafts a step. By default 3, with an MTP layer.", 0, MOST_DRAFTS
)
flags.DEFINE_integer(
    "monitor_window",
    MonitorRules.window,
    "The latest tokens, over which the monitor judges a request.",
    1,
)
flags.DEFINE_float(
    "monitor_min_accept_length",
    MonitorRules.min_accept_length,
    "A shorter accept length is audited.",
    1,
)
flags.DEFINE_float(
    "monitor_max_accept_rate",
    MonitorRules.max_accept_rate,
    "A higher accept rate is, if it repeats.",
    0,
    1,
)
flags.DEFINE_float(
    "monitor_min_repetition",
    MonitorRules.min_repetition,
    "The share of the window that must repeat.",
    0,
    1,
)
flags.DEFINE_float(
    "monitor_tolerance",
    MonitorRules.tolerance,
    "The largest relative error of a healthy page.",
    1e-3,
)
flags.DEFINE_integer(
    "monitor_audits_per_minute",
    MonitorRules.audits_per_minute,
    "Further trips are only counted.",
    0,
)
CP_SIZE = flags.DEFINE_integer(
    "cp_size", None, "Prefill's mesh is cp x tp. By default, all its accelerators.", 1
)
DP_SIZE = flags.DEFINE_integer(
    "dp_size", None, "Decode's mesh is dp x tp. By default, all its accelerators.", 1
)
TP_SIZE = flags.DEFINE_integer(
    "tp_size", 1, "Devices that share a request's heads. Each has all of its cache.", 1
)
MAX_QUEUED = flags.DEFINE_integer(
    "max_queued_requests", 1024, "Requests that may wait; more get a 503.", 1
)
PREFILL_TIMEOUT = flags.DEFINE_float(
    "prefill_timeout",
    300,
    "Seconds that a request may wait for its cache.",
    1e-3,
    common.LONGEST_TIMEOUT,
)
STEP_TIMEOUT = flags.DEFINE_float(
    "step_timeout",
    60,
    "Seconds that a step may take before /health fails.",
    1e-3,
    common.LONGEST_TIMEOUT,
)
TRANSFER_HOST = flags.DEFINE_string(
    "transfer_host", None, "This host's address for pages. By default, from --host."
)
NNODES = flags.DEFINE_integer(
    "nnodes", None, "The hosts of this worker. Found by itself on Cloud TPU.", 1, MOST_DEVICES
)
NODE_RANK = flags.DEFINE_integer(
    "node_rank", None, "This host's number. Rank 0 leads, and serves HTTP.", 0
)
DIST_INIT_ADDR = flags.DEFINE_string(
    "dist_init_addr", None, "HOST:PORT on rank 0, where the hosts meet."
)
CACHE_DIR = flags.DEFINE_string(
    "compilation_cache_dir",
    platformdirs.user_cache_dir("glm-jax"),
    "For compiled programs: local or gs://.",
)


def start(main: Callable[[], None]) -> NoReturn:
    """Runs a command, and then leaves at once: JAX's threads may be in a compile, or in a pull that never ends."""
    signal.signal(
        signal.SIGINT, signal.SIG_DFL
    )  # Until it serves. A shell's background job starts with it ignored.
    for name in (common.__name__, __name__):  # So that --help lists them.
        for flag in flags.FLAGS.get_flags_for_module(name):
            flags.FLAGS.register_key_flag_for_module(sys.argv[0], flag)
    status: Any = 1
    try:
        common.start(main)
    except SystemExit as exit_:
        status = exit_.code
    except BaseException:
        traceback.print_exc()
    if isinstance(status, str):
        print(status, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1 if isinstance(status, str) else status or 0)


def devices(*first_axes: int | None, hosts: int = 1) -> list[Any]:
    """Starts JAX for meshes with these first axes, and gives its devices. On a CPU it makes as many as they need."""
    needed = sum(size or 1 for size in first_axes) * TP_SIZE.value
    if needed > MOST_DEVICES:
        raise SetupError(
            f"--cp_size, --dp_size and --tp_size ask for {needed} devices; the limit is {MOST_DEVICES}"
        )
    jax.config.update("jax_num_cpu_devices", -(-needed // hosts))
    jax.config.update("jax_compilation_cache_dir", CACHE_DIR.value)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # CPU hosts' collectives hang unless their programs agree down to the source locations, which a cached
        # program has from its own run.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    return jax.devices()


def mesh_on(available: Sequence[Any], first_axis: int | None) -> Mesh:
    tp = TP_SIZE.value
    data = first_axis or max(len(available) // tp, 1)
    if data * tp > len(available):
        raise SetupError(
            f"a {data} x {tp} mesh needs {data * tp} devices, and there are {len(available)} for it"
        )
    return make_mesh(data, tp, available)


def worker_config(keys: Sequence[str], transfer_host: str) -> WorkerConfig:
    options: dict[str, Any] = {
        field.name: flags.FLAGS[field.name].value for field in fields(SizeOptions)
    }
    rules: dict[str, Any] = {
        field.name: flags.FLAGS[f"monitor_{field.name}"].value for field in fields(MonitorRules)
    }
    return WorkerConfig(
        model_path=common.MODEL_PATH.value,
        dtype=DTYPE.value,
        kernels=KERNELS.value,
        options=SizeOptions(**options),
        keys=tuple(keys),
        transfer_host=transfer_host,
        prefill_timeout=PREFILL_TIMEOUT.value,
        max_queued_requests=MAX_QUEUED.value,
        step_timeout=STEP_TIMEOUT.value,
        drain_timeout=common.DRAIN_TIMEOUT.value,
        monitor=MonitorRules(**rules),
    )


def join_hosts() -> None:
    """Starts `jax.distributed`, if the worker may span hosts."""
    count, rank, address = given = NNODES.value, NODE_RANK.value, DIST_INIT_ADDR.value
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    if (
        given == (None, None, None)
        and importlib.util.find_spec("libtpu")
        and jax.config.jax_platforms != "cpu"
    ):
        jax.distributed.initialize(heartbeat_timeout_seconds=2 * SILENCE)
        return
    if (count or 1) == 1 and not rank:
        return
    if count is None or rank is None or address is None or rank >= count:
        raise SetupError(
            "several hosts need --nnodes, a --node_rank below it, and --dist_init_addr HOST:PORT of rank 0"
        )
    jax.distributed.initialize(
        address,
        count,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=2 * SILENCE,
    )


def serve_worker(kind: type[Worker], first_axis: int | None) -> None:
    # A worker's routes act on every caller's pages, so where there is a worker key, a caller's key opens none.
    worker_key = common.worker_key()
    keys = [worker_key] if worker_key else common.api_keys()
    join_hosts()
    mesh = mesh_on(devices(first_axis, hosts=NNODES.value or 1), first_axis)
    if (hosts := jax.process_count()) > 1 and mesh.size != jax.device_count():
        shape = " x ".join(map(str, mesh.devices.shape))
        raise SetupError(
            f"a {shape} mesh does not cover the {jax.device_count()} devices of the worker's {hosts} hosts"
        )
    # On Cloud TPU, JAX numbers processes by their place in the slice, and operators by TPU_WORKER_ID.
    found = int(os.environ.get("TPU_WORKER_ID", jax.process_index())) if hosts > 1 else 0
    rank = found if NODE_RANK.value is None else NODE_RANK.value
    # Every host resolves --host, and checks that a key guards it. Only the leader needs the port.
    sock = http.listen(
        common.HOST.value, 0 if rank else common.PORT.value, keys, "--worker_api_key"
    )
    host, port = sock.getsockname()[:2]
    own = (
        socket.gethostbyname(socket.gethostname())
        if ipaddress.ip_address(host).is_unspecified
        else host
    )
    config = replace(worker_config(keys, TRANSFER_HOST.value or own), node_rank=rank)
    worker = kind(config, mesh, Metrics())
    if rank:
        sock.close()
        print(f"glm-jax {kind.role} host {rank} is ready", flush=True)
        http.run(worker.follow(), drain=worker.drain)
    else:
        sock.listen()
        print(f"glm-jax {kind.role} is ready on {http.url(host, port)}", flush=True)
        http.run(worker.run(sock), drain=worker.drain)
