"""Takes requests' penalties and masks to the device."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from glm_jax.rows import write_rows
from glm_jax.steering import Masks, PenaltyTables, mask_shapes, table_shapes
from kvstore.paged import NOWHERE
from serving.protocol.sampling import PenaltyState
from sharding.mesh import BY_RANK, DATA, EVERYWHERE, program, put, zeros_like


class DeviceSteering:
    """With `spec` BY_RANK each rank has its own rows, and with EVERYWHERE all have the same."""

    def __init__(self, mesh: Mesh, spec: PartitionSpec, num_requests: int, vocab_size: int) -> None:
        """`num_requests` is for one rank."""
        self._mesh = mesh
        self._spec = spec
        self._vocab_size = vocab_size
        self._ranks = mesh.shape[DATA] if spec == BY_RANK else 1
        self.tables = zeros_like(table_shapes(self._ranks * num_requests, vocab_size), mesh, spec)
        self._write = program(write_rows, mesh, (spec, spec, EVERYWHERE), spec, donate=[0])
        self._no_masks: dict[int, Masks] = {}

    def warm_up(self) -> None:
        self.set_penalties(0, NOWHERE, PenaltyState())

    def set_penalties(self, rank: int, table_row: int, state: PenaltyState) -> None:
        # Every rank is given the new row. The others have no place for it, and drop it.
        table_rows = np.full(self._ranks, NOWHERE, np.int32)
        table_rows[rank] = table_row
        self.tables = self._write(
            self.tables,
            put(table_rows, self._mesh, self._spec),
            put(penalty_row(state, self._vocab_size), self._mesh, EVERYWHERE),
        )

    def masks(self, num_rows: int, rows: Mapping[int, np.ndarray]) -> Masks:
        """`rows` has the bytes of those rows that are masked, as far as this host holds them."""
        if rows:
            return put(mask_arrays(num_rows, rows, self._vocab_size), self._mesh, self._spec)
        if num_rows not in self._no_masks:
            no_masks = mask_arrays(num_rows, {}, self._vocab_size)
            self._no_masks[num_rows] = put(no_masks, self._mesh, self._spec)
        return self._no_masks[num_rows]


def penalty_row(state: PenaltyState, vocab_size: int) -> PenaltyTables:
    """Tables of one row, on the host."""
    penalties = state.penalties
    tables = _host_zeros(table_shapes(1, vocab_size))
    tables.presence[0] = penalties.presence
    tables.frequency[0] = penalties.frequency
    tables.repetition[0] = penalties.repetition
    for token, bias in penalties.logit_bias:
        tables.bias[0, token] = bias
    tables.in_prompt[0, list(state.prompt)] = True
    np.add.at(tables.counts[0], list(state.output), 1)
    for token, position in state.earliest:
        tables.earliest[0, token] = position
    return tables


def mask_arrays(num_rows: int, rows: Mapping[int, np.ndarray], vocab_size: int) -> Masks:
    """On the host. A mask is as wide as the tokenizer, which may differ from the model."""
    masks = _host_zeros(mask_shapes(num_rows, vocab_size))
    for row, bits in rows.items():
        width = min(len(bits), masks.bits.shape[1])
        masks.bits[row, :width] = bits[:width]
        masks.is_masked[row] = True
    return masks


def _host_zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), shapes)
