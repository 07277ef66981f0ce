"""The cost count, on programs small enough to count by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from experiments.chips import CHIPS
from experiments.cost.count import SHARED_HBM, ProgramCounter
from experiments.cost.rates import V7X
from experiments.cost.stand_ins import stand_ins
from experiments.cost.values import UnknownValue
from glm_jax.kernels.experts import sort_routes
from glm_jax.kernels.tpu.kernels import PallasKernels
from glm_jax.kernels.work import Work
from kvstore.paged import PagedCache
from sharding.mesh import DATA, EVERYWHERE, program
from tests.glm_jax.kernels.versions import GLM

DEVICES = 16
MATRIX = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
MATRIX_BYTES = 2 * 4096**2
PRODUCT_SECONDS = 2 * 4096**3 / V7X.matmul_flops_per_second
SMALL = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
SMALL_SUM_SECONDS = 12e-6 + 2 * 4 * 1024**2 * 15 / 16 / V7X.link_bytes_per_second


def count(body, *arguments, live_share=1):
    mesh = CHIPS["v7x"].mesh(DEVICES)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = program(body, mesh, EVERYWHERE, EVERYWHERE).trace(*arguments)
    counter = ProgramCounter(traced.jaxpr, mesh.shape, V7X)
    estimate, _ = counter.count(arguments, stand_ins(GLM, live_share))
    return estimate


def integer(value):
    return np.array(value, np.int32)


def test_the_rates_are_the_published_assumptions():
    assert CHIPS["v7x"].rates == V7X
    assert V7X.seconds(Work(hbm_bytes=3.1e12)) == V7X.seconds(Work(matmul_flops=920e12)) == 1
    assert V7X.seconds(Work(matmul_flops=920e12, expanded_weights=4.5e12, hbm_bytes=3e12)) == 2
    assert V7X.seconds(Work(collectives=1, link_bytes=200e9)) == 1 + 12e-6
    assert V7X.seconds(Work(gathered_lines=1e9)) == 0.75
    assert V7X.seconds(Work(scattered_rows=1e9)) == 90
    assert V7X.seconds(Work()) == 1e-6


def test_a_product_pads_its_rows_and_reads_and_expands_only_its_layer_of_a_stack():
    x = jax.ShapeDtypeStruct((3, 4096), jnp.bfloat16)
    stack = jax.ShapeDtypeStruct((10, 4096, 4096), jnp.float8_e4m3fn)
    estimate = count(lambda x, stack: x @ stack[7].astype(x.dtype), x, stack)
    assert estimate.total.calls == 1
    assert estimate.total.work == Work(
        hbm_bytes=4096**2 + 2 * 2 * 3 * 4096,
        matmul_flops=2 * 128 * 4096**2,
        expanded_weights=4096**2,
    )


def test_elementwise_operations_fuse_and_unused_ones_cost_nothing():
    def body(x):
        _unused = x @ x
        return jnp.tanh(x) * x + 1

    total = count(body, MATRIX).total
    assert total.calls == 1
    assert total.work == Work(hbm_bytes=2 * MATRIX_BYTES)


def test_a_scatter_costs_its_rows_and_not_its_target():
    rows = jax.ShapeDtypeStruct((1000, 4096), jnp.bfloat16)
    indices = jax.ShapeDtypeStruct((1000,), jnp.int32)
    estimate = count(lambda pool, i, rows: pool.at[i].set(rows), MATRIX, indices, rows)
    assert estimate.total.work.scattered_rows == 1000
    assert estimate.seconds == pytest.approx(90e-6)


@pytest.mark.parametrize(("length", "trips"), [(0, 0), (64, 1), (65, 2), (640, 10)])
def test_a_loop_runs_as_often_as_the_inputs_say_and_a_branch_as_they_choose(length, trips):
    def body(x, length):
        def trip(i, x):
            return lax.cond(i % 2 == 0, lambda: x @ x, lambda: lax.psum(x, DATA))

        return lax.fori_loop(0, (length + 63) // 64, trip, x)

    work = count(body, MATRIX, integer(length)).total.work
    assert work.matmul_flops == (trips + 1) // 2 * 2 * 4096**3
    assert work.collectives == trips // 2


def test_work_that_depends_on_the_weights_is_not_guessed():
    with pytest.raises(UnknownValue):
        count(lambda x: lax.cond(x.sum() > 0, lambda: x @ x, lambda: x), MATRIX)


def test_a_collective_hides_only_beside_compute_that_it_does_not_depend_on():
    def beside(x, small):
        return x @ x, lax.psum(small, DATA)

    def after(x, small):
        product = x @ x
        return product, lax.psum(small + product[0, 0], DATA)

    def in_a_loop(x, small):
        return x @ x, lax.fori_loop(0, 1, lambda _, small: lax.psum(small, DATA), small)

    hidden = count(beside, MATRIX, SMALL)
    assert hidden.seconds == pytest.approx(PRODUCT_SECONDS)
    assert hidden.total.seconds == pytest.approx(PRODUCT_SECONDS + SMALL_SUM_SECONDS)
    for body in (after, in_a_loop):
        assert count(body, MATRIX, SMALL).seconds >= PRODUCT_SECONDS + SMALL_SUM_SECONDS - 1e-12


def test_units_that_work_at_once_share_hbm():
    large = jax.ShapeDtypeStruct((1 << 15, 1 << 15), jnp.float32)
    estimate = count(lambda large, small: (-large, lax.psum(small, DATA)), large, SMALL)
    assert SHARED_HBM in estimate.by_operation
    all_bytes = 2 * 4 * (large.size + SMALL.size)
    assert estimate.seconds == pytest.approx(all_bytes / V7X.hbm_bytes_per_second)


@pytest.mark.parametrize("pages", [0, 7])
def test_a_kernel_costs_what_it_states_for_its_live_pages(pages):
    def body(source, target, count):
        numbers = jnp.arange(100)
        copy = PallasKernels.for_this_chip().copy_pages
        return copy(PagedCache(source, 0), numbers, PagedCache(target, 0), numbers, count).pool

    pool = jax.ShapeDtypeStruct((1, 100, 144, 128), jnp.int32)
    cost = count(body, pool, pool, integer(pages)).by_operation["copy_pages"]
    assert cost.work == Work(hbm_bytes=2 * pages * 144 * 512)


@pytest.mark.parametrize(("live_tokens", "fewest", "most"), [(4, 4, 6), (384, 205, 230)])
def test_the_experts_load_is_the_busiest_devices(live_tokens, fewest, most):
    """The average device has half a pair for each token."""

    def body(x, experts, gates):
        pairs = sort_routes(experts, gates, 16).bounds[-1]
        return lax.fori_loop(0, pairs, lambda _, x: lax.psum(x, DATA), x)

    experts = jax.ShapeDtypeStruct((384, 8), jnp.int32)
    gates = jax.ShapeDtypeStruct((384, 8), jnp.float32)
    estimate = count(body, SMALL, experts, gates, live_share=live_tokens / 384)
    assert fewest <= estimate.total.work.collectives <= most
