"""Up to which context masked MLA is cheaper than gathering. An estimate from the chip's rates, not a measurement.

The three constants make it give vllm-torchtpu's published times for prefill on v7x with FP8 rows: 2.16 us a query
when gathering, and 0.45 us + 0.27 us for every 1,024 keys under a mask. `experiments.selfcheck` times both of ours.
"""

import math

from jax.experimental.pallas import tpu as pltpu

from kvstore.packed_rows import PackedRows

MATMUL_SHARE = 0.46  # Of the chip's peak.
BANDWIDTH_SHARE = 0.79
MASK_SECONDS = 0.45e-6  # A query, whatever the context.
LONGEST_MASK = (
    16384  # Every query's mask is built as long as the limit, and a tile's masks must fit in VMEM.
)


def masked_seconds(
    info: pltpu.TpuInfo, packing: PackedRows, rank: int, heads: int, queries: int, context: int
) -> float:
    """For one query of a tile of `queries`, which share each row that is read."""
    row_bytes = 4 * math.prod(packing.page_shape) / packing.page_size
    a_row = max(
        _matmul_seconds(info, packing, rank, queries * heads), _memory_seconds(info, row_bytes)
    )
    return MASK_SECONDS + context * a_row / queries


def gathered_seconds(
    info: pltpu.TpuInfo, packing: PackedRows, rank: int, heads: int, k: int
) -> float:
    """For one query. Its rows cross HBM three times: the gather reads and writes them, and attention reads them."""
    row_bytes = 4 * (packing.own_lines + 1) * packing.lanes
    return k * max(
        _matmul_seconds(info, packing, rank, heads), _memory_seconds(info, 3 * row_bytes)
    )


def masked_limit(
    info: pltpu.TpuInfo, packing: PackedRows, rank: int, heads: int, queries: int, k: int
) -> int:
    """The context at which the two cost the same. Up to `k` every row is chosen, so a gather can save nothing."""
    a_row = masked_seconds(info, packing, rank, heads, queries, 1) - MASK_SECONDS
    even = int((gathered_seconds(info, packing, rank, heads, k) - MASK_SECONDS) / a_row)
    return min(max(k, even), LONGEST_MASK)


def _matmul_seconds(info: pltpu.TpuInfo, packing: PackedRows, rank: int, heads: int) -> float:
    """Loading a row into the matrix unit takes as long as multiplying it by about half the unit's width of heads."""
    flops = 2 * max(heads, info.mxu_column_size // 2) * (packing.width + rank)
    return flops / (MATMUL_SHARE * info.bf16_ops_per_second)


def _memory_seconds(info: pltpu.TpuInfo, size: float) -> float:
    return size / (BANDWIDTH_SHARE * info.mem_bw_bytes_per_second)
