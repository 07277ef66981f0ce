"""Each kernel against its reference on one device, then a few layers with random weights, timed beside the roofline."""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from experiments.checks.result import CheckResult, Outcome, attempt
from experiments.chips import CHIPS
from experiments.roofline import step_work
from glm_jax.batch import Batch
from glm_jax.config import Config
from glm_jax.forward import QUERY_TILE, Pools, run_layers
from glm_jax.kernels import trials
from glm_jax.kernels.numerics import einsum
from glm_jax.kernels.reference import REFERENCE
from glm_jax.kernels.trials import Trial
from glm_jax.kernels.xla import XLA, Kernels
from glm_jax.model import Glm, abstract_model, specs
from glm_jax.weights import Stack, Weight, abstract_weight
from kvstore.layout import PageLayout
from sharding.layer_split import LayerSplit
from sharding.mesh import EVERYWHERE, make_mesh, program

# Of a token's final state, at the median: rounding may flip single experts and keys, so the worst token says little.
LAYERS_TOLERANCE = {"float32": 1e-4, "bfloat16": 0.05}
RANKS = 16  # Whose tokens a device's experts see.
LARGE_POOL = 1 << 19  # Tokens. Only compiled for, never allocated.


@dataclass(frozen=True)
class Scale:
    tiles: int
    queries: tuple[int, ...]  # In a tile: decode's, decode's with drafts, prefill's.
    contexts: tuple[float, ...]  # In units of index_topk.
    layers: int
    experts: int  # On the device.
    seconds: float  # For each timing.


ACCELERATOR = Scale(16, (1, 6, QUERY_TILE), (1, 2, 4, 16), 3, 16, 0.2)
CPU = Scale(2, (1, QUERY_TILE), (2,), 2, 2, 0)
QUICK = Scale(1, (2,), (1.1,), 2, 2, 0)


@dataclass(frozen=True)
class Rates:
    flops: float
    bandwidth: float

    @classmethod
    def of_this_device(cls, config: Config) -> "Rates":
        """A known TPU's peaks, or else what a large matmul and a large copy reach here."""
        device = jax.local_devices()[0]
        for chip in CHIPS.values():
            if device.device_kind == chip.device_kind:
                return cls(chip.bf16_flops, chip.hbm_bandwidth)
        width, size = (1024, 1 << 25) if device.platform == "cpu" else (8192, 1 << 28)
        square = jnp.ones((width, width), config.dtype)
        long = jnp.ones(size)
        multiply = functools.partial(
            jax.jit(functools.partial(einsum, "ti,oi->to")), square, square
        )
        negate = jax.jit(jnp.negative, donate_argnums=0)

        def copy() -> jax.Array:
            nonlocal long
            return (long := negate(long))

        jax.block_until_ready((multiply(), copy()))
        return cls(2 * width**3 / timed(multiply, 0.1), 8 * size / timed(copy, 0.1))

    def roofline(self, flops: float, size: float) -> float:
        return max(flops / self.flops, size / self.bandwidth)


def timed(call: Callable[[], Any], seconds: float) -> float:
    """The time of one call, which has been compiled, from a queue of them that lasts at least `seconds`."""
    count = 1
    while True:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        if (spent := time.perf_counter() - start) >= seconds:
            return spent / count
        count *= 4


def check(
    kernels: Kernels, config: Config, layout: PageLayout, scale: Scale
) -> Iterator[CheckResult]:
    mesh = make_mesh(devices=jax.local_devices())
    rates = Rates.of_this_device(config)
    for label, trial in _trials(abstract_model(config, mesh), layout, scale):
        for name, version in _versions(kernels, trial).items():
            yield attempt(
                f"{trial.name}, {label}, {name}",
                functools.partial(_kernel, version, trial, rates, scale),
            )
    layers = Layers(kernels, config, layout, scale, mesh)
    for each in scale.queries:
        label = f"{scale.layers} layers, {scale.tiles} x {each} queries at {layers.context}, {kernels.name}"
        yield attempt(label, functools.partial(layers.against_reference, each, rates))
    yield attempt("a step writes and reads the pool in place", layers.in_place)


def _trials(model: Glm, layout: PageLayout, scale: Scale) -> Iterator[tuple[str, Trial]]:
    c = model.config
    for each in scale.queries:
        for context in (int(multiple * c.index_topk) for multiple in scale.contexts):
            label = f"{scale.tiles} x {each} queries at {context}"
            lengths = [context] * scale.tiles
            yield label, trials.selection(c, layout, lengths, each)
            yield label, trials.attention(c, layout, lengths, each)
        tokens = scale.tiles * each
        yield f"{tokens} tokens", trials.projection(c, model.attention.q_a, tokens)
        yield f"{tokens} tokens", trials.absorption(c, model.attention.kv_b, tokens)
        if experts := model.experts:
            shape = tokens * RANKS, c.num_experts_per_tok
            choices = np.random.default_rng(0).integers(c.n_routed_experts, size=shape)
            weights = experts.gate, experts.up, experts.down
            yield (
                f"{len(choices)} tokens of all ranks",
                trials.mixture(c, weights, choices, scale.experts),
            )


def _versions(kernels: Kernels, trial: Trial) -> dict[str, Kernels]:
    """Where the TPU has a choice, each side of it, so that the times show where the switch belongs."""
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


def _kernel(kernels: Kernels, trial: Trial, rates: Rates, scale: Scale) -> Outcome:
    call = functools.partial(trial.program(kernels), *trial.arguments)
    error = trial.error(call())
    seconds = timed(call, scale.seconds)
    times = seconds, rates.roofline(trial.flops, trial.bytes)
    if (
        len(
            {
                str(trial.program(each).trace(*trial.arguments).jaxpr)
                for each in (kernels, REFERENCE)
            }
        )
        == 1
    ):
        return Outcome(None, "timed only, since this version is the reference", *times)
    return Outcome(
        error <= trial.tolerance, f"error {error:.2g} of {trial.tolerance:g} allowed", *times
    )


class Layers:
    """A dense layer and then expert layers, with one device's share of the experts, on a cache of random rows."""

    def __init__(
        self, kernels: Kernels, config: Config, layout: PageLayout, scale: Scale, mesh: Mesh
    ) -> None:
        self.config = c = config.replace(
            num_hidden_layers=scale.layers,
            num_nextn_predict_layers=0,
            first_k_dense_replace=1,
            vocab_size=256,
            n_routed_experts=scale.experts,
            num_experts_per_tok=min(config.num_experts_per_tok, scale.experts),
            n_group=1,
            **dict.fromkeys(("indexer_types", "mlp_layer_types")),
            index_topk_pattern="F" * scale.layers,
        )
        self.layout = replace(
            layout, parts=tuple(replace(part, layers=scale.layers) for part in layout.parts)
        )
        self.scale = scale
        self.mesh = mesh
        self.context = int(max(scale.contexts) * c.index_topk)
        self.rng = np.random.default_rng(0)
        self.model = Glm(c, self._random_weight, kernels)

    def against_reference(self, each: int, rates: Rates) -> Outcome:
        batch = trials.batch_of([self.context] * self.scale.tiles, each, self.layout.page_size)
        batch = batch._replace(
            tokens=jnp.asarray(self.rng.integers(256, size=batch.tokens.shape, dtype=np.int32))
        )
        reference = self.model.using(REFERENCE)
        step = self._step(self.model)
        pools, expected = self._step(reference)(reference, self._pools(batch), batch)

        def call() -> jax.Array:
            nonlocal pools
            pools, final = step(self.model, pools, batch)  # It writes the same rows each time.
            return final

        given, expected = (np.asarray(x, np.float64) for x in (call(), expected))
        error = np.median(
            np.linalg.norm(given - expected, axis=1) / np.linalg.norm(expected, axis=1)
        )
        allowed = LAYERS_TOLERANCE[self.config.dtype]
        sizes = (self.context, batch.tokens.size, each > 1)
        work = step_work(self.config, (1, 1), self.layout, LayerSplit(), *sizes)
        detail = f"median error {error:.2g} of {allowed:g} allowed"
        seconds = timed(call, self.scale.seconds)
        return Outcome(
            bool(error <= allowed), detail, seconds, rates.roofline(work.flops, work.memory)
        )

    def in_place(self) -> Outcome:
        """Aliasing does not show a copy of the pool. The compiler's own buffers do, by growing with it."""
        layout = self.layout
        batch = trials.batch_of([self.context], 1, self.layout.page_size)

        def buffers(pages: int) -> int:
            pools = {
                p.name: jax.ShapeDtypeStruct(
                    (p.layers, *layout.block(p, pages)), layout.stored_dtype(p)
                )
                for p in layout.parts
            }
            return (
                self._step(self.model)
                .lower(self.model, pools, batch)
                .compile()
                .memory_analysis()
                .temp_size_in_bytes
            )

        pages = LARGE_POOL // layout.page_size
        growth = buffers(2 * pages) - buffers(pages)
        layer = pages * min(map(layout.layer_bytes, layout.parts))
        return Outcome(
            growth < layer / 2,
            f"buffers grow by {growth:,} bytes when the smallest layer grows by {layer:,}",
        )

    def _step(self, model: Glm) -> Any:
        def step(model: Glm, pools: Pools, batch: Batch) -> tuple[Pools, jax.Array]:
            final, cache = run_layers(model, pools, batch, self.layout)
            return cache.pools, final

        return program(
            step,
            self.mesh,
            (specs(model), EVERYWHERE, EVERYWHERE),
            EVERYWHERE,
            [1],
            model.kernels.compiler_options,
        )

    def _pools(self, batch: Batch) -> Pools:
        pools = {}
        for part in self.layout.parts:
            rows = self.rng.standard_normal(
                (len(batch.tables), self.context, part.width), np.float32
            )
            pools[part.name] = jnp.stack(
                [trials.stored(self.layout, part, batch, rows).pool[trials.SHELF]] * part.layers
            )
        return pools

    def _random_weight(self, stack: Stack) -> Weight:
        if len(stack.shape) == 1:
            return Weight(stack, jnp.ones(stack.stacked_shape), None)
        arrays = trials.random_matrices(
            self.rng, abstract_weight(stack, self.config, self.mesh), stack.stacked_shape[:-2]
        )
        return Weight(stack, *jax.device_put(arrays))
