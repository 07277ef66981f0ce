"""Two ways to fetch runs of adjacent lines from the pool, which is given as [all lines, lanes]."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc

from glm_jax.kernels.tpu.core import Ref
from glm_jax.kernels.work import KernelWork, Work, size_in_bytes

# JAX's `emit_pipeline` gives this warning at lowering, whatever its arguments are.
warnings.filterwarnings("ignore", "Destination semaphore is ignored for push streams")

# The most lines in one step of a subcore. Two steps take 192 KiB, of its 256 KiB or more.
WINDOW_LINES = 192
WINDOWS = (128, 64, 32, 16, 8)  # The runs that one indirect copy may fetch.


class Runs(NamedTuple):
    """Run i is the lines from `length` * i to `length` * (i + 1)."""

    wanted: jax.Array  # [n]
    length: int


# Gives [n * length, lanes] for each `Runs`. All have the same n, a multiple of 128.
type Gather = Callable[[jax.Array, Sequence[Runs]], list[jax.Array]]


def with_xla(lines: jax.Array, all_runs: Sequence[Runs]) -> list[jax.Array]:
    lanes = lines.shape[1]
    axes = lax.GatherDimensionNumbers((1, 2), collapsed_slice_dims=(), start_index_map=(0,))

    def gather(runs: Runs) -> jax.Array:
        starts = runs.wanted[:, None] * runs.length
        gathered = lax.gather(lines, starts, axes, (runs.length, lanes), mode="promise_in_bounds")
        return gathered.reshape(-1, lanes)

    return [gather(runs) for runs in all_runs]


def with_sparse_core(lines: jax.Array, all_runs: Sequence[Runs]) -> list[jax.Array]:
    """Every subcore takes its share of the windows."""
    mesh = tpu_sc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore")
    lanes = lines.shape[1]
    count = len(all_runs[0].wanted)
    lengths = [runs.length for runs in all_runs]
    window = next(size for size in WINDOWS if size * sum(lengths) <= WINDOW_LINES)

    def in_runs(ref: Ref, length: int) -> Ref:
        return ref if length == 1 else ref.reshape(ref.shape[0] // length, length, lanes)

    def kernel(lines: Ref, *wanted_and_results: Ref) -> None:
        def copy_window(*refs: Ref) -> None:
            windows = refs[: len(lengths)]
            buffers = refs[len(lengths) :]
            for length, wanted, buffer in zip(lengths, windows, buffers, strict=True):
                source = in_runs(lines, length).at[wanted.at[0, 0]]
                pltpu.sync_copy(source, in_runs(buffer, length))

        pltpu.emit_pipeline(
            copy_window,
            grid=(count // window,),
            in_specs=[pl.BlockSpec((1, 1, window), lambda i: (i, 0, 0)) for _ in lengths],
            out_specs=[pl.BlockSpec((window * size, lanes), lambda i: (i, 0)) for size in lengths],
            core_axis_name=("core", "subcore"),
            dimension_semantics=(pltpu.PARALLEL,),
        )(*wanted_and_results)

    windows = [runs.wanted.reshape(-1, 1, window) for runs in all_runs]
    results = [jax.ShapeDtypeStruct((count * length, lanes), lines.dtype) for length in lengths]
    work = Work(
        hbm_bytes=size_in_bytes(*windows) + 2 * size_in_bytes(*results),
        gathered_lines=count * len(all_runs),
    )
    metadata = KernelWork(work, {}).to_metadata()
    # In the TensorCore's tiles of 8 lines, Mosaic cannot view lines as runs. Arrays of 128 lanes
    # lie alike in memory with and without those tiles.
    untiled = pltpu.CompilerParams(use_tc_tiling_on_sc=False)
    gather = pl.kernel(
        kernel,
        out_type=results,
        mesh=mesh,
        name="sparse_mla_gather",
        metadata=metadata,
        compiler_params=untiled,
    )
    return list(gather(lines, *windows))
