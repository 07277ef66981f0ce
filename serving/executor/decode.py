"""Runs decode's commands."""

from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from glm_jax.checksums import checksum_programs
from glm_jax.config import Config
from glm_jax.decode import (
    DecodeBatch,
    DecodeOutputs,
    RequestStates,
    add_request_program,
    decode_program,
)
from glm_jax.model import Glm
from kvstore.labels import DamagedSlots, ticket_label
from kvstore.paged import NOWHERE
from kvstore.pool import DevicePool
from kvstore.pool_checks import Findings, PoolChecks, labels_to_add, pages_to_check
from serving.executor import compiler_options
from serving.executor.parcels import ParcelExecutor
from serving.executor.sampling import sampling_arrays, token_at
from serving.executor.sizing import Sizes
from serving.executor.transport import Importer
from serving.protocol.sampling import Sampling, Token
from serving.scheduler.commands import (
    Check,
    DecodeCommand,
    DecodeRow,
    DecodeStart,
    DecodeStep,
    StepResult,
)
from sharding.mesh import BY_RANK, local_ranks, put


class DecodeExecutor:
    def __init__(
        self, model: Glm, pool: DevicePool, sizes: Sizes, vocab_size: int, importer: Importer
    ) -> None:
        self.sizes = sizes
        self.pool = pool
        options = compiler_options.for_decode(next(iter(local_ranks(pool.mesh))))
        self.program = decode_program(
            model, pool.mesh, vocab_size, sizes.layout, sizes.drafts, options
        )
        self._add_request_program = add_request_program(pool.mesh)
        self._config = model.config
        self._weights = jax.tree.leaves(model)  # A list is much cheaper to pass than the module.

        # Both are indexed by rank and request index.
        requests_per_rank = sizes.buckets[-1]
        states = empty_request_states(model.config, pool.ranks * requests_per_rank)
        self._request_states = put(states, pool.mesh, BY_RANK)
        self._page_tables = np.zeros((pool.ranks, requests_per_rank, sizes.context_pages), np.int32)

        self._reader = ThreadPoolExecutor(1, "decode-results")  # One thread keeps ends in order.
        self._parcels = ParcelExecutor(pool, importer, self._reader)
        self._checks = PoolChecks(
            pool, checksum_programs(model, pool.mesh, pool.layout, pool.split)
        )

    def compile_steps(self, threads: ThreadPoolExecutor) -> list[Future[Compiled]]:
        """Starts to compile the step of each size. It runs nothing on the mesh."""
        return [threads.submit(self._lower(rows).compile) for rows in self.sizes.buckets]

    def warm_up(self) -> None:
        no_state = empty_request_states(self._config, 1).states.tobytes()
        self._add_request(0, NOWHERE, DecodeStart(token=0, position=0, state=no_state))
        empty_step = DecodeStep(ranks=((),) * self.pool.ranks)
        for rows in self.sizes.buckets:
            self._step(empty_step, rows).result()
        self._checks.warm_up(by_layer=False)
        self._parcels.warm_up(compares=self.sizes.drafts > 0)  # The monitor needs drafts.

    def run(self, command: DecodeCommand) -> object:
        """Gives the command's result, or a `Future` of it."""
        if isinstance(command, DecodeStep):
            return self._step(command, self.sizes.bucket(max(map(len, command.ranks))))
        if isinstance(command, Check):
            return self._check(command)
        return self._parcels.run(command)

    def _check(self, check: Check) -> Future[list[DamagedSlots]]:
        page_size = self.sizes.layout.page_size
        findings = Findings(self.pool.ranks)
        self._checks.add([labels_to_add(relabels, page_size) for relabels in check.relabels])
        self._checks.check([pages_to_check(pages, page_size) for pages in check.pages], findings)
        return self._reader.submit(findings.by_rank)

    def _lower(self, rows_per_rank: int) -> Lowered:
        batch = decode_rows({}, self.pool.ranks * rows_per_rank, self.sizes.context_pages)
        batch = put(batch, self.pool.mesh, BY_RANK)
        return self.program.lower(self._weights, self.pool.arrays, self._request_states, batch)

    def _step(self, step: DecodeStep, rows_per_rank: int) -> Future[list[list[StepResult]]]:
        """It only starts the step, so that the next is prepared while the device runs this one."""
        rows = {}
        for rank, rank_rows in enumerate(step.ranks):
            for index, row in enumerate(rank_rows, start=rank * rows_per_rank):
                rows[index] = (row, self._updated_page_table(rank, row))
                if row.start:
                    self._add_request(rank, row.request_index, row.start)
        batch = decode_rows(rows, self.pool.ranks * rows_per_rank, self.sizes.context_pages)
        batch = put(batch, self.pool.mesh, BY_RANK)
        self.pool.arrays, self._request_states, outputs = self.program(
            self._weights, self.pool.arrays, self._request_states, batch
        )
        return self._reader.submit(_read_results, step, rows_per_rank, outputs)

    def _updated_page_table(self, rank: int, row: DecodeRow) -> np.ndarray:
        """All of the request's pages: those from earlier steps, and the row's."""
        table = self._page_tables[rank, row.request_index]
        end = row.first_page + len(row.slots)
        table[row.first_page : end] = row.slots
        return table[:end]

    def _add_request(self, rank: int, request_index: int, start: DecodeStart) -> None:
        indices = np.full(self.pool.ranks, NOWHERE, np.int32)
        indices[rank] = request_index
        # Every rank is given the new state. The others have no index for it, and drop it.
        new = empty_request_states(self._config, self.pool.ranks)
        new.tokens[:] = start.token
        new.positions[:] = start.position
        new.states[:] = np.frombuffer(start.state, self._config.dtype)
        arguments = put((indices, new), self.pool.mesh, BY_RANK)
        self._request_states = self._add_request_program(self._request_states, *arguments)


def empty_request_states(config: Config, count: int) -> RequestStates:
    """On the host."""
    tokens = np.zeros(count, np.int32)
    positions = np.zeros(count, np.int32)
    states = np.zeros((count, config.hidden_size), config.dtype)
    return RequestStates(tokens, positions, states)  # type: ignore[arg-type]


def decode_rows(
    rows: dict[int, tuple[DecodeRow, np.ndarray]], count: int, context_pages: int
) -> DecodeBatch:
    """A batch of `count` rows, on the host. `rows` has those that are not padding, with pages."""
    request_indices = np.full(count, NOWHERE, np.int32)
    max_lengths = np.zeros(count, np.int32)
    tables = np.zeros((count, context_pages), np.int32)
    first_labels = np.zeros(count, np.uint32)
    sampling: list[Sampling | None] = [None] * count
    for index, (row, pages) in rows.items():
        request_indices[index] = row.request_index
        max_lengths[index] = row.max_length
        tables[index, : len(pages)] = pages
        first_labels[index] = ticket_label(row.ticket, page=0)
        sampling[index] = row.sampling
    arrays = (request_indices, max_lengths, tables, first_labels.view(np.int32))
    return DecodeBatch(*arrays, sampling_arrays(sampling))  # type: ignore[arg-type]


def _read_results(
    step: DecodeStep, rows_per_rank: int, outputs: DecodeOutputs
) -> list[list[StepResult]]:
    outputs = jax.device_get(outputs)
    results = []
    for rank, rows in enumerate(step.ranks):
        numbered = enumerate(rows, start=rank * rows_per_rank)
        results.append([_result_at(outputs, index, row.sampling) for index, row in numbered])
    return results


def _result_at(outputs: DecodeOutputs, index: int, sampling: Sampling) -> StepResult:
    samples_per_row = 1 + outputs.drafts.tokens.shape[1]
    first = index * samples_per_row
    kept = range(first, first + outputs.num_new_tokens[index])
    tokens = tuple(token_at(outputs.scores, sample, sampling) for sample in kept)
    proposed = outputs.num_proposed[index]
    draft_ids = outputs.drafts.tokens[index, :proposed].tolist()
    draft_logprobs = outputs.drafts.logprobs[index, :proposed].tolist()
    return StepResult(tokens, tuple(map(Token, draft_ids, draft_logprobs)))
