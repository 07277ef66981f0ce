"""Estimates up to which context masked MLA is cheaper than gathering, from the chip's rates.

Nothing here is measured. The three constants are fitted to vllm-torchtpu's published times for
prefill on v7x with FP8 rows: 2.16 us a query when gathering, and 0.45 us + 0.27 us for every 1,024
keys under a mask. `experiments.selfcheck` times both of our kernels.
"""

import math

from jax.experimental.pallas import tpu as pltpu

from kvstore.packed_rows import PackedRows

MATMUL_SHARE = 0.46  # Of the chip's peak.
BANDWIDTH_SHARE = 0.79
MASK_SECONDS = 0.45e-6  # For each query, whatever the context.
# Every query's mask is built as long as the limit, and a tile's masks must fit in VMEM.
LONGEST_MASK = 16384


def masked_seconds(
    info: pltpu.TpuInfo,
    packing: PackedRows,
    latent_dim: int,
    heads: int,
    queries: int,
    context: int,
) -> float:
    """For one query of a tile of `queries`, which share each row that is read."""
    row_bytes = 4 * math.prod(packing.page_shape) / packing.page_size
    row_seconds = max(
        _matmul_seconds(info, packing, latent_dim, queries * heads),
        _memory_seconds(info, row_bytes),
    )
    return MASK_SECONDS + context * row_seconds / queries


def gathered_seconds(
    info: pltpu.TpuInfo, packing: PackedRows, latent_dim: int, heads: int, k: int
) -> float:
    """For one query. Its rows cross HBM three times: into the gather, out, and into attention."""
    row_bytes = 4 * (packing.full_lines + 1) * packing.lanes
    return k * max(
        _matmul_seconds(info, packing, latent_dim, heads), _memory_seconds(info, 3 * row_bytes)
    )


def masked_limit(
    info: pltpu.TpuInfo, packing: PackedRows, latent_dim: int, heads: int, queries: int, k: int
) -> int:
    """The context at which the two cost the same.

    It is at least `k`: up to there every row is chosen, so a gather can save nothing.
    """
    row_seconds = masked_seconds(info, packing, latent_dim, heads, queries, 1) - MASK_SECONDS
    break_even = int(
        (gathered_seconds(info, packing, latent_dim, heads, k) - MASK_SECONDS) / row_seconds
    )
    return min(max(k, break_even), LONGEST_MASK)


def _matmul_seconds(info: pltpu.TpuInfo, packing: PackedRows, latent_dim: int, heads: int) -> float:
    """The time to multiply one row by `heads` queries' heads.

    Loading the row into the matrix unit takes about as long as multiplying it by half the unit's
    width of heads, so fewer heads are no faster.
    """
    flops = 2 * max(heads, info.mxu_column_size // 2) * (packing.width + latent_dim)
    return flops / (MATMUL_SHARE * info.bf16_ops_per_second)


def _memory_seconds(info: pltpu.TpuInfo, size: float) -> float:
    return size / (BANDWIDTH_SHARE * info.mem_bw_bytes_per_second)
