"""The workers' flags, and what their commands do before a worker exists."""

import ipaddress
import os
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NoReturn

import jax
import platformdirs
from absl import flags
from jax.sharding import Mesh

from glm_jax.config import DTYPES
from glm_jax.errors import SetupError
from serving import flags as common
from serving import http
from serving.executor.sizing import Options
from serving.metrics import Metrics
from serving.worker.base import Worker, WorkerConfig
from sharding.mesh import make_mesh

DTYPE = flags.DEFINE_enum("dtype", None, DTYPES, "Of compute and cache. By default, the checkpoint's.")
flags.DEFINE_integer("page_size", 64, "Tokens a page.", 1)
flags.DEFINE_integer("context_length", None, "The longest prompt plus output. By default, all that fits.", 2)
flags.DEFINE_integer("max_total_tokens", None, "Tokens in the device pool; on decode, in each dp rank's.", 1)
flags.DEFINE_integer("chunked_prefill_size", None, "Tokens a prefill step.", 1)
flags.DEFINE_integer("max_running_requests", None, "Requests a decode step.", 1)
flags.DEFINE_float("hicache_ratio", None, "The host tier's size over the device pool's. By default 2, if it fits.", 0)
flags.DEFINE_bool("layer_split", True, "Partition prefill's cache by layer, instead of replicating it.")
flags.DEFINE_integer("speculative_num_steps", 0, "Drafts a step. This release does not draft, so it must be 0.", 0, 0)
CP_SIZE = flags.DEFINE_integer("cp_size", None, "Prefill's mesh is cp x tp. By default, all its accelerators.", 1)
DP_SIZE = flags.DEFINE_integer("dp_size", None, "Decode's mesh is dp x tp. By default, all its accelerators.", 1)
TP_SIZE = flags.DEFINE_integer("tp_size", 1, "Devices that share a request's heads. Each has all of its cache.", 1)
MAX_QUEUED = flags.DEFINE_integer("max_queued_requests", 1024, "Requests that may wait; more get a 503.", 1)
PREFILL_TIMEOUT = flags.DEFINE_float("prefill_timeout", 300, "Seconds that a request may wait for its cache.", 1e-3)
TRANSFER_HOST = flags.DEFINE_string("transfer_host", None, "This host's address for pages. By default, from --host.")
CACHE_DIR = flags.DEFINE_string(
    "compilation_cache_dir", platformdirs.user_cache_dir("glm-jax"), "For compiled programs: local or gs://."
)


def start(main: Callable[[], None]) -> NoReturn:
    """Runs a command, and then leaves at once: JAX's threads may be in a compile, or in a pull that never ends."""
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


def devices(*first_axes: int | None) -> list[Any]:
    """Starts JAX for meshes with these first axes, and gives its devices. On a CPU it makes as many as they need."""
    jax.config.update("jax_num_cpu_devices", sum(size or 1 for size in first_axes) * TP_SIZE.value)
    jax.config.update("jax_compilation_cache_dir", CACHE_DIR.value)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return jax.devices()


def mesh_on(available: Sequence[Any], first_axis: int | None) -> Mesh:
    tp = TP_SIZE.value
    data = first_axis or max(len(available) // tp, 1)
    if data * tp > len(available):
        raise SetupError(f"a {data} x {tp} mesh needs {data * tp} devices, and there are {len(available)} for it")
    return make_mesh(data, tp, available)


def worker_config(keys: Sequence[str], transfer_host: str) -> WorkerConfig:
    options: dict[str, Any] = {field.name: flags.FLAGS[field.name].value for field in fields(Options)}
    return WorkerConfig(
        model_path=common.MODEL_PATH.value,
        dtype=DTYPE.value,
        options=Options(**options),
        keys=tuple(keys),
        transfer_host=transfer_host,
        prefill_timeout=PREFILL_TIMEOUT.value,
        max_queued_requests=MAX_QUEUED.value,
    )


def serve_worker(kind: type[Worker], first_axis: int | None) -> None:
    keys = [key for key in (common.worker_key(), *common.api_keys()) if key]
    sock = http.listen(common.HOST.value, common.PORT.value, keys, "--worker_api_key")
    host, port = sock.getsockname()[:2]
    own = socket.gethostbyname(socket.gethostname()) if ipaddress.ip_address(host).is_unspecified else host
    worker = kind(worker_config(keys, TRANSFER_HOST.value or own), mesh_on(devices(first_axis), first_axis), Metrics())
    sock.listen()
    print(f"glm-jax {kind.role} is ready on {http.url(host, port)}", flush=True)
    http.run(worker.run(sock))
