"""A worker's mesh, and how programs and host data get onto it.

Both roles have the same two axes. `DATA` splits tokens: it is prefill's cp and decode's dp, and a
position on it is called a rank. `TP` splits heads and dense widths. Experts are split over both.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

DATA = "data"
TP = "tp"
BY_RANK = PartitionSpec(DATA)
EVERYWHERE = PartitionSpec()


def make_mesh(data: int = 1, tp: int = 1, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """A `data` x `tp` mesh on the first of `devices`."""
    chosen = list(jax.devices() if devices is None else devices)[: data * tp]
    if len(chosen) < data * tp:
        raise ValueError(
            f"a {data} x {tp} mesh needs {data * tp} devices, and there are {len(chosen)}"
        )
    return Mesh(arrange(chosen, data, tp), (DATA, TP))


def arrange(devices: Sequence[jax.Device], data: int, tp: int) -> np.ndarray:
    """[data, tp]: the devices in an order that follows a TPU's links, where JAX knows of one."""
    as_listed = np.array(devices).reshape(data, tp)
    try:
        by_links = create_device_mesh((data, tp), devices, allow_split_physical_axes=True)
    except (AssertionError, NotImplementedError):
        return as_listed  # The devices do not fill a box, as one role's share of a host may not.
    # Each host of a rank keeps a copy of the rank's host tier, which is sized for the fewest.
    if _most_hosts_of_a_rank(by_links) > _most_hosts_of_a_rank(as_listed):
        return as_listed
    return by_links


def _most_hosts_of_a_rank(grid: np.ndarray) -> int:
    return max(len({device.process_index for device in rank}) for rank in grid)


def program(
    body: Callable[..., Any],
    mesh: Mesh,
    inputs: Any,
    outputs: Any,
    donate: Sequence[int] = (),
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Jits `body`, which sees one device's shards and calls its collectives explicitly.

    `inputs` and `outputs` are trees of `PartitionSpec`, as for `jax.shard_map`.
    """
    mapped = jax.shard_map(body, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
    # Stating the outputs' shardings lets JAX alias a donated array to its output at lowering.
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), outputs)
    return jax.jit(
        mapped,
        out_shardings=shardings,
        donate_argnums=tuple(donate),
        compiler_options=dict(options or {}),
    )


def put(tree: Any, mesh: Mesh, specs: Any) -> Any:
    """Places NumPy arrays that every host has in full.

    Unlike `device_put`, it never talks to the other hosts. `specs` is one `PartitionSpec`, or a
    tree of them that is a prefix of `tree`.
    """

    def place(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return _map_with_shardings(place, tree, mesh, specs)


def abstract_on(tree: Any, mesh: Mesh, specs: Any) -> Any:
    """The shapes, types and shardings that `put` would give, with nothing allocated."""

    def describe(array: np.ndarray, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return _map_with_shardings(describe, tree, mesh, specs)


def _map_with_shardings(
    function: Callable[[np.ndarray, NamedSharding], object], tree: Any, mesh: Mesh, specs: Any
) -> Any:
    def map_subtree(spec: PartitionSpec, subtree: Any) -> Any:
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(lambda array: function(array, sharding), subtree)

    return jax.tree.map(map_subtree, specs, tree)


def zeros_like(tree: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    """Zeros for every shape and type in a tree. Each device makes its own shard.

    `jnp.zeros(device=...)` would make a shard on the default device, and copy it to the others.
    """

    def make() -> Any:
        return jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), tree)

    return jax.jit(make, out_shardings=NamedSharding(mesh, spec))()


def zeros(shape: tuple[int, ...], dtype: DTypeLike, mesh: Mesh, spec: PartitionSpec) -> jax.Array:
    return zeros_like(jax.ShapeDtypeStruct(shape, dtype), mesh, spec)


def local_ranks(mesh: Mesh) -> dict[jax.Device, int]:
    """Each device of this process, with its rank."""
    return {
        device: rank
        for (rank, _), device in np.ndenumerate(mesh.devices)
        if device.process_index == jax.process_index()
    }
