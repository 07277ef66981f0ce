"""The engine's own programs for a TPU slice, traced from shapes alone."""

import functools
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Traced

from experiments.capacity import Slice, choose_tp
from glm_jax.checksums import checksum_programs
from glm_jax.config import Config
from glm_jax.decode import DecodePrograms
from glm_jax.model import abstract_model
from glm_jax.prefill import PrefillInputs, PrefillPrograms
from glm_jax.scratch import Broadcast
from kvstore import parcels
from kvstore.checksums import Checksums
from kvstore.collective import collective_programs
from kvstore.commit import target_pages
from kvstore.paged import RowMapping
from kvstore.pool import Arrays, abstract_pool, read_program
from kvstore.pool_checks import padding
from serving.executor.decode import decode_rows, empty_request_states
from serving.executor.sizing import SizeOptions
from serving.protocol.messages import Role
from sharding.mesh import BY_RANK, EVERYWHERE, abstract_on, program


class SlicePrograms:
    """One role, or both, on a mesh that covers `tpu_slice`. By default the planner picks `tp`."""

    def __init__(
        self,
        roles: Sequence[Role],
        config: Config,
        tpu_slice: Slice,
        options: SizeOptions,
        tp: int | None = None,
    ) -> None:
        self.config = config
        self.chip = tpu_slice.chip
        self.tp = choose_tp(roles, config, tpu_slice, options, tp)
        self.ranks = tpu_slice.devices // self.tp
        self.sizes = tpu_slice.size_roles(roles, config, self.tp, options)
        self._abstract_mesh = self.chip.mesh(self.ranks, self.tp)
        self.mesh = cast(Mesh, self._abstract_mesh)  # Tracing needs only a mesh's shape.
        kernels = tpu_slice.choose_kernels(config, options.page_size)
        self._model = abstract_model(config, self._abstract_mesh, kernels)

    @functools.cached_property
    def prefill_programs(self) -> PrefillPrograms:
        sizes = self.sizes["prefill"]
        vocab_size = self.config.vocab_size
        return PrefillPrograms(
            self._model, self.mesh, sizes.split, vocab_size, sizes.layout, sizes.broadcast_buckets
        )

    def prefill(
        self, inputs: PrefillInputs, broadcast: Broadcast | None = None
    ) -> dict[str, Traced]:
        """The programs of the step that `pack` gave these `inputs` for, by name."""
        with jax.sharding.use_abstract_mesh(self._abstract_mesh):
            return self.prefill_programs.trace(self._pool("prefill"), inputs, broadcast)

    def decode(self, rows_per_rank: int) -> dict[str, Traced]:
        """The programs of a step, by name."""
        sizes = self.sizes["decode"]
        states = empty_request_states(self.config, self.ranks * sizes.buckets[-1])
        rows = decode_rows({}, self.ranks * rows_per_rank, sizes.context_pages)
        with jax.sharding.use_abstract_mesh(self._abstract_mesh):
            return self._decode_programs.trace(self._pool("decode"), states, rows)

    def handoff(self) -> dict[Role, dict[str, Traced]]:
        """The programs that take the largest parcel from prefill's pool to decode's."""
        mesh = self.mesh
        prefill = self.sizes["prefill"]
        pages = range(max(parcels.SIZES))
        source_pages = abstract_on(np.array(pages, np.int32), mesh, EVERYWHERE)
        targets = abstract_on(target_pages(self.ranks, 0, pages), mesh, BY_RANK)
        programs = collective_programs(prefill.layout, prefill.split, mesh)
        with jax.sharding.use_abstract_mesh(self._abstract_mesh):
            read = read_program(mesh).trace(self._pool("prefill"), source_pages)
            parcel = abstract_on(read.out_info, mesh, BY_RANK)
            commit = programs.commit.trace(self._pool("decode"), targets, parcel)
            table = abstract_on(padding(len(pages)), mesh, EVERYWHERE)
            compare = programs.compare.trace(self._pool("decode"), targets, parcel, table)
        return {
            "prefill": {"handoff_read": read},
            "decode": {"handoff_commit": commit, "handoff_compare": compare},
        }

    def checksums(self, role: Role) -> dict[str, Traced]:
        """The programs that add to the checksums of the role's pool and check them, by name."""
        sizes = self.sizes[role]
        programs = checksum_programs(self._model, self.mesh, sizes.layout, sizes.split)
        with jax.sharding.use_abstract_mesh(self._abstract_mesh):
            traced = programs.trace(self._pool(role), by_layer=role == "prefill")
        return {f"{role}_{name}": trace for name, trace in traced.items()}

    def add_rows(self, rows_per_rank: int) -> Traced:
        """The part of a decode step that adds its rows to the checksums."""
        sizes = self.sizes["decode"]
        numbers = np.zeros(self.ranks * rows_per_rank * (1 + sizes.drafts), np.int32)
        arguments = abstract_on((RowMapping(numbers, numbers), numbers), self.mesh, BY_RANK)  # type: ignore[arg-type]
        add_rows = program(Checksums(sizes.layout).add_rows, self.mesh, BY_RANK, BY_RANK)
        with jax.sharding.use_abstract_mesh(self._abstract_mesh):
            return add_rows.trace(self._pool("decode"), *arguments)

    def lower(self, traced: Traced) -> str:
        with jax.sharding.use_abstract_mesh(self._abstract_mesh):
            return traced.lower(lowering_platforms=("tpu",)).as_text()

    @functools.cached_property
    def _decode_programs(self) -> DecodePrograms:
        sizes = self.sizes["decode"]
        vocab_size = self.config.vocab_size
        return DecodePrograms(self._model, self.mesh, vocab_size, sizes.layout, sizes.drafts)

    def _pool(self, role: Role) -> Arrays:
        sizes = self.sizes[role]
        return abstract_pool(sizes.layout, sizes.split, self.mesh, sizes.pages)
