"""How a shared mesh's time is divided between prefill's layers and decode's steps."""

import heapq
import itertools
from typing import NamedTuple

import pytest

from serving.protocol.sampling import Sampling
from serving.scheduler.commands import (
    BeginPrefill,
    Chunk,
    DecodeStep,
    EndPrefill,
    Export,
    PrefillStep,
    RunLayers,
)
from serving.scheduler.decode import STEPS_AT_ONCE
from serving.scheduler.timeshare import Timeshare

NUM_LAYERS = 78
HOST_DELAY = 1  # From a command's end on the device until the host hears of it. Times are in ms.


class Run(NamedTuple):
    command: object
    start: float
    end: float


class FakeDevice:
    """An ordered executor and its clock. A layer takes as long as its step has tokens."""

    def __init__(self, decode_step_time=0):
        self.decode_step_time = decode_step_time
        self.runs = []
        self._time = 0
        self._layer_time = 0
        self._ends = []

    def now(self):
        return self._time

    def submit(self, command, on_done):
        start = max(self._time, self.runs[-1].end) if self.runs else self._time
        end = start + self._duration(command)
        self.runs.append(Run(command, start, end))
        heapq.heappush(self._ends, (end + HOST_DELAY, len(self.runs), command, on_done))

    def run_until(self, condition):
        while not condition():
            assert len(self.runs) < 3000, "the condition never held"
            self._time, _, command, on_done = heapq.heappop(self._ends)
            on_done(f"the result of {type(command).__name__}")

    def runs_of(self, command_type):
        return [run for run in self.runs if isinstance(run.command, command_type)]

    def group_sizes(self):
        return [run.command.count for run in self.runs_of(RunLayers)]

    def idle_time(self):
        return sum(later.start - earlier.end for earlier, later in itertools.pairwise(self.runs))

    def _duration(self, command):
        match command:
            case BeginPrefill(step):
                self._layer_time = len(step.chunks[0].tokens)
            case RunLayers(count):
                return count * self._layer_time
            case DecodeStep():
                return self.decode_step_time
        return 0


class Stream:
    """Keeps decode's steps in flight, as its scheduler does."""

    def __init__(self, timeshare):
        self.timeshare = timeshare
        self.stopped = False
        for _ in range(STEPS_AT_ONCE):
            self._step()

    def _step(self, _result=None):
        if not self.stopped:
            self.timeshare.submit(DecodeStep(()), self._step)


def shared_mesh(decode_step_time=0):
    device = FakeDevice(decode_step_time)
    return device, Timeshare(device, device, NUM_LAYERS)


def prefill_step(layer_time):
    return PrefillStep((Chunk((0,) * layer_time, 0, (0,), Sampling()),), load=None)


def run_prefill(device, timeshare, layer_time):
    """Runs one step to its end, and returns its result."""
    results = []
    timeshare.submit(prefill_step(layer_time), results.append)
    device.run_until(lambda: results)
    return results[0]


def test_a_step_runs_each_layer_once_and_gives_the_result_of_its_end():
    device, timeshare = shared_mesh()
    assert run_prefill(device, timeshare, layer_time=5) == "the result of EndPrefill"
    commands = [run.command for run in device.runs]
    assert commands == [BeginPrefill(prefill_step(5)), *[RunLayers(1)] * NUM_LAYERS, EndPrefill()]


def test_another_command_is_passed_on_at_once_during_a_step():
    device, timeshare = shared_mesh()
    timeshare.submit(prefill_step(5), lambda _: None)
    results = []
    timeshare.submit(Export(1, (0,), 20), results.append)
    device.run_until(lambda: results)
    assert results == ["the result of Export"]
    assert device.now() == 2 * 5 + HOST_DELAY


@pytest.mark.parametrize(
    ("decode_step_time", "layer_time", "layers_per_group"),
    [(7, 50, 1), (50, 5, 20), (30, 15, 4)],
    ids=["cpu", "tpu with a large batch", "tpu with a small batch"],
)
def test_a_stream_pauses_for_one_group_and_prefill_gets_half_of_the_device(
    decode_step_time, layer_time, layers_per_group
):
    device, timeshare = shared_mesh(decode_step_time)
    Stream(timeshare)
    for _ in range(5):
        run_prefill(device, timeshare, layer_time)

    decode_runs = device.runs_of(DecodeStep)
    pauses = [later.start - earlier.end for earlier, later in itertools.pairwise(decode_runs)]
    assert max(pauses) == layers_per_group * layer_time
    assert sum(device.group_sizes()) == 5 * NUM_LAYERS
    # A little under half, because each step's end and its last, short group take a turn too.
    assert 5 * NUM_LAYERS * layer_time / device.now() > 0.4
    assert device.idle_time() == 0


def test_the_device_never_waits_for_the_host_while_decode_is_idle():
    device, timeshare = shared_mesh()
    run_prefill(device, timeshare, layer_time=5)
    assert device.idle_time() == 0


def test_groups_go_back_to_single_layers_with_no_gap_when_the_last_stream_ends():
    device, timeshare = shared_mesh(decode_step_time=50)
    stream = Stream(timeshare)
    results = []
    timeshare.submit(prefill_step(5), results.append)
    device.run_until(lambda: 20 in device.group_sizes())
    stream.stopped = True
    device.run_until(lambda: results)
    assert device.group_sizes() == [1, 20, *[1] * (NUM_LAYERS - 21)]
    assert device.idle_time() == 0


def test_a_large_step_is_not_divided_by_the_speed_of_small_ones():
    device, timeshare = shared_mesh(decode_step_time=50)
    Stream(timeshare)
    for _ in range(5):
        run_prefill(device, timeshare, layer_time=2)
    device.runs = device.runs[-1:]
    run_prefill(device, timeshare, layer_time=100)
    assert device.group_sizes() == [1] * NUM_LAYERS


def test_one_stalled_decode_step_does_not_lengthen_the_groups():
    device, timeshare = shared_mesh(decode_step_time=10)
    Stream(timeshare)
    device.run_until(lambda: len(device.runs) == 10)
    device.decode_step_time = 5000
    device.run_until(lambda: len(device.runs) == 11)
    device.decode_step_time = 10
    run_prefill(device, timeshare, layer_time=10)
    assert max(device.group_sizes()) == 2


def test_layers_that_seem_to_take_no_time_run_one_at_a_time():
    device, timeshare = shared_mesh(decode_step_time=10)
    Stream(timeshare)
    run_prefill(device, timeshare, layer_time=0)
    assert device.group_sizes() == [1] * NUM_LAYERS


def test_a_second_prefill_step_is_refused_until_the_first_has_ended():
    _, timeshare = shared_mesh()
    timeshare.submit(prefill_step(5), lambda _: None)
    with pytest.raises(RuntimeError, match="before the last one had ended"):
        timeshare.submit(prefill_step(5), lambda _: None)
