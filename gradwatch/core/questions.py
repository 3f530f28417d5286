"""Answers questions about what is alive. Another thread may ask, and the training thread answers at its next event."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwatch.core.recorder import Recorder
from gradwatch.events.listener import EVERY_STEP, Listener
from gradwatch.events.step import Step
from gradwatch.graphs.folding import ON_REQUEST
from gradwatch.heap import accounts
from gradwatch.patches.dynamo import opaque
from gradwatch.patches.threads import alone
from gradwatch.pictures import Graph
from gradwatch.read import frames, stacks
from gradwatch.read.tensors import is_tensor, node_of
from gradwatch.run import Run
from gradwatch.snapshots import Snapshot, ThreadStack
from gradwatch.support.pacing import Budget

# Questions from outside get this CPU time, and this share of the run.
_BUDGET_SECONDS = 10.0
_BUDGET_SHARE = 0.01


@dataclass
class _Question:
    steps: int
    answer: Callable[[Snapshot | None], None]
    first: Snapshot | None = None


class Questions(Listener):
    """It is the `Answerer` of the server. It hears no step unless it has been asked what grows."""

    name = "questions"
    hears_samples = False

    def __init__(self, run: Run, recorder: Recorder, measure_peak: Callable[[], None]) -> None:
        super().__init__(run.subscriptions)
        self._run = run
        self._recorder = recorder
        self._measure_peak = measure_peak
        self._budget = Budget(_BUDGET_SECONDS, _BUDGET_SHARE)
        self._question: _Question | None = None
        self._wants_peak = False

    @opaque
    def snapshot(self) -> Snapshot:
        run = self._run
        with self._recorder.gate.exclusive(), torch._C.DisableTorchFunction():
            return accounts.take(
                [root for view in run.models.own_views() for _, root in view.roots()],
                run.memory.optimizers(),
                step=self._recorder.steps,
                mark_key=run.graphs.marks.key,
                allocated={memory.device: memory.allocated_bytes for memory in run.memory.peek()},
                is_alone=alone(),
            )

    @opaque
    def graph(self, tensor: Tensor) -> Graph:
        if not is_tensor(tensor):
            raise TypeError(f"graph() takes a tensor, such as the loss, and not {type(tensor).__name__}")
        with self._recorder.gate.exclusive() as step, torch._C.DisableTorchFunction():
            name = frames.variable_name(tensor) or "the tensor"
            roots = [node] if (node := node_of(tensor)) is not None else []
            return self._run.folder.fold(name, roots, step.nodes.starts, ON_REQUEST)

    # The server's thread calls these.

    def has_budget(self) -> bool:
        return self._budget.has_left()

    def stacks(self) -> list[ThreadStack]:
        with self._budget.charging():
            return stacks.of_threads({step.thread.ident for step in self._recorder.gate.steps() if step.round})

    def ask_for_snapshot(self, steps: int, answer: Callable[[Snapshot | None], None]) -> None:
        self._question = _Question(steps, answer)
        self._recorder.interrupt()

    def ask_for_peak(self) -> None:
        self._wants_peak = True
        self._recorder.interrupt()

    def remind(self) -> None:
        self._recorder.interrupt()

    def forget(self) -> None:
        self._question = None

    # The training thread calls these.

    def after_event(self) -> None:
        if self._wants_peak:
            self._wants_peak = False
            self._measure_peak()
        if (question := self._question) and question.steps:
            # Both snapshots are taken as a step opens, so that a step's own tensors are no growth.
            self.listen(EVERY_STEP)
        elif question:
            self._answer(question, self._charged_snapshot())

    def step_opened(self, step: Step, changed: bool) -> None:
        question = self._question
        if question is None or not question.steps:
            self.stop_listening()
        elif question.first is None:
            question.first = self._charged_snapshot()
            if question.first is None:
                self._answer(question, None)
        elif self._recorder.steps >= (question.first.step or 0) + question.steps:
            later = self._charged_snapshot()
            self._answer(question, later - question.first if later else None)

    def _charged_snapshot(self) -> Snapshot | None:
        with self._budget.charging():
            return self._run.guard.run("snapshot", self.snapshot)

    def _answer(self, question: _Question, snapshot: Snapshot | None) -> None:
        if self._question is question:
            self._question = None
        question.answer(snapshot)
