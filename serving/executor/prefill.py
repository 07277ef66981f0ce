"""Runs prefill's commands."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh

from glm_jax.model import Glm
from glm_jax.prefill import PrefillPrograms, cached_layers
from kvstore import parcels
from kvstore.host_pool import HostPool, LayerwiseLoad
from kvstore.host_tier import PageCopy
from kvstore.layout import Part
from kvstore.paged import NOWHERE
from kvstore.pool import DevicePool
from kvstore.transfer import Transfer
from serving.executor.base import token_at
from serving.executor.packing import pack, tiles_of
from serving.executor.sizing import Sizes
from serving.protocol.sampling import Token
from serving.scheduler.commands import Command, Export, PrefillStep, Source, WriteBack

LAYERS_AHEAD = (
    2  # Of the device, while loading. A load's blocks stay in memory until their write has run.
)


class PrefillExecutor:
    load_type: type[LayerwiseLoad] = LayerwiseLoad

    def __init__(
        self, model: Glm, mesh: Mesh, sizes: Sizes, vocabulary: int, transfer: Transfer
    ) -> None:
        config = model.config
        layout = sizes.layout
        self.sizes = sizes
        self.transfer = transfer
        self.pool = DevicePool(layout, sizes.split, mesh, sizes.pages)
        self.host_pool = HostPool(self.pool, sizes.host_pages)
        self.programs = PrefillPrograms(model, mesh, sizes.split, vocabulary, layout)
        self.scratch = self.programs.new_scratch(sizes.scratch_pages)
        # What each program is the first to read: `begin`, then each layer's.
        numbered = [cached_layers(config, i) for i in range(config.num_hidden_layers + 1)]
        self._reads = [
            [(p, int(n[p.name])) for p in layout.parts if n[p.name] != NOWHERE] for n in numbered
        ]
        # Without LayerSplit every rank has every layer, and the ranks share the sending in the same way.
        self._senders = [mesh.devices[layer % self.pool.ranks, 0] for _, layer in layout.layers]

    def sources(self, addresses: Sequence[str]) -> tuple[Source, ...]:
        """Given each process's transfer address, who sends which layers."""
        sources = (
            Source(address, self._sent_by(process)) for process, address in enumerate(addresses)
        )
        return tuple(source for source in sources if source.layers)

    def warm_up(self) -> None:
        for tiles in self.sizes.buckets:
            self._step(
                PrefillStep(
                    (), PageCopy((NOWHERE,), (0,)) if self.sizes.host_pages else PageCopy()
                ),
                tiles,
            )
        for size in parcels.SIZES:
            self.pool.read([0] * size)

    def run(self, command: Command) -> Any:
        match command:
            case PrefillStep():
                return self._step(
                    command,
                    self.sizes.bucket(-(-sum(map(tiles_of, command.chunks)) // self.pool.ranks)),
                )
            case WriteBack():
                return self.host_pool.write_back(command.copy)
            case Export():
                return self._export(command)
        raise TypeError(f"a prefill worker cannot run {type(command).__name__}")

    def _step(self, step: PrefillStep, tiles: int) -> list[list[Token]]:
        pool = self.pool
        programs = self.programs
        load = self.load_type(
            self.host_pool, step.load, [*itertools.chain(*self._reads), *pool.layout.layers]
        )
        packed = pack(step.chunks, pool.ranks, tiles, self.sizes)
        inputs = programs.put(packed.inputs)

        def await_loads(read: list[tuple[Part, int]]) -> None:
            for part, layer in read:
                load.await_layer(part, layer)

        await_loads(self._reads[0])
        state = programs.begin(pool.arrays, self.scratch, inputs)
        dispatched: deque[Any] = deque()
        for number in range(programs.num_layers):
            await_loads(self._reads[number + 1])
            pool.arrays, state = programs.layer(number, pool.arrays, state)
            if step.load.host:
                dispatched.append(state.new_rows)
                if len(dispatched) > LAYERS_AHEAD:
                    jax.block_until_ready(dispatched.popleft())
        self.scratch = state.scratch
        load.finish()
        pool.arrays, outputs = programs.end(pool.arrays, state)

        sampled, states, scored = jax.device_get(outputs)
        results = []
        for i, (chunk, at) in enumerate(zip(step.chunks, packed.chunk_rows, strict=True)):
            samples = chunk.next_token is None
            prompt = at[: len(at) - samples].tolist() if chunk.scores_prompt else []
            results.append([token_at(scored, row, chunk.sampling) for row in prompt])
            results[-1] += [
                replace(token_at(sampled, i, chunk.sampling), state=states[i].tobytes())
            ] * samples
        return results

    def _export(self, export: Export) -> None:
        parts = self.pool.read(export.pages)
        layers = self.pool.layout.layers
        arrays = []
        labels = self._sent_by(jax.process_index())
        for i in labels:
            part, layer = layers[i]
            shards = parts[part.name][self.pool.split.local_layer(layer)].addressable_shards
            arrays.append(next(shard.data for shard in shards if shard.device == self._senders[i]))
        if arrays:
            self.transfer.offer(export.parcel, labels, arrays, export.seconds)

    def _sent_by(self, process: int) -> tuple[int, ...]:
        return tuple(i for i, device in enumerate(self._senders) if device.process_index == process)
