"""Two ways to fetch lines of the pool: `lines` [all, lanes] and `wanted` [n] -> [n, lanes]."""

import warnings
from collections.abc import Callable

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc

from glm_jax.kernels.tpu.core import Ref
from glm_jax.kernels.work import KernelWork, Work, size_in_bytes

# JAX's `emit_pipeline` gives this warning at lowering, whatever its arguments are.
warnings.filterwarnings("ignore", "Destination semaphore is ignored for push streams")

# Lines in one indirect copy. Two windows take 128 KiB, of a subcore's 256 KiB or more.
WINDOW = 128
type Gather = Callable[[jax.Array, jax.Array], jax.Array]


def with_xla(lines: jax.Array, wanted: jax.Array) -> jax.Array:
    return lines.at[wanted].get(mode="promise_in_bounds")


def with_sparse_core(lines: jax.Array, wanted: jax.Array) -> jax.Array:
    """Every subcore takes its share of the windows. WINDOW divides `len(wanted)`."""
    mesh = tpu_sc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore")
    lanes = lines.shape[1]

    def kernel(lines: Ref, all_wanted: Ref, out: Ref) -> None:
        pltpu.emit_pipeline(
            lambda window, rows: pltpu.sync_copy(lines.at[window.at[0]], rows),
            grid=(len(wanted) // WINDOW,),
            in_specs=[pl.BlockSpec((1, WINDOW), lambda i: (0, i))],
            out_specs=[pl.BlockSpec((WINDOW, lanes), lambda i: (i, 0))],
            core_axis_name=("core", "subcore"),
            dimension_semantics=(pltpu.PARALLEL,),
        )(all_wanted, out)

    result = jax.ShapeDtypeStruct((len(wanted), lanes), lines.dtype)
    work = Work(hbm_bytes=size_in_bytes(wanted, result, result), gathered_lines=len(wanted))
    metadata = KernelWork(work, {}).to_metadata()
    gather = pl.kernel(
        kernel, out_type=result, mesh=mesh, name="sparse_mla_gather", metadata=metadata
    )
    return gather(lines, wanted[None])
