"""Finds each stack of weights among a checkpoint's tensors, and reads any shard of it."""

import itertools
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from jax.sharding import AbstractMesh

from glm_jax.checkpoint.tensor import EXPONENT_DTYPES, StoredTensor, check_finite
from glm_jax.checkpoint.unused import has_layer, judge_unused
from glm_jax.config import Config
from glm_jax.errors import SetupError, list_briefly
from glm_jax.model import EMBEDDING, HEAD, abstract_model
from glm_jax.weights import Stack, weights_of
from sharding.arithmetic import ceil_div
from sharding.mesh import DATA, TP

SCALE = "_scale_inv"  # Despite its name, it multiplies.
READERS = 32  # Threads. A bucket or a network disk needs many reads in flight.
type Shard = tuple[slice, ...]
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Matrix:
    """One layer's or one expert's tensor.

    It starts at `first_row` of `value`, because a fused tensor holds both gate and up.
    """

    value: StoredTensor
    scale: StoredTensor | None
    block: tuple[int, int] | None  # None if one scale is for all of `value`.
    first_row: int = 0

    def values(self, shard: Shard) -> np.ndarray:
        rows = slice(self.first_row + shard[0].start, self.first_row + shard[0].stop)
        return self.value.read((rows, *shard[1:]))

    def scales(self, shard: Shard, scale_block: tuple[int, int]) -> np.ndarray:
        """One scale for each block of size `scale_block`. `shard` is in units of such blocks."""
        assert self.scale
        stored_block = self.block or self.value.shape
        rows = self.first_row + np.arange(shard[0].start, shard[0].stop) * scale_block[0]
        columns = np.arange(shard[1].start, shard[1].stop) * scale_block[1]
        scales = self.scale.read(())
        check_finite(scales, self.scale.name)
        return scales[np.ix_(rows // stored_block[0], columns // stored_block[1])]

    def dequantized(self, shard: Shard) -> np.ndarray:
        values = self.values(shard)
        if self.scale is None:
            return values
        return values.astype(np.float32) * self.scales(shard, (1, 1))


class Checkpoint:
    """A checkpoint's tensors, under the Hub's names, matched with the model's stacks.

    The constructor checks that no tensor is missing, and that none that matters is left over.
    `config` gains what only the tensors can tell, such as whether the MTP layer is there.
    """

    def __init__(self, tensors: dict[str, StoredTensor], config: Config, model_path: str) -> None:
        self.tensors = dict(tensors)
        self.used: set[str] = set()  # The names of the tensors that the model reads.
        self._model_path = model_path
        self._block = config.fp8_block
        config = self._settle_mtp_layer(config)
        config = self._settle_head(config)

        self._matrices: dict[Stack, list[list[Matrix]]] = {}  # By layer, and then by expert.
        for weight in weights_of(abstract_model(config, AbstractMesh((1, 1), (DATA, TP)))):
            stack = weight.stack
            self._matrices[stack] = [self._layer(stack, layer) for layer in stack.layers]
        judge_unused(self.tensors.keys() - self.used, config, model_path)
        expanded = tuple(stack.name for stack in self._matrices if self._must_expand(stack))
        self.config = config.replace(expanded_stacks=expanded)

    def read(
        self,
        stack: Stack,
        shard: Shard,
        dtype: np.dtype,
        scale_block: tuple[int, int] | None = None,
    ) -> np.ndarray:
        """A shard of the stack's values or, given `scale_block`, of its scales for such blocks."""
        out = np.empty([part.stop - part.start for part in shard], dtype)
        layers = shard[0]
        experts = shard[1] if stack.experts else slice(0, 1)
        inner = shard[-len(stack.shape) :]
        targets = out if stack.experts else out[:, None]  # [layers, experts, ...]
        stays_fp8 = dtype.itemsize == 1

        def read_layer(target: np.ndarray, matrices: list[Matrix]) -> None:
            for i, matrix in enumerate(matrices[experts]):
                if scale_block:
                    target[i] = matrix.scales(inner, scale_block)
                    continue
                # NumPy need not warn of an overflow: `check_finite` reports it by name.
                with np.errstate(over="ignore", invalid="ignore"):
                    target[i] = matrix.values(inner) if stays_fp8 else matrix.dequantized(inner)
                check_finite(target[i], matrix.value.name)

        with ThreadPoolExecutor(READERS) as threads:
            list(threads.map(read_layer, targets, self._matrices[stack][layers]))
        return out

    def _must_expand(self, stack: Stack) -> bool:
        """Whether the config makes the stack FP8, but some of its tensors are not."""
        if not self._block or stack.precision != "fp8":
            return False
        matrices = itertools.chain.from_iterable(self._matrices[stack])
        return any(matrix.scale is None for matrix in matrices)

    def _settle_mtp_layer(self, config: Config) -> Config:
        """transformers and some converters drop the MTP layer, and leave the config as it was."""
        if not config.mtp_layers or has_layer(self.tensors, config.num_hidden_layers):
            return config
        logger.warning(
            "The config of %s has an MTP layer (num_nextn_predict_layers), "
            "but there are no tensors model.layers.%d.*, so there will be no drafts.",
            self._model_path,
            config.num_hidden_layers,
        )
        return config.replace(num_nextn_predict_layers=0)

    def _settle_head(self, config: Config) -> Config:
        """As in transformers: a tied table may have either name, and two tables are both used."""
        if not config.tie_word_embeddings or HEAD not in self.tensors:
            return config
        if EMBEDDING in self.tensors:
            return config.replace(tie_word_embeddings=False)
        self.tensors[EMBEDDING] = self.tensors.pop(HEAD)
        return config

    def _layer(self, stack: Stack, layer: int) -> list[Matrix]:
        """One matrix for each expert, or just one."""
        fused = self._fused_experts(stack, layer) if stack.experts else None
        if fused:
            return fused
        matrices = []
        for expert in range(stack.experts or 1):
            value, scale = self._find(stack.name.format(layer=layer, expert=expert), stack.shape)
            matrices.append(Matrix(value, scale, self._block))
        return matrices

    def _fused_experts(self, stack: Stack, layer: int) -> list[Matrix] | None:
        """The layer's experts if they are stored as transformers keeps them in memory.

        That is two tensors [experts, out, in]: `down_proj`, and `gate_up_proj` with up below gate.
        """
        first_expert = stack.name.format(layer=layer, expert=0)
        prefix, _, projection = first_expert.removesuffix(".weight").rpartition(".0.")
        rows, columns = stack.shape
        if projection == "down_proj":
            name = f"{prefix}.down_proj"
            shape = (stack.experts, rows, columns)
        else:
            name = f"{prefix}.gate_up_proj"
            shape = (stack.experts, 2 * rows, columns)
        if name not in self.tensors:
            return None
        if first_expert in self.tensors:
            raise SetupError(
                f"tensors {name} and {first_expert} in {self._model_path} hold the same expert"
            )
        value, scale = self._find(name, shape)
        first_row = rows if projection == "up_proj" else 0
        return [
            Matrix(value[expert], None if scale is None else scale[expert], self._block, first_row)
            for expert in range(stack.experts)
        ]

    def _find(self, name: str, shape: tuple[int, ...]) -> tuple[StoredTensor, StoredTensor | None]:
        """A tensor and, if it is FP8, its scales."""
        value = self._take(name, shape)
        module = name.removesuffix(".weight")
        spellings = (name + SCALE, f"{module}.scale", f"{module}.qscale_weight")
        scale_name = next((option for option in spellings if option in self.tensors), None)
        if value.dtype != "F8_E4M3":
            if scale_name:
                raise SetupError(
                    f"tensor {name} is {value.dtype}, yet has the FP8 scales {scale_name} "
                    "beside it, and nothing says whether they have been applied"
                )
            return value, None
        if len(shape) < 2:
            raise SetupError(f"tensor {name} is FP8, which only a matrix can be")
        if scale_name is None:
            others = [other for other in self.tensors if other.startswith(module) and other != name]
            instead = f", which has {list_briefly(others)} instead" if others else ""
            raise SetupError(f"tensor {name}{SCALE} is missing from {self._model_path}{instead}")
        return value, self._take_scale(scale_name, value)

    def _take_scale(self, name: str, value: StoredTensor) -> StoredTensor:
        """The scales as floats, one for each block. With no block size, a matrix is one block."""
        scale = self.tensors[name]
        if scale.dtype in EXPONENT_DTYPES:
            scale = scale.as_powers_of_two()
        *experts, rows, columns = value.shape
        if self._block:
            block_rows, block_columns = self._block
            shape = (*experts, ceil_div(rows, block_rows), ceil_div(columns, block_columns))
        elif math.prod(scale.shape) == math.prod(experts):
            shape = (*experts, 1, 1)
            scale = scale.reshaped(shape)
        else:
            raise SetupError(
                f"tensor {value.name} is FP8, and the config has no weight_block_size for it"
            )
        self.tensors[name] = scale
        return self._take(name, shape)

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if name not in self.tensors:
            raise SetupError(f"tensor {name} is missing from {self._model_path}")
        self.used.add(name)
        return self.tensors[name].check(shape)
