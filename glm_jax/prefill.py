"""Prefill as a chain of programs, one for each layer.

Between two programs the host can wait for a later layer's pages to load, or run something else.

A layer computes on a scratch copy of the step's pages, which every rank has. The same program
also keeps the pool and the scratch up to date, independently of that computation:

    program of layer:        L - 1         L         L + 1
    owner sends pages of       L         L + 1       L + 2      into the spare scratch
    computes                 L - 1         L         L + 1      on the current scratch
    owner stores rows of     L - 2       L - 1         L        into the pool

Under LayerSplit the sending is a broadcast. A layer's rows are stored one program late because XLA
needs the pool written before it is read, and the broadcast would otherwise have to wait for them.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.stages import Traced, Wrapped

from glm_jax.batch import Batch
from glm_jax.cache import (
    CacheLayers,
    EncodedRows,
    OwnerCache,
    Pools,
    PrefillPaging,
    ScratchCache,
    send_pages,
)
from glm_jax.config import INDEX, LATENT, Config
from glm_jax.kernels.linear import Index
from glm_jax.model import Activations, Glm, LayerInfo, describe_layer, specs
from glm_jax.sampling import SamplingArrays, Scores, mask_unused, sample, score
from kvstore.layout import PageLayout
from kvstore.paged import NOWHERE
from sharding.collectives import all_tokens, broadcast, own_tokens
from sharding.layer_split import LayerSplit
from sharding.mesh import BY_RANK, DATA, EVERYWHERE, abstract_on, program, put, zeros


class SamplingInputs(NamedTuple):
    """What to sample and score at the end of a step. The same on every rank."""

    next_tokens: jax.Array  # [all tokens]: the token that follows each one in its prompt
    last_rows: jax.Array  # [requests]: the row of a prompt's last token, or NOWHERE if not here
    positions: jax.Array  # [requests]: of the tokens to be sampled
    sampling: SamplingArrays  # [requests]
    # []: 0 unless a request wants its prompt's log-probabilities. The head's collectives need every
    # rank to score as many tiles, so it is the most that any rank has.
    tiles_to_score: jax.Array


class PrefillInputs(NamedTuple):
    """One step. The batch's page tables name scratch pages."""

    batch: Batch
    paging: PrefillPaging
    sampling: SamplingInputs


class Scratch(NamedTuple):
    """Two pools of one layer each, which every rank has. They swap after each layer."""

    current: Pools  # The layer that runs next.
    spare: Pools  # Receives the layer after that one.


class PrefillState(NamedTuple):
    """A step between two layers. Running a layer consumes `scratch` and `activations`."""

    inputs: PrefillInputs
    scratch: Scratch
    activations: Activations
    new_rows: EncodedRows  # The last layer's, not yet in the pool. Never donated: safe to wait on.


class PrefillOutputs(NamedTuple):
    """The same on every rank."""

    first_tokens: Scores  # [requests]
    final_states: jax.Array  # [requests, hidden]: what those tokens were sampled from
    prompt_scores: Scores  # [all tokens]: of `next_tokens`, in the tiles that were scored


class LayerIndices(NamedTuple):
    """What tells layers of one kind apart. They are arguments, so a kind compiles only once."""

    number: Index
    indexer_index: Index
    feed_forward_index: Index
    previous_layer: CacheLayers
    next_layer: CacheLayers


# How the mesh splits each field. The annotations are for arrays, hence `Any`.
_SPLIT: Any = BY_RANK
_WHOLE: Any = EVERYWHERE
_INPUT_SPECS = PrefillInputs(batch=_SPLIT, paging=_WHOLE, sampling=_WHOLE)
_STATE_SPECS = PrefillState(_INPUT_SPECS, scratch=_WHOLE, activations=_SPLIT, new_rows=_WHOLE)


def cached_layers(config: Config, number: int) -> CacheLayers:
    """The cache layers that decoder layer `number` uses. The MTP layer does not count as one."""
    if not 0 <= number < config.num_hidden_layers:
        return {LATENT: NOWHERE, INDEX: NOWHERE}
    return {LATENT: number, INDEX: describe_layer(config, number).indexer_index}


class PrefillPrograms:
    """A step is:

        state = programs.begin(pools, scratch, programs.put(inputs))
        for number in range(programs.num_layers):
            pools, state = programs.layer(number, pools, state)
        pools, outputs = programs.end(pools, state)

    The next step takes `state.scratch`. The pools are not part of the state, because other
    programs (loads from the host) replace them between two layers.
    """

    def __init__(
        self, model: Glm, mesh: Mesh, split: LayerSplit, vocab_size: int, layout: PageLayout
    ) -> None:
        """Only ids below `vocab_size`, the tokenizer's, are sampled."""
        self.config = model.config
        self.num_layers = model.config.num_hidden_layers
        self._mesh = mesh
        self._split = split
        self._vocab_size = vocab_size
        self._layout = layout
        # A flat list is much cheaper to pass to a program than the module.
        self._weights, self._structure = jax.tree.flatten(model)

        weight_specs = jax.tree.leaves(specs(model))
        compile_ = functools.partial(program, mesh=mesh, options=model.kernels.compiler_options)
        self._begin_program = compile_(
            self._begin,
            inputs=(weight_specs, BY_RANK, EVERYWHERE, _INPUT_SPECS),
            outputs=(EVERYWHERE, BY_RANK, EVERYWHERE),
            donate=[2],  # The current scratch.
        )
        self._kinds = [_kind_of(describe_layer(self.config, i)) for i in range(self.num_layers)]
        self._layer_programs: dict[str, Wrapped] = {}
        for kind in set(self._kinds):
            self._layer_programs[kind] = compile_(
                self._layer_body(describe_layer(self.config, self._kinds.index(kind))),
                inputs=(weight_specs, BY_RANK, *_STATE_SPECS, EVERYWHERE),
                outputs=(BY_RANK, EVERYWHERE, BY_RANK, EVERYWHERE),
                donate=[1, 3, 4],  # The pools, the scratch and the activations.
            )
        self._end_program = compile_(
            self._end,
            inputs=(weight_specs, BY_RANK, _STATE_SPECS),
            outputs=(BY_RANK, EVERYWHERE),
            donate=[1],  # The pools.
        )

    def new_scratch(self, num_pages: int) -> Scratch:
        def allocate(array: jax.ShapeDtypeStruct) -> jax.Array:
            return zeros(array.shape, array.dtype, self._mesh, EVERYWHERE)

        return jax.tree.map(allocate, self._scratch_shapes(num_pages))

    def put(self, inputs: PrefillInputs) -> PrefillInputs:
        """Moves a step's inputs from the host to the mesh."""
        return put(inputs, self._mesh, _INPUT_SPECS)

    def begin(self, pools: Pools, scratch: Scratch, inputs: PrefillInputs) -> PrefillState:
        """Embeds the tokens, and reads layer 0 of `pools`. Consumes `scratch`."""
        current, activations, new_rows = self._begin_program(
            self._weights, pools, scratch.current, inputs
        )
        return PrefillState(inputs, Scratch(current, scratch.spare), activations, new_rows)

    def layer(self, number: int, pools: Pools, state: PrefillState) -> tuple[Pools, PrefillState]:
        """Runs layer `number`, and reads layer `number + 1` of `pools`. Consumes `pools`."""
        layer_program = self._layer_programs[self._kinds[number]]
        pools, scratch, activations, new_rows = layer_program(
            self._weights, pools, *state, self._indices_on_mesh[number]
        )
        # Swapping inside the program would tie each donated buffer to the other one's output,
        # and XLA would have to copy both.
        scratch = Scratch(current=scratch.spare, spare=scratch.current)
        return pools, PrefillState(state.inputs, scratch, activations, new_rows)

    def end(self, pools: Pools, state: PrefillState) -> tuple[Pools, PrefillOutputs]:
        """Samples, and stores the last layer's and the MTP layer's rows. Consumes `pools`."""
        return self._end_program(self._weights, pools, state)

    def trace(self, pools: Pools, inputs: PrefillInputs) -> dict[str, Traced]:
        """Each distinct program by name, traced from shapes alone. The mesh may be abstract."""
        mesh = self._mesh
        scratch_shapes = self._scratch_shapes(len(inputs.paging.prefix_pages))
        scratch = abstract_on(scratch_shapes, mesh, EVERYWHERE)
        inputs = abstract_on(inputs, mesh, _INPUT_SPECS)
        begin = self._begin_program.trace(self._weights, pools, scratch.current, inputs)
        _, activations, new_rows = begin.out_info
        state = PrefillState(inputs, scratch, activations, new_rows)
        state = abstract_on(state, mesh, _STATE_SPECS)
        indices = abstract_on(self._layer_indices(0), mesh, EVERYWHERE)

        traced = {"prefill_begin": begin}
        for kind in dict.fromkeys(self._kinds):
            layer = self._layer_programs[kind].trace(self._weights, pools, *state, indices)
            traced[f"prefill_layer_{kind}"] = layer
        traced["prefill_end"] = self._end_program.trace(self._weights, pools, state)
        return traced

    def _scratch_shapes(self, num_pages: int) -> Scratch:
        shapes: dict[str, Any] = {}
        for part in self._layout.parts:
            shape = (1, *self._layout.block(part, num_pages))
            shapes[part.name] = jax.ShapeDtypeStruct(shape, self._layout.stored_dtype(part))
        return Scratch(shapes, shapes)

    def _layer_indices(self, number: int) -> LayerIndices:
        layer = describe_layer(self.config, number)
        indices = LayerIndices(
            number,
            layer.indexer_index,
            layer.feed_forward_index,
            previous_layer=cached_layers(self.config, number - 1),
            next_layer=cached_layers(self.config, number + 1),
        )
        return jax.tree.map(lambda index: np.array(index, np.int32), indices)

    @functools.cached_property
    def _indices_on_mesh(self) -> list[LayerIndices]:
        indices = [self._layer_indices(number) for number in range(self.num_layers)]
        return put(indices, self._mesh, EVERYWHERE)

    # The programs' bodies, which run on each device's shards.

    def _begin(
        self, weights: list[jax.Array], pools: Pools, scratch: Pools, inputs: PrefillInputs
    ) -> tuple[Pools, Activations, EncodedRows]:
        model: Glm = jax.tree.unflatten(self._structure, weights)
        paging = inputs.paging
        activations = model.first_activations(inputs.batch.tokens)
        scratch = send_pages(pools, scratch, cached_layers(self.config, 0), paging, self._split)
        # Layer 0 has no previous layer, so it stores these zeros to NOWHERE.
        no_rows = ScratchCache(scratch, paging.scratch_mapping, self._layout).new_rows
        return scratch, activations, no_rows

    def _layer_body(self, example: LayerInfo) -> Any:
        """The body of the program for all layers of the same kind as `example`."""

        def prefill_layer(
            weights: list[jax.Array],
            pools: Pools,
            inputs: PrefillInputs,
            scratch: Scratch,
            activations: Activations,
            new_rows: EncodedRows,
            indices: LayerIndices,
        ) -> tuple[Pools, Scratch, Activations, EncodedRows]:
            model: Glm = jax.tree.unflatten(self._structure, weights)
            paging = inputs.paging

            owner = OwnerCache(pools, paging.pool_mapping, self._split, self._layout)
            owner.store(indices.previous_layer, new_rows)
            spare = send_pages(owner.pools, scratch.spare, indices.next_layer, paging, self._split)

            layer = example._replace(
                number=indices.number,
                indexer_index=indices.indexer_index,
                feed_forward_index=indices.feed_forward_index,
            )
            cache = ScratchCache(scratch.current, paging.scratch_mapping, self._layout)
            activations = model.decoder_layer(activations, layer, inputs.batch, cache)
            return owner.pools, Scratch(cache.pools, spare), activations, cache.new_rows

        return prefill_layer

    def _end(
        self, weights: list[jax.Array], pools: Pools, state: PrefillState
    ) -> tuple[Pools, PrefillOutputs]:
        model: Glm = jax.tree.unflatten(self._structure, weights)
        batch, paging, requests = state.inputs
        final_states = model.final_norm(state.activations.hidden)
        owner = OwnerCache(pools, paging.pool_mapping, self._split, self._layout)
        owner.store(cached_layers(self.config, self.num_layers - 1), state.new_rows)

        def logits(final_states: jax.Array, same_on_all_ranks: bool = False) -> jax.Array:
            return mask_unused(model.logits(final_states, same_on_all_ranks), self._vocab_size)

        # Every rank samples every first token, from the state that one of them has.
        rank, row = jnp.divmod(requests.last_rows, len(final_states))
        last_states = broadcast(final_states[row], (rank == lax.axis_index(DATA))[:, None], DATA)
        last_logits = logits(last_states, same_on_all_ranks=True)
        first_tokens = sample(last_logits, requests.sampling, requests.positions)

        next_tokens = requests.next_tokens.at[requests.last_rows]
        own_next_tokens = own_tokens(next_tokens.set(first_tokens.tokens, mode="drop"))
        model.store_mtp_rows(final_states, own_next_tokens, batch, owner)

        def score_tile(_: jax.Array, final_states: jax.Array, next_tokens: jax.Array) -> Scores:
            return score(logits(final_states), next_tokens, jnp.any(requests.sampling.wants_top))

        scores = batch.map_tiles(
            score_tile, final_states, own_next_tokens, live=requests.tiles_to_score
        )
        prompt_scores = jax.tree.map(all_tokens, scores)
        return owner.pools, PrefillOutputs(first_tokens, last_states, prompt_scores)


def _kind_of(layer: LayerInfo) -> str:
    feed_forward = "experts" if layer.has_experts else "dense"
    return feed_forward if layer.has_indexer else f"{feed_forward}_shared_index"
