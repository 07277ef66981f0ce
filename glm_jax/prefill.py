"""Prefill as a chain of programs, one a layer, so that the host can load a later layer while an earlier one runs.

A layer computes on a scratch copy of the step's pages, which every rank has. Beside that, and independently of it, its
program keeps the pool and the scratch moving:

    program of layer:        L - 1           L           L + 1
    owner sends pages of       L           L + 1         L + 2      into the spare scratch
    computes                 L - 1           L           L + 1      on the current scratch
    owner stores rows of     L - 2         L - 1           L        into the pool

Under LayerSplit the sending is the broadcast. A layer's rows are stored one program late because XLA needs the pool
written before it is read, and the broadcast would otherwise have to wait for them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from glm_jax.batch import Batch
from glm_jax.config import INDEX, LATENT, Config
from glm_jax.forward import DirectCache, Pools
from glm_jax.kernels.linear import Index
from glm_jax.model import Glm, Layer, describe_layer, specs
from glm_jax.sampling import SamplingArrays, Scores, mask_unused, sample, score
from kvstore.layout import PageLayout
from kvstore.paged import NOWHERE, PagedCache, SlotMapping
from sharding.collectives import all_tokens, broadcast, own_tokens
from sharding.layer_split import LayerSplit
from sharding.mesh import BY_RANK, DATA, EVERYWHERE, program

SEND_PAGES = 16  # In each broadcast.
type Layers = dict[str, Any]  # For each part, a layer's number among that part's, or NOWHERE.


class Paging(NamedTuple):
    """The same on every rank. The batch's tables count scratch pages."""

    in_pool: SlotMapping  # [all tokens]
    in_scratch: SlotMapping  # [all tokens]
    earlier: (
        jax.Array
    )  # [scratch pages]: the pool's page for each scratch page that has rows of earlier steps
    earlier_count: jax.Array


class SamplingInputs(NamedTuple):
    """What the step gives back. The same on every rank."""

    next_tokens: jax.Array  # [all tokens]
    last: (
        jax.Array
    )  # [requests]: the token after which a prompt's first token is sampled, or NOWHERE
    positions: jax.Array  # [requests]: of those first tokens
    settings: SamplingArrays  # [requests]
    scores_prompt: jax.Array  # whether any request wants its prompt's log-probabilities


def cached_layers(config: Config, number: int) -> Layers:
    """What a layer reads and writes. Any number outside the layers before the MTP one has nothing."""
    if not 0 <= number < config.num_hidden_layers:
        return {LATENT: NOWHERE, INDEX: NOWHERE}
    return {LATENT: number, INDEX: describe_layer(config, number).indexer}


class ScratchCache(DirectCache):
    """Every rank's new rows go into every rank's scratch, and are kept for their owner to store."""

    def __init__(
        self, scratch: Pools, where: SlotMapping, config: Config, layout: PageLayout | None
    ) -> None:
        super().__init__(scratch, where, layout)
        self.rows = {
            part.name: self.encode(
                part.name, jnp.zeros((len(where.pages), part.width), config.dtype)
            )
            for part in config.page_layout(1).parts
        }

    def write(self, part: str, layer: Index, rows: jax.Array) -> PagedCache:
        self.rows[part] = all_tokens(self.encode(part, rows))
        return self.put(part, 0, self.rows[part])


class OwnerCache(DirectCache):
    """Stores rows in the pool of the rank that owns their layer."""

    def __init__(
        self, pools: Pools, where: SlotMapping, split: LayerSplit, layout: PageLayout | None
    ) -> None:
        super().__init__(pools, where, layout)
        self.split = split

    def write(self, part: str, layer: Index, rows: jax.Array) -> PagedCache:
        return self._store(part, layer, all_tokens(self.encode(part, rows)))

    def store(self, layers: Layers, rows: Pools) -> None:
        for part, layer in layers.items():
            self._store(part, layer, rows[part])

    def _store(self, part: str, layer: Index, rows: jax.Array) -> PagedCache:
        mine = self.split.owns(lax.axis_index(DATA), layer) & (layer != NOWHERE)
        return self.put(part, jnp.where(mine, self.split.local_layer(layer), NOWHERE), rows)


def send_pages(
    pools: Pools, scratch: Pools, layers: Layers, paging: Paging, split: LayerSplit
) -> Pools:
    """The owners' pages of `layers` into every rank's scratch. Only the step's own pages move."""

    def one_part(part: str) -> jax.Array:
        layer = layers[part]

        def one_block(i: jax.Array, scratch: jax.Array) -> jax.Array:
            at = i * SEND_PAGES + jnp.arange(SEND_PAGES)
            contents = PagedCache(pools[part], split.local_layer(layer)).pages(
                paging.earlier.at[at].get(mode="clip")
            )
            if split.ways > 1:
                contents = broadcast(contents, split.owns(lax.axis_index(DATA), layer), DATA)
            return PagedCache(scratch, 0).with_pages(at, contents).pool

        blocks = jnp.where(layer == NOWHERE, 0, -(-paging.earlier_count // SEND_PAGES))
        return lax.fori_loop(0, blocks, one_block, scratch[part])

    return {part: one_part(part) for part in pools}


class PrefillPrograms:
    """`begin`, then `layer` for each layer, then `end`. Each takes the model's leaves first."""

    def __init__(
        self,
        model: Glm,
        mesh: Mesh,
        split: LayerSplit,
        vocabulary: int,
        layout: PageLayout | None = None,
    ) -> None:
        self._structure = jax.tree.structure(model)
        self._split = split
        self._vocabulary = vocabulary
        self._layout = layout
        weights = jax.tree.leaves(specs(model))
        ranked = BY_RANK
        same = EVERYWHERE
        config = self.config = model.config
        options = model.kernels.compiler_options

        self.begin = program(
            self._begin,
            mesh,
            (weights, ranked, same, ranked, same),
            (same, ranked, same),
            [2],
            options,
        )
        inputs = (weights, ranked, same, same, ranked, same, ranked, same, same)
        outputs = (ranked, same, same, ranked, same)
        kinds = [describe_layer(config, number)[-2:] for number in range(config.num_hidden_layers)]
        programs = {
            kind: program(self._layer_of(*kind), mesh, inputs, outputs, [1, 2, 3, 4], options)
            for kind in set(kinds)
        }
        self.layers = [programs[kind] for kind in kinds]
        inputs_of_end = (weights, ranked, ranked, same, ranked, same, same)
        self.end = program(self._end, mesh, inputs_of_end, (ranked, same, same, same), [1], options)

    def numbers(self, number: int) -> tuple[Any, ...]:
        """The last argument of a layer's program: its places in the stacks, and the layers before and after it."""
        neighbours = cached_layers(self.config, number - 1), cached_layers(self.config, number + 1)
        return jax.tree.map(
            lambda n: np.array(n, np.int32), (describe_layer(self.config, number)[:3], *neighbours)
        )

    def _begin(
        self, leaves: list[jax.Array], pools: Pools, scratch: Pools, batch: Batch, paging: Paging
    ) -> Any:
        h = jax.tree.unflatten(self._structure, leaves).embed(batch.tokens)
        scratch = send_pages(pools, scratch, cached_layers(self.config, 0), paging, self._split)
        stream = h, jnp.zeros((len(h), self.config.index_topk), jnp.int32)
        return (
            scratch,
            stream,
            ScratchCache(scratch, paging.in_scratch, self.config, self._layout).rows,
        )

    def _layer_of(self, has_indexer: bool, has_experts: bool) -> Any:
        def prefill_layer(
            leaves: list[jax.Array],
            pools: Pools,
            current: Pools,
            spare: Pools,
            stream: tuple[jax.Array, jax.Array],
            rows: Pools,
            batch: Batch,
            paging: Paging,
            numbers: Any,
        ) -> Any:
            (number, indexer, feed_forward), before, after = numbers
            owner = OwnerCache(pools, paging.in_pool, self._split, self._layout)
            owner.store(before, rows)
            spare = send_pages(owner.pools, spare, after, paging, self._split)
            at = Layer(number, indexer, feed_forward, has_indexer, has_experts)
            cache = ScratchCache(current, paging.in_scratch, self.config, self._layout)
            stream = jax.tree.unflatten(self._structure, leaves).layer(*stream, at, batch, cache)
            return owner.pools, cache.pools, spare, stream, cache.rows

        return prefill_layer

    def _end(
        self,
        leaves: list[jax.Array],
        pools: Pools,
        h: jax.Array,
        rows: Pools,
        batch: Batch,
        paging: Paging,
        ends: SamplingInputs,
    ) -> tuple[Pools, Scores, jax.Array, Scores]:
        """Gives the first tokens, the states that they were sampled from, and the prompts' scores."""
        model: Glm = jax.tree.unflatten(self._structure, leaves)
        owner = OwnerCache(pools, paging.in_pool, self._split, self._layout)
        final = model.final_norm(h)
        owner.store(cached_layers(self.config, self.config.num_hidden_layers - 1), rows)

        def logits(final: jax.Array) -> jax.Array:
            return mask_unused(model.logits(final), self._vocabulary)

        rank, row = jnp.divmod(ends.last, len(final))
        last = broadcast(final[row], (rank == lax.axis_index(DATA))[:, None], DATA)
        sampled = sample(logits(last), ends.settings, ends.positions)
        next_tokens = own_tokens(ends.next_tokens.at[ends.last].set(sampled.tokens, mode="drop"))
        model.store_mtp_rows(final, next_tokens, batch, owner)

        def score_tile(_: jax.Array, final: jax.Array, next_tokens: jax.Array) -> Scores:
            return score(logits(final), next_tokens, jnp.any(ends.settings.wants_top))

        scored = batch.map_tiles(
            score_tile, final, next_tokens, live=jnp.where(ends.scores_prompt, batch.live_tiles, 0)
        )
        return owner.pools, sampled, last, jax.tree.map(all_tokens, scored)
