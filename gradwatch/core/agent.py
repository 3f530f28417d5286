"""One watch: wires the recorder to the user and the sinks, and ends it."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, count
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch.config import Settings
from gradwatch.core import crashes, ended_watches, endings, shutdown
from gradwatch.core.announcer import Announcer
from gradwatch.core.background import Background
from gradwatch.core.findings import Findings
from gradwatch.core.history import History
from gradwatch.core.identity import identify
from gradwatch.core.listeners import Listeners
from gradwatch.core.notebook_cells import Cells, broke_training
from gradwatch.core.outputs import Outputs
from gradwatch.core.questions import Questions
from gradwatch.core.recorder import Recorder
from gradwatch.events.listener import Listener
from gradwatch.patches import hooks
from gradwatch.patches.threads import training_threads
from gradwatch.profiles import Peak
from gradwatch.read.modules import named_modules, unwrap_compiled
from gradwatch.records import Crash, Repair, ShapeChange, StepRecord
from gradwatch.run import Run
from gradwatch.status import Ending, Identity, Status, Trained, Verdict, verdict_of
from gradwatch.support import masking, messages, notebooks, pytest_runs
from gradwatch.support.wording import printable
from gradwatch.support.worker import start_thread

on_start: list[Callable[[Agent], None]] = []
_agents: list[Agent] = []
_without_overrides = torch._C.DisableTorchFunction
_MOST_NAMED = 32
_SAMPLES_AFTER_REPAIR = 2


def agents() -> list[Agent]:
    return list(_agents)


def repair(watches: Sequence[Agent], kept: Mapping[str, Mapping[int, Any]] | None, copies: object) -> Repair:
    # Most runs prune nothing, and attach() should not wait for this import.
    from gradwatch.repair.resync import resync

    with ExitStack() as stack:
        return resync([stack.enter_context(watch.under_repair()) for watch in watches], kept, copies)


def _unused_name(name: str) -> str:
    taken = {agent.identity.model for agent in _agents}
    numbered = (f"{name}-{number}" for number in count(2))
    return next(candidate for candidate in chain([name], numbered) if candidate not in taken)


class Agent:
    def __init__(self, settings: Settings, name: str) -> None:
        self.settings = settings
        self.identity: Identity = identify(settings.run or notebooks.run_name(), _unused_name(name))
        # For the notebook extension: what follows a cell that has run the models, with its value; and whether the
        # watch waits for the next model when the last has gone.
        self.after_cell: Callable[[Agent, object], None] | None = None
        self.outlives_models = False
        # Another watch has taken over the models, which had run here but had taken no step.
        self.saw_only_a_baseline = False
        # The thread that is starting this watch, until it has added the first model.
        self._starting_thread: int | None = get_ident()
        # Called in the training loop after a finding has changed, a step's peaks have been measured, or the count of
        # steps has doubled.
        self.on_news: Callable[[Agent], None] | None = None
        self._test = pytest_runs.current_test()
        self.findings = Findings(
            settings,
            step=lambda: self.recorder.steps + 1,
            on_news=lambda: self._gate.note_news(),
            rank=self.identity.rank_among_several,
            test=self._test_under_way,
        )
        self.run: Run = Run(settings, self.identity, self._cover, lambda: self.history.totals().phase_seconds)
        self.history = History(self.run.guard.probes["node_count"], self.run.sees_graphs)
        self.recorder: Recorder = Recorder(self.run, self.history, self._after_event)
        self._gate = self.recorder.gate
        self._listeners = Listeners(self.run, self.recorder, self.history, self.findings)
        self.run.profiler.on_peaks_measured = self._gate.note_news
        self._ended: ended_watches.EndedWatch | None = None
        # The first error that ended a thread or a task. A cell's comes with the steps that had been taken by then.
        self._crash: Crash | None = None
        self._cell_crash: tuple[Crash | None, int] = None, 0
        # In a pool's worker, from the end of a task until the next event.
        self._is_between_tasks = False
        self.questions = Questions(self.run, self.recorder, measure_peak=partial(self.profile_next, 1))
        self.outputs = Outputs(self, self.run.guard, self.questions)
        self.announcer = Announcer(self.findings, settings, self.run.guard, self.outputs)
        self._background = Background(
            self.run, self.recorder, self.history, self.announcer, self.outputs, self._is_resting
        )
        self._cells: Cells | None = None
        masking.learn((*settings.notify, *filter(None, [settings.token])))
        guard = self.run.guard
        ended_watches.hand_over(self.identity, settings, guard)
        self.outputs.open(settings)
        self._cells = guard.run("cells", Cells, shell, self._cell_ended) if (shell := notebooks.shell()) else None
        _agents.append(self)
        shutdown.look_after(_agents)
        hooks.add(self.recorder)
        guard.run("ranks", self.run.peers.start, self._background)
        self.outputs.post_letter()
        for callback in list(on_start):
            callback(self)

    def add_models(self, *models: nn.Module) -> None:
        with self._gate.exclusive(), _without_overrides():
            self.run.add_models(list(map(unwrap_compiled, models)))
            if models:
                self._starting_thread = None

    def give_up_predecessor(self, model: nn.Module) -> None:
        with self._gate.exclusive():
            hooks.uncover(self.run.models.release_predecessor(model))

    def add_tensors(self, tensors: Mapping[str, Tensor] | list[Tensor], declared: bool) -> None:
        with self._gate.exclusive(), _without_overrides():
            self.run.add_tensors(tensors, declared)
            self._starting_thread = None

    def add_optimizer(self, optimizer: Optimizer) -> None:
        with self._gate.exclusive() as step, _without_overrides():
            self.run.optimizers.join(optimizer, self.recorder.steps + 1, given=True)
            self.run.guard.run("row order", self.recorder.edits.surgery.state_loaded, step.number, optimizer)

    def give_up(self, model: nn.Module) -> None:
        """Another watch takes this model, or a part of it."""
        with self._gate.exclusive():
            self.run.models.release({id(module) for _, module in named_modules(model)})
            has_run = self._background.last_event() is not None
            self.saw_only_a_baseline = has_run and not self.recorder.steps and not self._has_models()

    def give_up_tensors(self, tensors: Iterable[Tensor]) -> None:
        with self._gate.exclusive():
            self.run.models.release_tensors(set(map(id, tensors)))

    def give_up_idle(self, most: int) -> None:
        if len(self.run.models.views) > most:
            with self._gate.exclusive():
                hooks.uncover(self.run.models.release_idle(most))

    def holds(self, tensor: Tensor) -> bool:
        """Returns whether this is a watched parameter. Its id alone may be that of one that has died."""
        return any(id(tensor) in map(id, view.tensors()) for view in self.run.models.views)

    def close_if_empty(self) -> None:
        """It may be called from a forward or a step, so it waits for nothing."""
        if self._starting_thread in (None, get_ident()) and not self._has_models():
            self.close(wait=False)

    def _has_models(self) -> bool:
        return any(view.is_alive() for view in self.run.models.views)

    @property
    def saw_model_in_use(self) -> bool:
        """A forward inside a compiled training step is not seen, but the optimizer's step is."""
        return self._listeners.unseen_forwards.saw_forward or (
            self.recorder.steps > 0 and self.run.optimizers.any_owned
        )

    @property
    def verdict(self) -> Verdict:
        return verdict_of([self.judged_status()])

    def judged_status(self) -> Status:
        """Returns the status with all that the calling thread can tell of the job's ending."""
        # A notebook keeps running after a cell's error, and keeps the error here.
        broke = self.recorder.failures.last == (id(getattr(sys, "last_value", None)), self.recorder.steps + 1)
        status = self.status()
        if (not self._ended or status.job_goes_on) and (ending := endings.so_far(is_watching=not self._ended)):
            status = ending.applied_to(status)
        return replace(status, state="failed") if broke else status

    def peak(self) -> Peak | None:
        with self._gate.exclusive() as step:
            # Only the thread that trains knows the stage.
            if self._gate.running and step.round:
                self.run.guard.run("peak", self.run.high_water.read, step)
        return next(iter(self.run.high_water.peaks()), None)

    def profile_next(self, steps: int, ends_job: bool = False) -> None:
        with self._gate.exclusive() as step, _without_overrides():
            if not self._gate.running:
                raise RuntimeError("profile_next_step() needs a running watch, and this one has been detached")
            self.run.profiler.request(step, steps, ends_job)
            # Only the thread that trains can record, and a step that has begun is not the next.
            if step.round and not step.is_open and not step.busy:
                self.run.guard.run("profile", self._gate.run, step, self.run.profiler.begin, step.number)

    @contextmanager
    def under_repair(self) -> Iterator[tuple[Run, int]]:
        with self._gate.exclusive() as step:
            if not self._gate.running:
                raise RuntimeError("resync() needs a running watch, and this one has been detached")
            with _without_overrides():
                self.recorder.edits.look(step)
            yield self.run, step.number
            with _without_overrides():
                self.recorder.edits.look(step)  # a copy may be watched too
            self.run.models.repaired_at = step.number
            self.run.coverage.forget_extra_tensors()
            self.run.subscriptions.tell_everyone(Listener.repaired, step)
            self.run.subscriptions.require_samples(_SAMPLES_AFTER_REPAIR)
        self.run.peers.catch_up(is_ending=False)
        self.announcer.announce(may_raise=False)

    def detach(self) -> None:
        self.close(self.run.guard.run("exit", endings.error_in_flight))

    def close(self, error: BaseException | None = None, wait: bool = True, ending: Ending | None = None) -> None:
        """Ends the watch. `ending` is given where the job ends with it."""
        if self in _agents and wait and not (ending and ending.error):
            self._background.compare_last(error)
        if self in _agents and self._stop_events():
            try:
                with self._gate.exclusive() as step, _without_overrides():
                    self.run.guard.run("profile", self.run.profiler.read_device_times, wait=False)
                    self.run.subscriptions.tell_everyone(Listener.closed, step, error)
                    self.run.nan_checks.free_device_memory()
                    self.run.models.close()
                self.announcer.announce(may_raise=False)
            finally:
                roots = (root for view in self.run.models.views for _, root in view.roots())
                self._crash = self._crash or self.run.guard.run("crash", crashes.preemption, roots)
                status = (ending or endings.of_watch(error)).applied_to(self.status())
                for thread in training_threads():
                    endings.follow_thread(thread)
                self._ended = ended = ended_watches.remember(status, self.settings)
                if wait or not start_thread(partial(self._release, ended), ended_watches.CLOSER):
                    self._release(ended)
        if wait:
            shutdown.wait_for_closing()

    def thread_failed(self, error: BaseException, task_began: float) -> None:
        """Called on the thread that the error ends. It counts if that thread was training."""
        step = self._gate.local.step
        was_training = step and (step.backward_position or step.views) and step.times[-1] > task_began
        if was_training and (crash := crashes.crash_of(error)):
            self._survive(crash, until_next_step=self._cells is not None)

    def task_ended(self, crash: Crash | None) -> None:
        """A task has ended in this pool's worker. Until the next event, the outputs show the watch as ended."""
        if self._is_between_tasks:
            return
        if crash:
            self._survive(crash, until_next_step=False)
        with self._gate.exclusive():
            self._is_between_tasks = True
            self._gate.note_news()
        self.outputs.flush(wait=True)
        self.outputs.post_letter()

    def status(self) -> Status:
        if self._ended:
            return replace(self._ended.status(), errors=self._errors())
        run, history = self.run, self.history
        totals = history.totals()
        # The model of a baseline goes on under its next watch, and is not one that ran and was never updated.
        last_event = None if self.saw_only_a_baseline else self._background.last_event()
        cell_crash, steps_by_then = self._cell_crash
        status = Status(
            self.identity,
            "running",
            self.recorder.steps,
            totals.seconds,
            history.current(),
            retained_graphs=run.graphs.retained if run.sees_graphs else None,
            parameters=run.models.elements,
            shape_changes_total=history.shape_changes,
            shape_digest=run.models.digest,
            findings=self.findings.all,
            probes=tuple(run.guard.probes.copy().items()),
            overhead_seconds=totals.own_seconds,
            errors=self._errors(),
            last_activity=last_event and time.time() - (time.perf_counter() - last_event),
            gpus=run.memory.gpus(),
            forecasts=run.memory.forecasts(),
            unchecked=run.unchecked,
            changes_total=history.changes_total,
            phase_seconds=tuple(seconds or None for seconds in totals.phase_seconds),
            earlier_device_seconds=run.profiler.device_times.seconds,
            profile=run.profiler.latest,
            peak_profile=run.profiler.peaks.highest,
            models=self._models(),
            rounds=history.rounds,
            error=self._crash or (cell_crash if steps_by_then == self.recorder.steps else None),
            is_paused=bool(self._cells and self._cells.is_resting),
            log_dir=self.outputs.log_folder,
            unseen=(*run.guard.unseen, *self.recorder.replays.unseen, *run.peers.unseen),
            checks=self._listeners.checks.now(),
            has_heard_next_rank=run.peers.has_heard_next_rank,
            peaks=run.high_water.peaks(),
            is_profiled=run.profiler.ends_job,
            always_logs=self.settings.log_dir is not None,
        )
        return Ending().applied_to(status) if self._is_between_tasks else status

    @property
    def has_ended(self) -> bool:
        return self._ended is not None

    def recent(self) -> tuple[StepRecord, ...]:
        return self.history.recent()

    def timeline(self, known: Container[int] = ()) -> tuple[StepRecord, ...]:
        return self.history.timeline(known)

    def changes(self) -> tuple[tuple[int, ShapeChange], ...]:
        return self.history.changes()

    def _survive(self, crash: Crash, until_next_step: bool) -> None:
        """An error has ended a cell, a thread or a task, and not the process."""
        if until_next_step:
            self._cell_crash = crash, self.recorder.steps
        else:
            self._crash = self._crash or crash
        self.outputs.tell_of_crash(crash)

    def _cell_ended(self, result: Any, began: float) -> None:
        if (self.status().last_activity or -1) < began:
            return
        error = getattr(result, "error_in_exec", None)
        step = self._gate.local.step
        position = step.backward_position if step else None
        broke = self.recorder.failures.last[0] == id(error) or broke_training(error, position and position[0])
        if broke and (crash := crashes.crash_of(error)):
            self._survive(crash, until_next_step=True)
        if self.after_cell:
            self.run.guard.run("notebook", self.after_cell, self, getattr(result, "result", None))

    def _errors(self) -> int:
        return self.run.guard.errors + self.run.peers.monitor_errors

    def _models(self) -> tuple[Trained, ...]:
        """Returns the models that were last alive, since a watch ends when they have gone."""
        views = self.run.models.views or self.run.models.last_views
        return tuple(
            Trained(printable(view.member or view.title), printable(view.kind), view.updates, view.elements)
            for view in views[:_MOST_NAMED]
        )

    def _stop_events(self) -> bool:
        """Returns False if another thread has just done so."""
        with self._gate.exclusive() as step:
            was_running = self._gate.running
            if was_running:
                with _without_overrides():
                    self.run.guard.run("last step", self._listeners.manual_steps.finish, step)
                    self.run.guard.run("last step", self._gate.run, step, self.recorder.updates.explain_failure)
                self._gate.stop()
                _agents.remove(self)
                self.run.profiler.close(step, then=partial(hooks.remove, self.recorder))
                if self._cells:
                    self.run.guard.run("cells", self._cells.close)
                if not _agents:
                    shutdown.last_watch_ended()
        return was_running

    def _test_under_way(self) -> str | None:
        """A watch may end in a later test than the one that it has watched."""
        return pytest_runs.shown(pytest_runs.current_test() if self._gate.running else self._test)

    def _is_resting(self) -> bool:
        return self._is_between_tasks or bool(self._cells and self._cells.is_resting)

    def _cover(self, module: nn.Module) -> None:
        hooks.cover(self.recorder, module)

    def _after_event(self) -> None:
        if self._is_between_tasks:
            self._is_between_tasks = False
            self.outputs.flush(wait=False)
        self.outputs.post_letter()
        self.run.guard.run("questions", self.questions.after_event)
        self.announcer.announce(may_raise=True)
        if not self.run.models.views and not self.outlives_models:
            self.close(wait=False)
        if self.on_news:
            self.on_news(self)

    def _release(self, ended: ended_watches.EndedWatch) -> None:
        """Ends the watch's threads and sockets. This may wait for a last write, push or scrape."""
        try:
            self.run.peers.wait_until_stopped()
            self.run.guard.run("closing memory", self.run.memory.close)
            self.outputs.close()
        finally:
            ended.log = self.outputs.log_path
            self.outputs.post_letter()
            ended.closed.set()
        messages.flush()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_agents.clear)
