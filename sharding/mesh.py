"""A worker's mesh, and how programs and host data get onto it.

Both roles have the same two axes. `DATA` splits tokens: it is prefill's cp and decode's dp. `TP` splits heads and
dense widths. Experts are split over both.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

DATA = "data"
TP = "tp"
BY_RANK = PartitionSpec(DATA)
EVERYWHERE = PartitionSpec()


def make_mesh(data: int = 1, tp: int = 1, devices: Sequence[Any] | None = None) -> Mesh:
    """A `data` x `tp` mesh on the first of `devices`."""
    chosen = list(jax.devices() if devices is None else devices)[: data * tp]
    if len(chosen) < data * tp:
        raise ValueError(
            f"a {data} x {tp} mesh needs {data * tp} devices, and there are {len(chosen)}"
        )
    return Mesh(np.array(chosen).reshape(data, tp), (DATA, TP))


def program(
    body: Callable[..., Any],
    mesh: Mesh,
    inputs: Any,
    outputs: Any,
    donate: Sequence[int] = (),
    options: Mapping[str, Any] | None = None,
) -> Any:
    """`body` as a jitted program that sees each device's own shards, and names its collectives itself."""
    mapped = jax.shard_map(body, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
    # With the outputs' shardings stated, a donated array is tied to its output when the program is lowered.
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


def zeros(shape: tuple[int, ...], dtype: Any, mesh: Mesh, spec: PartitionSpec) -> jax.Array:
    """Each device makes its own shard. `jnp.zeros(device=...)` would make one on the default device, and copy it."""
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=NamedSharding(mesh, spec))()


def local_ranks(mesh: Mesh) -> dict[Any, int]:
    """Each device of this process, with its place on the `DATA` axis."""
    return {
        d: rank
        for (rank, _), d in np.ndenumerate(mesh.devices)
        if d.process_index == jax.process_index()
    }
