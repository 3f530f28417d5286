"""What is noted during one sampled step. A stretch is the user's work between two of the agent's events."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.events.step import OWN_WORK, Step, seconds_by_phase
from gradwatch.memory import breakdown
from gradwatch.memory.accelerators import Accelerator
from gradwatch.patches import module_calls
from gradwatch.profiles import BACKWARD, DATA, FORWARD, Stage
from gradwatch.profiling import counters, leftovers
from gradwatch.profiling.blocks import BlockLog
from gradwatch.profiling.calls import Calls
from gradwatch.profiling.forwards import Forward, Forwards
from gradwatch.profiling.modules import Charges, Graph
from gradwatch.profiling.recording import Recording
from gradwatch.read import device_events, frames
from gradwatch.read.node_ages import node_counter
from gradwatch.read.tensors import dense_parts, node_of, read_base, storage_of
from gradwatch.read.values import is_capturing
from gradwatch.support.guard import Guard

_MAX_STRETCHES = 4096
# The graphs of this many backwards are profiled. A step's later backwards are taken to be like those.
_MAX_GRAPHS = 4
_MAX_GRAPHS_ON_REQUEST = 64
# The modules' calls are listed in so many forwards of an evaluation.
_EVALUATIONS_FOLLOWED = 4
# A recording waits this long for the next event, plus the time that `_PATIENCE_STEPS` steps usually take.
_PATIENCE_SECONDS_BEFORE_STEP = 1.0
_PATIENCE_SECONDS_IN_STEP = 120.0
_PATIENCE_STEPS = 4
# The replayed allocations may end this share of their peak away from the device's own counter.
_MAX_REPLAY_ERROR = 0.01


@dataclass
class Edge:
    """One end of a stretch: the recorder's mark, the device's event, and its allocator's counters."""

    mark: int = 0
    event: Any = None
    reading: counters.Reading | None = None


@dataclass
class Stretch:
    phase: int
    start: Edge
    end: Edge
    stage: Stage
    # The line of the user's that it began in, or that an earlier one did.
    position: frames.Position | None


class Trace:
    def __init__(
        self,
        step: Step,
        device: torch.device,
        accelerator: Accelerator | None,
        is_watched: Callable[[int], bool],
        guard: Guard,
    ) -> None:
        self.device = device
        self.calls = Calls(is_watched)
        self.stretches: list[Stretch] = []
        self.graphs: list[Graph] = []
        self.gradients = Charges()
        self.backwards = 0
        # Some stretches were left out: there were too many, or the device was capturing a graph.
        self.has_gaps = False
        # Peaks were asked for.
        self.wants_peaks = False
        # Why the allocations cannot be recorded, if peaks were asked for in vain.
        self.refusal: str | None = None
        self.usual_seconds = 0.0
        # The stage and the line of the stretches to come. Until its first forward, a trace is between two steps.
        self.stage: Stage = "other"
        self.position: frames.Position | None = None
        # These are noted only if peaks are wanted.
        self.forwards = Forwards()
        # The calls of the first few forwards of an evaluation, where those have no gradients.
        self.evaluation_calls = Calls(is_watched)
        # An evaluation came before the step's own forward, in this trace or in one that it has replaced.
        self.follows_evaluation = False
        self.is_under_trainer = False
        self.recorder: Recording | None = None
        # The addresses of the model's tensors, and of the gradients among them, as the step began.
        self.model_addresses: set[int] = set()
        self.old_gradients: set[int] = set()
        self._step = step
        self._accelerator = accelerator
        # The step's `times` as the last event began, and their length then.
        self._times_at_pause = step.times, 0
        self._guard = guard
        # The forward that is under way, if it is one of `forwards`.
        self._forward: Forward | None = None
        self._began: tuple[Stage, frames.Position | None] = self.stage, None
        self._start: Edge | None = None
        self._end: Edge | None = None
        self._in_backward = False
        # The sizes, by address, of storages from before the recording: the model's and earlier steps' results.
        self._earlier: dict[int, int] = {}
        # The same for the tensors in other variables, which count only if this step frees them.
        self._in_variables: dict[int, int] = {}
        # The address of the storage whose release each mark stands for.
        self._releases: dict[int, int] = {}

    @property
    def most_graphs(self) -> int:
        return _MAX_GRAPHS_ON_REQUEST if self.wants_peaks else _MAX_GRAPHS

    def want_peaks(self, usual_seconds: float) -> None:
        """Has each call listed with its inputs, which the advice needs even where nothing can be recorded."""
        self.wants_peaks = True
        self.usual_seconds = usual_seconds
        self.calls.mark = lambda: 0

    def record(self, recorder: Recording, groups: breakdown.Groups) -> None:
        """Takes a recording that has just started. `groups` are the model's tensors."""
        self.recorder = recorder
        self.calls.mark = self.evaluation_calls.mark = recorder.mark
        own = [tensor for tensors in groups.values() for tensor in tensors]
        variables = leftovers.in_variables() if self.device.type == "cpu" else []
        # A variable counts if it holds an earlier step's result, or is freed in this one. A data set is neither.
        results = [tensor for tensor in variables if node_of(tensor) is not None]
        for sizes, tensors in ((self._earlier, [*own, *results]), (self._in_variables, variables)):
            for address, storage in self._storages(tensors).items():
                if address not in self._earlier:
                    sizes[address] = storage.nbytes()
                    self._releases[recorder.mark_release(storage)] = address
        self.model_addresses = self.addresses(own)
        self.old_gradients = self.addresses(tensor for tensor in groups["gradients"] if read_base(tensor) is None)

    def begin_forward(self, module: nn.Module, seems_to_evaluate: bool) -> None:
        """Notes an outermost call that comes before the step's first backward."""
        self.settle()
        self._forward = None
        position = self._step.locator.find()
        if seems_to_evaluate:
            self.stage, self.position = "evaluate", position
            self.calls.make_room()
        elif self.stage != "train":
            self.stage, self.position = "train", position
        if self.has_gaps or len(self.forwards.all) >= _MAX_STRETCHES:
            return
        date = node_counter() or 0
        self._forward = Forward(
            module=id(module),
            position=position,
            has_gradients=torch.is_grad_enabled(),
            mark=self.mark(),
            stretches_before=len(self.stretches),
            seconds_before=seconds_by_phase(self._step.times)[FORWARD],
            dates=range(date, date),
        )
        self.forwards.add(self._forward, seems_to_evaluate)

    def end_forward(self) -> None:
        """Notes that the call under way has returned a graph."""
        if forward := self._forward:
            forward.dates = range(forward.dates.start, node_counter() or 0)
        self._forward = None

    def correct_stages(self) -> None:
        """Gives each stretch the stage and the line of its forward, once `forwards` has settled their stages."""
        forwards = self.forwards.all
        evaluated = len(self.forwards.evaluation)
        ends = [*(forward.stretches_before for forward in forwards[1:]), len(self.stretches)]
        for index, (forward, end) in enumerate(zip(forwards, ends, strict=True)):
            stage: Stage = "evaluate" if index < evaluated else "train"
            for stretch in self.stretches[forward.stretches_before : end]:
                if stretch.stage not in (stage, "other"):
                    stretch.stage, stretch.position = stage, forward.position
            self.stage = stage

    def drop_evaluation(self, blocks: BlockLog | None) -> None:
        """Leaves only the training in a trace that began with an evaluation, and in its blocks."""
        first = self.forwards.training[0]
        self.calls.keep_from(first.dates.start, first.batch)
        del self.stretches[: first.stretches_before]
        if blocks:
            blocks.begin_at(first.mark)

    def unused_forwards(self) -> set[int]:
        """Returns the ids of the modules that made nodes in this step, none of which its backwards reached."""
        is_whole = self.graphs and self.backwards == len(self.graphs)
        makers = self.calls.makers() if is_whole else set()
        unused = makers.difference(*(graph.nodes for graph in self.graphs))
        # A few layers are often run for nothing, such as a pooler.
        return unused if 4 * len(unused) > len(makers) else set()

    def mark(self) -> int:
        return self.recorder.mark() if self.recorder else 0

    def addresses(self, tensors: Iterable[Tensor]) -> set[int]:
        return set(self._storages(tensors))

    def end_here(self) -> None:
        """Ends a trace that no step has ended, so that its blocks can be read."""
        self.pause()
        self.settle()
        self.stop()

    def pause(self) -> None:
        """Ends the stretch under way, as an event begins."""
        if self._start and not self._end:
            self._end = self._edge()
            self._times_at_pause = self._step.times, len(self._step.times)

    def resume(self) -> None:
        """Starts a stretch as an event ends. That event has shown what the last stretch was spent on."""
        self.settle()
        self._in_backward = self._step.phase == BACKWARD
        if self._in_backward:
            self.stage, self.position = "train", self._step.backward_position
        self._began = self.stage, self.position
        self._start = self._edge()
        self._observe_calls()
        if self.recorder and (self.calls.is_full or len(self.stretches) >= _MAX_STRETCHES):
            self.recorder.stop("the step was too long")
        elif self.recorder:
            patience = _PATIENCE_SECONDS_IN_STEP if self.stretches else _PATIENCE_SECONDS_BEFORE_STEP
            self.recorder.deadline = time.monotonic() + patience + _PATIENCE_STEPS * self.usual_seconds

    def settle(self) -> None:
        """Stores the stretch that has ended, with its phase."""
        if self._start and self._end:
            phase = BACKWARD if self._in_backward else self._phase_before_event()
            self.stretches.append(Stretch(phase, self._start, self._end, *self._began))
        self._start = None
        self._end = None

    def stop(self) -> None:
        self._stop_observing()
        self.calls.break_off()
        self.evaluation_calls.break_off()
        if self.recorder:
            self.recorder.stop()

    def readings(self) -> list[tuple[int, counters.Reading, counters.Reading]]:
        """Returns each stretch's phase, with the allocator's counters at its start and its end."""
        if self.has_gaps:
            return []
        ends = ((stretch.phase, stretch.start.reading, stretch.end.reading) for stretch in self.stretches)
        return [(phase, start, end) for phase, start, end in ends if start and end]

    def block_log(self) -> BlockLog | None:
        """Returns the recorded blocks, or None if there are none or they do not add up to the device's counters.

        Call it after `stop`.
        """
        if not self.recorder or self.recorder.interruption or self.has_gaps or not self.stretches:
            return None
        events = self.recorder.events(self.device)
        if self.recorder.interruption:
            return None
        phases: dict[int, int | None] = {}
        for stretch in self.stretches:
            phases[stretch.start.mark] = stretch.phase
            phases[stretch.end.mark] = None
        freed = {self._releases.get(event.number) for event in events if event.kind == "mark"}
        earlier = self._earlier | {address: size for address, size in self._in_variables.items() if address in freed}
        first = self.stretches[0].start
        last = self.stretches[-1].end
        if self.device.type == "cpu":
            blocks = BlockLog(events, earlier, self._releases, phases, None)
            self._add_inputs(blocks)
            return blocks
        if not first.reading or not last.reading or not any(event.kind == "allocation" for event in events):
            return None
        blocks = BlockLog(events, earlier, self._releases, phases, first.reading.current - sum(earlier.values()))
        error_bytes = abs(blocks.levels[blocks.positions[last.mark]] - last.reading.current)
        return blocks if error_bytes <= _MAX_REPLAY_ERROR * max(blocks.levels) else None

    def _observe_calls(self) -> None:
        self._stop_observing()
        if self._step.phase != FORWARD:
            self._forward = None
            return
        if self._forward:
            self._observe(self, self._forward.batch.entered)
        # A forward with gradients may turn out to be the step's own, whatever its mode.
        if torch.is_grad_enabled() and self.backwards < self.most_graphs:
            self._observe(self.calls, self.calls.entered, self.calls.left)
        elif self.stage == "evaluate" and len(self.forwards.all) <= _EVALUATIONS_FOLLOWED:
            self._observe(self.evaluation_calls, self.evaluation_calls.entered, self.evaluation_calls.left)

    def _observe(
        self, observer: object, entered: module_calls.Announcer, left: module_calls.Observer = lambda *_: None
    ) -> None:
        guarded = partial(self._guard.run, "calls")
        module_calls.observe(id(observer), partial(guarded, left), partial(guarded, entered))

    def _stop_observing(self) -> None:
        for observer in (self, self.calls, self.evaluation_calls):
            module_calls.release(id(observer))

    def _phase_before_event(self) -> int:
        """Returns the last stretch's phase. It often shows only in the entry that the ending event makes."""
        times, length = self._times_at_pause
        if length >= len(times):
            return self._step.phase
        # An update with no backward before it begins with our own work of opening its step.
        return DATA if times[length] == OWN_WORK else int(times[length])

    def _add_inputs(self, blocks: BlockLog) -> None:
        """Adds the batch that was made before the step or outside torch. It shows only in what the graph saved."""
        if not self.graphs:
            return
        graph = self.graphs[0]
        for saved in graph.saved:
            if saved.device == "cpu" and blocks.block_at(saved.address, graph.start) is None:
                blocks.add(saved.address, saved.bytes)

    def _storages(self, tensors: Iterable[Tensor]) -> dict[int, torch.UntypedStorage]:
        storages = (storage_of(part) for tensor in tensors for part in dense_parts(tensor))
        return {
            storage.data_ptr(): storage for storage in storages if storage is not None and storage.device == self.device
        }

    def _edge(self) -> Edge | None:
        accelerator = self._accelerator
        if len(self.stretches) >= _MAX_STRETCHES or (accelerator and is_capturing(self.device)):
            self.has_gaps = True
            return None
        if accelerator is None:
            return Edge(self.mark())
        reading = None if accelerator.blind else counters.reading(accelerator.stats(self.device.index or 0))
        return Edge(self.mark(), device_events.now(self.device), reading)
