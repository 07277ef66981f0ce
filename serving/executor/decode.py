"""Runs decode's commands."""

from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from glm_jax.batch import Batch
from glm_jax.forward import decode_program
from glm_jax.model import Glm
from kvstore.pool import DevicePool
from kvstore.transfer import Manifest, Transfer
from serving.executor.base import settings_of, token_at
from serving.executor.sizing import Sizes
from serving.scheduler.commands import Command, Commit, DecodeStep, Pull, Token
from sharding.mesh import BY_RANK, put


class DecodeExecutor:
    def __init__(self, model: Glm, mesh: Mesh, sizes: Sizes, vocabulary: int, transfer: Transfer) -> None:
        self.sizes, self.transfer, self.leaves = sizes, transfer, jax.tree.leaves(model)
        self.pool = DevicePool(sizes.layout, sizes.split, mesh, sizes.pages)
        self.program = decode_program(model, mesh, vocabulary, sizes.layout)
        self._staged: dict[int, list[jax.Array]] = {}

    def warm_up(self) -> None:
        for seats in self.sizes.buckets:
            self._step(DecodeStep(((),) * self.pool.ranks), seats)
        self.pool.warm_up_commits()

    def run(self, command: Command) -> Any:
        match command:
            case DecodeStep():
                return self._step(command, self.sizes.bucket(max(map(len, command.ranks))))
            case Pull():
                return self._pull(command)
            case Commit():
                layers = self._staged.pop(command.parcel, None)
                return self.pool.commit(command.rank, command.pages, layers) if command.pages else None
        raise TypeError(f"a decode worker cannot run {type(command).__name__}")

    def _step(self, step: DecodeStep, seats: int) -> list[list[Token]]:
        rows = {rank * seats + i: chunk for rank, chunks in enumerate(step.ranks) for i, chunk in enumerate(chunks)}
        inputs = put(decode_inputs(rows, self.pool.ranks * seats, self.sizes.context_pages), self.pool.mesh, BY_RANK)
        self.pool.arrays, scores = self.program(self.leaves, self.pool.arrays, *inputs)
        scores = jax.device_get(scores)
        return [
            [token_at(scores, rank * seats + i, chunk.sampling) for i, chunk in enumerate(chunks)]
            for rank, chunks in enumerate(step.ranks)
        ]

    def _pull(self, pull: Pull) -> Future[bool] | bool:
        layout, device = self.pool.layout, self.pool.staging_device(pull.rank)
        labels, layers = [label for source in pull.sources for label in source.layers], layout.layers
        if sorted(labels) != list(range(len(layers))):
            return False  # A page is one unit: every layer of every part, once.
        if device.process_index != jax.process_index():
            return True
        manifests = {
            source.address: Manifest(
                pull.parcel,
                source.layers,
                tuple(layout.block(layers[i][0], pull.pages) for i in source.layers),
                tuple(layout.stored_dtype(layers[i][0]) for i in source.layers),
            )
            for source in pull.sources
        }
        arrived = Future[bool]()

        def stage(pulled: Future[list[jax.Array] | None]) -> None:
            if error := pulled.exception():
                arrived.set_exception(error)
                return
            if arrays := pulled.result():
                self._staged[pull.parcel] = [arrays[i] for i in np.argsort(labels)]
            arrived.set_result(bool(arrays))

        self.transfer.pull(manifests, device, pull.seconds).add_done_callback(stage)
        return arrived


def decode_inputs(rows: dict[int, Any], count: int, context_pages: int) -> tuple[Any, ...]:
    """The batch and the sampling settings, on the host. Rows that `rows` has no chunk for are padding."""
    tokens, positions = np.zeros((count, 1), np.int32), np.full((count, 1), -1, np.int32)
    tables = np.zeros((count, context_pages), np.int32)
    for row, chunk in rows.items():
        tokens[row], positions[row], tables[row, : len(chunk.pages)] = chunk.tokens, chunk.start, chunk.pages
    settings = settings_of([rows[row].sampling if row in rows else None for row in range(count)])
    return Batch(tokens, positions, tables), settings  # type: ignore[arg-type]
