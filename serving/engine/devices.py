"""Starts JAX, on one host or several, and makes the meshes that the engine's flags ask for."""

import contextlib
import importlib.util
import os
import socket
from collections.abc import Sequence
from dataclasses import replace

import jax
from absl import flags
from jax.sharding import Mesh

from glm_jax.errors import SetupError, one_line
from serving.engine.config import EngineConfig
from serving.engine.flags import MOST_DEVICES, engine_config
from serving.engine.hosts import SILENCE_SECONDS
from serving.engine.machine import check_same_flags, choose_tp
from serving.protocol.messages import BOTH_ROLES, Role
from sharding.arithmetic import ceil_div
from sharding.mesh import make_mesh

# JAX takes 75% of a GPU by default, which on 80 GB leaves 60 GB of weights no room for a cache.
# The rest is for what CUDA and its libraries allocate outside JAX's pool.
GPU_MEMORY_FRACTION = 0.92
GPU_MEMORY_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def join_hosts(values: flags.FlagValues) -> None:
    """Starts `jax.distributed`, if the mesh may span hosts."""
    count = values.nnodes
    rank = values.node_rank
    address = values.dist_init_addr
    is_unspecified = count is None and rank is None and address is None
    if jax.distributed.is_initialized():
        return
    if is_unspecified and _may_be_on_a_tpu():
        explicit = {}  # On Cloud TPU, JAX finds the other hosts by itself.
    elif count in (None, 1) and not rank:
        return
    elif count is None or rank is None or address is None or rank >= count:
        raise SetupError(
            "several hosts need --nnodes, a --node_rank below it, "
            "and --dist_init_addr HOST:PORT of rank 0"
        )
    else:
        explicit = {
            "coordinator_address": address,
            "coordinator_bind_address": address,
            "num_processes": count,
            "process_id": rank,
            "cluster_detection_method": "deactivate",
        }
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=2 * SILENCE_SECONDS, **explicit)
    except jax.errors.JaxRuntimeError:
        raise
    except RuntimeError as error:
        # The caller's program has used JAX already. A single host has nobody to join.
        if explicit or jax.process_count() > 1:
            raise SetupError(f"cannot join the other hosts: {one_line(error)}") from error


def node_rank(values: flags.FlagValues) -> int:
    """This host's number. Call it once JAX has its devices."""
    if values.node_rank is not None:
        return values.node_rank
    if jax.process_count() == 1:
        return 0
    # On Cloud TPU, JAX numbers processes by their place in the slice. Operators know this number.
    return int(os.environ.get("TPU_WORKER_ID", jax.process_index()))


def start_devices(values: flags.FlagValues, *mesh_ranks: int | None) -> list[jax.Device]:
    """Starts JAX for meshes with that many ranks each. None stands for as many as there are.

    It gives every accelerator. On a CPU it makes as many devices as the meshes need.
    """
    needed = sum(ranks or 1 for ranks in mesh_ranks) * (values.tp_size or 1)
    if needed > MOST_DEVICES:
        raise SetupError(
            f"--cp_size, --dp_size and --tp_size ask for {needed} devices; "
            f"the limit is {MOST_DEVICES}"
        )
    per_host = ceil_div(needed, values.nnodes or 1)
    if per_host > max(jax.config.jax_num_cpu_devices, 1):
        # If the caller's program has started JAX already, the devices that it has must do.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", per_host)
    if values["compilation_cache_dir"].present or not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", values.compilation_cache_dir)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _claim_gpu_memory()

    if jax.default_backend() != "cpu":
        return jax.devices()
    if jax.process_count() == 1:
        return jax.devices()[:needed]
    # CPU hosts' collectives hang unless their programs agree down to the source locations, and a
    # cached program has those of the run that compiled it.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    return jax.devices()


def _claim_gpu_memory() -> None:
    """JAX reads the variable as it opens the GPUs, and refuses to if both spellings are set."""
    if not any(os.environ.get(name) for name in GPU_MEMORY_VARIABLES):
        os.environ[GPU_MEMORY_VARIABLES[0]] = str(GPU_MEMORY_FRACTION)


def mesh_on(
    devices: Sequence[jax.Device],
    roles: Sequence[Role],
    config: EngineConfig,
    ranks: int | None,
    tp_size: int | None,
) -> Mesh:
    """With neither size given, it is the mesh that the planner picks for these roles."""
    if not tp_size:
        tp_size = 1 if ranks else choose_tp(config, devices, roles)
    ranks = ranks or max(len(devices) // tp_size, 1)
    if ranks * tp_size > len(devices):
        raise SetupError(
            f"a {ranks} x {tp_size} mesh needs {ranks * tp_size} devices, "
            f"and there are {len(devices)} for it"
        )
    return make_mesh(ranks, tp_size, devices)


def mesh_over_hosts(
    values: flags.FlagValues, roles: Sequence[Role], config: EngineConfig, ranks: int | None
) -> Mesh:
    """The one mesh of this process, which it shares with the same command on any other hosts."""
    join_hosts(values)
    devices = start_devices(values, ranks)
    # Only a host that was given no size would enter the collectives that choose one.
    check_same_flags(f"{ranks} ranks and --tp_size {values.tp_size}")
    mesh = mesh_on(devices, roles, config, ranks, values.tp_size)
    hosts = jax.process_count()
    if hosts > 1 and mesh.size != jax.device_count():
        shape = " x ".join(map(str, mesh.devices.shape))
        raise SetupError(
            f"a {shape} mesh does not cover the {jax.device_count()} devices "
            f"of the worker's {hosts} hosts"
        )
    return mesh


def colocated_setup(model_path: str, values: flags.FlagValues) -> tuple[EngineConfig, Mesh]:
    """For an engine with both roles."""
    if values.cp_size and values.dp_size and values.cp_size != values.dp_size:
        raise SetupError(
            f"--cp_size is {values.cp_size} and --dp_size is {values.dp_size}, but colocated "
            "roles share one mesh; give only one of them, or make them equal"
        )
    config = engine_config(model_path, values)
    mesh = mesh_over_hosts(values, BOTH_ROLES, config, values.cp_size or values.dp_size)
    config = replace(config, node_rank=node_rank(values))
    if mesh.is_multi_process:
        config = replace(config, transfer_host=values.transfer_host or _leader_address(values))
    return config, mesh


def _may_be_on_a_tpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None and jax.config.jax_platforms != "cpu"


def own_address() -> str:
    return socket.gethostbyname(socket.gethostname())


def _leader_address(values: flags.FlagValues) -> str:
    """Where the followers reach the leader. Only the leader's own answer is used."""
    if values.dist_init_addr:
        return values.dist_init_addr.rpartition(":")[0].strip("[]")
    return own_address()
