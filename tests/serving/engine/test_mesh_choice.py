"""A server with no mesh flags. Sixteen CPU devices stand in for accelerators that hold GLM-5."""

import jax
import pytest

from experiments.random_checkpoint import SPECS
from serving.engine import devices, machine
from serving.engine.flags import flags_from_keywords
from serving.executor.sizing import Machine

GB = 10**9


def mesh_shape(monkeypatch, device_bytes, **flags):
    accelerators = Machine(960 * GB, device_bytes, local_ranks=8)
    monkeypatch.setattr(devices, "start_devices", lambda *_: jax.devices()[:16])
    monkeypatch.setattr(machine, "describe_machine", lambda *_: accelerators)
    _, mesh = devices.colocated_setup(str(SPECS / "glm-5-fp8"), flags_from_keywords(flags))
    return mesh.devices.shape


@pytest.mark.parametrize(("gigabytes", "shape"), [(100, (16, 1)), (85, (8, 2))])
def test_it_takes_the_smallest_tp_that_holds_an_agents_context(monkeypatch, gigabytes, shape):
    assert mesh_shape(monkeypatch, gigabytes * GB) == shape


def test_a_shorter_context_needs_no_larger_tp(monkeypatch):
    assert mesh_shape(monkeypatch, 85 * GB, context_length=8192) == (16, 1)


def test_if_nothing_fits_the_engine_gets_the_closest_mesh_to_refuse(monkeypatch):
    assert mesh_shape(monkeypatch, 16 * GB) == (1, 16)


@pytest.mark.parametrize(("flags", "shape"), [({"tp_size": 1}, (16, 1)), ({"dp_size": 8}, (8, 1))])
def test_a_size_that_is_given_turns_the_choice_off(monkeypatch, flags, shape):
    assert mesh_shape(monkeypatch, 85 * GB, **flags) == shape


def test_a_cpu_has_no_memory_of_its_own_to_choose_by(monkeypatch):
    assert mesh_shape(monkeypatch, None) == (16, 1)
