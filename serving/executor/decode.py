"""Runs decode's commands."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from glm_jax import decode
from glm_jax.config import Config
from glm_jax.model import Glm
from kvstore import parcels
from kvstore.paged import NOWHERE
from kvstore.pool import DevicePool
from kvstore.transfer import ParcelManifest, Transfer
from serving.executor.base import settings_of, token_at
from serving.executor.sizing import Sizes
from serving.protocol.sampling import Token
from serving.scheduler.commands import (
    Command,
    Commit,
    Compare,
    DecodeRow,
    DecodeStart,
    DecodeStep,
    Pull,
    RowErrors,
    StepResult,
)
from sharding.mesh import BY_RANK, put


class DecodeExecutor:
    def __init__(
        self, model: Glm, mesh: Mesh, sizes: Sizes, vocabulary: int, transfer: Transfer
    ) -> None:
        self.sizes = sizes
        self.transfer = transfer
        self.leaves = jax.tree.leaves(model)
        self.pool = DevicePool(sizes.layout, sizes.split, mesh, sizes.pages)
        self._config = model.config
        self.program = decode.decode_program(model, mesh, vocabulary, sizes.layout, sizes.drafts)
        self._seat_program = decode.add_request_program(mesh)
        self._seats = put(
            empty_request_states(model.config, self.pool.ranks * sizes.buckets[-1]), mesh, BY_RANK
        )
        self._tables = np.zeros(
            (self.pool.ranks, sizes.buckets[-1], sizes.context_pages), np.int32
        )  # By seat.
        self._staged: dict[int, list[jax.Array]] = {}
        self._reader = ThreadPoolExecutor(1, "results")  # One thread, so that steps end in order.

    def warm_up(self) -> None:
        with (
            ThreadPoolExecutor() as threads
        ):  # These are the slowest to compile, so they compile side by side.
            for compiled in [
                threads.submit(self._lower(rows).compile) for rows in self.sizes.buckets
            ]:
                compiled.result()
        self._seat(
            0, NOWHERE, DecodeStart(0, 0, empty_request_states(self._config, 1).states.tobytes())
        )
        for rows in self.sizes.buckets:
            self._step(DecodeStep(((),) * self.pool.ranks), rows).result()
        for size in parcels.SIZES:
            self.pool.commit(0, [NOWHERE] * size, None)
            if self.sizes.drafts:
                jax.block_until_ready(self.pool.compare(0, [0] * size, None))

    def run(self, command: Command) -> Any:
        match command:
            case DecodeStep():
                return self._step(command, self.sizes.bucket(max(map(len, command.ranks))))
            case Pull():
                return self._pull(command)
            case Commit():
                layers = self._staged.pop(command.parcel, None)
                return (
                    self.pool.commit(command.rank, command.pages, layers) if command.pages else None
                )
            case Compare():
                errors = self.pool.compare(
                    command.rank, command.pages, self._staged.pop(command.parcel, None)
                )
                return self._reader.submit(_worst_layers, errors)
        raise TypeError(f"a decode worker cannot run {type(command).__name__}")

    def _lower(self, each: int) -> Any:
        inputs = put(
            decode_rows({}, self.pool.ranks * each, self.sizes.context_pages),
            self.pool.mesh,
            BY_RANK,
        )
        return self.program.lower(self.leaves, self.pool.arrays, self._seats, inputs)

    def _step(self, step: DecodeStep, each: int) -> Future[list[list[StepResult]]]:
        """Only starts the step, so that the next can be prepared and queued while the device runs this one."""
        rows = {}
        for rank, own in enumerate(step.ranks):
            for i, row in enumerate(own):
                table = self._tables[rank, row.request_index]
                table[row.first_page : row.first_page + len(row.pages)] = row.pages
                rows[rank * each + i] = row, table[: row.first_page + len(row.pages)]
                if row.start:
                    self._seat(rank, row.request_index, row.start)
        inputs = put(
            decode_rows(rows, self.pool.ranks * each, self.sizes.context_pages),
            self.pool.mesh,
            BY_RANK,
        )
        self.pool.arrays, self._seats, results = self.program(
            self.leaves, self.pool.arrays, self._seats, inputs
        )

        def read() -> list[list[StepResult]]:
            found = jax.device_get(results)
            return [
                [_verified(found, rank * each + i, row) for i, row in enumerate(own)]
                for rank, own in enumerate(step.ranks)
            ]

        return self._reader.submit(read)

    def _seat(self, rank: int, request_index: int, start: DecodeStart) -> None:
        places: Any = np.full(self.pool.ranks, NOWHERE, np.int32)
        newcomers: Any = empty_request_states(self._config, self.pool.ranks)
        places[rank] = request_index
        newcomers.tokens[rank] = start.token
        newcomers.positions[rank] = start.position
        newcomers.states[rank] = np.frombuffer(start.state, newcomers.states.dtype)
        self._seats = self._seat_program(
            self._seats, *put((places, newcomers), self.pool.mesh, BY_RANK)
        )

    def _pull(self, pull: Pull) -> Future[bool] | bool:
        layout = self.pool.layout
        device = self.pool.staging_device(pull.rank)
        labels = [label for source in pull.sources for label in source.layers]
        layers = layout.layers
        if sorted(labels) != list(range(len(layers))):
            return False  # A page is one unit: every layer of every part, once.
        if device.process_index != jax.process_index():
            return True
        manifests = {
            source.address: ParcelManifest(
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


def empty_request_states(config: Config, count: int) -> decode.RequestStates:
    arrays: Any = (
        *np.zeros((2, count), np.int32),
        np.zeros((count, config.hidden_size), config.dtype),
    )
    return decode.RequestStates(*arrays)


def decode_rows(
    rows: dict[int, tuple[DecodeRow, np.ndarray]], count: int, context_pages: int
) -> decode.DecodeBatch:
    """On the host. `rows` has each row that is not padding, with its pages."""
    seats = np.full(count, NOWHERE, np.int32)
    ends = np.zeros(count, np.int32)
    tables = np.zeros((count, context_pages), np.int32)
    for i, (row, pages) in rows.items():
        seats[i] = row.request_index
        ends[i] = row.end
        tables[i, : len(pages)] = pages
    settings = settings_of([rows[i][0].sampling if i in rows else None for i in range(count)])
    return decode.DecodeBatch(seats, ends, tables, settings)  # type: ignore[arg-type]


def _verified(found: decode.DecodeOutputs, i: int, row: DecodeRow) -> StepResult:
    first = i * (1 + found.drafts.tokens.shape[1])
    tokens = (
        token_at(found.scores, first + j, row.sampling) for j in range(found.num_new_tokens[i])
    )
    drafts = (array[i, : found.num_proposed[i]].tolist() for array in found.drafts)
    return StepResult(tuple(tokens), tuple(map(Token, *drafts)))


def _worst_layers(errors: dict[str, jax.Array]) -> RowErrors:
    """Each part's last layer is the MTP layer."""
    parts = [np.asarray(part) for part in errors.values()]
    model, drafts = (
        np.concatenate([part[layers] for part in parts]) for layers in (slice(-1), slice(-1, None))
    )
    return RowErrors(model.max(0).tolist(), drafts.max(0).tolist())
