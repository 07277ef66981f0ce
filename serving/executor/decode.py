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
from serving.scheduler.commands import Command, Commit, DecodeStep, Pull, Row, Token
from sharding.mesh import BY_RANK, put


class DecodeExecutor:
    def __init__(self, model: Glm, mesh: Mesh, sizes: Sizes, vocabulary: int, transfer: Transfer) -> None:
        self.sizes, self.transfer, self.leaves = sizes, transfer, jax.tree.leaves(model)
        self.pool = DevicePool(sizes.layout, sizes.split, mesh, sizes.pages)
        self.program = decode_program(model, mesh, vocabulary, sizes.layout)
        self._tables: list[list[np.ndarray]] = []  # The previous step's page tables, by rank and row.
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
        self._tables = [[self._table(rank, row) for row in rows] for rank, rows in enumerate(step.ranks)]
        rows = {
            rank * seats + i: (row, self._tables[rank][i])
            for rank, own in enumerate(step.ranks)
            for i, row in enumerate(own)
        }
        inputs = put(decode_inputs(rows, self.pool.ranks * seats, self.sizes.context_pages), self.pool.mesh, BY_RANK)
        self.pool.arrays, scores = self.program(self.leaves, self.pool.arrays, *inputs)
        scores = jax.device_get(scores)
        return [
            [token_at(scores, rank * seats + i, row.sampling) for i, row in enumerate(own)]
            for rank, own in enumerate(step.ranks)
        ]

    def _table(self, rank: int, row: Row) -> np.ndarray:
        new = np.array(row.pages, np.int32)
        return np.concatenate([self._tables[rank][row.earlier][: row.first_page], new]) if row.first_page else new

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


def decode_inputs(rows: dict[int, tuple[Row, np.ndarray]], count: int, context_pages: int) -> tuple[Any, ...]:
    """The batch and the sampling settings, on the host. `rows` has each row that is not padding, with its pages."""
    tokens, positions = np.zeros((count, 1), np.int32), np.full((count, 1), -1, np.int32)
    tables = np.zeros((count, context_pages), np.int32)
    for i, (row, pages) in rows.items():
        tokens[i], positions[i], tables[i, : len(pages)] = row.token, row.position, pages
    settings = settings_of([rows[i][0].sampling if i in rows else None for i in range(count)])
    return Batch(tokens, positions, tables), settings  # type: ignore[arg-type]
