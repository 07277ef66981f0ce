"""Weights, stacked over the layers that have them, so that one program with a traced layer number serves them all."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from glm_jax.config import Config
from glm_jax.kernels.linear import Index, Matrices, layer_of
from glm_jax.kernels.xla import XLA, Kernels
from kvstore.packed_rows import FP8
from sharding.partition import Split


@dataclass(frozen=True)
class Stack:
    """The checkpoint's tensors that make up one array [layers, (experts,) *shape]."""

    name: str  # With {layer} and {expert} to fill in.
    layers: tuple[int, ...]
    shape: tuple[int, ...]
    split: Split = Split.NONE
    precision: Literal["float32", "compute", "fp8"] = (
        "fp8"  # The lowest that a released checkpoint gives it.
    )
    experts: int = 0

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        return (
            (len(self.layers), self.experts, *self.shape)
            if self.experts
            else (len(self.layers), *self.shape)
        )

    @property
    def names(self) -> list[str]:
        return [
            self.name.format(layer=i, expert=e)
            for i in self.layers
            for e in range(self.experts or 1)
        ]


class Weight(nnx.Module):
    """A stack on the mesh: its values and, if they are FP8, a scale for each block."""

    def __init__(
        self, stack: Stack, value: jax.Array, scale: jax.Array | None, kernels: Kernels = XLA
    ) -> None:
        self.stack = stack
        self.kernels = kernels
        self.value = nnx.Param(value)
        self.scale = nnx.data(None if scale is None else nnx.Param(scale))

    @property
    def arrays(self) -> Matrices:
        return self.value.get_value(), None if self.scale is None else self.scale.get_value()

    def at(self, index: Index, dtype: jnp.dtype) -> jax.Array:
        """One layer's tensor."""
        return layer_of(self.arrays, index, dtype)

    def __call__(self, x: jax.Array, index: Index = 0) -> jax.Array:
        """[tokens, in] -> [tokens, out], in float32."""
        return self.kernels.project(x, self.arrays, index)


type MakeWeight = Callable[[Stack], Weight]


def abstract_weight(stack: Stack, config: Config, mesh: Mesh | AbstractMesh) -> Weight:
    """The shapes, types and shardings of a weight on `mesh`, with nothing allocated."""
    sharding = NamedSharding(mesh, stack.split.value)
    shape = stack.stacked_shape
    if not (
        config.fp8_block and stack.precision == "fp8" and stack.name not in config.expanded_stacks
    ):
        dtype = "float32" if stack.precision == "float32" else config.dtype
        return Weight(stack, jax.ShapeDtypeStruct(shape, dtype, sharding=sharding), None)  # type: ignore[arg-type]
    # Blocks are cut smaller, with their scale repeated, until no shard's edge or partial block falls inside one.
    rows, columns = map(math.gcd, config.fp8_block, sharding.shard_shape(shape)[-2:])
    scale = jax.ShapeDtypeStruct(
        (*shape[:-2], shape[-2] // rows, shape[-1] // columns), "float32", sharding=sharding
    )
    return Weight(stack, jax.ShapeDtypeStruct(shape, FP8, sharding=sharding), scale)  # type: ignore[arg-type]


def weights_of(module: nnx.Module) -> list[Weight]:
    return jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, Weight))
