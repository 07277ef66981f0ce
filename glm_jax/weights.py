"""Weights, each stacked over the layers that have it.

A program picks a layer from a stack by a traced index, so one program serves every layer. If the
layers have different formats, each format has a stack of its own, and the program a branch for it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.kernels.matrices import Index, Matrices, matrices_like
from glm_jax.kernels.xla import XLA, Kernels
from glm_jax.quantization import NVFP4, NVFP4_GROUP
from glm_jax.stack import Stack, Substack, substacks_of


class Weight(nnx.Module):
    """A stack on the mesh, as the arrays of each of its substacks."""

    def __init__(
        self, stack: Stack, arrays: dict[Substack, Matrices], kernels: Kernels = XLA
    ) -> None:
        self.stack = stack
        self.kernels = kernels
        self.substacks = tuple(arrays)
        self.params = nnx.List([nnx.Param(matrices) for matrices in arrays.values()])

    @property
    def by_substack(self) -> dict[Substack, Matrices]:
        arrays = [param.get_value() for param in self.params]
        return dict(zip(self.substacks, arrays, strict=True))

    @property
    def arrays(self) -> Matrices:
        """Only for a weight with one substack."""
        (matrices,) = self.by_substack.values()
        return matrices

    def parts(self) -> list["Weight"]:
        """Each substack as a weight of its own."""
        return [
            Weight(substack.stack, {substack: matrices}, self.kernels)
            for substack, matrices in self.by_substack.items()
        ]

    def at(self, index: Index, dtype: jnp.dtype) -> jax.Array:
        """One layer's tensor, of a weight that is never quantized."""
        return self.arrays.values[index].astype(dtype)

    def __call__(self, x: jax.Array, index: Index = 0) -> jax.Array:
        """[tokens, in] -> [tokens, out], in float32."""
        return with_layer(functools.partial(self.kernels.project, x), self, index=index)


type MakeWeight = Callable[[Stack], Weight]


def with_layer(compute: Callable[..., jax.Array], *weights: Weight, index: Index) -> jax.Array:
    """`compute(*matrices, index)`, with the substack of each weight that has the layer.

    `index` counts the layers of the whole stacks, and `compute` gets the one in the substacks.
    It must not be traced if it means the MTP layer: a loop over the other layers then has no branch
    for a format that only the MTP layer has.
    """
    substacks = weights[0].substacks
    matrices = list(zip(*(weight.by_substack.values() for weight in weights), strict=True))
    places = {
        layer: (number, place)
        for number, substack in enumerate(substacks)
        for place, layer in enumerate(substack.stack.layers)
    }
    table = [places[layer] for layer in weights[0].stack.layers]
    if isinstance(index, int):
        number, place = table[index]
        return compute(*matrices[number], place)

    # The MTP layer is the last, and so is a substack that has no other.
    branches = [
        functools.partial(compute, *arrays)
        for arrays, substack in zip(matrices, substacks, strict=True)
        if not substack.is_mtp_only
    ]
    if len(branches) == 1:
        return branches[0](index)
    traced_number, traced_place = jnp.array(table).at[index].get(mode="clip")
    return lax.switch(traced_number, branches, traced_place)


def abstract_weight(stack: Stack, config: Config, mesh: Mesh | AbstractMesh) -> Weight:
    """The shapes, types and shardings of a weight on `mesh`, with nothing allocated."""
    stack = stack.on(mesh)
    substacks = substacks_of(stack, config)
    return Weight(stack, {part: _abstract_matrices(part, config, mesh) for part in substacks})


def _abstract_matrices(substack: Substack, config: Config, mesh: Mesh | AbstractMesh) -> Matrices:
    stack = substack.stack
    shard_shape = NamedSharding(mesh, stack.split.value).shard_shape(stack.stacked_shape)
    if substack.format == NVFP4 and shard_shape[-1] % NVFP4_GROUP:
        raise SetupError(
            f"this tp size leaves each device {shard_shape[-1]} columns of {stack.names[0]}, "
            f"and NVFP4 needs a multiple of {NVFP4_GROUP}"
        )

    def on_mesh(shard: jax.ShapeDtypeStruct, spec: PartitionSpec) -> Any:
        """It stands in for a `jax.Array`, hence `Any`."""
        shape = list(shard.shape)
        for i, axes in enumerate(spec):
            shape[i] *= math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))
        return jax.ShapeDtypeStruct(tuple(shape), shard.dtype, sharding=NamedSharding(mesh, spec))

    shards = matrices_like(substack.format, shard_shape, stack.dtype(config))
    return jax.tree.map(on_mesh, shards, substack.specs)


def weights_of(module: nnx.Module) -> Sequence[Weight]:
    return jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, Weight))
