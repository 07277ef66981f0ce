"""Finds each stack among a checkpoint's tensors, which have the Hub's names, and reads any shard of it."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from jax.sharding import AbstractMesh

from glm_jax.checkpoint.tensor import EXPONENT_DTYPES, Stored, check_finite
from glm_jax.checkpoint.unused import has_layer, judge_unused
from glm_jax.config import Config
from glm_jax.errors import SetupError, list_briefly
from glm_jax.model import EMBEDDING, HEAD, abstract_model
from glm_jax.weights import Stack, weights_of
from sharding.mesh import DATA, TP

SCALE = "_scale_inv"  # Despite its name, it multiplies.
READERS = 32  # Threads. A bucket or a network disk needs many reads in flight.
type Shard = tuple[slice, ...]
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Matrix:
    """One layer's or one expert's tensor. It starts at `first_row` of `value`, which may hold a second one."""

    value: Stored
    scale: Stored | None
    block: tuple[int, int] | None  # None if one scale is for all of `value`.
    first_row: int = 0

    def values(self, shard: Shard) -> np.ndarray:
        return self.value.read(
            (slice(self.first_row + shard[0].start, self.first_row + shard[0].stop), *shard[1:])
        )

    def scales(self, shard: Shard, steps: tuple[int, int]) -> np.ndarray:
        """The scales of the blocks of size `steps` that `shard` counts."""
        assert self.scale
        block = self.block or self.value.shape
        rows, columns = (
            np.arange(part.start, part.stop) * step for part, step in zip(shard, steps, strict=True)
        )
        scales = self.scale.read(())
        check_finite(scales, self.scale.name)
        return scales[np.ix_((self.first_row + rows) // block[0], columns // block[1])]

    def expanded(self, shard: Shard) -> np.ndarray:
        values = self.values(shard)
        return (
            values if self.scale is None else values.astype(np.float32) * self.scales(shard, (1, 1))
        )


class Checkpoint:
    """Making one checks that every tensor is there, and that none that matters is left over.

    Its `config` also has what only the tensors can say.
    """

    def __init__(self, tensors: dict[str, Stored], config: Config, where: str) -> None:
        self.tensors = dict(tensors)
        self.used: set[str] = set()  # The names of the tensors that the model reads.
        self._where = where
        self._block = config.fp8_block
        config = self._settle_head(self._settle_mtp_layer(config))
        model = abstract_model(config, AbstractMesh((1, 1), (DATA, TP)))
        stacks = [weight.stack for weight in weights_of(model)]
        self._matrices = {
            stack: [self._layer(stack, layer) for layer in stack.layers] for stack in stacks
        }
        judge_unused(self.tensors.keys() - self.used, config, where)
        expanded = tuple(
            stack.name
            for stack, layers in self._matrices.items()
            if self._block
            and stack.precision == "fp8"
            and any(m.scale is None for layer in layers for m in layer)
        )
        self.config = config.replace(expanded_stacks=expanded)

    def read(
        self, stack: Stack, shard: Shard, dtype: np.dtype, steps: tuple[int, int] | None = None
    ) -> np.ndarray:
        """A shard of the stack's values or, with their block size `steps`, of its scales."""
        out = np.empty([part.stop - part.start for part in shard], dtype)
        experts = shard[1] if stack.experts else slice(0, 1)
        targets = out if stack.experts else out[:, None]
        inner = shard[-len(stack.shape) :]

        def read_layer(target: np.ndarray, matrices: list[Matrix]) -> None:
            for i, matrix in enumerate(matrices[experts]):
                if steps:
                    target[i] = matrix.scales(inner, steps)
                    continue
                with np.errstate(
                    over="ignore", invalid="ignore"
                ):  # The check below names the tensor.
                    target[i] = (
                        matrix.values(inner) if dtype.itemsize == 1 else matrix.expanded(inner)
                    )
                check_finite(target[i], matrix.value.name)

        with ThreadPoolExecutor(READERS) as threads:
            list(threads.map(read_layer, targets, self._matrices[stack][shard[0]]))
        return out

    def _settle_mtp_layer(self, config: Config) -> Config:
        """transformers and some converters drop the MTP layer, and leave the config as it was."""
        if not config.mtp_layers or has_layer(self.tensors, config.num_hidden_layers):
            return config
        logger.warning(
            "The config of %s has an MTP layer (num_nextn_predict_layers), but there are no tensors "
            "model.layers.%d.*, so there will be no drafts.",
            self._where,
            config.num_hidden_layers,
        )
        return config.replace(num_nextn_predict_layers=0)

    def _settle_head(self, config: Config) -> Config:
        """As in transformers, tied tables may be stored under either name, and two stored ones are both used."""
        if not config.tie_word_embeddings or HEAD not in self.tensors:
            return config
        if EMBEDDING in self.tensors:
            return config.replace(tie_word_embeddings=False)
        self.tensors[EMBEDDING] = self.tensors.pop(HEAD)
        return config

    def _layer(self, stack: Stack, layer: int) -> list[Matrix]:
        """One matrix for each expert, or just one."""
        block = self._block
        if stack.experts:
            prefix, _, projection = (
                stack.name.format(layer=layer, expert=0).removesuffix(".weight").rpartition(".0.")
            )
            halves = 1 if projection == "down_proj" else 2
            if (
                fused := f"{prefix}.{projection if halves == 1 else 'gate_up_proj'}"
            ) in self.tensors:
                separate = stack.name.format(layer=layer, expert=0)
                if separate in self.tensors:
                    raise SetupError(
                        f"tensors {fused} and {separate} in {self._where} hold the same expert"
                    )
                rows, columns = stack.shape
                value, scale = self._find(fused, (stack.experts, halves * rows, columns))
                first_row = rows if projection == "up_proj" else 0
                return [
                    Matrix(value[e], scale and scale[e], block, first_row)
                    for e in range(stack.experts)
                ]
        names = (stack.name.format(layer=layer, expert=e) for e in range(stack.experts or 1))
        return [Matrix(*self._find(name, stack.shape), block) for name in names]

    def _find(self, name: str, shape: tuple[int, ...]) -> tuple[Stored, Stored | None]:
        """A tensor and, if it is FP8, its scales."""
        value = self._take(name, shape)
        module = name.removesuffix(".weight")
        spellings = (name + SCALE, f"{module}.scale", f"{module}.qscale_weight")
        scale_name = next((each for each in spellings if each in self.tensors), None)
        if value.dtype != "F8_E4M3":
            if scale_name:
                raise SetupError(
                    f"tensor {name} is {value.dtype}, yet has the FP8 scales {scale_name} beside it, "
                    "and nothing says whether they have been applied"
                )
            return value, None
        if len(shape) < 2:
            raise SetupError(f"tensor {name} is FP8, which only a matrix can be")
        if scale_name is None:
            others = [each for each in self.tensors if each.startswith(module) and each != name]
            instead = f", which has {list_briefly(others)} instead" if others else ""
            raise SetupError(f"tensor {name}{SCALE} is missing from {self._where}{instead}")
        return value, self._take_scale(scale_name, value)

    def _take_scale(self, name: str, value: Stored) -> Stored:
        """As floats [..., block rows, block columns]. Without a block size, a matrix is one block."""
        scale = self.tensors[name]
        if scale.dtype in EXPONENT_DTYPES:
            scale = scale.as_powers_of_two()
        *experts, rows, columns = value.shape
        if self._block:
            shape = (
                *experts,
                math.ceil(rows / self._block[0]),
                math.ceil(columns / self._block[1]),
            )
        elif math.prod(scale.shape) == math.prod(experts):
            shape = (*experts, 1, 1)
            scale = scale.reshaped(shape)
        else:
            raise SetupError(
                f"tensor {value.name} is FP8, and the config has no weight_block_size for it"
            )
        self.tensors[name] = scale
        return self._take(name, shape)

    def _take(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self.tensors:
            raise SetupError(f"tensor {name} is missing from {self._where}")
        self.used.add(name)
        return self.tensors[name].check(shape)
