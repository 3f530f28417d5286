"""Turns the hooks' events into steps, and decides which monitor looks at what, and when."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradwatch.core.history import History
from gradwatch.monitors.context import Context
from gradwatch.monitors.inspector import Inspector
from gradwatch.probes import frames, hooks, private
from gradwatch.records import ShapeChange, StepRecord
from gradwatch.tracking.optimizers import Member, layout_of
from gradwatch.tracking.sampling import Sampler
from gradwatch.tracking.step import Lane, note_training

# The share of the run's time that sampled work may take.
_SAMPLING_SHARE = 0.002
_WALKS_PER_STEP = 4
# Past this many calls of one optimizer on one backward, it is rather that the backwards cannot be seen.
_CALLS_PER_BACKWARD = 16
# With no optimizer in sight after this many backwards, each of them is taken for a round of training.
_BACKWARDS_WITHOUT_OPTIMIZER = 8
_BACKWARDS_WITHOUT_STEP = 1024


class Observer:
    """Each public method below `lane` is an event from `probes.hooks`. The agent calls them one at a time."""

    def __init__(self, context: Context, inspector: Inspector, history: History) -> None:
        self.steps = 0
        self.saw_forward = False
        self.stepped_in_backward = False
        self.sampler = Sampler(context.settings.sample_every, _SAMPLING_SHARE)
        self._run = context.guard.run
        self._inspector = inspector
        self._subjects, self._roster, self._graphs = inspector.subjects, inspector.roster, inspector.graphs
        self._history = history
        self._cpu_at_start = time.process_time()
        self.node_counter: Callable[[], int | None] = (
            (lambda: None) if private.missing("node_count") else private.find("_C._autograd._get_sequence_nr")
        )
        self._changes: list[ShapeChange] = []
        self.backwards = 0
        self._backward_lane: Lane | None = None
        self._member_in_backward: Member | None = None

    def new_lane(self) -> Lane:
        return Lane(self.node_counter())

    def poll(self, lane: Lane) -> bool:
        """Looks for changed parameters and buffers. True if there was news, which makes this a sampled step."""
        if self._subjects.unchanged() or frames.in_functional_call():
            return False
        step = self.steps + 1
        changes = self._subjects.rescan(step)
        self._changes += changes[: max(4096 - len(self._changes), 0)]
        self._history.add_changes(step, changes)
        # Some layers assign a buffer anew in every forward.
        news = [change for change in changes if not (change.is_buffer and change.old_shape == change.new_shape)]
        if news:
            self._roster.note_model_change()
            self._run("layers", self._inspector.layers.note, news)
            if any(not change.is_buffer for change in news):
                lane.sampled = True
                self.sampler.insist()
        return bool(news)

    def registered(self, lane: Lane, module: nn.Module, key: str) -> None:
        self._subjects.note_assignment(module, key)

    def before_forward(self, lane: Lane, module: nn.Module) -> None:
        if lane.backwards and not self.steps and self._is_unclocked():
            self._close_round(lane)
        if not lane.open:
            self._open(lane, at_forward=True)
        elif lane.sampled or lane.batches != 1:
            # Models are pruned after validation, and after a forward that was caught failing.
            self._poll_within_step(lane)
        lane.trailing, self.saw_forward = False, True
        if (view := self._subjects.view_of(module)) and view not in lane.views and torch.is_grad_enabled():
            lane.views.add(view)
            view.trainer = view.trainer or lane.thread
        if lane.sampled and (wrapper := DistributedDataParallel._active_ddp_module) is not None:
            self._subjects.note_wrapper(wrapper)

    def after_forward(self, lane: Lane, module: nn.Module, output: Any) -> None:
        if batch := self._graphs.after_forward(lane, module, output):
            self._run("graph leaks", self._inspector.leaks.after_validation_batch, lane, batch)

    def forward_failed(self, lane: Lane, error: Exception) -> None:
        self.poll(lane)
        self._inspector.forward_failed(error)

    def before_backward(
        self, lane: Lane, roots: Sequence[Any], keeps_graph: bool, inputs: Sequence[Any] | None
    ) -> None:
        """`inputs` are those of `autograd.grad`; None for a backward that accumulates."""
        if not lane.open:
            self._open(lane)
        if not lane.backward_position:
            note_training(lane.thread)
        for view in lane.views:
            view.trainer = lane.thread
        lane.views.clear()
        lane.stepped.clear()
        lane.trailing = False
        lane.backwards += 1
        self.backwards += 1
        self._backward_lane = lane
        lane.earlier_backward_position, lane.backward_position = lane.backward_position, frames.user_position()
        graphs = self._graphs
        nodes = graphs.before_backward(lane, roots, keeps_graph)
        wanted = lane.sampled or self._inspector.growth.wants_walk or graphs.must_walk(lane)
        if wanted and nodes and (lane.walked is None or lane.walked.walks < _WALKS_PER_STEP):
            started = time.perf_counter()
            self._inspector.inspect_graph(lane, nodes, inputs)
            lane.sampling_seconds += time.perf_counter() - started
        graphs.end_batches(lane)

    def backward_failed(self, lane: Lane, roots: Sequence[Any], error: Exception) -> None:
        if self.poll(lane):
            self._inspector.note_resizes()
        self.stepped_in_backward = False
        self._inspector.backward_failed(lane, roots, error)

    def after_backward(self, lane: Lane) -> None:
        if lane is self._backward_lane and (member := self._member_in_backward):
            self.stepped_in_backward, self._member_in_backward = False, None
            if lane.sampled and (optimizer := member.reference()) is not None:
                self._inspector.inspect_optimizer(lane, member, optimizer, closure=True)
            self._close(lane)

    def before_step(self, lane: Lane, optimizer: Optimizer, has_closure: bool) -> None:
        member = self._roster.get(optimizer)
        changed = member is None or layout_of(optimizer) != member.layout
        if member is None or changed:
            member = self._roster.join(optimizer, self.steps + 1)
        if self._is_foreign(lane, member):
            if changed or lane.sampled:
                self._inspector.inspect_foreign(lane, member, optimizer)
            return
        member.position, member.backwards = frames.user_position(), self.backwards
        if hooks.in_backward():  # perhaps on one of autograd's threads
            self.stepped_in_backward, self._member_in_backward, member.last_step = True, member, self.steps + 1
            return
        if has_closure or lane.stepped.count(member) >= _CALLS_PER_BACKWARD:
            lane.trailing = False
        if not lane.open and not lane.trailing:
            self._open(lane)
        else:
            self.poll(lane)
        step = self.steps + lane.open
        # An optimizer that steps seldom may never meet a sampled step.
        overdue = step - member.audited_step > 2 * self.sampler.interval
        if changed:
            self.sampler.insist()
        member.last_step, member.sequence = step, self.node_counter() or 0
        if lane.sampled or changed or overdue or member.audited_generation != self._subjects.generation:
            started = time.perf_counter()
            self._subjects.claim(optimizer)
            member.audited_step, member.audited_generation = step, self._subjects.generation
            if self._inspector.inspect_optimizer(lane, member, optimizer, has_closure):
                self._audit_again(member)
            lane.sampling_seconds += time.perf_counter() - started

    def after_step(self, lane: Lane, optimizer: Optimizer) -> None:
        member = self._roster.get(optimizer)
        if member is None or self._is_foreign(lane, member) or hooks.in_backward():
            return
        if lane.audit_after is member:
            lane.audit_after = None
            if self._inspector.audit(lane, member, optimizer):
                self._audit_again(member)
        lane.stepped.append(member)
        if lane.open:
            saw_backward = lane.backwards > 0
            self._close(lane)
            lane.trailing = saw_backward
            if not saw_backward:
                lane.stepped.clear()

    def _audit_again(self, member: Member) -> None:
        member.audited_generation = -1
        self.sampler.insist()

    def _is_foreign(self, lane: Lane, member: Member) -> bool:
        """An optimizer with none of the model's parameters counts only where it is the sole one, as with masters."""
        return not member.owned and (self._roster.any_owned or not (lane.views or lane.mark or lane.trailing))

    def _is_unclocked(self) -> bool:
        expected = self._roster.any_owned and not private.missing("step")
        return self.backwards >= (_BACKWARDS_WITHOUT_STEP if expected else _BACKWARDS_WITHOUT_OPTIMIZER)

    def _open(self, lane: Lane, at_forward: bool = False) -> None:
        lane.open, lane.walked, lane.backwards = True, None, 0
        if lane.sampled and self.steps:
            self.sampler.spent(lane.sampling_seconds, self.steps, self._mean_step_seconds())
        lane.sampling_seconds = 0.0
        if lane.started is None:
            lane.started = time.perf_counter()
        lane.sampled = self.sampler.due(self._graphs.round)
        changed = self.poll(lane) and at_forward
        if lane.sampled or self._inspector.growth.wants_tags:
            self._inspector.open_step(lane, changed, self.sampler, self._mean_step_seconds())

    def _poll_within_step(self, lane: Lane) -> None:
        if self.poll(lane):
            self._inspector.open_step(lane, True, self.sampler, self._mean_step_seconds())

    def _mean_step_seconds(self) -> float:
        """Time spent waiting, for data or for a shared core, does not pay for sampling."""
        return min(self._history.seconds, time.process_time() - self._cpu_at_start) / max(self.steps, 1)

    def _close_round(self, lane: Lane) -> None:
        self._inspector.close_round(lane)
        self.sampler.spent(1.0, self._graphs.round, 0.0)
        lane.open, lane.backwards = False, 0

    def _close(self, lane: Lane) -> None:
        now, sequence, inspector = time.perf_counter(), self.node_counter(), self._inspector
        lane.open = False
        if lane.sampled and inspector.side_graphs.is_due(self.steps):
            self._run("side graphs", inspector.side_graphs.look, lane, self._history.recent())
        inspector.close_round(lane)
        devices, pinned = inspector.memory.allocator()
        step = self.steps + 1
        samples = inspector.sample(lane, step, devices) if lane.sampled or inspector.census.next_look == step else {}
        record = StepRecord(
            step,
            time.time(),
            now - (lane.started or now),
            None if sequence is None or lane.sequence is None else sequence - lane.sequence,
            self._graphs.retained if inspector.sees_graphs else None,
            tuple(self._changes),
            devices,
            pinned,
            **samples,
        )
        self._changes.clear()
        lane.started, lane.sequence = now, sequence
        if devices or samples:
            self._run("memory", inspector.memory.observe, record)
        self._history.add(record, samples)
        self.steps = step
