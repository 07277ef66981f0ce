"""Finds each stack of weights among a checkpoint's tensors, and reads any shard of it."""

import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import AbstractMesh

from glm_jax.checkpoint.layouts import MatrixFinder
from glm_jax.checkpoint.matrix import Shard, StoredMatrix
from glm_jax.checkpoint.tensor import StoredTensor
from glm_jax.checkpoint.unused import has_layer, judge_unused
from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.kernels.matrices import Matrices, matrices_like
from glm_jax.model import EMBEDDING, HEAD, abstract_model
from glm_jax.quantization import PLAIN, Format
from glm_jax.stack import Stack, Substack
from glm_jax.weights import weights_of
from sharding.mesh import DATA, TP

READERS = 32  # Threads. A bucket or a network disk needs many reads in flight.
logger = logging.getLogger(__name__)


class Checkpoint:
    """A checkpoint's tensors, under the Hub's names, matched with the model's stacks.

    The constructor checks that no tensor is missing, and that none that matters is left over.
    `config` gains what only the tensors can tell: their formats, and whether there is an MTP layer.
    """

    def __init__(self, tensors: dict[str, StoredTensor], config: Config, model_path: str) -> None:
        self.tensors = dict(tensors)
        self._model_path = model_path
        self._finder = MatrixFinder(self.tensors, config.quantization.fp8_block, model_path)
        self.used = self._finder.used  # The names of the tensors that the model reads.
        config = self._settle_mtp_layer(config)
        config = self._settle_head(config)

        # By a stack's name and a layer: one matrix for each expert, or just one.
        self._matrices: dict[tuple[str, int], list[StoredMatrix]] = {}
        stored_formats = []
        for weight in weights_of(abstract_model(config, AbstractMesh((1, 1), (DATA, TP)))):
            stack = weight.stack
            for layer in stack.layers:
                self._matrices[stack.name, layer] = self._layer(stack, layer)
            if stack.precision == "quantized":
                formats = tuple((layer, self._format(stack, layer)) for layer in stack.layers)
                stored_formats.append((stack.name, formats))
        judge_unused(self.tensors.keys() - self.used, config, model_path)
        self.config = config.replace(stored_formats=tuple(sorted(stored_formats)))

    def read(self, substack: Substack, shard: Shard) -> Matrices:
        """A device's NumPy arrays. `shard` is a part of the shape [layers, (experts,) out, in]."""
        stack = substack.stack
        shape = tuple(part.stop - part.start for part in shard)
        likes = matrices_like(substack.format, shape, stack.dtype(self.config))
        arrays = jax.tree.map(lambda like: np.empty(like.shape, like.dtype), likes)
        inner = shard[-len(stack.shape) :]

        def read_layer(layer: int, matrices: list[StoredMatrix]) -> None:
            for expert, matrix in enumerate(matrices):
                target = arrays.at(layer, expert) if stack.experts else arrays.at(layer)
                matrix.read_into(target, inner)

        with ThreadPoolExecutor(READERS) as threads:
            list(threads.map(read_layer, range(shape[0]), self._matrices_of(stack, shard)))
        return arrays

    def tensors_of(self, stack: Stack, shard: Shard) -> list[StoredTensor]:
        """The tensors of which `read` reads a part."""
        layers = self._matrices_of(stack, shard)
        return [tensor for layer in layers for matrix in layer for tensor in matrix.tensors]

    def _matrices_of(self, stack: Stack, shard: Shard) -> list[list[StoredMatrix]]:
        """By layer, and then by expert."""
        experts = shard[1] if stack.experts else slice(None)
        return [self._matrices[stack.name, layer][experts] for layer in stack.layers[shard[0]]]

    def _format(self, stack: Stack, layer: int) -> Format:
        """A kernel takes a layer's experts in one format, so if they differ they are expanded."""
        formats = {matrix.format for matrix in self._matrices[stack.name, layer]}
        return formats.pop() if len(formats) == 1 else PLAIN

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

    def _layer(self, stack: Stack, layer: int) -> list[StoredMatrix]:
        """One matrix for each expert, or just one."""
        fused = self._fused_experts(stack, layer) if stack.experts else None
        if fused:
            return fused
        names = [stack.name.format(layer=layer, expert=i) for i in range(stack.experts or 1)]
        return [self._finder.find(name, stack.shape) for name in names]

    def _fused_experts(self, stack: Stack, layer: int) -> list[StoredMatrix] | None:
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
        fused = self._finder.find(name, shape)
        first_row = rows if projection == "up_proj" else 0
        return [fused.expert(expert, first_row) for expert in range(stack.experts)]
