"""One watch's wiring: events in, under a lock and a guard; findings out, to the user and the sinks."""

from __future__ import annotations

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradwatch.config import Settings
from gradwatch.core.findings import Ledger
from gradwatch.core.history import History
from gradwatch.core.identity import identify
from gradwatch.core.step_path import Observer
from gradwatch.cruise import Cruise, steps_ahead
from gradwatch.guard import Guard
from gradwatch.monitors.context import Context
from gradwatch.monitors.inspector import Inspector
from gradwatch.probes import hooks
from gradwatch.probes.models import named_modules, unwrap_compiled
from gradwatch.records import FindingError, Identity, Repair, RunState, ShapeChange, Sink, Status, StepRecord, at_least
from gradwatch.repair import resync as repair
from gradwatch.sinks import console
from gradwatch.sinks.pushgateway import Pushgateway
from gradwatch.sinks.runlog import RunLog
from gradwatch.sinks.server import Endpoint
from gradwatch.tracking.step import Lane

on_start: list[Callable[[Agent], None]] = []
_agents: list[Agent] = []
_without_overrides = torch._C.DisableTorchFunction


def agents() -> list[Agent]:
    return list(_agents)


class _Lanes(threading.local):
    lane: Lane | None = None


class Agent:
    def __init__(self, settings: Settings, name: str) -> None:
        for other in agents():
            other.close_if_empty()
            other._end_cruise()
        taken = {other.identity.model for other in _agents}
        name = next(each for n in range(1, len(taken) + 2) if (each := f"{name}-{n}" if n > 1 else name) not in taken)
        self.settings = settings
        self.identity: Identity = identify(settings.run, name)
        self.history = History()
        self.ledger = Ledger(settings, self._step)
        self.stepped_in_backward = False
        self._state: RunState = "running"
        self._guard = Guard()
        self._lock = threading.RLock()
        self._lanes = _Lanes()
        self._cruise: Cruise | None = None
        self._overhead = 0.0
        self._last_event: float | None = None
        self._earlier_error = id(getattr(sys, "last_value", None))
        context = Context(settings, self.identity, self._guard, self.ledger.report, self._step)
        self._inspector = Inspector(context, partial(hooks.cover, self))
        self._observer = Observer(context, self._inspector, self.history)
        self._lanes.lane = self._observer.new_lane()
        endpoint = self._guard.run("server", Endpoint, self, settings, self._guard)
        self.url = endpoint.url if endpoint else None
        # The endpoint closes last, since it may wait for one more scrape.
        kinds: list[Callable[[Agent, Settings, Guard], Sink]] = [Pushgateway] if settings.pushgateway else []
        sinks = [
            *(self._guard.run(kind.__name__, kind, self, settings, self._guard) for kind in (*kinds, RunLog)),
            endpoint,
        ]
        self._sinks: list[Sink] = [sink for sink in sinks if sink]
        _register(self)
        hooks.add(self)
        for callback in list(on_start):
            callback(self)

    def add_model(self, model: nn.Module) -> None:
        with self._lock, _without_overrides():
            self._end_cruise()
            self._inspector.subjects.add(unwrap_compiled(model))
            self._inspector.roster.note_model_change()
            self._observer.sampler.insist(4)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        with self._lock:
            self._end_cruise()
            self._inspector.roster.join(optimizer, self._step(), given=True)

    def give_up(self, model: nn.Module) -> None:
        """Another watch takes this model, or a part of it."""
        with self._lock:
            self._end_cruise()
            self._inspector.subjects.release({id(module) for _, module in named_modules(model)})
        self.close_if_empty()

    def close_if_empty(self) -> None:
        if not any(any(view.modules()) for view in self._inspector.subjects.views):
            self.close()

    @property
    def saw_model_in_use(self) -> bool:
        """A forward inside a compiled training step is not seen, but the optimizer's step is."""
        return self._observer.saw_forward or (self._observer.steps > 0 and self._inspector.roster.any_owned)

    def expects_backward(self) -> bool:
        lane = self._lanes.lane
        return lane is not None and bool(lane.views)

    def handle(self, event: str, *details: Any) -> None:
        started = time.perf_counter()
        observer = self._observer
        with self._lock, _without_overrides():
            if self._state != "running":
                return
            if self._cruise:
                self._end_cruise()
            lane = self._lanes.lane
            if lane is None:
                lane = self._lanes.lane = observer.new_lane()
            self._guard.run(event, getattr(observer, event), lane, *details)
            self.stepped_in_backward = observer.stepped_in_backward
            if event == "after_step" and not self.ledger.news and len(_agents) == 1:
                self._guard.run("cruise", self._begin_cruise, lane)
            self._last_event = ended = time.perf_counter()
            self._overhead += ended - started
        if self.ledger.news:
            self._announce(may_raise=True)
        if not self._inspector.subjects.views:
            self.close()

    def resync(self, kept: Mapping[str, Mapping[int, Any]] | None) -> Repair:
        inspector = self._inspector
        with self._lock:
            if self._state != "running":
                raise RuntimeError("resync() needs a running watch, and this one has been detached")
            self._end_cruise()
            with _without_overrides():
                self._observer.poll(self._lanes.lane or self._observer.new_lane())
            done = repair.resync(inspector.subjects, inspector.roster, kept)
            inspector.repaired()
            self._observer.sampler.insist(2)
        self._announce(may_raise=False)
        return done

    def close(self, error: BaseException | None = None) -> None:
        with self._lock:
            if self not in _agents:
                return
            _agents.remove(self)
            self._end_cruise()
            hooks.remove(self)
        try:
            with self._lock, _without_overrides():
                self._inspector.close(error)
            self._announce(may_raise=False)
        finally:
            self._state = "failed" if error and not (isinstance(error, SystemExit) and not error.code) else "finished"
            for sink in self._sinks:
                self._guard.run(f"closing {type(sink).__name__}", sink.close)

    def close_at_exit(self) -> None:
        # Python leaves an uncaught exception here; a prompt or a notebook also leaves those that the user survived.
        error = getattr(sys, "last_value", None)
        fatal = id(error) != self._earlier_error and not hasattr(sys, "ps1")
        self.close(sys.exc_info()[1] or (error if fatal else None))

    def status(self) -> Status:
        inspector, history, last_event, overhead = self._inspector, self.history, self._last_event, self._overhead
        if cruise := self._cruise:
            last_event, overhead = max(last_event or 0, cruise.last_event), overhead + cruise.seconds
        return Status(
            self.identity,
            self._state,
            self._observer.steps,
            history.seconds,
            history.current(),
            retained_graphs=inspector.graphs.retained if inspector.sees_graphs else None,
            parameters=inspector.subjects.elements,
            shape_changes_total=history.shape_changes,
            shape_digest=inspector.subjects.digest,
            findings=self.ledger.findings,
            probes=tuple(self._guard.probes.copy().items()),
            overhead_seconds=overhead,
            errors=self._guard.errors,
            last_activity=last_event and time.time() - (time.perf_counter() - last_event),
            gpus=inspector.memory.gpus(),
            forecasts=inspector.memory.forecasts(),
        )

    def recent(self) -> tuple[StepRecord, ...]:
        return self.history.recent()

    def timeline(self) -> tuple[StepRecord, ...]:
        return self.history.timeline()

    def changes(self) -> tuple[tuple[int, ShapeChange], ...]:
        return self.history.changes()

    def _begin_cruise(self, lane: Lane) -> None:
        if self._cruise is None and (steps := steps_ahead(self._observer, self._inspector, lane)):
            self._cruise = Cruise(self._observer, self._inspector, self.history, self._guard, lane, steps)
            hooks.set_shortcut(self._cruise)

    def _end_cruise(self) -> None:
        with self._lock:
            if cruise := self._cruise:
                # Only its own thread can take it out of the step that it is in.
                cruise.steps_left = 0
                if hooks.drop_shortcut(cruise) or not cruise.thread.is_alive():
                    cruise.hand_over()
                    self._cruise, self._overhead = None, self._overhead + cruise.seconds

    def _step(self) -> int:
        return self._observer.steps + 1

    def _announce(self, may_raise: bool) -> None:
        with self._lock:
            news, self.ledger.news = self.ledger.news, []
        settings, run = self.settings, self._guard.run
        for finding, loud in news:
            run("logging", console.say, finding, loud)
            for sink in self._sinks:
                run(type(sink).__name__, sink.emit, finding)
            if loud and settings.on_finding:
                run("on_finding", settings.on_finding, finding)
        for finding, _ in news if may_raise else ():
            if settings.raise_on and finding.resolved_step is None and at_least(finding.severity, settings.raise_on):
                raise FindingError(finding)


_exit_handler_pid = 0


def _register(agent: Agent) -> None:
    global _exit_handler_pid
    _agents.append(agent)
    if _exit_handler_pid != os.getpid():
        _exit_handler_pid = os.getpid()
        atexit.register(_close_all)
        if multiprocessing.parent_process():  # such a child ends without running atexit handlers
            multiprocessing.util.Finalize(None, _close_all, exitpriority=1)


def _close_all() -> None:
    for agent in agents():
        agent.close_at_exit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_agents.clear)
