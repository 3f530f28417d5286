"""Gives each batch its own mark where many forwards come before a backward, as in validation or a rollout."""

import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile

from torch import nn

from gradwatch.events.details import Backward
from gradwatch.events.listener import Listener
from gradwatch.events.step import Step
from gradwatch.events.subscriptions import Signal, Subscriptions
from gradwatch.graphs.counter import Graphs
from gradwatch.graphs.walks import SHORT_ROLLOUT, Walks
from gradwatch.read.graph import Mark
from gradwatch.read.modules import named_modules
from gradwatch.read.tensors import Node

# A graph made in training mode may be waiting for its backward. It gets this many steps.
_GRACE_STEPS = 32
# Further forwards before one backward get no mark, unless they begin a batch of validation.
FORWARDS_MARKED = 1024


@dataclass
class Forwards:
    """The forwards with a graph since the last backward or step. A batch ends when its first module runs again."""

    first_module: int = 0
    count: int = 0
    batches: int = 0
    # The ids of the modules that were called in training mode.
    training_modules: set[int] = field(default_factory=set)
    # The present batch's own mark, once there are too many batches for one step.
    mark: Mark | None = None
    next_report: int = 0

    @property
    def is_training(self) -> bool:
        return bool(self.training_modules)


class _Thread(threading.local):
    forwards: Forwards | None = None


class Batches(Listener):
    name = "batches"

    def __init__(self, subscriptions: Subscriptions, graphs: Graphs, walks: Walks) -> None:
        super().__init__(subscriptions)
        self.on_validation_batch = Signal[[list[Node]]](subscriptions)
        # It comes whenever the batches in training mode that wait for a backward have grown by a quarter.
        self.on_waiting_batch = Signal[[list[Node]]](subscriptions)
        # The marks of batches in training mode, which a backward may yet use.
        self.waiting: deque[weakref.ref[Mark]] = deque(maxlen=4 * FORWARDS_MARKED)
        # The ids of the modules that sampled steps have called in training mode, and of their parts in that mode.
        self.seen_training: set[int] = set()
        self._graphs = graphs
        self._walks = walks
        self._thread = _Thread()

    def of(self, step: Step) -> Forwards:
        if not step.forwards:
            return Forwards()
        if step.has_unusual_calls and self._thread.forwards:
            return self._thread.forwards
        batches = min(step.batches, step.forwards)
        return Forwards(step.first_called, step.forwards, batches, set(step.training_modules))

    def most_per_pass(self) -> int:
        """Returns how many batches in training mode share their step's mark."""
        return max(2 * self._walks.longest_rollout, SHORT_ROLLOUT)

    def waiting_from_this_round(self) -> list[Mark]:
        """Returns the live marks of this round's batches in training mode, oldest first."""
        round_ = self._graphs.round
        live = filter(None, (reference() for reference in reversed(self.waiting)))
        return list(takewhile(lambda mark: mark.step == round_, live))[::-1]

    def give_up_waiting(self, step: Step) -> None:
        """No backward will come, so every graph that is alive counts as retained."""
        for mark in (step.mark, self.of(step).mark, *(reference() for reference in self.waiting)):
            if mark and not mark.retired:
                self._graphs.marks.retire(mark)
        self._graphs.recount()

    def unusual_call(self, step: Step) -> None:
        self._thread.forwards = None
        self._thread.forwards = self.of(step)
        self.join(step)

    def after_forward(self, step: Step, module: nn.Module, outputs: list[Node]) -> None:
        key = id(module)
        if module.training and step.sampled and key not in self.seen_training:
            self.seen_training.update(id(part) for _, part in named_modules(module) if part.training)
        if not step.has_unusual_calls:
            self._thread.forwards = None
            return  # the recorder has marked it
        forwards = self._thread.forwards
        if forwards is None or not forwards.count:
            forwards = self._thread.forwards = Forwards(key)
        # A frozen part in eval mode, between a training forward and its backward, is no validation.
        is_validation = not module.training and (not forwards.is_training or key in forwards.training_modules)
        if is_validation and forwards.is_training:
            forwards = self._thread.forwards = Forwards(key)
        if module.training:
            forwards.training_modules.add(key)
        begins_batch = key == forwards.first_module
        if begins_batch:
            self._begin_batch(forwards, is_validation)
        forwards.count += 1
        if begins_batch and forwards.mark:
            self._announce_batch(step, forwards, is_validation, outputs)
        elif forwards.count <= FORWARDS_MARKED:
            self._mark(step, forwards, outputs)

    def before_backward(self, step: Step, backward: Backward) -> None:
        forwards = self._thread.forwards
        # Only a walk shows whether this backward uses the batches that have piled up.
        if (forwards and forwards.mark) or any(reference() for reference in self.waiting):
            self._walks.walk(step, backward)

    def after_backward(self, step: Step, backward: Backward) -> None:
        self._thread.forwards = None

    def step_closed(self, step: Step) -> None:
        self._thread.forwards = None
        while self.waiting:
            mark = self.waiting[0]()
            if mark and not mark.used and not mark.retired:
                if mark.step >= self._graphs.round - _GRACE_STEPS:
                    self.listen()
                    return
                self._graphs.retire_now(mark)
            self.waiting.popleft()

    def _begin_batch(self, forwards: Forwards, is_validation: bool) -> None:
        forwards.batches += 1
        was_validation = forwards.mark is not None and forwards.mark.validation
        if forwards.mark and was_validation:
            self._graphs.marks.retire(forwards.mark)
        forwards.mark = None
        if was_validation:
            # Only now do graphs alone keep the last batch's mark alive.
            self._graphs.recount()
        batches_of_one_step = max(2 * self._walks.longest_rollout, 1) if is_validation else self.most_per_pass()
        if forwards.batches > batches_of_one_step and (is_validation or forwards.count < FORWARDS_MARKED):
            forwards.mark = self._graphs.marks.new(self._graphs.round, is_validation)
            if not is_validation:
                self.waiting.append(weakref.ref(forwards.mark))

    def _announce_batch(self, step: Step, forwards: Forwards, is_validation: bool, outputs: list[Node]) -> None:
        self._mark(step, forwards, outputs)
        if is_validation:
            self.on_validation_batch.tell_everyone(step, outputs)
        elif forwards.batches >= forwards.next_report:
            forwards.next_report = forwards.batches + forwards.batches // 4
            self.on_waiting_batch.tell_everyone(step, outputs)

    def _mark(self, step: Step, forwards: Forwards, outputs: list[Node]) -> None:
        if forwards.mark is None:
            self._graphs.mark(step, outputs)
            return
        for node in outputs:
            self._graphs.marks.put(node, forwards.mark)
