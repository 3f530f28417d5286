"""Follows the job's highest memory, and which stage set each record. It reads counters, and resets none."""

from __future__ import annotations

from collections.abc import Collection
from operator import attrgetter

from torch import nn
from torch.optim import Optimizer

from gradwatch.events.listener import Listener
from gradwatch.events.step import Clock, Step
from gradwatch.events.subscriptions import Subscriptions
from gradwatch.memory import host
from gradwatch.memory.readings import Memory
from gradwatch.model.optimizers import TrackedOptimizer
from gradwatch.profiles import Peak, Stage
from gradwatch.read import frames
from gradwatch.read.evaluation import is_evaluation
from gradwatch.records import DeviceMemory

_record_of = attrgetter("peak_bytes")


class HighWater(Listener):
    """A counter that has moved since its last reading did so in the stage that ran between the two."""

    name = "peak"

    def __init__(self, subscriptions: Subscriptions, clock: Clock, memory: Memory, trained: Collection[int]) -> None:
        """`trained` has the ids of the modules that have been called in training mode."""
        super().__init__(subscriptions)
        self.is_evaluating = False
        self._clock = clock
        self._memory = memory
        self._trained = trained
        self._read_host = host.high_water_reader()
        self._counters: dict[str, int] = {}
        # Replaced whole, so that other threads need no lock.
        self._peaks: dict[Stage, Peak] = {}
        self._position: frames.Position | None = None
        # An evaluation opens the next step too. These are that step and its calls, when a save followed the evaluation.
        self._evaluated_until = 0, 0
        # The step at whose end the counters were last read.
        self._read_after = 0
        # The devices' peak counters at the end of the last step, unless they have been read since.
        self._settled_records: tuple[int, ...] | None = None
        self._note("other", None, {"cpu": self._read_host()})

    def peaks(self) -> tuple[Peak, ...]:
        """Returns the last record of each stage that has set one, highest first. Any thread may call it."""
        return tuple(sorted(self._peaks.values(), key=lambda peak: -peak.bytes))

    def before_call(self, step: Step, module: nn.Module) -> None:
        """Comes before a forward that may begin an evaluation, or end one."""
        evaluates = not (step.forwards and step.training_modules) and is_evaluation(module, self._trained)
        position = step.locator.find() if evaluates else None
        if (evaluates, position) != (self.is_evaluating, self._position):
            self.read(step)
            self.is_evaluating = evaluates
            self._position = position

    def before_step(self, step: Step) -> None:
        """A device is left out, as its counters cost more than the host's."""
        if not self._memory.device_histories and (counter := self._read_host()) != self._counters.get("cpu"):
            self._note(*self._stage(step, is_between_steps=True), {"cpu": counter}, is_between_steps=True)

    def after_step(self, step: Step) -> None:
        """Comes once the devices have been read for the step's record."""
        self._read_after = self._clock.step
        records = tuple(map(_record_of, self._memory.devices))
        if records == self._settled_records:
            return
        self._settled_records = records if records and all(records) else None
        counters = self._counters_of(self._memory.devices)
        self.is_evaluating = False
        self._position = None
        if counters != self._counters:
            self._note("train", step.backward_position, counters)

    def read(self, step: Step) -> None:
        has_only_evaluated = self._evaluated_until == (self._clock.step, step.calls)
        is_between_steps = not step.is_open or has_only_evaluated or not (step.calls or step.backwards)
        self._settled_records = None
        allocator = self._memory.allocator
        counters = self._counters_of(allocator.read()[0] if allocator else ())
        self._note(*self._stage(step, is_between_steps), counters, is_between_steps)

    def step_opened(self, step: Step, changed: bool) -> None:
        if self._memory.allocator:
            self.read(step)

    def state_saved(self, step: Step, tracked: TrackedOptimizer, optimizer: Optimizer) -> None:
        self.read(step)
        if self.is_evaluating and not step.backwards:
            self._evaluated_until = self._clock.step, step.calls
        self.is_evaluating = False
        self._position = step.locator.find()
        self.listen()

    def closed(self, step: Step, error: BaseException | None) -> None:
        self.read(step)

    def _stage(self, step: Step, is_between_steps: bool) -> tuple[Stage, frames.Position | None]:
        if self.is_evaluating:
            return "evaluate", self._position
        if is_between_steps and self._read_after == self._clock.step - 1:
            return "other", self._position
        return "train", step.backward_position

    def _counters_of(self, devices: tuple[DeviceMemory, ...]) -> dict[str, int]:
        if not self._memory.device_histories:
            return {"cpu": self._read_host()}
        # MPS has no peak counter, so there only the readings themselves are known.
        return {memory.device: memory.peak_bytes or memory.allocated_bytes for memory in devices} or self._counters

    def _note(
        self, stage: Stage, position: frames.Position | None, counters: dict[str, int], is_between_steps: bool = False
    ) -> None:
        # The host's figure stands only until a device is in use.
        peaks = {key: peak for key, peak in self._peaks.items() if peak.device != "cpu" or "cpu" in counters}
        for device, counter in counters.items():
            known = peaks.get(stage)
            if counter != self._counters.get(device) and counter > (known.bytes if known else 0):
                site = frames.site_at(position)
                steps = self._clock.step - (stage != "train" or is_between_steps)
                peaks[stage] = Peak(counter, device, stage, steps, str(site) if site else None)
        self._peaks = peaks
        self._counters = counters
