"""Shares one mesh between the two roles, by running decode's steps between prefill's layers.

The executor runs commands in order, so a whole prefill step would pause every stream until it
ended. The step is cut into slices of layers instead, and each is submitted only when an earlier
one has ended. Whatever decode has submitted in the meantime runs first:

    decode is busy    [layers 0-2] step step [layers 3-5] step step [end] step step
    decode is idle    [0] [1] [2] [3] [4] [5] [end]
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

from serving.protocol.sampling import Token
from serving.scheduler.commands import (
    BeginPrefill,
    Command,
    DecodeStep,
    EndPrefill,
    PrefillStep,
    RunLayers,
    StepResult,
)
from serving.scheduler.decode import STEPS_AT_ONCE
from serving.scheduler.interfaces import Clock, Executor

SAMPLES = 7  # How many of the latest durations a median is taken over.

type OnPrefillDone = Callable[[list[list[Token]]], None]
type OnDecodeDone = Callable[[list[list[StepResult]]], None]


class StepSize(NamedTuple):
    """What the duration of a prefill layer depends on, each to within a factor of two."""

    token_bits: int
    context_bits: int

    @classmethod
    def of(cls, step: PrefillStep) -> "StepSize":
        tokens = sum(len(chunk.tokens) for chunk in step.chunks)
        pages = sum(len(chunk.pages) for chunk in step.chunks)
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
class SlicedStep:
    """A prefill step whose `EndPrefill` has not been submitted yet."""

    size: StepSize
    layers_left: int
    on_done: OnPrefillDone


class Timeshare:
    """An `Executor` for both schedulers. It takes one `PrefillStep` at a time.

    Commands that prefill submits during a step overtake the step's remaining layers. That is safe
    because they name only pages that earlier steps finished.
    """

    def __init__(self, executor: Executor, clock: Clock, num_layers: int) -> None:
        self._executor = executor
        self._clock = clock
        self._num_layers = num_layers
        self._step: SlicedStep | None = None
        self._slices_in_flight = 0  # An `EndPrefill` counts as a slice.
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
            self._executor.submit(command, on_done)

    def _submit_decode_step(self, step: DecodeStep, on_done: OnDecodeDone) -> None:
        submitted = self._clock.now()

        def ended(results: list[list[StepResult]]) -> None:
            self._decode_step_seconds.add(self._record_end(submitted))
            self._decode_steps_in_flight -= 1
            self._submit_slices()
            on_done(results)

        self._decode_steps_in_flight += 1
        self._executor.submit(step, ended)

    def _begin_prefill(self, step: PrefillStep, on_done: OnPrefillDone) -> None:
        if self._step or self._slices_in_flight:
            raise RuntimeError("a prefill step was submitted before the last one had ended")
        self._step = SlicedStep(StepSize.of(step), self._num_layers, on_done)
        self._executor.submit(BeginPrefill(step), lambda _: None)
        self._submit_slices()

    def _submit_slices(self) -> None:
        # While the host reacts to the end of a slice, the device needs other work in its queue:
        # decode's steps if there are any, and otherwise a second slice.
        most_in_flight = 1 if self._decode_steps_in_flight else 2
        while self._step and self._slices_in_flight < most_in_flight:
            self._slices_in_flight += 1
            if self._step.layers_left:
                self._submit_layers(self._step)
            else:
                self._submit_end(self._step)

    def _submit_layers(self, step: SlicedStep) -> None:
        count = min(self._layers_per_slice(step.size), step.layers_left)
        submitted = self._clock.now()

        def ended(_: None) -> None:
            self._layer_seconds[step.size].add(self._record_end(submitted) / count)
            self._slices_in_flight -= 1
            self._submit_slices()

        step.layers_left -= count
        self._executor.submit(RunLayers(count), ended)

    def _submit_end(self, step: SlicedStep) -> None:
        def ended(tokens: list[list[Token]]) -> None:
            self._last_end = self._clock.now()
            self._slices_in_flight -= 1
            step.on_done(tokens)

        self._step = None
        self._executor.submit(EndPrefill(), ended)

    def _layers_per_slice(self, size: StepSize) -> int:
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
