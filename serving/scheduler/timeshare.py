"""Shares one mesh between the two roles, by running decode's steps between prefill's layers.

The executor runs commands in order, so a whole prefill step would pause every stream until it
ended. The step is cut into groups of layers instead, and each is submitted only when an earlier
one has ended. Whatever decode has submitted in the meantime runs first:

    decode is busy    [layers 0-2] step step [layers 3-5] step step [end] step step
    decode is idle    [0] [1] [2] [3] [4] [5] [end]
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

from serving.scheduler.commands import (
    BeginPrefill,
    Command,
    DecodeStep,
    EndPrefill,
    PrefillStep,
    PrefillStepResult,
    RunLayers,
    StepResult,
)
from serving.scheduler.decode import STEPS_AT_ONCE
from serving.scheduler.interfaces import Clock, CommandSink

SAMPLES = 7  # How many of the latest durations a median is taken over.

type OnPrefillDone = Callable[[PrefillStepResult], None]
type OnDecodeDone = Callable[[list[list[StepResult]]], None]


class StepSize(NamedTuple):
    """What the duration of a prefill layer depends on, each to within a factor of two."""

    token_bits: int
    context_bits: int

    @classmethod
    def of(cls, step: PrefillStep) -> "StepSize":
        tokens = sum(len(chunk.tokens) for chunk in step.chunks)
        pages = sum(len(chunk.slots) for chunk in step.chunks)
        return cls(tokens.bit_length(), pages.bit_length())


class Durations:
    """The latest durations of one kind of work, in seconds."""

    def __init__(self) -> None:
        self._samples = deque[float](maxlen=SAMPLES)

    def add(self, seconds: float) -> None:
        # Zero means that two ends were reported at once, not that the work took no time.
        if seconds > 0:
            self._samples.append(seconds)

    def median(self) -> float | None:
        return statistics.median(self._samples) if self._samples else None


@dataclass
class DividedStep:
    """A prefill step whose `EndPrefill` has not been submitted yet."""

    size: StepSize
    layers_left: int
    on_done: OnPrefillDone


class Timeshare:
    """A `CommandSink` for both schedulers. It takes one `PrefillStep` at a time.

    Commands that prefill submits during a step overtake the step's remaining layers. That is safe
    because they name only pages that earlier steps finished.
    """

    def __init__(self, sink: CommandSink, clock: Clock, num_layers: int) -> None:
        self._sink = sink
        self._clock = clock
        self._num_layers = num_layers
        self._step: DividedStep | None = None
        self._groups_in_flight = 0  # An `EndPrefill` counts as a group.
        self._decode_steps_in_flight = 0
        self._last_end = clock.now()
        self._decode_step_seconds = Durations()
        self._layer_seconds = defaultdict[StepSize, Durations](Durations)

    def submit[Result](self, command: Command[Result], on_done: Callable[[Result], None]) -> None:
        if isinstance(command, PrefillStep):
            self._begin_prefill(command, cast(OnPrefillDone, on_done))
        elif isinstance(command, DecodeStep):
            self._submit_decode_step(command, cast(OnDecodeDone, on_done))
        else:
            self._sink.submit(command, on_done)

    def _submit_decode_step(self, step: DecodeStep, on_done: OnDecodeDone) -> None:
        submitted = self._clock.now()

        def ended(results: list[list[StepResult]]) -> None:
            self._decode_step_seconds.add(self._record_end(submitted))
            self._decode_steps_in_flight -= 1
            self._submit_groups()
            on_done(results)

        self._decode_steps_in_flight += 1
        self._sink.submit(step, ended)

    def _begin_prefill(self, step: PrefillStep, on_done: OnPrefillDone) -> None:
        if self._step or self._groups_in_flight:
            raise RuntimeError("a prefill step was submitted before the last one had ended")
        self._step = DividedStep(StepSize.of(step), self._num_layers, on_done)
        self._sink.submit(BeginPrefill(step), lambda _: None)
        self._submit_groups()

    def _submit_groups(self) -> None:
        # While the host reacts to the end of a group, the device needs other work in its queue:
        # decode's steps if there are any, and otherwise a second group.
        most_in_flight = 1 if self._decode_steps_in_flight else 2
        while self._step and self._groups_in_flight < most_in_flight:
            self._groups_in_flight += 1
            if self._step.layers_left:
                self._submit_layers(self._step)
            else:
                self._submit_end(self._step)

    def _submit_layers(self, step: DividedStep) -> None:
        count = min(self._layers_per_group(step.size), step.layers_left)
        submitted = self._clock.now()

        def ended(_: None) -> None:
            self._layer_seconds[step.size].add(self._record_end(submitted) / count)
            self._groups_in_flight -= 1
            self._submit_groups()

        step.layers_left -= count
        self._sink.submit(RunLayers(count), ended)

    def _submit_end(self, step: DividedStep) -> None:
        def ended(result: PrefillStepResult) -> None:
            self._last_end = self._clock.now()
            self._groups_in_flight -= 1
            step.on_done(result)

        self._step = None
        self._sink.submit(EndPrefill(), ended)

    def _layers_per_group(self, size: StepSize) -> int:
        """As many as take about as long as decode's turn, so that neither role starves."""
        step_seconds = self._decode_step_seconds.median()
        layer_seconds = self._layer_seconds[size].median()
        if not self._decode_steps_in_flight or step_seconds is None or layer_seconds is None:
            return 1
        return max(1, round(STEPS_AT_ONCE * step_seconds / layer_seconds))

    def _record_end(self, submitted: float) -> float:
        """The device time of the command that has just ended, without its wait in the queue."""
        started = max(submitted, self._last_end)
        self._last_end = self._clock.now()
        return self._last_end - started
