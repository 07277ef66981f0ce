"""Parcels between two meshes, with no model."""

import jax
import numpy as np
import pytest

from experiments.handoff import Handoff, glm52_layout
from kvstore import parcels


@pytest.fixture(scope="module")
def handoff():
    """Three ranks divide neither part's layers."""
    handoff = Handoff(glm52_layout(2), prefill_ranks=3, decode_ranks=2, sizes=[parcels.LARGE])
    yield handoff
    handoff.close()


def test_every_layer_lands_in_its_place_on_the_one_rank_that_it_is_for(handoff):
    handoff.send(parcels.LARGE, decode_rank=1)
    for part in handoff.decode_pool.layout.parts:
        by_rank = np.split(jax.device_get(handoff.prefill_pool.arrays[part.name]), 3)
        expected = [by_rank[layer % 3][layer // 3] for layer in range(part.layers)]
        other, target = np.split(jax.device_get(handoff.decode_pool.arrays[part.name]), 2)
        np.testing.assert_array_equal(target, expected)
        assert not other.any()


def test_a_parcel_travels_as_each_parts_rows_and_checksums_whatever_prefills_ranks(
    handoff, monkeypatch
):
    offered = []
    offer = handoff._sending.offer

    def record(parcel, arrays, seconds):
        offered.append([len(array) for array in arrays])
        offer(parcel, arrays, seconds)

    monkeypatch.setattr(handoff._sending, "offer", record)
    handoff.send(2 * parcels.LARGE, decode_rank=1)
    assert offered == [[79, 79, 22, 22]] * 2
