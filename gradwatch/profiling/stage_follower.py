"""Tells a trace which stage the job is in, and gives an evaluation between two steps a trace of its own."""

from __future__ import annotations

from collections.abc import Collection
from typing import Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from gradwatch.events.details import Applied, Update
from gradwatch.events.listener import Listener
from gradwatch.events.step import Step
from gradwatch.events.subscriptions import Subscriptions
from gradwatch.model.optimizers import TrackedOptimizer
from gradwatch.profiling.trace import Trace
from gradwatch.read import frames
from gradwatch.read.evaluation import is_evaluation
from gradwatch.read.tensors import Node

# An evaluation is recorded for so many forwards: in a job that ends with its profile, and in one that goes on.
_MOST_EVALUATIONS = 1000
_MOST_EVALUATIONS_IN_LIVE_JOB = 16


class Tracer(Protocol):
    """What the follower needs of the `Profiler`."""

    ends_job: bool

    @property
    def trace(self) -> Trace | None: ...

    def begin(self, step: Step, number: int) -> Trace: ...

    def measure_stages(self, step: Step, trace: Trace, is_cut: bool = False) -> None: ...


class StageFollower(Listener):
    """It goes by each forward's mode. The trace's `forwards` correct that once the step has ended."""

    name = "profile"

    def __init__(self, subscriptions: Subscriptions, tracer: Tracer, trained: Collection[int]) -> None:
        """`trained` has the ids of the modules that have built a graph in training mode."""
        super().__init__(subscriptions)
        self._tracer = tracer
        self._trained = trained

    def before_forward(self, step: Step, module: nn.Module) -> None:
        trace = self._tracer.trace
        if trace is None or not trace.wants_peaks or trace.backwards:
            return
        evaluates = trace.stage != "train" and is_evaluation(module, self._trained)
        if trace.forwards.evaluation and trace.stage != "train":
            if self._may_end_evaluation(trace, module, evaluates):
                self._tracer.measure_stages(step, trace)
                trace = self._tracer.begin(step, step.number)
                trace.follows_evaluation = True
            else:
                evaluates = True
        if evaluates and not trace.forwards.all:
            trace.is_under_trainer = is_under_trainer()
        most = _MOST_EVALUATIONS if self._tracer.ends_job else _MOST_EVALUATIONS_IN_LIVE_JOB
        if evaluates and len(trace.forwards.all) >= most:
            self._tracer.measure_stages(step, trace, is_cut=True)
        else:
            trace.begin_forward(module, seems_to_evaluate=evaluates)

    def after_forward(self, step: Step, module: nn.Module, outputs: list[Node]) -> None:
        if trace := self._tracer.trace:
            trace.end_forward()

    def before_update(self, step: Step, update: Update) -> None:
        """The first optimizer closes the step, so a second one's update comes in the next step's trace."""
        if (trace := self._tracer.trace) and not step.is_open:
            trace.stage, trace.position = "train", update.tracked.position
            self.join(step)

    def after_update(self, step: Step, applied: Applied) -> None:
        if (trace := self._tracer.trace) and not step.is_open:
            trace.stage, trace.position = "other", None

    def state_saved(self, step: Step, tracked: TrackedOptimizer, optimizer: Optimizer) -> None:
        if (trace := self._tracer.trace) and trace.stage != "train":
            trace.stage, trace.position = "other", step.locator.find()

    def _may_end_evaluation(self, trace: Trace, module: nn.Module, evaluates: bool) -> bool:
        if module.training and not evaluates:
            return True
        # Gradients that come back on may be the next step's, with a forgotten `train()`.
        is_trainable = id(module) in self._trained or not self._trained
        return is_trainable and torch.is_grad_enabled() and not trace.forwards.evaluates_with_graph


def is_under_trainer() -> bool:
    return any(frame.f_globals.get("__name__") == "transformers.trainer" for frame in frames.stack())
