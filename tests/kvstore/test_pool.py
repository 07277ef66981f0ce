import jax
import numpy as np
import pytest

from kvstore.paged import NOWHERE
from kvstore.pool import read_pages, write_pages

POOL = np.arange(5 * 3 * 2, dtype=np.int32).reshape(5, 3, 2, 1)


def test_pages_are_read_from_every_layer():
    pages = np.array([2, 0])
    np.testing.assert_array_equal(jax.jit(read_pages)(POOL, pages), POOL[:, pages])


@pytest.mark.parametrize("past_the_end", [3, NOWHERE, 2**31 - 1])
def test_a_page_past_the_pools_end_is_written_to_no_layer(past_the_end):
    contents = -np.ones((5, 2, 2, 1), np.int32)
    expected = POOL.copy()
    expected[:, 1] = -1
    written = jax.jit(write_pages)(POOL, np.array([past_the_end, 1], np.int32), contents)
    np.testing.assert_array_equal(written, expected)
