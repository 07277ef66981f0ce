"""Finds a stack's tensors in a checkpoint in the Hub's layout, and reads any shard of it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from glm_jax.checkpoint.safetensors import Stored, read_headers
from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.weights import Stack

SCALE = "_scale_inv"  # Despite its name, it multiplies.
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


class HubCheckpoint:
    def __init__(self, folder: Path, config: Config) -> None:
        self._folder, self._tensors = folder, read_headers(folder)
        mtp = f"model.layers.{config.num_hidden_layers}."
        # transformers and some converters drop the MTP layer, and leave the config as it was.
        has_mtp = any(name.startswith(mtp) for name in self._tensors)
        self.config = config if has_mtp else config.replace(num_nextn_predict_layers=0)

    def is_fp8(self, stack: Stack) -> bool:
        """Also checks that all of the stack is there. One that is only partly FP8 is expanded as it is read."""
        return all([matrix.scale for layer in self._matrices(stack) for matrix in layer])  # noqa: C419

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

        with ThreadPoolExecutor(16) as threads:
            list(threads.map(read_layer, targets, self._matrices(stack)[shard[0]]))
        return out

    def _matrices(self, stack: Stack) -> list[list[Matrix]]:
        """[layers][experts, or 1]."""
        return [self._layer(stack, layer) for layer in stack.layers]

    def _layer(self, stack: Stack, layer: int) -> list[Matrix]:
        block = self.config.fp8_block
        if stack.experts:
            prefix, _, projection = stack.name.format(layer=layer, expert=0).removesuffix(".weight").rpartition(".0.")
            halves = 1 if projection == "down_proj" else 2
            if (fused := f"{prefix}.{projection if halves == 1 else 'gate_up_proj'}") in self._tensors:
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
        if not (block := self.config.fp8_block) or len(shape) < 2:
            raise SetupError(f"tensor {name} is FP8, and the config has no weight_block_size for it")
        return value, self._tensor(name + SCALE, (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])))

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self._tensors:
            raise SetupError(f"tensor {name} is missing from {self._folder}")
        return self._tensors[name].check(shape)
