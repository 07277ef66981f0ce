"""Weights, each stacked over the layers that have it.

A program picks a layer from a stack by a traced index, so one program serves every layer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.typing import DTypeLike

from glm_jax.config import Config
from glm_jax.kernels.linear import Index, Matrices, layer_of
from glm_jax.kernels.xla import XLA, Kernels
from kvstore.packed_rows import FP8
from sharding.partition import Split

# The lowest precision at which a released checkpoint stores a tensor. "compute" is `config.dtype`.
type Precision = Literal["float32", "compute", "fp8"]


@dataclass(frozen=True)
class Stack:
    """Describes the checkpoint's tensors that make up one array [layers, (experts,) *shape]."""

    name: str  # The tensors' name, with {layer} and {expert} to fill in.
    layers: tuple[int, ...]
    shape: tuple[int, ...]  # Of one tensor.
    split: Split = Split.NONE
    precision: Precision = "fp8"
    experts: int = 0  # 0 if the array has no axis of experts.

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        if self.experts:
            return (len(self.layers), self.experts, *self.shape)
        return (len(self.layers), *self.shape)

    @property
    def names(self) -> list[str]:
        """Every tensor's name, in the array's order."""
        return [
            self.name.format(layer=layer, expert=expert)
            for layer in self.layers
            for expert in range(self.experts or 1)
        ]

    def on(self, mesh: Mesh | AbstractMesh) -> "Stack":
        """The stack as `mesh` holds it. A vocabulary that it does not divide is split over tp."""
        if self.split is Split.VOCABULARY and self.shape[0] % mesh.size:
            return replace(self, split=Split.OUT)
        return self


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
        scale = None if self.scale is None else self.scale.get_value()
        return self.value.get_value(), scale

    def at(self, index: Index, dtype: jnp.dtype) -> jax.Array:
        """One layer's tensor, dequantized."""
        return layer_of(self.arrays, index, dtype)

    def __call__(self, x: jax.Array, index: Index = 0) -> jax.Array:
        """[tokens, in] -> [tokens, out], in float32."""
        return self.kernels.project(x, self.arrays, index)


type MakeWeight = Callable[[Stack], Weight]


def abstract_weight(stack: Stack, config: Config, mesh: Mesh | AbstractMesh) -> Weight:
    """The shapes, types and shardings of a weight on `mesh`, with nothing allocated."""
    stack = stack.on(mesh)
    sharding = NamedSharding(mesh, stack.split.value)
    shape = stack.stacked_shape

    def abstract(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        """It stands in for a `jax.Array`, hence `Any`."""
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    stored_in_fp8 = stack.precision == "fp8" and stack.name not in config.expanded_stacks
    if config.fp8_block is None or not stored_in_fp8:
        dtype = "float32" if stack.precision == "float32" else config.dtype
        return Weight(stack, abstract(shape, dtype), None)

    # A shard's edge or a matrix's edge may fall inside one of the checkpoint's blocks. So blocks
    # are cut smaller, with their scale repeated, until they divide every shard evenly.
    shard_rows, shard_columns = sharding.shard_shape(shape)[-2:]
    block_rows = math.gcd(config.fp8_block[0], shard_rows)
    block_columns = math.gcd(config.fp8_block[1], shard_columns)
    scale_shape = (*shape[:-2], shape[-2] // block_rows, shape[-1] // block_columns)
    return Weight(stack, abstract(shape, FP8), abstract(scale_shape, "float32"))


def weights_of(module: nnx.Module) -> list[Weight]:
    return jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, Weight))
