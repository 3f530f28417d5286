"""Shows the listeners an error on its way out of a forward, a backward or an update, and notes their answers on it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer

from gradwatch.core.edits import Edits
from gradwatch.core.gate import Gate
from gradwatch.events.details import Backward, Failure
from gradwatch.events.listener import Listener
from gradwatch.events.step import Step
from gradwatch.patches import temporary
from gradwatch.patches.patch import Patch
from gradwatch.run import Run


class Failures(Listener):
    name = "failures"

    def __init__(self, run: Run, edits: Edits, gate: Gate) -> None:
        super().__init__(run.subscriptions)
        # The id of the last error that came out of a forward or a backward, and the step that it broke.
        self.last = 0, 0
        self._run = run
        self._edits = edits
        self._gate = gate
        self._step_patch: Patch | None = None

    def in_forward(self, step: Step, error: Exception, original: Exception) -> None:
        self.last = id(error), step.number
        self._explain(step, error, Failure("forward", original, after_change=self._edits.look(step)))

    def in_backward(self, step: Step, roots: Sequence[Any], error: Exception) -> None:
        self.last = id(error), step.number
        after_change = self._edits.look(step)
        self._explain(step, error, Failure("backward", error, Backward(self._run.models, roots), after_change))

    def expect_in_update(self, optimizer: Optimizer) -> None:
        self._undo_patch()
        self._step_patch = temporary.on_step_error(optimizer, partial(self._gate.handle, self._update_failed))

    def step_closed(self, step: Step) -> None:
        self._undo_patch()

    def closed(self, step: Step, error: BaseException | None) -> None:
        self._undo_patch()

    def _update_failed(self, step: Step, error: Exception, _: None) -> None:
        self._gate.run(step, self._explain, error, Failure("update", error))

    def _explain(self, step: Step, error: Exception, failure: Failure) -> None:
        for findings in self._run.subscriptions.tell_everyone(Listener.failed, step, failure):
            for finding in findings or ():
                note = str(replace(finding, step=step.number, rank=self._run.identity.rank_among_several))
                # Notes came with Python 3.11.
                if hasattr(error, "add_note") and note not in getattr(error, "__notes__", ()):
                    error.add_note(note)

    def _undo_patch(self) -> None:
        if self._step_patch:
            self._step_patch.undo()
            self._step_patch = None
