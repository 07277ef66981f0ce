"""What the hosts of a mesh have to work with."""

from collections.abc import Sequence

from jax.sharding import Mesh

from glm_jax.errors import SetupError
from glm_jax.kernels.xla import Kernels
from serving.engine.config import EngineConfig
from serving.engine.hosts import exchange
from serving.executor.sizing import Machine, host_memory
from serving.protocol.messages import Role
from sharding.mesh import local_ranks


def describe_machine(
    config: EngineConfig, mesh: Mesh, roles: Sequence[Role], kernels: Kernels
) -> Machine:
    """The least that any host has, so that all choose the same sizes. All call it together."""
    _check_same_flags(config, mesh, roles)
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
        colocated_alternative=colocated_alternative,
    )


def _check_same_flags(config: EngineConfig, mesh: Mesh, roles: Sequence[Role]) -> None:
    flags = repr((tuple(roles), config.dtype, config.kernels, config.options, mesh.shape))
    for other_flags in exchange(flags):
        if other_flags != flags:
            raise SetupError(
                f"the hosts were started with different flags: {flags} here, "
                f"{other_flags} on another"
            )
