"""Tells which of the forwards before a step's first backward were an evaluation.

A module's mode is only a first guess, since scripts forget `train()`, `eval()` and `no_grad()`. What settles it is
whether a backward goes through the forward's graph.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gradwatch.profiling.batch import Batch
from gradwatch.read.frames import Position


@dataclass
class Forward:
    """One outermost call of a watched module, which is known by its id."""

    module: int
    position: Position | None
    has_gradients: bool
    # As it began: the recorder's mark, the number of the trace's stretches, and the seconds of the step's forwards.
    mark: int
    stretches_before: int
    seconds_before: float
    # The dates of the nodes that it made. It is empty until the call has returned a graph.
    dates: range
    batch: Batch = field(default_factory=Batch)
    is_reached: bool = False


class Forwards:
    def __init__(self) -> None:
        self.all: list[Forward] = []
        # The first so many of them are an evaluation.
        self._evaluated = 0

    @property
    def evaluation(self) -> list[Forward]:
        return self.all[: self._evaluated]

    @property
    def training(self) -> list[Forward]:
        return self.all[self._evaluated :]

    @property
    def evaluates_with_graph(self) -> bool:
        return any(forward.has_gradients for forward in self.evaluation)

    @property
    def evaluation_batch(self) -> int:
        """The largest batch that the first module was given. Others may get more, as in a beam search."""
        same = (forward for forward in self.evaluation if forward.module == self.all[0].module)
        return max((forward.batch.size or 0 for forward in same), default=0)

    def add(self, forward: Forward, seems_to_evaluate: bool) -> None:
        self.all.append(forward)
        if seems_to_evaluate:
            self._evaluated = len(self.all)

    def note_backward(self, dates: Iterable[int]) -> None:
        """Takes the dates of the nodes that a backward goes through."""
        if not self.all:
            return
        starts = [forward.dates.start for forward in self.all]
        for date in dates:
            forward = self.all[bisect_right(starts, date) - 1]
            forward.is_reached |= date in forward.dates

    def settle_at_update(self, last_step: Sequence[Forward], has_seen_every_backward: bool) -> bool:
        """Corrects the first guess, now that the step has ended. Returns whether it was wrong."""
        first = next((index for index, forward in enumerate(self.all) if forward.is_reached), None)
        if first is None or first == self._evaluated:
            return False
        unused, rest = self.all[:first], self.all[first:]
        if first > self._evaluated and not (has_seen_every_backward and _is_evaluation(unused, rest, last_step)):
            return False
        self._evaluated = first
        return True

    def settle_at_end(self, last_step: Sequence[Forward]) -> bool:
        """Corrects the first guess for forwards after which the job ended. Returns whether it was wrong.

        They may be the start of a step that ran out of memory, unless there are more of them than a step has.
        """
        if self._evaluated or len(self.all) <= len(last_step) or not _is_evaluation(self.all, last_step, last_step):
            return False
        self._evaluated = len(self.all)
        return True


def _is_evaluation(unused: Sequence[Forward], training: Sequence[Forward], last_step: Sequence[Forward]) -> bool:
    """Returns whether forwards that no backward reached are a stage apart, though they ran as those that train do."""
    trained = {forward.module for forward in training if forward.is_reached}
    # A teacher's forward is part of the step.
    if not all(forward.module in trained and forward.dates for forward in unused):
        return False
    if unused[0].batch.size not in {forward.batch.size for forward in training}:
        return True
    # So are a skipped batch, a detached target and a recurrent layer's burn-in, whose lines run in every step.
    is_new_line = bool(last_step) and unused[0].position not in {forward.position for forward in last_step}
    return is_new_line and len({forward.module for forward in unused}) < len(unused)
