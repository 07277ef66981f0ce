"""Finds each stack among a checkpoint's tensors, which have the Hub's names, and reads any shard of it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from jax.sharding import AbstractMesh

from glm_jax.checkpoint.tensor import Stored
from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.model import abstract_model
from glm_jax.weights import Stack, weights_of
from sharding.mesh import DATA, TP

SCALE = "_scale_inv"  # Despite its name, it multiplies.
READERS = 32  # Threads. A bucket or a network disk needs many reads in flight.
type Shard = tuple[slice, ...]


@dataclass(frozen=True)
class Matrix:
    """One layer's or one expert's tensor. It starts at `first_row` of `value`, which may hold a second one."""

    value: Stored
    scale: Stored | None
    block: tuple[int, int] | None
    first_row: int = 0

    def values(self, shard: Shard) -> np.ndarray:
        return self.value.read((slice(self.first_row + shard[0].start, self.first_row + shard[0].stop), *shard[1:]))

    def scales(self, shard: Shard, steps: tuple[int, int]) -> np.ndarray:
        """The scales of the blocks of size `steps` that `shard` counts."""
        assert self.scale and self.block
        rows, columns = (np.arange(part.start, part.stop) * step for part, step in zip(shard, steps, strict=True))
        return self.scale.read(())[np.ix_((self.first_row + rows) // self.block[0], columns // self.block[1])]

    def expanded(self, shard: Shard) -> np.ndarray:
        values = self.values(shard)
        return values if self.scale is None else values.astype(np.float32) * self.scales(shard, (1, 1))


class Checkpoint:
    """Making one checks that every tensor is there. Its `config` also has what only the tensors can say."""

    def __init__(self, tensors: dict[str, Stored], config: Config, where: str) -> None:
        self.tensors, self._where, self._block = tensors, where, config.fp8_block
        # transformers and some converters drop the MTP layer, and leave the config as it was.
        if not any(name.startswith(f"model.layers.{config.num_hidden_layers}.") for name in tensors):
            config = config.replace(num_nextn_predict_layers=0)
        stacks = [weight.stack for weight in weights_of(abstract_model(config, AbstractMesh((1, 1), (DATA, TP))))]
        self._matrices = {stack: [self._layer(stack, layer) for layer in stack.layers] for stack in stacks}
        expanded = tuple(
            stack.name
            for stack, layers in self._matrices.items()
            if self._block and stack.precision == "fp8" and any(m.scale is None for layer in layers for m in layer)
        )
        self.config = config.replace(expanded_stacks=expanded)

    def read(self, stack: Stack, shard: Shard, dtype: np.dtype, steps: tuple[int, int] | None = None) -> np.ndarray:
        """A shard of the stack's values or, with their block size `steps`, of its scales."""
        out = np.empty([part.stop - part.start for part in shard], dtype)
        experts = shard[1] if stack.experts else slice(0, 1)
        targets = out if stack.experts else out[:, None]
        inner = shard[-len(stack.shape) :]

        def read_layer(target: np.ndarray, matrices: list[Matrix]) -> None:
            for i, matrix in enumerate(matrices[experts]):
                if steps:
                    target[i] = matrix.scales(inner, steps)
                else:
                    target[i] = matrix.values(inner) if dtype.itemsize == 1 else matrix.expanded(inner)

        with ThreadPoolExecutor(READERS) as threads:
            list(threads.map(read_layer, targets, self._matrices[stack][shard[0]]))
        return out

    def _layer(self, stack: Stack, layer: int) -> list[Matrix]:
        """One matrix for each expert, or just one."""
        block = self._block
        if stack.experts:
            prefix, _, projection = stack.name.format(layer=layer, expert=0).removesuffix(".weight").rpartition(".0.")
            halves = 1 if projection == "down_proj" else 2
            if (fused := f"{prefix}.{projection if halves == 1 else 'gate_up_proj'}") in self.tensors:
                rows, columns = stack.shape
                value, scale = self._find(fused, (stack.experts, halves * rows, columns))
                first_row = rows if projection == "up_proj" else 0
                return [Matrix(value[e], scale and scale[e], block, first_row) for e in range(stack.experts)]
        names = (stack.name.format(layer=layer, expert=e) for e in range(stack.experts or 1))
        return [Matrix(*self._find(name, stack.shape), block) for name in names]

    def _find(self, name: str, shape: tuple[int, ...]) -> tuple[Stored, Stored | None]:
        value = self._tensor(name, shape)
        if value.dtype != "F8_E4M3":
            return value, None
        if not (block := self._block) or len(shape) < 2:
            raise SetupError(f"tensor {name} is FP8, and the config has no weight_block_size for it")
        return value, self._tensor(name + SCALE, (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])))

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self.tensors:
            raise SetupError(f"tensor {name} is missing from {self._where}")
        return self.tensors[name].check(shape)
