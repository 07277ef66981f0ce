"""Checks that no program that takes a pool copies it.

A program can alias its output to its input and still copy it in between. Such a copy shows in the
compiler's temporary buffers, which then grow with the pool. So each program is compiled for two
large pools, and neither is allocated.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Traced

from experiments.checks.result import CheckResult, Outcome, run_check
from glm_jax.checksums import checksum_programs
from glm_jax.config import Config
from glm_jax.decode import DecodePrograms
from glm_jax.forward import QUERY_TILE
from glm_jax.kernels.dense_trials import context_unit
from glm_jax.kernels.xla import Kernels
from glm_jax.model import abstract_model
from glm_jax.prefill import PrefillPrograms
from kvstore import parcels
from kvstore.collective import collective_programs
from kvstore.commit import CommitPrograms, target_pages
from kvstore.host_pool import LOAD_PAGES
from kvstore.layout import PageLayout
from kvstore.pool import Arrays, abstract_pool, load_program, read_program
from kvstore.pool_checks import padding
from serving.executor.decode import decode_rows, empty_request_states
from serving.executor.last_page import Probe
from serving.executor.packing import pack
from serving.executor.sizing import Machine, SizeOptions, size_roles
from serving.executor.socket_transport import BY_DEVICE, socket_programs
from serving.protocol.messages import BOTH_ROLES, Role
from sharding.mesh import BY_RANK, DATA, EVERYWHERE, abstract_on

POOL_TOKENS = 1 << 19  # In the smaller pool.
PARCEL = range(max(parcels.SIZES))

# The pages of a pool -> some programs, traced for such a pool, by their names.
type Tracer = Callable[[int], dict[str, Traced]]


def check(
    kernels: Kernels, config: Config, layout: PageLayout, mesh: Mesh
) -> Iterator[CheckResult]:
    """`mesh` must have a tp of 1. On several ranks, prefill's pool is split by layer."""
    for subject, tracer in PoolPrograms(kernels, config, layout, mesh).tracers().items():
        yield run_check(
            f"no copy of the pool, {subject}", functools.partial(in_place, tracer, layout)
        )


def in_place(tracer: Tracer, layout: PageLayout) -> Outcome:
    pages = POOL_TOKENS // layout.page_size
    smaller = tracer(pages)
    larger = tracer(2 * pages)
    growth = {
        name: _temporary_bytes(larger[name]) - _temporary_bytes(smaller[name]) for name in smaller
    }
    layer_bytes = pages * min(map(layout.layer_bytes, layout.parts))
    by_program = ", ".join(f"{name} {num_bytes:,}" for name, num_bytes in growth.items())
    detail = f"as the smallest layer grows by {layer_bytes:,} bytes, buffers do by: {by_program}"
    return Outcome(max(growth.values()) < layer_bytes / 2, detail)


def _temporary_bytes(traced: Traced) -> int:
    memory: Any = traced.lower().compile().memory_analysis()
    return memory.temp_size_in_bytes


class PoolPrograms:
    """The engine's own programs, for small steps at a fixed context."""

    def __init__(self, kernels: Kernels, config: Config, layout: PageLayout, mesh: Mesh) -> None:
        self._mesh = mesh
        self._ranks = mesh.shape[DATA]
        self._model = abstract_model(config, mesh, kernels)
        context = min(8 * context_unit(config), config.max_position_embeddings)
        options = SizeOptions(
            page_size=layout.page_size,
            context_length=context,
            max_total_tokens=context + layout.page_size,
            chunked_prefill_size=2 * QUERY_TILE * self._ranks,
            max_running_requests=2 * self._ranks,
            kv_cache_dtype="fp8" if any(part.fp8 for part in layout.parts) else "auto",
        )
        unlimited = 1 << 50
        is_cpu = mesh.devices.flat[0].platform == "cpu"
        machine = Machine(
            host_bytes=unlimited,
            device_bytes=None if is_cpu else unlimited,
            needs_packed_rows=kernels.needs_packed_rows,
        )
        self._sizes = size_roles(BOTH_ROLES, config, self._ranks, 1, options, machine)
        self._layout = self._sizes["decode"].layout

    def tracers(self) -> dict[str, Tracer]:
        return {
            "decode": self._decode,
            "prefill": self._prefill,
            "reads and loads": self._read_and_load,
            "checksums": self._checksums,
            "parcels from another mesh": self._socket_parcels,
            "parcels on one mesh": self._collective_parcels,
            "the check of the last page": self._last_page,
        }

    def _decode(self, pages: int) -> dict[str, Traced]:
        sizes = self._sizes["decode"]
        config = self._model.config
        requests = self._ranks * sizes.buckets[-1]
        states = empty_request_states(config, requests)
        rows = decode_rows({}, requests, sizes.context_pages)
        programs = DecodePrograms(
            self._model, self._mesh, config.vocab_size, sizes.layout, sizes.drafts
        )
        return programs.trace(self._pool("decode", pages), states, rows)

    def _prefill(self, pages: int) -> dict[str, Traced]:
        sizes = self._sizes["prefill"]
        vocab_size = self._model.config.vocab_size
        programs = PrefillPrograms(
            self._model, self._mesh, sizes.split, vocab_size, sizes.layout, sizes.broadcast_buckets
        )
        inputs = pack([], self._ranks, sizes.buckets[-1], sizes).inputs
        return programs.trace(self._pool("prefill", pages), inputs)

    def _read_and_load(self, pages: int) -> dict[str, Traced]:
        pool = self._pool("prefill", pages)
        traced = {"read": self._read(pool)}
        where = (np.zeros((), np.int32), np.zeros(LOAD_PAGES, np.int32))
        where = abstract_on(where, self._mesh, EVERYWHERE)
        for part in self._layout.parts:
            arrays = {}
            contents = {}
            for array in self._layout.arrays_of(part):
                shape = (self._ranks * LOAD_PAGES, *array.page_shape)
                arrays[array.name] = pool[array.name]
                contents[array.name] = jax.ShapeDtypeStruct(shape, array.dtype)
            contents = abstract_on(contents, self._mesh, BY_RANK)
            traced[f"{part.name} load"] = load_program(self._mesh).trace(arrays, *where, contents)
        return traced

    def _checksums(self, pages: int) -> dict[str, Traced]:
        split = self._sizes["prefill"].split
        programs = checksum_programs(self._model, self._mesh, self._layout, split)
        return programs.trace(self._pool("prefill", pages), by_layer=True)

    def _socket_parcels(self, pages: int) -> dict[str, Traced]:
        shapes = self._pool("decode", len(PARCEL))
        staged = abstract_on(shapes, self._mesh, BY_DEVICE)
        return self._commit_and_compare(socket_programs(self._layout, self._mesh), staged, pages)

    def _collective_parcels(self, pages: int) -> dict[str, Traced]:
        programs = collective_programs(self._layout, self._sizes["prefill"].split, self._mesh)
        return self._commit_and_compare(programs, self._pool("prefill", len(PARCEL)), pages)

    def _last_page(self, pages: int) -> dict[str, Traced]:
        traced: dict[str, Traced] = {}
        model = self._model
        for role in BOTH_ROLES:
            probe = Probe(self._layout, self._mesh, model.kernels, model.config, role == "prefill")
            rows, queries = abstract_on(probe.random_inputs(), self._mesh, EVERYWHERE)
            pool = self._pool(role, pages)
            traced[f"{role}'s write"] = probe.write.trace(pool, rows)
            traced[f"{role}'s read"] = probe.read.trace(pool, rows, queries)
        return traced

    def _read(self, pool: Arrays) -> Traced:
        pages = abstract_on(np.array(PARCEL, np.int32), self._mesh, EVERYWHERE)
        return read_program(self._mesh).trace(pool, pages)

    def _commit_and_compare(
        self, programs: CommitPrograms, staged: Arrays, pages: int
    ) -> dict[str, Traced]:
        targets = abstract_on(target_pages(self._ranks, 0, PARCEL), self._mesh, BY_RANK)
        table = abstract_on(padding(len(PARCEL)), self._mesh, EVERYWHERE)
        arguments = (self._pool("decode", pages), targets, staged)
        return {
            "commit": programs.commit.trace(*arguments),
            "compare": programs.compare.trace(*arguments, table),
        }

    def _pool(self, role: Role, pages: int) -> Arrays:
        return abstract_pool(self._layout, self._sizes[role].split, self._mesh, pages)
