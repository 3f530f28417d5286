"""The short way through a plain, unsampled step: one forward, one backward and one optimizer call.

Between torch's kernels Python runs on cold caches, and the observer's general way would add a fifth to a 1 ms step.
This way checks the same things, and gives the step back to the observer the moment that anything is unusual.
"""

from __future__ import annotations

import sys
import weakref
from time import perf_counter, time
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch.core.history import History, record_of
from gradwatch.core.step_path import Observer
from gradwatch.guard import Guard
from gradwatch.monitors.inspector import Inspector
from gradwatch.probes import graph
from gradwatch.probes.dynamo import opaque
from gradwatch.probes.frames import user_position
from gradwatch.probes.marks import graph_outputs
from gradwatch.probes.tensors import Node, node_of, read_shape
from gradwatch.tracking.step import Lane, alone

_BETWEEN_STEPS, _IN_FORWARD, _AFTER_FORWARD, _AFTER_BACKWARD, _IN_STEP = range(5)
_without_overrides = torch._C.DisableTorchFunction


def steps_ahead(observer: Observer, inspector: Inspector, lane: Lane) -> int:
    """How many plain steps could go the short way, after the one that has just closed."""
    if lane.open or lane.sampled or lane.walked or lane.backwards != 1 or len(lane.stepped) != 1:
        return 0
    if not (inspector.is_settled() and lane.stepped[0].audited_generation == inspector.subjects.generation and alone()):
        return 0
    steps = observer.sampler.steps_until_due(inspector.graphs.round)
    look = inspector.census.next_look
    return steps if look is None or look <= observer.steps else min(steps, look - observer.steps - 1)


def _sizes(optimizer: Optimizer) -> list[object]:
    """Its state is replaced when a checkpoint is loaded."""
    sizes: list[object] = [id(optimizer.state)]
    try:
        for group in optimizer.param_groups:
            sizes += map(read_shape, group["params"])
    except RuntimeError:  # a nested tensor has no shape; this equals no other result
        return [object()]
    return sizes


class Cruise:
    """Each event returns False if the observer must take it, once `hand_over` has been called. It takes no lock."""

    def __init__(
        self, observer: Observer, inspector: Inspector, history: History, guard: Guard, lane: Lane, steps: int
    ) -> None:
        self.thread = lane.thread
        self.steps_left = steps
        self.seconds = 0.0
        self.last_event = perf_counter()
        self._observer, self._history, self._guard, self._lane = observer, history, guard, lane
        self._subjects, self._graphs, self._marks = inspector.subjects, inspector.graphs, inspector.graphs.marks
        views = self._subjects.views
        self._unchanged = views[0].unchanged if len(views) == 1 else self._subjects.unchanged
        self._member = lane.stepped[0]
        self._sizes = _sizes(optimizer) if (optimizer := self._member.reference()) is not None else None
        self._node_counter = observer.node_counter
        # The allocator's figures, and their trends, are the observer's to read.
        self._closes = not torch.cuda.is_initialized()
        self._phase = _BETWEEN_STEPS
        self._module: weakref.ref[nn.Module] | None = None

    @opaque
    def before_forward(self, module: nn.Module) -> bool:
        try:
            started = perf_counter()
            if self._phase or self.steps_left <= 0 or not module.training:
                return False
            with _without_overrides():
                if not self._unchanged():
                    return False
            self._phase, self._module = _IN_FORWARD, weakref.ref(module)
            self.seconds += perf_counter() - started
            return True
        except Exception as error:
            return self._fail(error)

    @opaque
    def after_forward(self, output: Any) -> bool:
        try:
            started = perf_counter()
            if self._phase != _IN_FORWARD:
                return False
            with _without_overrides():
                if not (tensors := graph_outputs(output)):
                    return False
                mark = self._lane.mark = self._marks.new(self._graphs.round)
                for tensor in tensors if mark.weight else ():
                    node_of(tensor).metadata.setdefault(self._marks.key, mark)  # type: ignore[union-attr]
            self._phase = _AFTER_FORWARD
            self.seconds += perf_counter() - started
            return True
        except Exception as error:
            return self._fail(error)

    @opaque
    def before_backward(self, roots: Any, keeps_graph: bool) -> bool:
        try:
            started, lane = perf_counter(), self._lane
            if (
                self._phase != _AFTER_FORWARD
                or len(roots) != 1
                or type(roots[0]) is not Tensor
                or not (mark := lane.mark)
            ):
                return False
            if mark.weight:
                with _without_overrides():
                    node: Node = node_of(roots[0])
                if node is None or type(node) is graph.ACCUMULATE_GRAD:
                    return False
                node.metadata.setdefault(self._marks.key, mark)
            mark.freed = not keeps_graph
            lane.earlier_backward_position, lane.backward_position = (
                lane.backward_position,
                user_position(sys._getframe(2)),
            )
            self._observer.backwards += 1
            self._phase = _AFTER_BACKWARD
            self.seconds += perf_counter() - started
            return True
        except Exception as error:
            return self._fail(error)

    @opaque
    def before_step(self, optimizer: Optimizer, caller: Any) -> bool:
        try:
            started, member = perf_counter(), self._member
            if self._phase != _AFTER_BACKWARD or member.reference() is not optimizer:
                return False
            # Only a resize can break this step. Any other change waits for the next forward's look at the model.
            with _without_overrides():
                if _sizes(optimizer) != self._sizes:
                    return False
            member.position, member.backwards = user_position(caller), self._observer.backwards
            member.last_step, member.sequence = self._observer.steps + 1, self._node_counter() or 0
            self._phase = _IN_STEP
            self.seconds += perf_counter() - started
            return True
        except Exception as error:
            return self._fail(error)

    @opaque
    def after_step(self) -> bool:
        try:
            now, lane, graphs = perf_counter(), self._lane, self._graphs
            if self._phase != _IN_STEP or not self._closes or not lane.mark or self._marks.count() != graphs.retained:
                return False
            self._marks.retire(lane.mark)
            step, sequence = self._observer.steps + 1, self._node_counter()
            fields = {
                "step": step,
                "time": time(),
                "seconds": now - (lane.started or now),
                "nodes_built": None if sequence is None or lane.sequence is None else sequence - lane.sequence,
                "retained_graphs": graphs.retained,
            }
            self._history.add(record_of(fields))
            lane.mark, lane.started, lane.sequence = None, now, sequence
            self._observer.steps, self._phase = step, _BETWEEN_STEPS
            graphs.round += 1
            self.steps_left -= 1
            self.last_event = now
            self.seconds += perf_counter() - now
            return True
        except Exception as error:
            return self._fail(error)

    def hand_over(self) -> None:
        """Leaves the lane as the observer would have by now."""
        lane, phase, module = self._lane, self._phase, self._module() if self._module else None
        self._phase, self.steps_left = _BETWEEN_STEPS, 0
        if phase == _BETWEEN_STEPS:
            return
        lane.open, lane.trailing, lane.backwards = True, False, int(phase >= _AFTER_BACKWARD)
        if phase >= _AFTER_BACKWARD:
            lane.stepped.clear()
        elif module is not None:
            if torch.is_grad_enabled() and (view := self._subjects.view_of(module)):
                lane.views.add(view)
            if phase == _AFTER_FORWARD:
                lane.first_module, lane.training_modules, lane.batches, lane.forwards = id(module), {id(module)}, 1, 1

    def _fail(self, error: Exception) -> bool:
        if self._guard.failed("cruise", error):
            raise error
        return False
