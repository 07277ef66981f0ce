"""Checks each kernel against its reference on one device, and then a few layers of random weights.

Each is also timed, and a kernel beside its roofline. Last, the engine's programs for such layers
are checked for copies of the pool.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from experiments.checks import pool_copies
from experiments.checks.result import CheckResult, Outcome, run_check
from experiments.checks.timer import timed
from experiments.cost.rates import Rates
from glm_jax.batch import Batch
from glm_jax.cache import Pools
from glm_jax.config import Config
from glm_jax.forward import QUERY_TILE
from glm_jax.kernels import trials, weight_trials
from glm_jax.kernels.dense_trials import context_unit, dense_attention
from glm_jax.kernels.matrices import Matrices
from glm_jax.kernels.reference import REFERENCE, reference_for
from glm_jax.kernels.trials import Trial
from glm_jax.kernels.xla import XLA, Kernels
from glm_jax.model import Glm, abstract_model, specs
from glm_jax.stack import Stack
from glm_jax.weights import Weight, abstract_weight
from kvstore.layout import PageLayout
from sharding.mesh import EVERYWHERE, make_mesh, program

# The allowed relative error in a token's final state, at the median. Rounding may flip single
# experts and keys, so the worst token says little.
LAYERS_TOLERANCE = {"float32": 1e-4, "bfloat16": 0.05}
RANKS = 16  # A device's experts see the tokens of this many ranks.
VOCAB_SIZE = 256


@dataclass(frozen=True)
class Scale:
    """How large the checks are."""

    tiles: int
    queries: tuple[int, ...]  # In a tile: as in decode, in decode with drafts, and in prefill.
    contexts: tuple[float, ...]  # In units of `context_unit`.
    layers: int
    experts: int  # On the device.
    seconds: float  # The least that each timing lasts.


ACCELERATOR = Scale(
    tiles=16, queries=(1, 6, QUERY_TILE), contexts=(1, 2, 4, 16), layers=3, experts=16, seconds=0.2
)
CPU = Scale(tiles=2, queries=(1, QUERY_TILE), contexts=(2,), layers=2, experts=2, seconds=0)
QUICK = Scale(tiles=1, queries=(2,), contexts=(1.1,), layers=2, experts=2, seconds=0)


def check(
    kernels: Kernels, config: Config, layout: PageLayout, scale: Scale, rates: Rates
) -> Iterator[CheckResult]:
    """The rooflines come from `rates`."""
    mesh = make_mesh(devices=jax.local_devices())
    for label, trial in _trials(abstract_model(config, mesh), layout, scale):
        for name, version in _versions(kernels, trial).items():
            check_kernel = functools.partial(_check_kernel, version, trial, rates, scale)
            yield run_check(f"{trial.name}, {label}, {name}", check_kernel)
    layers = Layers(kernels, config, layout, scale, mesh)
    for queries in scale.queries:
        label = f"{scale.tiles} x {queries} queries at {layers.context}"
        check_layers = functools.partial(layers.against_reference, queries)
        yield run_check(f"{scale.layers} layers, {label}, {kernels.name}", check_layers)
    ranks = min(jax.local_device_count(), 2)  # The fewest on which LayerSplit broadcasts.
    every_kind_of_layer = layers.config.replace(
        num_nextn_predict_layers=config.mtp_layers,
        index_topk_pattern="F" * (scale.layers - 1) + "S",
    )
    yield from pool_copies.check(
        kernels, every_kind_of_layer, layout, make_mesh(ranks, 1, jax.local_devices())
    )


def _trials(model: Glm, layout: PageLayout, scale: Scale) -> Iterator[tuple[str, Trial]]:
    """Each kernel's inputs at each size, with a label for the size."""
    config = model.config
    num_pages = int(max(scale.contexts) * context_unit(config)) // layout.page_size
    for part in layout.parts:
        trial = trials.page_summing(layout, part, scale.layers, max(num_pages, 2))
        yield f"{num_pages} {part.name} pages", trial
    for queries in scale.queries:
        for multiple in scale.contexts:
            context = int(multiple * context_unit(config))
            label = f"{scale.tiles} x {queries} queries at {context}"
            for trial in _attention_trials(config, layout, scale.tiles, queries, context):
                yield label, trial
        tokens = scale.tiles * queries
        attention = model.decoder_layer.attention
        for q_a in attention.q_a.parts():
            yield f"{tokens} tokens{_kinds(q_a)}", weight_trials.projection(config, q_a, tokens)
        for kv_b in attention.kv_b.parts():
            yield f"{tokens} tokens{_kinds(kv_b)}", weight_trials.absorption(config, kv_b, tokens)
        if experts := model.decoder_layer.experts:
            shape = (tokens * RANKS, config.num_experts_per_tok)
            choices = np.random.default_rng(0).integers(config.n_routed_experts, size=shape)
            for weights in weight_trials.by_format(experts.gate, experts.up, experts.down):
                label = f"{len(choices)} tokens of all ranks{_kinds(*weights)}"
                yield label, weight_trials.mixture(config, weights, choices, scale.experts)


def _kinds(*weights: Weight) -> str:
    """The end of a label, which tells one format's trial from another's."""
    kinds = {substack.format.kind for weight in weights for substack in weight.substacks}
    return f", {' and '.join(sorted(kinds))} weights"


def _attention_trials(
    config: Config, layout: PageLayout, tiles: int, queries: int, context: int
) -> Iterator[Trial]:
    lengths = [context] * tiles
    if config.is_sparse:
        yield trials.selection(config, layout, lengths, queries)
        yield trials.attention(config, layout, lengths, queries)
    elif queries == QUERY_TILE:  # As in prefill, the tiles are one request's and share its rows.
        yield dense_attention(config, layout, [context], queries, tiles_per_request=tiles)
    else:
        yield dense_attention(config, layout, lengths, queries)


def _versions(kernels: Kernels, trial: Trial) -> dict[str, Kernels]:
    """The implementations to check, by name.

    The TPU's sparse attention switches between masking and gathering. Each is forced in turn, so
    that their times show where the switch belongs.
    """
    if kernels.name != "pallas" or trial.name != "sparse_mla":
        return {kernels.name: kernels, XLA.name: XLA}
    from glm_jax.kernels.tpu.gather import with_xla

    pallas: Any = kernels
    return {
        "masked": replace(pallas, masked_limit=2**30),
        "gathered": replace(pallas, masked_limit=0),
        "gathered by XLA": replace(pallas, masked_limit=0, gather=with_xla),
        XLA.name: XLA,
    }


def _check_kernel(kernels: Kernels, trial: Trial, rates: Rates, scale: Scale) -> Outcome:
    call = functools.partial(trial.program(kernels), *trial.arguments)
    error = trial.error(call(), kernels)
    seconds = timed(call, scale.seconds)
    computing = trial.flops / rates.matmul_flops_per_second
    roofline = max(computing, trial.bytes / rates.hbm_bytes_per_second)
    if _jaxpr(trial, kernels) == _jaxpr(trial, reference_for(kernels)):
        return Outcome(None, "timed only, since this version is the reference", seconds, roofline)
    detail = f"error {error:.2g} of {trial.tolerance:g} allowed"
    return Outcome(error <= trial.tolerance, detail, seconds, roofline)


def _jaxpr(trial: Trial, kernels: Kernels) -> str:
    return str(trial.program(kernels).trace(*trial.arguments).jaxpr)


class Layers:
    """A dense layer and then expert layers, on a cache of random rows.

    They have one device's share of the experts.
    """

    def __init__(
        self, kernels: Kernels, config: Config, layout: PageLayout, scale: Scale, mesh: Mesh
    ) -> None:
        self.config = config.replace(
            num_hidden_layers=scale.layers,
            num_nextn_predict_layers=0,
            first_k_dense_replace=1,
            vocab_size=VOCAB_SIZE,
            n_routed_experts=scale.experts,
            num_experts_per_tok=min(config.num_experts_per_tok, scale.experts),
            n_group=1,
            indexer_types=None,
            mlp_layer_types=None,
            index_topk_pattern="F" * scale.layers,  # Every layer has an indexer, if any has.
        )
        parts = tuple(replace(part, layers=scale.layers) for part in layout.parts)
        self.layout = replace(layout, parts=parts)
        self.scale = scale
        self.mesh = mesh
        self.context = int(max(scale.contexts) * context_unit(config))
        self.rng = np.random.default_rng(0)
        # Quantizing would magnify rounding until it hid a fault. The kernels' own checks cover it.
        self.model = Glm(self.config, self._random_weight, replace(kernels, fp8_activations=False))

    def against_reference(self, queries: int) -> Outcome:
        """Compares a step's final states with those that the reference kernels give."""
        batch = trials.batch_of([self.context] * self.scale.tiles, queries, self.layout.page_size)
        tokens = self.rng.integers(VOCAB_SIZE, size=batch.tokens.shape, dtype=np.int32)
        batch = batch._replace(tokens=jnp.asarray(tokens))
        reference = self.model.using(REFERENCE)
        reference_step = self._step(reference)
        step = self._step(self.model)
        pools, expected = reference_step(reference, self._random_pools(batch), batch)

        def call() -> jax.Array:
            nonlocal pools
            pools, final = step(self.model, pools, batch)  # It writes the same rows each time.
            return final

        error = _median_relative_error(call(), expected)
        allowed = LAYERS_TOLERANCE[self.config.dtype]
        detail = f"median error {error:.2g} of {allowed:g} allowed"
        return Outcome(error <= allowed, detail, timed(call, self.scale.seconds))

    def _step(self, model: Glm) -> Any:
        """A jitted program that runs the layers, and donates the pools."""

        def step(model: Glm, pools: Pools, batch: Batch) -> tuple[Pools, jax.Array]:
            final, cache = model(batch, pools, self.layout)
            return cache.pools, final

        inputs = (specs(model), EVERYWHERE, EVERYWHERE)
        options = model.kernels.compiler_options
        return program(step, self.mesh, inputs, EVERYWHERE, donate=[1], options=options)

    def _random_pools(self, batch: Batch) -> Pools:
        pools = {}
        for part in self.layout.parts:
            shape = (len(batch.tables), self.context, part.width)
            rows = self.rng.standard_normal(shape, np.float32)
            # A trial stores the rows in its pool's last layer.
            layer = trials.stored(self.layout, part, batch, rows).pool[-1]
            pools[part.name] = jnp.stack([layer] * part.layers)
        return pools

    def _random_weight(self, stack: Stack) -> Weight:
        arrays = {}
        for substack, like in abstract_weight(stack, self.config, self.mesh).by_substack.items():
            shape = substack.stack.stacked_shape
            if len(stack.shape) == 1:
                arrays[substack] = Matrices(jnp.ones(shape))
            else:
                arrays[substack] = jax.device_put(
                    weight_trials.random_matrices(self.rng, like, shape[:-2])
                )
        return Weight(stack, arrays)


def _median_relative_error(actual: jax.Array, expected: jax.Array) -> float:
    """Both are [tokens, width]."""
    expected_rows = np.asarray(expected, np.float64)
    errors = np.asarray(actual, np.float64) - expected_rows
    return float(np.median(np.linalg.norm(errors, axis=1) / np.linalg.norm(expected_rows, axis=1)))
