"""What the hosts of a mesh have to work with, and what suits it."""

from collections.abc import Sequence
from pathlib import Path

import jax
import psutil
from jax.sharding import Mesh

from glm_jax.checkpoint.load import inspect_config
from glm_jax.errors import SetupError
from glm_jax.hosts import failing_together
from glm_jax.kernels.choice import choose
from glm_jax.kernels.xla import Kernels
from serving.engine.config import EngineConfig
from serving.engine.hosts import exchange
from serving.executor.mesh_choice import best_tp, contexts_by_tp
from serving.executor.sizing import Machine, TooSmall
from serving.protocol.messages import Role
from sharding.mesh import local_ranks, make_mesh

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def describe_machine(
    config: EngineConfig, mesh: Mesh, roles: Sequence[Role], kernels: Kernels
) -> Machine:
    """The least that any host has, so that all choose the same sizes. All call it together."""
    rounding = (config.dtype, config.kernels, config.fp8_activations)
    check_same_flags(repr((tuple(roles), *rounding, config.options, mesh.shape)))
    ranks = local_ranks(mesh)
    host_bytes = min(exchange(host_memory()))
    device = next(iter(ranks))

    device_bytes = None  # A CPU's devices have no memory of their own.
    colocated_alternative = None
    if device.platform != "cpu":
        whole_device = min(exchange(device.memory_stats()["bytes_limit"]))
        device_bytes = int(whole_device * config.memory_share)
        if config.colocated_devices:
            colocated_alternative = (config.colocated_devices, whole_device)
    return Machine(
        host_bytes=host_bytes,
        device_bytes=device_bytes,
        local_ranks=len(set(ranks.values())),
        needs_packed_rows=kernels.needs_packed_rows,
        streams_rows=kernels.streams_rows,
        colocated_alternative=colocated_alternative,
    )


def choose_tp(config: EngineConfig, devices: Sequence[jax.Device], roles: Sequence[Role]) -> int:
    """The tp that the planner picks for a mesh over all of `devices`. All call it together."""
    if len(devices) < 2:
        return 1
    mesh = make_mesh(len(devices), 1, devices)
    with failing_together(mesh):
        model_config = inspect_config(config.model_path, config.dtype)
    page_size = config.options.page_size
    kernels = choose(config.kernels, model_config, page_size, devices[0].platform)
    machine = describe_machine(config, mesh, roles, kernels)
    if machine.is_cpu:
        return 1
    try:
        return best_tp(contexts_by_tp(roles, model_config, len(devices), config.options, machine))
    except TooSmall as error:
        return error.tp  # The engine will refuse this mesh, and say what would fit.


def host_memory() -> int:
    """The machine's memory, or the lowest limit of this process's cgroup and those above it."""
    limits = [psutil.virtual_memory().total]
    for group in _memory_cgroups():
        v2_file = CGROUPS / group / "memory.max"
        v1_file = CGROUPS / "memory" / group / "memory.limit_in_bytes"
        for file in (v2_file, v1_file):
            if not file.exists():
                continue
            limit = file.read_text().strip()
            if limit.isdigit():  # A group without a limit says "max".
                limits.append(int(limit))
    return min(limits)


def _memory_cgroups() -> set[Path]:
    """This process's memory cgroups and all their ancestors, relative to the root."""
    if not OWN_CGROUPS.exists():
        return set()
    groups: set[Path] = set()
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in ("", "memory"):  # Version 2 names no controller.
            group = Path(path.lstrip("/"))
            groups.update([group, *group.parents])
    return groups


def check_same_flags(flags: str) -> None:
    """All hosts call it together."""
    for other_flags in exchange(flags):
        if other_flags != flags:
            raise SetupError(
                f"the hosts were started with different flags: {flags} here, "
                f"{other_flags} on another"
            )
