"""`selfcheck`'s search for copies of the pool, with the CPU's compiler."""

import jax
import pytest

from experiments.checks import pool_copies
from glm_jax.kernels.xla import XLA_ON_TPU
from sharding.mesh import make_mesh
from tests.glm_jax.kernels.test_choice import MINI, Faulty
from tests.glm_jax.kernels.versions import slow

# `test_the_command_passes_here` checks every program on one device, in a CPU's layout.
SUBJECTS = [
    pytest.param("decode", marks=pytest.mark.soak),
    pytest.param("prefill", marks=pytest.mark.soak),
    pytest.param("the check of the last page", marks=slow),
    pytest.param("reads and loads", marks=slow),
    pytest.param("checksums", marks=slow),
    pytest.param("parcels from another mesh", marks=slow),
    pytest.param("parcels on one mesh", marks=slow),
]


def outcome(subject, kernels=XLA_ON_TPU):
    layout = MINI.page_layout(16, packed=kernels.needs_packed_rows)
    programs = pool_copies.PoolPrograms(kernels, MINI, layout, make_mesh(2))
    return pool_copies.in_place(programs.tracers()[subject], layout)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_no_program_copies_a_pool_in_a_tpus_layout_on_two_ranks(subject):
    result = outcome(subject)
    assert result.holds, result.detail


@slow
def test_a_kernel_that_copies_a_layer_of_the_pool_is_found():
    assert outcome("the check of the last page", Faulty("copy")).holds is False


@slow
def test_a_read_that_transposes_the_pool_is_found(monkeypatch):
    def read_pages(array, pages):
        by_page = jax.lax.cumsum(array.swapaxes(0, 1))  # XLA's CPU compiler cannot fuse this away.
        return by_page[pages].swapaxes(0, 1)

    monkeypatch.setattr("kvstore.pool.read_pages", read_pages)
    assert outcome("reads and loads").holds is False
