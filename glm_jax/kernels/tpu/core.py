"""The core that kernels are built for, and the one way in which they are called."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from glm_jax.errors import SetupError
from glm_jax.kernels.work import KernelWork, Work
from kvstore.packed_rows import LANES, SUBLANES
from sharding.arithmetic import round_up

# For an array that the kernel copies from or to by itself.
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
PANEL = 256  # Columns of a result that are computed at once: the width of the matrix unit.
VMEM_SHARE = 0.9  # The rest is left to the compiler.

type Ref = Any  # Inside a kernel, a buffer or a semaphore. Pallas has no static type for them.
type Operand = tuple[jax.Array | jax.ShapeDtypeStruct, pl.BlockSpec]


@dataclass(frozen=True)
class Core:
    info: pltpu.TpuInfo
    # Whether to run on the CPU, in Pallas's TPU interpreter, which raises at a data race.
    interpret: bool = False

    @property
    def interpreter(self) -> Any:
        """The value for `pallas_call`'s `interpret`."""
        if not self.interpret:
            return False
        return pltpu.InterpretParams(detect_races=True, num_cores_or_threads=self.info.num_cores)

    def call(
        self,
        name: str,
        body: Callable[..., None],
        grid: tuple[Any, ...],
        scalars: Sequence[jax.Array | int],
        inputs: Sequence[Operand],
        output: Operand,
        scratch: Sequence[pl.MemoryRef] = (),
        temporary_bytes: int = 0,
        *,
        work: Work,
        work_per_scalar: Mapping[int, Work] | None = None,
        aliased_input: int | None = None,
    ) -> jax.Array:
        """Runs `body(*scalars, *inputs, output, *scratch)` at every point of `grid`.

        Points share no state. `temporary_bytes` is the size of the largest arrays that `body` has
        alive at once. A kernel that cannot fit the core is refused. `work` and `work_per_scalar`
        are its cost, as in `KernelWork`. The output overwrites `inputs[aliased_input]` in place.
        """
        flat_scalars = [jnp.asarray(scalar, jnp.int32).reshape(-1) for scalar in scalars]
        vmem, smem = _memory_needed(flat_scalars, [*inputs, output], scratch)
        vmem += temporary_bytes
        vmem_limit = int(VMEM_SHARE * self.info.vmem_capacity_bytes)
        self._check_fits(name, "VMEM", vmem, vmem_limit)
        self._check_fits(name, "SMEM", smem, self.info.smem_capacity_bytes)

        # A chip with two cores divides the first axis between them.
        semantics: list[Any] = ["parallel"] + ["arbitrary"] * (len(grid) - 1)
        output_shape, output_spec = output
        input_specs = [spec for _, spec in inputs]
        aliases = {} if aliased_input is None else {len(scalars) + aliased_input: 0}
        stated_work = KernelWork(work, work_per_scalar or {}).to_metadata()
        kernel = pl.pallas_call(
            body,
            output_shape,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                len(scalars), grid, input_specs, output_spec, scratch
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=semantics, vmem_limit_bytes=vmem_limit
            ),
            input_output_aliases=aliases,
            interpret=self.interpreter,
            name=name,
            metadata={"vmem_bytes": str(vmem), "smem_bytes": str(smem), **stated_work},
        )
        return kernel(*flat_scalars, *(array for array, _ in inputs))

    def _check_fits(self, name: str, memory: str, needed: int, capacity: int) -> None:
        if needed > capacity:
            raise SetupError(
                f"the {name} kernel needs {needed:,} bytes of {memory}, "
                f"and a TPU {self.info.chip_version} has {capacity:,}; "
                "use a shorter --context_length, a larger --page_size, or --kernels=xla"
            )


def _memory_needed(
    scalars: Sequence[jax.Array], operands: Sequence[Operand], scratch: Sequence[pl.MemoryRef]
) -> tuple[int, int]:
    """The bytes of VMEM and of SMEM that a kernel's arguments take."""
    buffers = [ref for ref in scratch if ref.memory_space == pltpu.VMEM]
    vmem = sum(_tiled_bytes(ref.shape, ref.dtype) for ref in buffers)
    smem = sum(4 * round_up(scalar.size, LANES) for scalar in scalars)
    # An operand takes two blocks, because the next one is fetched while this one is in use.
    for array, spec in operands:
        block: list[Any] = [size or 1 for size in spec.block_shape or ()]
        if spec.memory_space == pltpu.SMEM:
            smem += 2 * 4 * round_up(math.prod(block), LANES)
        elif block:
            vmem += 2 * _tiled_bytes(block, array.dtype)
    return vmem, smem


def one_at_a_time(
    array: jax.Array | jax.ShapeDtypeStruct, memory_space: pltpu.MemorySpace | None = None
) -> Operand:
    """Point i of a grid with one axis sees `array[i]`."""
    zeros = (0,) * (array.ndim - 1)
    block_shape = (None, *array.shape[1:])
    return array, pl.BlockSpec(block_shape, lambda i, *_: (i, *zeros), memory_space=memory_space)


def dot(a: jax.Array, b: jax.Array, transposed: bool = False) -> jax.Array:
    """a @ b, or a @ b.T, with the precision of `numerics.einsum`."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    b_axis = 1 if transposed else 0
    contracted = ((1,), (b_axis,))
    return lax.dot_general(a, b, (contracted, ((), ())), precision, jnp.float32)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def pad_to(x: jax.Array, axis: int, multiple: int, value: int = 0) -> jax.Array:
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, round_up(x.shape[axis], multiple) - x.shape[axis])
    return jnp.pad(x, padding, constant_values=value)


def _tiled_bytes(shape: Sequence[int], dtype: DTypeLike) -> int:
    """An array's size in VMEM, where its last two axes are padded to whole tiles."""
    *stack, rows, columns = shape
    itemsize = jnp.dtype(dtype).itemsize
    tile_rows = SUBLANES * 4 // itemsize
    return math.prod(stack) * round_up(rows, tile_rows) * round_up(columns, LANES) * itemsize
