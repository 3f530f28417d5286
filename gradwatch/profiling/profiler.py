"""Follows some sampled steps with a `Trace`, and turns that into the watch's `Profile`."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from operator import add

import torch

from gradwatch.events.details import Backward, Failure
from gradwatch.events.listener import Listener
from gradwatch.events.sampling import Sampler
from gradwatch.events.step import Step, seconds_by_phase
from gradwatch.events.subscriptions import Subscriptions
from gradwatch.graphs.walks import WALKS_PER_STEP, Walks
from gradwatch.memory.readings import Memory
from gradwatch.model.models import Models
from gradwatch.module_tree import ModuleProfile
from gradwatch.patches import cuda_graphs
from gradwatch.patches.state import thread
from gradwatch.profiles import DATA, FORWARD, PHASES, Phase, Profile
from gradwatch.profiling import advice, allocations, allocator_history, main_thread, modules, notes
from gradwatch.profiling.calls import NOBODY, Calls
from gradwatch.profiling.device_times import DeviceTimes
from gradwatch.profiling.forwards import Forward
from gradwatch.profiling.modules import Charges, Graph
from gradwatch.profiling.peaks import Peaks
from gradwatch.profiling.recording import Recording
from gradwatch.profiling.schedule import ProfileSchedule
from gradwatch.profiling.stage_follower import StageFollower, is_under_trainer
from gradwatch.profiling.trace import Trace
from gradwatch.read import gc_pause, graph, node_ages, saved_tensors
from gradwatch.read.gradients import gradient_of
from gradwatch.read.graph import Walk
from gradwatch.read.tensors import Node, storage_keys
from gradwatch.records import Finding, ShapeChange
from gradwatch.support.guard import Guard
from gradwatch.support.pacing import work_time

_NODES_PER_MODULE = 8
_MOST_NODES_ON_REQUEST = 1_000_000
_COMPILED = "CompiledFunctionBackward"


class _Thread(threading.local):
    trace: Trace | None = None
    # What the backward under way goes through.
    graph: Graph | None = None
    # Another model has run between this one's steps, and counts as data here.
    shares_time = False


class Profiler(Listener):
    """Every sampled step sizes what its graph saves. `latest` and `peaks.highest` may be read from any thread."""

    name = "profile"

    def __init__(
        self,
        subscriptions: Subscriptions,
        sampler: Sampler,
        guard: Guard,
        models: Models,
        memory: Memory,
        walks: Walks,
        trained: Collection[int],
        phase_totals: Callable[[], Sequence[float]],
    ) -> None:
        super().__init__(subscriptions)
        self.latest: Profile | None = None
        self.peaks = Peaks(guard)
        self.schedule = ProfileSchedule(every_sample=sampler.is_fixed)
        # By device, the data sets that the last profiled step's batches were slices of.
        self.data_bytes = Counter[str]()
        self.device_times = DeviceTimes()
        self.on_peaks_measured: Callable[[], None] = lambda: None
        self._require_sample = subscriptions.require_samples
        self._sampler = sampler
        self._guard = guard
        self._models = models
        self._memory = memory
        self._walks = walks
        self._phase_totals = phase_totals
        self._thread = _Thread()
        self._early_start = _EarlyStart(subscriptions, self._start_early)
        self._latest_shares_time = False
        self._usual_seconds = 0.0
        self.ends_job = False
        self._recording: Trace | None = None
        # For a post-mortem: the trace that the end of the watch broke off, and the calls of the last whole one.
        self._broken_off: Trace | None = None
        self._last_calls: tuple[Calls, range] | None = None
        # The forwards with which the last profiled step trained.
        self._last_forwards: Sequence[Forward] = ()
        self._when_stopped: Callable[[], None] | None = None
        self._stage_follower = StageFollower(subscriptions, self, trained)
        walks.on_walk.connect(self._graph_walked)

    @property
    def trace(self) -> Trace | None:
        """The calling thread's trace, if it has one."""
        return self._thread.trace

    def request(self, step: Step, steps: int, ends_job: bool) -> None:
        """Asks for the peaks of the next steps. `ends_job` means that no training follows them."""
        self.ends_job = ends_job
        self.peaks.request(steps, wants_plan=ends_job)
        self._require_sample()
        self._early_start.join(step)

    def begin(self, step: Step, number: int) -> Trace:
        """Starts the trace of the step with this number, which is the open one or the next."""
        self._drop(step)
        trace = self._thread.trace = step.stopwatch = self._new_trace(step)
        # A GAN's generator runs in the discriminator's step, and has its backward in the next.
        if self._last_calls and self.schedule.last_step == number - 1:
            trace.calls.earlier = self._last_calls[0]
            trace.calls.earlier.earlier = None
        # No step may follow, and only the main thread can be made to stop recording then.
        if self.peaks.steps_wanted and (step.is_open or main_thread.is_current()):
            trace.want_peaks(self._usual_seconds)
            self._record(trace)
        self._walks.allow(max(trace.most_graphs, WALKS_PER_STEP))
        # If that step is not sampled after all, the trace must end there.
        if not step.is_open:
            self.listen()
        return trace

    def close(self, step: Step, then: Callable[[], None]) -> None:
        """Only its own thread can stop a recording, so `then` may wait for that thread's next event."""
        if (trace := self._thread.trace) and trace.wants_peaks and self.ends_job:
            self._guard.run("profile", self._finish_early, step, trace)
        self.peaks.cancel()
        self._broken_off = self._drop(step)
        recorder = self._recording and self._recording.recorder
        if recorder:
            recorder.stop()
        if recorder and recorder.is_running and recorder.thread is not threading.current_thread():
            self._when_stopped = then
        else:
            then()

    def after_close(self, step: Step) -> None:
        """Ends a trace that outlived its watch, which another thread has ended."""
        if (trace := self._drop(step)) and trace.recorder and self._when_stopped:
            self._when_stopped()

    def step_opened(self, step: Step, changed: bool) -> None:
        self.read_device_times(wait=False)
        if thread.other_model_ran > step.times[0]:
            self._thread.shares_time = True
        trace = self._thread.trace
        if not step.sampled or not (trace or self._is_due(step.number)):
            self._drop(step)
        elif (
            trace is None
            or (self.peaks.steps_wanted and not trace.wants_peaks)
            or (trace.recorder and trace.recorder.interruption)
        ):
            self.begin(step, step.number)

    def measure_stages(self, step: Step, trace: Trace, is_cut: bool = False) -> None:
        """Keeps the peaks of a trace that ends with no update. `is_cut` means that its evaluation goes on."""
        if trace.recorder and trace.recorder.is_running and trace.recorder.thread is threading.current_thread():
            self.peaks.is_evaluation_cut |= is_cut
            trace.end_here()
            if not trace.backwards and trace.forwards.settle_at_end(self._last_forwards):
                trace.correct_stages()
            with gc_pause.paused():
                self.peaks.measure_stages(trace, step.number, self._job(step, trace))

    def _job(self, step: Step, trace: Trace) -> advice.Job:
        models = self._models
        graph_pools = self._memory.graph_pool_bytes(str(trace.device))
        # A replay allocates nothing, so what it needs for each sample of the batch is unknown.
        has_replayed = cuda_graphs.last_replay > step.times[0]
        limit = None if graph_pools or has_replayed else self._memory.limit(str(trace.device))
        parameters = list(models.parameters().values())
        optimizers = self._memory.optimizers()
        return advice.Job(models.own_modules(), parameters, optimizers, limit, graph_pools, is_under_trainer())

    def after_backward(self, step: Step, backward: Backward) -> None:
        seen, trace = self._thread.graph, self._thread.trace
        self._thread.graph = None
        if seen:
            seen.set_data_apart()
            self._note_saved(step, seen)
        if not trace:
            return
        trace.backwards += 1
        if seen and trace.graphs and trace.graphs[-1] is seen and trace.backwards <= trace.most_graphs:
            parameters = modules.owners(self._models.own_modules()).values()
            trace.gradients |= modules.gradient_bytes(parameters)
            if trace.recorder:
                gradients = map(gradient_of, self._models.tensors())
                seen.end = trace.mark()
                seen.gradients = trace.addresses(gradient for gradient in gradients if gradient is not None)

    def step_closed(self, step: Step) -> None:
        trace = self._drop(step)
        if not trace or not step.is_counted:
            return
        started = work_time()
        if trace.wants_peaks:
            self.on_peaks_measured()
        with gc_pause.paused():
            self._finish(step, trace)
        seconds = work_time() - started
        self.schedule.note_profile(step.number, 0.0 if trace.wants_peaks else seconds)
        # Profiles have a budget of their own.
        self._sampler.add_cost(-seconds)

    def model_changed(self, step: Step, changes: Sequence[ShapeChange]) -> None:
        self.schedule.note_change()

    def failed(self, step: Step, failure: Failure) -> Sequence[Finding]:
        if failure.phase == "forward" and self._thread.trace:
            self._thread.trace.calls.break_off()
        return ()

    def modules_so_far(self, step: Step, roots: list[Node]) -> tuple[ModuleProfile, ...]:
        """Returns the table of a profiled step that an error has broken off. `roots` lead to what its forward made."""
        if not (trace := self._thread.trace or self._broken_off):
            return ()
        seen = trace.graphs[-1] if trace.graphs and not roots else self._read(step, graph.walk(roots))[0]
        named = self._models.own_modules()
        return modules.table(named, (), (), seen, trace.calls.owner, Charges()) if seen.saved else ()

    def module_in_backward(self, step: Step, walk: Walk) -> int:
        """Returns the id of the module that a failed backward had reached.

        Nodes run latest first, and free what they saved.
        """
        waiting = (node._sequence_nr() for node in walk.nodes if any(True for _ in graph.saved_tensors([node])))
        date = max(waiting, default=-1)
        nodes = _nodes_of(step)
        if self._thread.trace:
            return self._thread.trace.calls.owner(date)
        # A step that builds as many nodes as the last profiled one is taken to build the same.
        if self._last_calls and len(self._last_calls[1]) == len(nodes) and date in nodes:
            return self._last_calls[0].owner(self._last_calls[1][date - nodes.start])
        return NOBODY

    def read_device_times(self, wait: bool) -> None:
        profile = self.latest
        if not profile or not self.device_times.are_pending:
            return
        if not self.device_times.read(torch.device(profile.device or "cpu"), wait):
            self.listen()
            return
        by_phase = self.device_times.seconds
        if not by_phase:
            return
        phases = [replace(phase, device_seconds=own) for phase, own in zip(profile.phases, by_phase, strict=True)]
        waiting = [] if self._latest_shares_time else advice.waiting_for_data(by_phase)
        self.latest = replace(profile, phases=tuple(phases), advice=(*profile.advice, *waiting))
        self.peaks.renew(self.latest, waiting)

    def _record(self, trace: Trace) -> None:
        """Starts to record the step's allocations, or notes why they cannot be."""
        allocator = self._memory.allocator
        start: Callable[[], Recording] = allocations.AllocationRecorder
        # torch's profiler attaches to a GPU's driver, whatever it is asked to record, and never detaches.
        if allocator is None or self.ends_job:
            trace.refusal = allocations.why_not()
        elif trace.device.type == "cuda":
            trace.refusal = allocator_history.why_not()
            index = trace.device.index or 0
            start = partial(allocator_history.AllocatorHistory, allocator.accelerator, index, self._guard)
        else:
            trace.refusal = "torch's profiler would slow the device for the rest of the job; use `gradwatch profile`"
        if trace.refusal is None:
            self._recording = trace
            groups = self._memory.model_tensors()
            trace.record(start(), groups)

    def _is_due(self, number: int) -> bool:
        return self.peaks.steps_wanted > 0 or self.schedule.is_due(number)

    def _start_early(self, step: Step) -> None:
        """The next step's data comes before its first event. Peaks and a device's clock must see that too."""
        number = step.number + 1
        next_round = step.round + 1
        if self.peaks.steps_wanted:
            self._require_sample()
            self.begin(step, number)
        elif self._memory.allocator:
            steps_to_sample = self._sampler.next_round(next_round) - next_round
            if not steps_to_sample and self.schedule.is_due(number):
                self.begin(step, number)
            # The interval that follows a sample is known only once the next step has opened.
            self._early_start.listen(after=0 if step.sampled else steps_to_sample - 1)

    def _new_trace(self, step: Step) -> Trace:
        models = self._models
        device = min(models.devices(), key=_accelerators_first, default=torch.device("cpu"))
        self._memory.find_accelerator({device.type})
        allocator = self._memory.allocator
        accelerator = allocator.accelerator if allocator and allocator.accelerator.kind == device.type else None
        return Trace(step, device, accelerator, lambda key: key in models.view_of, self._guard)

    def _drop(self, step: Step) -> Trace | None:
        trace = self._thread.trace
        self._thread.trace = step.stopwatch = None
        if trace:
            trace.stop()
            self._walks.allow(WALKS_PER_STEP)
            if trace is self._recording:
                self._recording = None
        return trace

    def _graph_walked(self, step: Step, backward: Backward) -> None:
        if not step.sampled:
            return
        trace, models, walk = self._thread.trace, self._models, backward.walk
        most = _MOST_NODES_ON_REQUEST if trace and trace.wants_peaks else _NODES_PER_MODULE * len(models.view_of)
        if not walk.complete and most > len(walk.nodes):
            walk = graph.walk(backward.nodes, most)
        if not walk.complete:
            return
        seen, dates = self._read(step, walk)
        self._thread.graph = seen
        self._note_saved(step, seen)
        if trace and len(trace.graphs) < trace.most_graphs:
            parameters = modules.owners(models.own_modules())
            trace.forwards.note_backward(dates.values())
            seen.nodes.update(map(trace.calls.owner, dates.values()))
            seen.nodes.update(parameters.get(id(leaf), (NOBODY,))[0] for leaf in walk.leaves())
            seen.has_compiled_code = any(kind.__name__ == _COMPILED for kind in set(map(type, dates)))
            seen.older_nodes = sum(date < step.nodes.starts[-1] for date in dates.values())
            if trace.recorder:
                trace.recorder.follow_backward(walk.nodes)
            seen.start = trace.mark()
            trace.graphs.append(seen)

    def _note_saved(self, step: Step, seen: Graph) -> None:
        if totals := self._walks.totals(step):
            totals.note_saved(len(seen.saved) if seen.savings else None, seen.bytes_by_device)

    def _finish(self, step: Step, trace: Trace) -> None:
        trace.settle()
        own_seconds = seconds_by_phase(step.times)[: len(PHASES)]
        has_seen_every_backward = trace.backwards == len(trace.graphs)
        if trace.forwards.settle_at_update(self._last_forwards, has_seen_every_backward):
            trace.correct_stages()
        trace.follows_evaluation |= bool(trace.forwards.evaluation)
        self._last_forwards = training = trace.forwards.training
        seconds = [phase or None for phase in own_seconds]
        if trace.follows_evaluation and training:
            seconds[DATA] = None
            seconds[FORWARD] = own_seconds[FORWARD] - training[0].seconds_before
        totals = [phase or None for phase in map(add, own_seconds, self._phase_totals())]
        shares_time = self._thread.shares_time
        profile = self._without_peaks(step, trace, seconds)
        if trace.wants_peaks:
            profile = self.peaks.measure(profile, trace, self._job(step, trace))
        else:
            profile = self.peaks.carry_over(profile, trace)
        if trace.device.type == "cpu" and not shares_time:
            profile = replace(profile, advice=(*profile.advice, *advice.waiting_for_data(totals)))
        if trace.wants_peaks:
            profile = self.peaks.keep(profile)
        trace.calls.listed.clear()
        self.latest = profile
        self.data_bytes = self._data_sets(trace)
        self._last_calls = trace.calls, _nodes_of(step)
        self._usual_seconds = sum(filter(None, totals)) / step.number
        self.device_times.add(trace)
        self._latest_shares_time = shares_time
        self.read_device_times(wait=False)

    def _finish_early(self, step: Step, trace: Trace) -> None:
        """The job has ended before the step has: after a last evaluation, or for want of memory."""
        self.measure_stages(step, trace)
        if trace.stage == "train":
            self.peaks.note_broken_off(self._without_peaks(step, trace, [None] * len(PHASES)))
        self.peaks.finish()

    def _without_peaks(self, step: Step, trace: Trace, seconds: Sequence[float | None]) -> Profile:
        models = self._models
        largest = max(trace.graphs, key=lambda seen: sum(saved.bytes for saved in seen.saved), default=None)
        optimizers = self._memory.optimizers()
        return Profile(
            step.number,
            modules.table(
                models.own_modules(), models.tensors(), optimizers, largest, trace.calls.owner, trace.gradients
            ),
            tuple(map(Phase, PHASES, seconds)),
            device=str(trace.device),
            notes=(
                *notes.on_modules(trace, largest, models, bool(step.nodes.elsewhere)),
                *notes.on_times(trace, seconds, step.number == 1, self._thread.shares_time),
            ),
        )

    def _data_sets(self, trace: Trace) -> Counter[str]:
        references = (*trace.calls.sliced, *(saved.slice_of for seen in trace.graphs for saved in seen.data))
        live = (reference() for reference in references if reference)
        storages = {storage._cdata: storage for storage in live if storage is not None}
        sizes = Counter[str]()
        if storages:
            for key in storages.keys() - storage_keys(self._models.buffers().values()):
                sizes[str(storages[key].device)] += storages[key].nbytes()
        return sizes

    def _read(self, step: Step, walk: Walk) -> tuple[Graph, dict[Node, int]]:
        if step.nodes.on_other_threads:
            dates = node_ages.dates(walk)
        else:
            leaves = set(walk.accumulators)
            dates = {node: node._sequence_nr() for node in walk.nodes if node not in leaves}
        if not self._guard.probes["saved_tensors"]:
            return Graph(Charges(), None), dates
        resident = [*self._models.tensors(), *self._models.buffers().values()]
        return Graph(Charges(), saved_tensors.read(dates, resident, walk.leaves())), dates


class _EarlyStart(Listener):
    """Comes after every other listener as a step closes, so that their work is in no trace."""

    name = "profile"
    hears_last = True

    def __init__(self, subscriptions: Subscriptions, start: Callable[[Step], None]) -> None:
        super().__init__(subscriptions)
        self._start = start

    def step_closed(self, step: Step) -> None:
        if step.is_counted:
            self._start(step)


def _accelerators_first(device: torch.device) -> tuple[bool, str]:
    return device.type in ("cpu", "meta"), str(device)


def _nodes_of(step: Step) -> range:
    return range(step.nodes.starts[-1], node_ages.node_counter() or 0)
