"""The ways in which the transfer library hangs, leaks or lies, each made harmless."""

import socket
from dataclasses import replace

import jax
import numpy as np
import psutil
import pytest

from experiments.client import wait_until
from kvstore.transfer import ParcelManifest, Transfer

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)
MANIFEST = ParcelManifest(7, ((4, 6),), ("float32",))


@pytest.fixture
def ends():
    ends = [Transfer("127.0.0.1", device) for device in jax.devices()[:2]]
    yield ends
    for end in ends:
        end.close()


def pull(receiver, address, manifest, seconds=30):
    return receiver.pull(address, manifest, jax.devices()[1], seconds).result(60)


def test_a_parcel_arrives_on_the_device_that_was_named(ends):
    ends[0].offer(7, [jax.device_put(VALUES)], 30)
    (array,) = pull(ends[1], ends[0].address, MANIFEST)
    assert array.devices() == {jax.devices()[1]}
    np.testing.assert_array_equal(array, VALUES)


@pytest.mark.parametrize("change", [{"shapes": ((6, 4),)}, {"dtypes": ("int32",)}])
def test_a_parcel_that_is_not_what_was_offered_is_refused(ends, change):
    ends[0].offer(7, [jax.device_put(VALUES)], 30)
    assert pull(ends[1], ends[0].address, replace(MANIFEST, **change)) is None


def test_a_parcel_that_was_never_offered_ends_and_holds_up_no_other(ends):
    hung = ends[1].pull(ends[0].address, replace(MANIFEST, parcel=8), jax.devices()[1], 600)
    ends[0].offer(7, [jax.device_put(VALUES)], 30)
    assert pull(ends[1], ends[0].address, MANIFEST) and not hung.done()
    assert pull(ends[1], ends[0].address, replace(MANIFEST, parcel=9), 0.1) is None


@pytest.mark.parametrize("listening", [False, True], ids=["dead", "frozen"])
def test_a_peer_that_never_answers_costs_no_staging(ends, listening):
    huge = replace(MANIFEST, shapes=((1 << 30,),))
    before = psutil.Process().memory_info().vms
    with socket.socket() as peer:
        peer.bind(("127.0.0.1", 0))
        if listening:
            peer.listen()
        assert pull(ends[1], f"127.0.0.1:{peer.getsockname()[1]}", huge, 0.3) is None
        assert psutil.Process().memory_info().vms - before < 2 << 30


def test_an_offer_that_nobody_pulls_is_freed_without_a_later_one(ends):
    def resident():
        jax.block_until_ready(jax.device_put(0))  # JAX lets go of buffers at its next call.
        return psutil.Process().memory_info().rss

    arrays = [jax.block_until_ready(jax.numpy.ones(1 << 26))]
    holding = resident()
    ends[0].offer(7, arrays, 0.1)
    arrays.clear()
    wait_until(lambda: resident() < holding - (200 << 20))
