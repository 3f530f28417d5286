"""Reads the training thread's CPU clock a few times whenever the run doubles in length, with the size of the work."""

import threading
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from math import prod
from time import thread_time
from typing import Any, NamedTuple

from torch import nn

from gradwatch.events.listener import Listener
from gradwatch.events.sampling import Sampler
from gradwatch.events.step import Step
from gradwatch.events.subscriptions import Signal, Subscriptions
from gradwatch.graphs.walks import Walks
from gradwatch.model.models import Models
from gradwatch.read import frames
from gradwatch.read.frame_locals import variables
from gradwatch.read.tensors import is_tensor, shape_of
from gradwatch.speed.rise import MIN_READINGS, Reading, Rise, find_rise, has_lately_doubled
from gradwatch.support.pacing import Budget

# Host memory is read on the same steps, so a reading takes no further step from the journal.
_READINGS_PER_DOUBLING = 8
# A steep rise that begins late must be confirmed before the run ends.
_READINGS_PER_DOUBLING_IF_RISING = 32
_MIN_STEPS_PER_READING = 8
_MAX_READINGS_KEPT = 256
# The later calls of a step are taken to be like its first.
_MAX_CALLS_SIZED = 4
_MAX_INPUTS_SIZED = 32


class _Start(NamedTuple):
    """The counts with which a reading begins."""

    thread: threading.Thread
    step: int
    seconds: float
    nodes: int


class Speed(Listener):
    """Each reading covers all steps since the last, so work that comes only now and then counts too."""

    name = "speed"

    def __init__(
        self, subscriptions: Subscriptions, sampler: Sampler, models: Models, walks: Walks, budget: Budget
    ) -> None:
        super().__init__(subscriptions)
        # The last step up to which times have been compared, or None while there are too few.
        self.compared_steps: int | None = None
        # What the last comparison showed.
        self.rise: Rise | None = None
        self.on_compared = Signal[[]](subscriptions)
        self._sampler = sampler
        self._models = models
        self._walks = walks
        self._budget = budget
        self._readings: list[Reading] = []
        self._start: _Start | None = None
        self._next_step = _MIN_STEPS_PER_READING
        # These are of the step that ends a reading, but for the saved bytes, which are of the last sampled step.
        self._calls = 0
        self._input_elements = Counter[str]()
        self._saved_bytes: dict[str, float] = {}

    def before_forward(self, step: Step, module: nn.Module) -> None:
        if step.number < self._next_step:
            return
        self._calls += 1
        if self._calls <= _MAX_CALLS_SIZED:
            for position, elements in enumerate(_input_elements()):
                self._input_elements[f"input {position}"] += elements

    def step_closed(self, step: Step) -> None:
        if not step.is_counted:
            return
        walked = self._walks.totals(step) if step.sampled else None
        if walked and walked.saved_tensors is not None:
            self._saved_bytes = {"saved bytes": walked.saved_bytes.total()}
        if step.number >= self._next_step:
            self._read(step)
            self._next_step = self._step_of_next_reading(step.number)
        # With `sample_every`, the user has chosen the steps that may cost more.
        if not self._sampler.is_fixed:
            self.listen(after=self._next_step - step.number - 1)

    def _step_of_next_reading(self, step: int) -> int:
        density = _READINGS_PER_DOUBLING_IF_RISING if has_lately_doubled(self._readings) else _READINGS_PER_DOUBLING
        interval = 1 << (max(step // density, _MIN_STEPS_PER_READING).bit_length() - 1)
        return (step // interval + 1) * interval

    def _read(self, step: Step) -> None:
        start = self._start
        own_seconds = self._sampler.spent + self._budget.spent
        self._start = end = _Start(step.thread, step.number, thread_time() - own_seconds, step.nodes.starts[-1])
        sizes = {"calls": self._calls, "parameters": self._models.elements or 0, **self._saved_bytes}
        sizes.update(self._input_elements)
        self._calls = 0
        self._input_elements.clear()
        # Each thread has a clock of its own, and a coarse clock may not have moved.
        if start is None or start.thread is not end.thread or end.seconds <= start.seconds:
            return
        steps = end.step - start.step
        # A step that an interrupt broke off while it closed is closed again, under the same number.
        if not steps:
            return
        sizes["nodes"] = (end.nodes - start.nodes) / steps
        self._readings.append(Reading(end.step, (end.seconds - start.seconds) / steps, sizes))
        del self._readings[:-_MAX_READINGS_KEPT]
        if len(self._readings) >= MIN_READINGS:
            self.compared_steps = end.step
            self.rise = find_rise(self._readings)
            self.on_compared.tell_everyone(step)


def _input_elements() -> list[int]:
    """Returns the size of each tensor that the module call under way was given, alone or inside a batch."""
    call = next((frame for frame in frames.stack() if frame.f_code.co_name == "_wrapped_call_impl"), None)
    arguments = variables(call) if call else {}
    pending = [*arguments.get("args", ()), *arguments.get("kwargs", {}).values()]
    sizes = []
    for value in islice(pending, _MAX_INPUTS_SIZED):
        if is_tensor(value):
            sizes.append(prod(shape_of(value) or ()))
        else:
            pending += islice(_parts(value), _MAX_INPUTS_SIZED)
    return sizes


def _parts(batch: Any) -> Iterable[object]:
    """Returns what a container or a record holds, and runs none of the user's code."""
    for container in (list, tuple):
        if issubclass(type(batch), container):
            return container.__iter__(batch)
    if issubclass(type(batch), dict):
        return dict.values(batch)
    return frames.attributes(batch).values()
