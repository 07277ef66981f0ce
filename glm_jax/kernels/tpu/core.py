"""The core that kernels are built for, and the one way in which they are called."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from glm_jax.errors import SetupError
from kvstore.packed_rows import LANES, SUBLANES

IN_HBM = pl.BlockSpec(
    memory_space=pl.ANY
)  # For an array that the kernel copies from or to by itself.
VMEM_SHARE = 0.9  # The rest is left to the compiler.
type Operand = tuple[Any, pl.BlockSpec]


@dataclass(frozen=True)
class Core:
    info: pltpu.TpuInfo
    interpret: bool = (
        False  # Run on the CPU in Pallas's TPU interpreter, which raises at a data race.
    )

    @property
    def interpreter(self) -> Any:
        """`pallas_call`'s `interpret`."""
        return self.interpret and pltpu.InterpretParams(
            detect_races=True, num_cores_or_threads=self.info.num_cores
        )

    def call(
        self,
        name: str,
        body: Callable[..., None],
        grid: tuple[Any, ...],
        scalars: Sequence[Any],
        inputs: Sequence[Operand],
        output: Operand,
        scratch: Sequence[Any] = (),
        values: int = 0,
    ) -> jax.Array:
        """Runs `body(*scalars, *inputs, output, *scratch)` at every point of `grid`. Points share no state.

        `values` is the bytes of the largest arrays that `body` has alive at once. A kernel that cannot fit is refused.
        """
        scalars = [jnp.asarray(scalar, jnp.int32).reshape(-1) for scalar in scalars]
        buffers = [ref for ref in scratch if ref.memory_space == pltpu.VMEM]
        vmem = values + sum(_tiled_bytes(ref.shape, ref.dtype) for ref in buffers)
        smem = sum(4 * round_up(scalar.size, LANES) for scalar in scalars)
        for array, spec in (*inputs, output):
            block: list[Any] = [size or 1 for size in spec.block_shape or ()]
            if spec.memory_space == pltpu.SMEM:
                smem += 2 * 4 * round_up(math.prod(block), LANES)
            elif block:
                vmem += 2 * _tiled_bytes(
                    block, array.dtype
                )  # The next block is fetched beside this one.
        limit = int(VMEM_SHARE * self.info.vmem_capacity_bytes)
        for memory, needed, there in (
            ("VMEM", vmem, limit),
            ("SMEM", smem, self.info.smem_capacity_bytes),
        ):
            if needed > there:
                raise SetupError(
                    f"the {name} kernel needs {needed:,} bytes of {memory}, and a TPU {self.info.chip_version} has "
                    f"{there:,}; use a shorter --context_length, a larger --page_size, or --kernels=xla"
                )
        semantics: list[Any] = ["parallel"] + ["arbitrary"] * (
            len(grid) - 1
        )  # Two cores divide the first axis.
        return pl.pallas_call(
            body,
            output[0],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                len(scalars), grid, [spec for _, spec in inputs], output[1], scratch
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=semantics, vmem_limit_bytes=limit
            ),
            interpret=self.interpreter,
            name=name,
            metadata={"vmem_bytes": str(vmem), "smem_bytes": str(smem)},
        )(*scalars, *(array for array, _ in inputs))


def one_at_a_time(array: Any, memory_space: Any = None) -> Operand:
    """Point i of a grid with one axis sees `array[i]`."""
    zeros = (0,) * (array.ndim - 1)
    return array, pl.BlockSpec(
        (None, *array.shape[1:]), lambda i, *_: (i, *zeros), memory_space=memory_space
    )


def dot(a: jax.Array, b: jax.Array, transposed: bool = False) -> jax.Array:
    """a @ b, or a @ b.T, with the precision of `numerics.einsum`."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(a, b, (((1,), (int(transposed),)), ((), ())), precision, jnp.float32)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_to(x: jax.Array, axis: int, multiple: int, value: int = 0) -> jax.Array:
    return jnp.pad(
        x,
        [(0, -size % multiple * (i == axis)) for i, size in enumerate(x.shape)],
        constant_values=value,
    )


def _tiled_bytes(shape: Sequence[Any], dtype: Any) -> int:
    *stack, rows, columns = shape
    size = jnp.dtype(dtype).itemsize
    return math.prod(stack) * round_up(rows, SUBLANES * 4 // size) * round_up(columns, LANES) * size
