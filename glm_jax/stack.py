"""Which of a checkpoint's tensors make up a weight, and the format of each layer's."""

import functools
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from glm_jax.config import Config
from glm_jax.kernels.matrices import Matrices
from glm_jax.quantization import NVFP4, NVFP4_GROUP, PLAIN, Format, Quantization
from sharding.partition import Split

# The lowest precision at which a device holds a tensor. "compute" is `config.dtype`.
type Precision = Literal["float32", "compute", "quantized"]

MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Stack:
    """Describes the checkpoint's tensors that make up one array [layers, (experts,) *shape]."""

    name: str  # The tensors' name, with {layer} and {expert} to fill in.
    layers: tuple[int, ...]
    shape: tuple[int, ...]  # Of one tensor.
    split: Split = Split.NONE
    precision: Precision = "quantized"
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

    def dtype(self, config: Config) -> str:
        """Of plain values."""
        return "float32" if self.precision == "float32" else config.dtype


@dataclass(frozen=True)
class Substack:
    """Those layers of a stack that a device holds together, in one format."""

    stack: Stack  # With only these layers.
    format: Format = PLAIN
    is_mtp_only: bool = False

    @property
    def specs(self) -> Matrices:
        """How each of the format's arrays is cut over the mesh."""
        spec = self.stack.split.value
        if self.format == PLAIN:
            return Matrices(spec)
        if self.format.block:
            return Matrices(spec, spec)
        unsplit = (None,) * (len(self.stack.stacked_shape) - len(spec))
        axes = [*spec, *unsplit]
        *leading, rows, columns = axes
        row_scales = PartitionSpec(*leading, None, rows)
        if self.format == NVFP4:
            transposed = PartitionSpec(*leading, columns, rows)
            return Matrices(transposed, transposed, row_scales)
        return Matrices(spec, None, row_scales)


def substacks_of(stack: Stack, config: Config) -> list[Substack]:
    """The stack's layers by their format.

    One kernel takes an MLP's three matrices with one index, so those are cut at the same layers.
    """
    if stack.precision != "quantized":
        return [Substack(stack)]
    own_formats = _formats(stack, config)
    joint_formats = zip(*(_formats(other, config) for other in _used_together(stack)), strict=True)
    layers = defaultdict[tuple[Format, tuple[Format, ...]], list[int]](list)
    for layer, own, joint in zip(stack.layers, own_formats, joint_formats, strict=True):
        layers[own, joint].append(layer)
    return [
        Substack(replace(stack, layers=tuple(group)), own, tuple(group) == config.mtp_layers)
        for (own, _), group in layers.items()
    ]


def _used_together(stack: Stack) -> list[Stack]:
    module, projection, _ = stack.name.rsplit(".", 2)
    if projection not in MLP_PROJECTIONS:
        return [stack]
    widening = stack.shape[::-1] if projection == "down_proj" else stack.shape
    shapes = (widening, widening, widening[::-1])
    return [
        replace(stack, name=f"{module}.{name}.weight", shape=shape)
        for name, shape in zip(MLP_PROJECTIONS, shapes, strict=True)
    ]


def _formats(stack: Stack, config: Config) -> tuple[Format, ...]:
    """Each layer's: what its tensors have or, before their headers are read, the forecast."""
    stored = dict(config.stored_formats).get(stack.name)
    if stored is None:
        return _forecast(stack, config.quantization)
    by_layer = dict(stored)
    return tuple(by_layer.get(layer, PLAIN) for layer in stack.layers)


@functools.cache
def _forecast(stack: Stack, quantization: Quantization) -> tuple[Format, ...]:
    module = stack.name.removesuffix(".weight")
    has_whole_groups = stack.shape[-1] % NVFP4_GROUP == 0
    formats = []
    for layer in stack.layers:
        format = quantization.format_of(module.format(layer=layer, expert=0))
        formats.append(PLAIN if format == NVFP4 and not has_whole_groups else format)
    return tuple(formats)
