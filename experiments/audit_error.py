"""What the monitor's audit measures when two sets of kernels compute the same tokens' pages."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax.batch import Batch
from glm_jax.cache import Pools
from glm_jax.forward import QUERY_TILE
from glm_jax.kernels.experts import Routes
from glm_jax.kernels.matrices import Index, Matrices
from glm_jax.kernels.quantized import Quantized, Rows, compute_dtype, quantize
from glm_jax.kernels.reference import ReferenceKernels
from glm_jax.kernels.xla import Kernels
from glm_jax.model import Glm, specs
from serving.scheduler.monitor import page_errors
from sharding.mesh import EVERYWHERE, program

PAGE_SIZE = 64


@dataclass(frozen=True)
class OtherRounding(ReferenceKernels):
    """The references, but rounding in attention and in the experts' sum as another version may."""

    attend = Kernels.attend

    def experts(
        self,
        x: Rows,
        routes: Routes,
        matrices: Sequence[Matrices],
        layer: Index,
        tokens_per_expert: int,
    ) -> jax.Array:
        total = super().experts(x, routes, matrices, layer, tokens_per_expert)
        return jax.lax.optimization_barrier(total.astype(compute_dtype(x)))


@dataclass(frozen=True)
class IndependentRounding(OtherRounding):
    """It quantizes as finely, but to other values.

    That is the worst case for two healthy runs: each layer's quantization magnifies the small
    differences before it, until the runs round independently.
    """

    def _input(self, x: Rows, *matrices: Matrices) -> jax.Array:
        if isinstance(x, Quantized) or not self.quantizes(x, *matrices):
            return super()._input(x, *matrices)
        factors = np.random.default_rng(0).uniform(0.8, 1.2, x.shape[1]).astype(np.float32)
        return quantize(x * factors, matrices[0]).in_float32() / factors


def measure_audits(model: Glm, tokens: np.ndarray) -> dict[str, dict[str, float]]:
    """The range of the pages' errors, in healthy requests and after a foreign first page."""
    tokens = tokens[: len(tokens) // PAGE_SIZE * PAGE_SIZE]
    foreign = tokens.copy()
    foreign[:PAGE_SIZE] = np.random.default_rng(1).integers(model.config.vocab_size, size=PAGE_SIZE)

    def rows(kernels: Kernels, tokens: np.ndarray = tokens) -> list[np.ndarray]:
        return cached_rows(model.using(kernels), tokens)

    plain = rows(ReferenceKernels())
    quantized = rows(ReferenceKernels(fp8_activations=True))
    other_quantized = rows(OtherRounding(fp8_activations=True))
    corrupt = audit(rows(OtherRounding(fp8_activations=True), foreign), quantized)
    errors = {
        "healthy, neither side quantizes": audit(rows(OtherRounding()), plain),
        "healthy, both quantize": audit(other_quantized, quantized),
        "healthy, both quantize independently": audit(
            rows(IndependentRounding(fp8_activations=True)), quantized
        ),
        "healthy, one side quantizes": audit(other_quantized, plain),
        "a foreign page": corrupt[:1],
        "the pages computed from it": corrupt[1:],
    }
    return {
        f"audit, {case}": {"least_page_error": min(pages), "largest_page_error": max(pages)}
        for case, pages in errors.items()
    }


def cached_rows(model: Glm, tokens: np.ndarray) -> list[np.ndarray]:
    """[tokens, width] for each part of each of the model's own layers. `tokens` are whole pages."""
    config = model.config
    layout = config.page_layout(PAGE_SIZE)
    num_pages = len(tokens) // PAGE_SIZE
    positions = np.arange(len(tokens)).reshape(-1, QUERY_TILE)
    tables = np.tile(np.arange(num_pages), (len(positions), 1))
    batch = Batch(*map(jnp.asarray, (tokens[positions], positions, tables)))
    empty = {
        part.name: jnp.zeros((part.layers, *layout.block(part, num_pages)), layout.dtype)
        for part in layout.parts
    }

    def fill(model: Glm, batch: Batch, pools: Pools) -> Pools:
        _, cache = model(batch, pools, layout)
        return cache.pools

    mesh = jax.tree.leaves(model)[0].sharding.mesh
    inputs = (specs(model), EVERYWHERE, EVERYWHERE)
    pools = program(fill, mesh, inputs, EVERYWHERE)(model, batch, empty)
    rows = []
    for part in layout.parts:
        own_layers = pools[part.name][: part.layers - len(config.mtp_layers)]
        rows += list(np.asarray(own_layers, np.float32).reshape(-1, len(tokens), part.width))
    return rows


def audit(cached: Sequence[np.ndarray], fresh: Sequence[np.ndarray]) -> list[float]:
    """Each page's error, as the monitor compares it with `--monitor_tolerance`."""
    by_layer = [
        np.linalg.norm(old - new, axis=1) / np.linalg.norm(new, axis=1)
        for old, new in zip(cached, fresh, strict=True)
    ]
    return list(page_errors(np.max(by_layer, 0).tolist(), PAGE_SIZE).values())
