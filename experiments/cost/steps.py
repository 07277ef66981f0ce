"""Estimates of whole steps: the engine's programs, counted on the inputs that it would give them.

Sampling is greedy, with no penalty or constraint. The host is taken to keep ahead of the devices.
"""

import collections
import functools
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.stages import Traced

from experiments.cost.count import Estimate, ProgramCounter
from experiments.cost.stand_ins import stand_ins
from experiments.tracing import SlicePrograms
from glm_jax.decode import DecodeBatch, RequestStates
from glm_jax.forward import QUERY_TILE
from glm_jax.model import Activations
from glm_jax.prefill import LayerIndices, PrefillInputs
from glm_jax.steering import Masks
from kvstore.labels import LabelledPages, Relabel
from kvstore.paged import NOWHERE
from kvstore.pool_checks import RowTable, call_tables, labels_to_add, pages_to_check, rows_to_add
from serving.executor.decode import decode_rows, empty_request_states
from serving.executor.packing import pack, tiles_of
from serving.executor.steering import mask_arrays
from serving.protocol.messages import Role
from serving.protocol.sampling import Sampling
from serving.scheduler.commands import Chunk, DecodeRow
from sharding.arithmetic import ceil_div

GREEDY = Sampling(temperature=0)


class StepEstimator:
    def __init__(self, programs: SlicePrograms) -> None:
        self.programs = programs
        self._counters: dict[ClosedJaxpr, ProgramCounter] = {}
        self._checksum_programs = functools.cache(programs.checksums)

    def decode_step(self, streams: int, context: int) -> Estimate:
        """A step of `streams` requests, spread evenly over the ranks, each at `context` tokens."""
        programs = self.programs
        sizes = programs.sizes["decode"]
        rows_per_rank = sizes.bucket(ceil_div(streams, programs.ranks))
        pages = np.arange(ceil_div(context, sizes.layout.page_size))
        rows = {}
        for stream in range(streams):
            index, rank = divmod(stream, programs.ranks)
            row = DecodeRow(index, context + sizes.drafts + 2, GREEDY, slots=())
            rows[rank * rows_per_rank + index] = (row, pages)
        num_rows = programs.ranks * rows_per_rank
        states = empty_request_states(programs.config, programs.ranks * sizes.buckets[-1])
        states.positions[:] = context - 1 - sizes.drafts
        known = {
            DecodeBatch: decode_rows(rows, num_rows, sizes.context_pages),
            RequestStates: states,
            Masks: mask_arrays(num_rows * (1 + sizes.drafts), {}, programs.config.vocab_size),
        }
        estimate = Estimate()
        for program in programs.decode(rows_per_rank).values():
            program_estimate, _ = self._count(program, known, streams / num_rows)
            estimate.include(program_estimate)
        return estimate

    def prefill(self, cached: int, new: int) -> Estimate:
        """All the steps that compute `new` tokens of one request after its `cached` ones."""
        step = self.programs.sizes["prefill"].step
        estimate = Estimate()
        for start in range(cached, cached + new, step):
            estimate.include(self._prefill_step(start, min(step, cached + new - start)))
        estimate.include(self.prefill_checksums(cached, new))
        return estimate

    def prefill_checksums(self, cached: int, new: int) -> Estimate:
        """The part of `prefill` that checks what each step read, and adds what it wrote."""
        sizes = self.programs.sizes["prefill"]
        estimate = Estimate()
        for start in range(cached, cached + new, sizes.step):
            pages = self._pages("prefill", min(start + sizes.step, cached + new))
            written = rows_to_add(pages, start, sizes.layout.page_size)
            estimate.include(self.check("prefill", start))
            estimate.include(self._checksum_calls("prefill", "add_checksums", written))
        return estimate

    def check(self, role: Role, num_tokens: int) -> Estimate:
        """A check of so many tokens' pages on every rank."""
        page_size = self.programs.sizes[role].layout.page_size
        table = pages_to_check([self._pages(role, num_tokens)], page_size)
        return self._checksum_calls(role, "check", table)

    def final_rows(self, streams: int) -> Estimate:
        """The part of `decode_step` that adds its rows to the checksums, if it ran by itself."""
        sizes = self.programs.sizes["decode"]
        program = self.programs.add_rows(sizes.bucket(ceil_div(streams, self.programs.ranks)))
        estimate, _ = self._count(program, known={}, live_share=1)
        return estimate

    def relabel(self, num_pages: int) -> Estimate:
        page_size = self.programs.sizes["decode"].layout.page_size
        table = labels_to_add([Relabel(slot, 0, 0) for slot in range(num_pages)], page_size)
        return self._checksum_calls("decode", "add_checksums", table)

    def _pages(self, role: Role, num_tokens: int) -> LabelledPages:
        slots = tuple(range(ceil_div(num_tokens, self.programs.sizes[role].layout.page_size)))
        return LabelledPages(slots, labels=slots, num_rows=num_tokens)

    def _checksum_calls(self, role: Role, name: str, table: RowTable) -> Estimate:
        program = self._checksum_programs(role)[f"{role}_{name}"]
        (pool, all_ranks_table), _ = program.args_info
        estimate = Estimate()
        for call_table in call_tables([table], all_ranks_table.shape[0] // self.programs.ranks):
            arguments = [*jax.tree.leaves(pool), call_table]
            call_estimate, _ = self._counter(program).count(arguments, stand_ins={})
            estimate.include(call_estimate)
        return estimate

    def _prefill_step(self, start: int, num_tokens: int) -> Estimate:
        programs = self.programs
        sizes = programs.sizes["prefill"]
        slots = tuple(range(ceil_div(start + num_tokens, sizes.layout.page_size)))
        chunk = Chunk((0,) * num_tokens, start, slots, GREEDY)
        tiles = sizes.bucket(ceil_div(tiles_of(chunk), programs.ranks))
        inputs = pack([chunk], programs.ranks, tiles, sizes).inputs
        traced = programs.prefill(inputs)
        live_share = num_tokens / (programs.ranks * tiles * QUERY_TILE)

        estimate = Estimate()
        masks = mask_arrays(len(inputs.sampling.positions), {}, programs.config.vocab_size)
        known: dict[type, Any] = {PrefillInputs: inputs, Masks: masks}
        for name, indices, times in self._chain():
            known[LayerIndices] = indices
            program_estimate, results = self._count(traced[name], known, live_share)
            estimate.include(program_estimate, times)
            for result in results:
                if isinstance(result, Activations):
                    known[Activations] = result
        return estimate

    def _chain(self) -> list[tuple[str, LayerIndices | None, int]]:
        """A step's distinct programs, each with its arguments and how often it runs.

        All ranks wait for a layer's owner, so the counted device is made the owner of every layer.
        """
        prefill = self.programs.prefill_programs
        times = collections.Counter[tuple[str, tuple[int, ...]]]()
        examples = {}
        for number in range(prefill.num_layers):
            name, indices = prefill.layer_call(number)
            owned = jax.tree.map(lambda index: np.where(index == NOWHERE, index, 0), indices)
            key = (name, tuple(map(int, jax.tree.leaves(owned))))
            times[key] += 1
            examples[key] = owned
        layers = [(key[0], examples[key], count) for key, count in times.items()]
        return [("prefill_begin", None, 1), *layers, ("prefill_end", None, 1)]

    def _counter(self, program: Traced) -> ProgramCounter:
        if program.jaxpr not in self._counters:
            mesh = self.programs.mesh
            counter = ProgramCounter(program.jaxpr, dict(mesh.shape), self.programs.chip.rates)
            self._counters[program.jaxpr] = counter
        return self._counters[program.jaxpr]

    def _count(
        self, program: Traced, known: dict[type, Any], live_share: float
    ) -> tuple[Estimate, tuple[Any, ...]]:
        """`known` has the values of the program's arguments of each type."""
        arguments = jax.tree.map(
            lambda argument: known.get(type(argument), argument),
            program.args_info,
            is_leaf=lambda argument: type(argument) in known,
        )
        typical = stand_ins(self.programs.config, live_share)
        estimate, results = self._counter(program).count(jax.tree.leaves(arguments), typical)
        return estimate, jax.tree.unflatten(jax.tree.structure(program.out_info), results)
