"""Which kernels a worker runs, and the comparison with their references that it makes before it serves."""

import logging
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.forward import QUERY_TILE
from glm_jax.kernels import trials
from glm_jax.kernels.cpu.kernels import CpuKernels, has_bf16
from glm_jax.kernels.trials import Trial
from glm_jax.kernels.xla import XLA, XLA_ON_TPU, Kernels
from glm_jax.model import Glm, abstract_model
from glm_jax.weights import weights_of
from kvstore.layout import PageLayout
from kvstore.packed_rows import LANES, SUBLANES
from sharding.mesh import TP, local_ranks

CHOICES = ("auto", "xla_gather", "xla")
TILE_ROWS = 2 * SUBLANES  # Of bfloat16, in a TPU's memory.
PAGE_SIZES = (
    16,
    32,
    64,
    128,
    256,
    512,
)  # Whole tiles of bfloat16, that divide every kernel's block.


def choose(choice: str, config: Config, page_size: int, platform: str) -> Kernels:
    """The platform's own, unless `choice` is "xla". With "xla_gather" a TPU leaves its SparseCore alone."""
    if choice != "xla" and platform == "cpu":
        return CpuKernels(has_bf16())
    if platform != "tpu":
        return XLA
    if page_size % TILE_ROWS:
        raise SetupError(
            f"--page_size is {page_size}; a TPU needs a multiple of {TILE_ROWS}, or it pads every page"
        )
    if choice == "xla":
        return XLA_ON_TPU
    if reason := misfit(config, page_size):
        logging.warning("Running on XLA alone, which is slower: the TPU kernels need %s.", reason)
        return XLA_ON_TPU
    from glm_jax.kernels.tpu.kernels import PallasKernels

    return PallasKernels.for_this_chip(sparse_core=choice == "auto")


def misfit(config: Config, page_size: int) -> str | None:
    """What keeps the TPU kernels' blocks from being whole tiles, if anything does."""
    c = config
    widths = (
        c.hidden_size,
        c.moe_intermediate_size,
        c.index_head_dim,
        c.index_topk,
        *(c.fp8_block or ()),
    )
    if (
        c.kv_lora_rank % (4 * LANES)
        or c.index_n_heads % SUBLANES
        or any(width % LANES for width in widths)
    ):
        return f"widths that are multiples of {LANES}, as GLM-5's are"
    return None if page_size in PAGE_SIZES else f"a --page_size among {PAGE_SIZES}"


def verify(
    kernels: Kernels, config: Config, layout: PageLayout, mesh: Mesh, drafts: int = 0
) -> None:
    """Raises `SetupError` on every host if a kernel fails on any. All call it together. XLA's have no check."""
    if kernels in (XLA, XLA_ON_TPU) or isinstance(kernels, CpuKernels):
        return
    # One device a host and no collective, so that a host that fails leaves no other waiting inside a kernel.
    with jax.default_device(next(iter(local_ranks(mesh)))):
        problems = (
            _problem(kernels, trial)
            for trial in small_trials(abstract_model(config, mesh), layout, mesh, drafts)
        )
        problem = next(filter(None, problems), None)
    if (
        jax.process_count() > 1
        and (failed := multihost_utils.process_allgather(np.array(bool(problem)))).any()
    ):
        problem = problem or f"a kernel failed its check on host {failed.argmax()}"
    if problem:
        raise SetupError(
            f"{problem}. Refusing to serve; --kernels=xla runs without the TPU kernels"
        )


def small_trials(model: Glm, layout: PageLayout, mesh: Mesh, drafts: int = 0) -> Iterator[Trial]:
    """Every kernel, at the widths that a device has of `model`. The contexts take both kinds of attention."""
    c = model.config
    k = model.config.index_topk
    for each in sorted({1, 1 + drafts, QUERY_TILE}):
        yield trials.selection(c, layout, (k // 2, k + 1, 9 * k + 3), each)
        yield trials.attention(c, layout, (k // 2, k + 1, 9 * k + 3), each, mesh.shape[TP])
    if experts := model.decoder_layer.experts:
        choices = np.random.default_rng(0).integers(-1, 3, (2 * QUERY_TILE, c.num_experts_per_tok))
        yield trials.mixture(c, (experts.gate, experts.up, experts.down), choices, 2)
    yield trials.absorption(c, model.decoder_layer.attention.kv_b, QUERY_TILE)
    dense = (
        w
        for w in weights_of(model)
        if w.scale is not None
        and not w.stack.experts
        and w is not model.decoder_layer.attention.kv_b
    )
    for weight in {(weight.stack.shape, weight.stack.split): weight for weight in dense}.values():
        yield trials.projection(c, weight, QUERY_TILE)


def _problem(kernels: Kernels, trial: Trial) -> str | None:
    try:
        result = jax.block_until_ready(trial.program(kernels)(*trial.arguments))
    except Exception as error:  # Pallas, Mosaic and the runtime each have their own kinds.
        return f"the {trial.name} kernel failed to compile or run: {type(error).__name__}: {str(error)[:500]}"
    if (difference := trial.error(result)) <= trial.tolerance:
        return None
    return f"the {trial.name} kernel differs from its reference by {difference:.2g}, where {trial.tolerance:g} is allowed"
