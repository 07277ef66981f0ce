import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kvstore.packed_rows import PackedRows
from kvstore.paged import NOWHERE, PagedCache, RowMapping

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "packing",
    [
        PackedRows(576, 64, "bfloat16"),
        PackedRows(576, 64, "float32", fp8=True),
        PackedRows(41, 5, "bfloat16", fp8=True),
        PackedRows(80, 64, "bfloat16", whole_lanes=True),
        pytest.param(PackedRows(2, 208, "bfloat16", whole_lanes=True), marks=slow),
        *(
            pytest.param(PackedRows(width, page_size, dtype, fp8), marks=slow)
            for width, page_size in [(576, 1), (576, 50), (512, 16), (510, 24), (300, 128), (3, 2)]
            for dtype, fp8 in [("bfloat16", False), ("float32", False), ("float32", True)]
        ),
    ],
    ids=str,
)
def test_rows_come_back_whatever_the_order_of_writing_and_leave_their_neighbours_alone(packing):
    rng = np.random.default_rng(0)
    size = packing.page_size
    gains = 10 ** rng.uniform(-4, 4, (2 * size, 1))
    rows = (rng.standard_normal((2 * size, packing.width)) * gains).astype(packing.dtype)
    rows[0] = 0
    table = np.array([2, 0])
    first = rng.permutation(2 * size) < size

    @jax.jit
    def write_and_read(pool, written):
        entries, offsets = jnp.divmod(np.arange(2 * size), size)
        mapping = RowMapping(jnp.where(written, jnp.asarray(table)[entries], NOWHERE), offsets)
        paged = PagedCache(pool, 1, packing).with_rows(mapping, packing.encode(rows))
        by_row = paged.rows(jnp.asarray(table), np.arange(2 * size))
        by_page = packing.rows_of_pages(paged.pages(table))
        return paged.pool, by_row, by_page

    pool, half, _ = write_and_read(np.full((2, 3, *packing.page_shape), -1, np.int32), first)
    assert np.isnan(np.asarray(half, np.float32)[~first]).all()
    pool, by_row, by_page = write_and_read(pool, ~first)
    assert (np.asarray(pool)[0] == -1).all() and (np.asarray(pool)[1, 1] == -1).all()
    np.testing.assert_array_equal(by_page, by_row)
    exact = rows.astype(np.float64)
    allowed = 0
    if packing.fp8:
        # e4m3 has 3 bits of mantissa. Its smallest step is 2**-9 where the largest value is 448.
        smallest_step = np.abs(exact).max(1, keepdims=True) * 2**-9 / 448
        allowed = np.abs(exact) * (2**-4 + 2**-8) + smallest_step
    assert (np.abs(np.asarray(by_row, np.float64) - exact) <= allowed).all()


@pytest.mark.parametrize(("fp8", "row_bytes"), [(False, 1152), (True, 640)])
def test_a_page_of_glm5_is_whole_tiles_of_a_tpu(fp8, row_bytes):
    lines, lanes = PackedRows(576, 64, "bfloat16", fp8).page_shape
    assert (lines % 8, lanes, 4 * lines * lanes) == (0, 128, 64 * row_bytes)
