"""Chooses a worker's kernels, and compares them with their references before it serves."""

import logging
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.forward import QUERY_TILE
from glm_jax.kernels import trials, weight_trials
from glm_jax.kernels.cpu.kernels import CpuKernels, has_bf16
from glm_jax.kernels.dense_trials import context_unit, dense_attention
from glm_jax.kernels.quantized import COMPUTE_DTYPE
from glm_jax.kernels.trials import Trial
from glm_jax.kernels.xla import XLA, XLA_ON_TPU, Kernels
from glm_jax.model import Glm, abstract_model
from kvstore.layout import PageLayout
from kvstore.packed_rows import LANES, SUBLANES
from sharding.mesh import TP, local_ranks

CHOICES = ("auto", "xla_gather", "xla")
TILE_ROWS = 2 * SUBLANES  # Of bfloat16, in a TPU's memory.
# Each is whole tiles of bfloat16, and divides every kernel's block.
PAGE_SIZES = (16, 32, 64, 128, 256, 512)


def choose(
    choice: str, config: Config, page_size: int, platform: str, fp8_activations: bool = True
) -> Kernels:
    """The platform's own kernels, unless `choice` is "xla".

    With "xla_gather", a TPU runs its kernels but gathers with XLA instead of the SparseCore.
    `fp8_activations` only allows them: the checkpoint must ask, and the chip must multiply FP8.
    """
    if choice != "xla" and platform == "cpu":
        return CpuKernels(has_bf16())
    if platform != "tpu":
        return XLA
    if page_size % TILE_ROWS:
        raise SetupError(
            f"--page_size is {page_size}; a TPU needs a multiple of {TILE_ROWS}, "
            "or it pads every page"
        )
    if choice == "xla":
        return XLA_ON_TPU
    reason = misfit(config, page_size)
    if reason:
        logging.warning("Running on XLA alone, which is slower: the TPU kernels need %s.", reason)
        return XLA_ON_TPU
    from glm_jax.kernels.tpu.kernels import PallasKernels

    return PallasKernels.for_this_chip(
        sparse_core=choice == "auto",
        fp8_activations=fp8_activations and asks_for_fp8_activations(config),
    )


def asks_for_fp8_activations(config: Config) -> bool:
    has_fp8_weights = config.quantization.fp8_block is not None
    is_dynamic = config.activation_scheme == "dynamic"
    return has_fp8_weights and is_dynamic and config.dtype == COMPUTE_DTYPE.name


def misfit(config: Config, page_size: int) -> str | None:
    """What keeps the TPU kernels' blocks from being whole tiles, if anything does."""
    widths = [
        config.hidden_size,
        config.moe_intermediate_size,
        config.index_head_dim,
        config.index_topk,
        *(config.quantization.fp8_block or ()),
    ]
    if (
        config.kv_lora_rank % (4 * LANES)
        or config.index_n_heads % SUBLANES
        or any(width % LANES for width in widths)
    ):
        return f"widths that are multiples of {LANES}, as GLM-5's are"
    if page_size not in PAGE_SIZES:
        return f"a --page_size among {PAGE_SIZES}"
    return None


def verify(
    kernels: Kernels, config: Config, layout: PageLayout, mesh: Mesh, drafts: int = 0
) -> None:
    """Raises `SetupError` on every host if a kernel fails on any. All hosts call it together.

    Kernels that are plain XLA are not checked.
    """
    if kernels in (XLA, XLA_ON_TPU) or isinstance(kernels, CpuKernels):
        return
    # Each host uses one device and no collective, so that a host that fails leaves no other
    # waiting inside a kernel.
    problem = None
    with jax.default_device(next(iter(local_ranks(mesh)))):
        for trial in small_trials(abstract_model(config, mesh), layout, mesh, drafts):
            problem = _problem(kernels, trial)
            if problem:
                break
    if jax.process_count() > 1:
        failed_hosts = multihost_utils.process_allgather(np.array(bool(problem)))
        if failed_hosts.any() and not problem:
            problem = f"a kernel failed its check on host {failed_hosts.argmax()}"
    if problem:
        advice = "--kernels=xla runs without any TPU kernel"
        if config.is_sparse:
            advice += ", and --kernels=xla_gather without the SparseCore"
        raise SetupError(f"{problem}. Refusing to serve; {advice}")


def small_trials(model: Glm, layout: PageLayout, mesh: Mesh, drafts: int = 0) -> Iterator[Trial]:
    """A trial of every kernel, at the widths of one device's share of `model`."""
    config = model.config
    yield from _attention_trials(config, layout, mesh.shape[TP], drafts)

    for part in layout.parts:
        yield trials.page_writing(layout, part)
        yield trials.page_summing(layout, part)

    yield from weight_trials.of_model(model)


def _attention_trials(config: Config, layout: PageLayout, tp: int, drafts: int) -> Iterator[Trial]:
    unit = context_unit(config)
    lengths = (unit // 2, unit + 1, 9 * unit + 3)  # So that both masked and gathered attention run.
    for tile_queries in sorted({1, 1 + drafts, QUERY_TILE}):
        if config.is_sparse:
            yield trials.selection(config, layout, lengths, tile_queries)
            yield trials.attention(config, layout, lengths, tile_queries, tp)
        else:
            # With three tiles each, prefill's requests both fill groups of tiles and share them.
            tiles_per_request = 3 if tile_queries == QUERY_TILE else 1
            yield dense_attention(config, layout, lengths, tile_queries, tp, tiles_per_request)


def _problem(kernels: Kernels, trial: Trial) -> str | None:
    try:
        result = jax.block_until_ready(trial.program(kernels)(*trial.arguments))
    except Exception as error:  # Pallas, Mosaic and the runtime each have their own kinds.
        cause = f"{type(error).__name__}: {str(error)[:500]}"
        return f"the {trial.name} kernel failed to compile or run: {cause}"
    difference = trial.error(result, kernels)
    if difference <= trial.tolerance:
        return None
    return (
        f"the {trial.name} kernel differs from its reference by {difference:.2g}, "
        f"where {trial.tolerance:g} is allowed"
    )
