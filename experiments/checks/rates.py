"""Measures, on this machine's devices, the rates that the cost estimates assume."""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from experiments.checks.timer import timed
from experiments.chips import CHIPS
from experiments.cost.rates import Rates
from glm_jax.errors import one_line
from glm_jax.kernels.matrices import Matrices
from glm_jax.kernels.numerics import einsum
from glm_jax.kernels.tpu.gather import Runs, with_xla
from glm_jax.kernels.xla import Kernels
from kvstore.packed_rows import FP8, LANES
from sharding.mesh import BY_RANK, DATA, EVERYWHERE, make_mesh, program, zeros

SCALE_BLOCK = 128  # GLM-5's FP8 weights have a scale for each square of this side.
# The rows that FP8 weights are multiplied by. With fewer, a TPU would only wait for its memory.
EXPANSION_ROWS = 256

# For each field of `Rates`: its name in a report, its unit there, and that unit's size.
LABELS = {
    "hbm_bytes_per_second": ("HBM", "GB/s", 1e9),
    "matmul_flops_per_second": ("bf16 matmul", "TFLOP/s", 1e12),
    "link_bytes_per_second": ("interconnect", "GB/s", 1e9),
    "seconds_per_collective": ("a collective's fixed cost", "us", 1e-6),
    "expanded_weights_per_second": ("FP8 expanded", "G weights/s", 1e9),
    "seconds_per_gathered_line": ("a line gathered", "ns", 1e-9),
    "seconds_per_scattered_row": ("a row scattered by XLA", "ns", 1e-9),
    "seconds_per_operation": ("a small operation", "us", 1e-6),
}


@dataclass(frozen=True)
class Workload:
    """Each measurement must take far longer than starting a program does."""

    lines: int  # Of 512 bytes, in the array that is copied, gathered from and scattered to.
    matrix_width: int
    repeats: int  # Of a small operation or collective, within one program.
    seconds: float  # The least that each timing lasts.


ACCELERATOR = Workload(lines=1 << 21, matrix_width=16384, repeats=4096, seconds=0.2)
CPU = Workload(lines=1 << 18, matrix_width=1024, repeats=1024, seconds=0.1)
QUICK = Workload(lines=1 << 12, matrix_width=256, repeats=16, seconds=0)


def assumed_rates() -> tuple[str, Rates]:
    """A chip's name and its rates: this device's, or v7x's if it is no TPU that we know."""
    kind = jax.local_devices()[0].device_kind
    name = next((name for name, chip in CHIPS.items() if chip.device_kind == kind), "v7x")
    return name, CHIPS[name].rates


def measure_rates(kernels: Kernels, workload: Workload) -> Rates:
    """A rate is NaN if it cannot be measured here, as the interconnect's cannot on one device."""
    return Rates(
        hbm_bytes_per_second=_or_nan(_copy_bandwidth, workload),
        matmul_flops_per_second=_or_nan(_matmul_flops, workload),
        link_bytes_per_second=_or_nan(_link_bandwidth, workload),
        seconds_per_collective=_or_nan(_collective_seconds, workload),
        expanded_weights_per_second=_or_nan(functools.partial(_expansion_rate, kernels), workload),
        seconds_per_gathered_line=_or_nan(functools.partial(_gather_seconds, kernels), workload),
        seconds_per_scattered_row=_or_nan(_scatter_seconds, workload),
        seconds_per_operation=_or_nan(_operation_seconds, workload),
    )


def as_json(rates: Rates) -> dict[str, float | None]:
    return {name: None if math.isnan(rate) else rate for name, rate in asdict(rates).items()}


def describe(measured: Rates, assumed: Rates, chip: str) -> str:
    lines = [f"{'Rate, for one device':28}{'measured':>14}{f'assumed for {chip}':>18}"]
    for field, rate in as_json(measured).items():
        label, unit, size = LABELS[field]
        measured_text = "not measured" if rate is None else f"{rate / size:.4g}"
        lines.append(f"{label:28}{measured_text:>14}{getattr(assumed, field) / size:>18.4g} {unit}")
    return "\n".join(lines)


def _or_nan(measurement: Callable[[Workload], float], workload: Workload) -> float:
    """One that fails does not stop the others, because time on a slice is scarce."""
    try:
        return measurement(workload)
    except Exception as error:
        logging.error("A rate could not be measured: %s", one_line(error))
        return math.nan


def _seconds(workload: Workload, compiled: Callable[..., object], *arguments: object) -> float:
    jax.block_until_ready(compiled(*arguments))
    return timed(lambda: compiled(*arguments), workload.seconds)


def _seconds_to_update(
    workload: Workload, update: Callable[..., jax.Array], *arguments: jax.Array
) -> float:
    """Of `update(lines, *arguments)`, which gives the new lines and may write them in place."""
    lines = _lines(workload)
    in_place = jax.jit(update, donate_argnums=0)

    def call() -> jax.Array:
        nonlocal lines
        lines = in_place(lines, *arguments)
        return lines

    return _seconds(workload, call)


def _lines(workload: Workload) -> jax.Array:
    return jnp.ones((workload.lines, LANES), jnp.int32)


def _random_lines(workload: Workload, count: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).permutation(workload.lines)[:count], jnp.int32)


def _copy_bandwidth(workload: Workload) -> float:
    bytes_moved = 2 * workload.lines * LANES * 4  # Each is read and written.
    return bytes_moved / _seconds_to_update(workload, jnp.negative)


def _product_seconds(workload: Workload, rows: int) -> float:
    width = workload.matrix_width
    matmul = jax.jit(functools.partial(einsum, "ti,oi->to"))
    x = jnp.ones((rows, width), jnp.bfloat16)
    return _seconds(workload, matmul, x, jnp.ones((width, width), jnp.bfloat16))


def _matmul_flops(workload: Workload) -> float:
    width = workload.matrix_width
    return 2 * width**3 / _product_seconds(workload, width)


def _expansion_rate(kernels: Kernels, workload: Workload) -> float:
    """From the time that a product with FP8 weights takes beyond its multiplications."""
    width = workload.matrix_width
    blocks = width // SCALE_BLOCK
    matrices = Matrices(jnp.ones((1, width, width), FP8), jnp.ones((1, blocks, blocks)))
    x = jnp.ones((EXPANSION_ROWS, width), jnp.bfloat16)
    expanding = replace(kernels, fp8_activations=False)
    project = jax.jit(expanding.project, compiler_options=dict(kernels.compiler_options))
    seconds = _seconds(workload, project, x, matrices, jnp.int32(0))
    seconds -= 2 * EXPANSION_ROWS * width**2 / _matmul_flops(workload)
    return width**2 / seconds if seconds > 0 else math.nan


def _gather_seconds(kernels: Kernels, workload: Workload) -> float:
    """By the SparseCore, if the kernels use it, and of what a bfloat16 latent row takes.

    That is a run of two lines and a single line, which the estimates count alike.
    """
    gather = getattr(kernels, "gather", with_xla)

    @jax.jit
    def gather_rows(lines: jax.Array, wanted: jax.Array) -> list[jax.Array]:
        runs, singles = jnp.split(wanted, 2)
        return gather(lines, [Runs(runs // 2, 2), Runs(singles, 1)])

    wanted = _random_lines(workload, workload.lines // 2)
    return _seconds(workload, gather_rows, _lines(workload), wanted) / len(wanted)


def _scatter_seconds(workload: Workload) -> float:
    def scatter(lines: jax.Array, targets: jax.Array, rows: jax.Array) -> jax.Array:
        return lines.at[targets].set(rows, mode="drop")

    targets = _random_lines(workload, workload.lines // 32)
    rows = jnp.zeros((len(targets), LANES), jnp.int32)
    return _seconds_to_update(workload, scatter, targets, rows) / len(targets)


def _operation_seconds(workload: Workload) -> float:
    return _seconds_per_repeat(workload, jnp.cos, devices=1)


def _collective_seconds(workload: Workload) -> float:
    devices = jax.local_device_count()
    if devices == 1:
        return math.nan
    return _seconds_per_repeat(workload, lambda line: lax.psum(line, DATA), devices)


def _seconds_per_repeat(
    workload: Workload, operation: Callable[[jax.Array], jax.Array], devices: int
) -> float:
    """Of an operation on one line. A loop of unknown length keeps XLA from fusing the repeats."""

    def repeat(line: jax.Array, count: jax.Array) -> jax.Array:
        return lax.fori_loop(0, count, lambda _, line: operation(line), line)

    mesh = make_mesh(devices, devices=jax.local_devices())
    repeated = program(repeat, mesh, (BY_RANK, EVERYWHERE), BY_RANK)
    lines = zeros((devices, LANES), jnp.float32, mesh, BY_RANK)
    return _seconds(workload, repeated, lines, np.int32(workload.repeats)) / workload.repeats


def _link_bandwidth(workload: Workload) -> float:
    """The bytes that a device sends in a second of an all-gather over this host's devices."""
    devices = jax.local_device_count()
    if devices == 1:
        return math.nan
    mesh = make_mesh(devices, devices=jax.local_devices())
    lines = zeros((devices, workload.lines // 4 // devices, LANES), jnp.int32, mesh, BY_RANK)
    gather: Any = functools.partial(lax.all_gather, axis_name=DATA, tiled=True)
    seconds = _seconds(workload, program(gather, mesh, BY_RANK, EVERYWHERE), lines)
    return lines.nbytes * (devices - 1) / devices / seconds
