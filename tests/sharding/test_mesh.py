"""Where devices go in a mesh, with stand-ins for a TPU slice's."""

import itertools
from dataclasses import dataclass

import jax
import numpy as np
import pytest

from sharding.mesh import arrange, make_mesh


@dataclass(frozen=True)
class Device:
    id: int
    process_index: int
    coords: tuple[int, int, int]
    core_on_chip: int
    device_kind: str
    platform: str = "tpu"


def tpu_slice(kind, shape, cores):
    """In the order of `jax.devices()`: by host, then z, y, x and core. A host has 2 x 2 chips."""
    width, height, depth = shape
    hosts = itertools.product(range(depth), range(0, height, 2), range(0, width, 2))
    devices = []
    for host, (z, top, left) in enumerate(hosts):
        for y, x, core in itertools.product((top, top + 1), (left, left + 1), range(cores)):
            devices.append(Device(len(devices), host, (x, y, z), core, kind))
    return devices


SLICES = {
    "8 v7x": tpu_slice("TPU7x", (2, 2, 2), cores=2),
    "32 v7x": tpu_slice("TPU7x", (2, 4, 4), cores=2),
    "16 v6e": tpu_slice("TPU v6 lite", (4, 4, 1), cores=1),
    "32 v5p": tpu_slice("TPU v5p", (2, 4, 4), cores=1),
}
V7X = SLICES["8 v7x"]


def test_a_v7x_hosts_ranks_make_a_ring_of_neighbours():
    ring = list(arrange(V7X, 16, 1)[:8, 0])
    for device, following in zip(ring, [*ring[1:], ring[0]], strict=True):
        assert np.abs(np.subtract(device.coords, following.coords)).sum() <= 1


def test_a_tp_group_of_two_is_one_v7x_chip():
    assert all(first.coords == second.coords for first, second in arrange(V7X, 8, 2))


@pytest.mark.parametrize("tp", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("name", SLICES)
def test_a_host_has_devices_of_as_few_ranks_as_it_can(name, tp):
    devices = SLICES[name]
    grid = arrange(devices, len(devices) // tp, tp)
    assert sorted(device.id for device in grid.flat) == list(range(len(devices)))
    for host in {device.process_index for device in devices}:
        ranks = [rank for (rank, _), device in np.ndenumerate(grid) if device.process_index == host]
        assert len(set(ranks)) == max(len(ranks) // tp, 1)


def test_any_run_of_a_hosts_devices_makes_a_mesh():
    for start, stop in itertools.combinations(range(9), 2):
        devices = V7X[start:stop]
        assert set(arrange(devices, len(devices), 1).flat) == set(devices)


def test_cpu_devices_keep_their_order():
    assert list(make_mesh(2, 3).devices.flat) == jax.devices()[:6]
