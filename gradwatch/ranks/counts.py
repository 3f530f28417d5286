"""Counts each step's forwards and collectives in a job of several ranks, to tell from which step the ranks differ."""

from collections.abc import Sequence
from typing import NamedTuple

from gradwatch.events.details import Backward
from gradwatch.events.listener import Listener, Registry
from gradwatch.events.step import Step
from gradwatch.ranks import groups
from gradwatch.ranks.notes import Count

# Only a step that differs from the one before it is kept.
_COUNTS_KEPT = 32


class Counts(Listener):
    name = "rank counts"
    hears_samples = False

    def __init__(self, subscriptions: Registry) -> None:
        super().__init__(subscriptions)
        # Replaced whole, so that other threads need no lock.
        self.counts: tuple[Count, ...] = ()
        # Some step has had a collective, so the other ranks train too.
        self.has_stepped_together = False
        self._forwards = 0
        self._total_forwards = 0
        self._total_collectives = 0

    def restart(self) -> None:
        self._total_collectives = groups.all_collectives() or 0

    def before_backward(self, step: Step, backward: Backward) -> None:
        self._forwards += step.forwards

    def step_closed(self, step: Step) -> None:
        if not step.is_counted:
            return
        total = groups.all_collectives() or 0
        added = self._forwards, total - self._total_collectives
        self._total_forwards += self._forwards
        self._total_collectives = total
        self._forwards = 0
        if not self.counts or self.counts[-1][-2:] != added:
            self.has_stepped_together |= added[1] > 0
            self.counts = (*self.counts[1 - _COUNTS_KEPT :], Count(step.number, self._total_forwards, total, *added))


class Divergence(NamedTuple):
    """The step since which two ranks' totals differ, and each rank's count in that step."""

    step: int
    # "forward" or "collective".
    what: str
    own: int
    other: int


def divergence(own: Sequence[Count], other: Sequence[Count], last_step: int) -> Divergence | None:
    """Compares two ranks up to a step that both have taken. Returns None if they agree, or it was too long ago."""
    if not (own and other):
        return None
    first_step = max(own[0].step, other[0].step)
    steps = sorted({count.step for count in (*own, *other) if first_step <= count.step <= last_step}, reverse=True)
    for what in ("forward", "collective"):
        if not steps or _at(own, last_step, what)[0] == _at(other, last_step, what)[0]:
            continue
        for step in steps:
            (own_total, own_added), (other_total, other_added) = _at(own, step, what), _at(other, step, what)
            if own_added != other_added and own_total - own_added == other_total - other_added:
                return Divergence(step, what, own_added, other_added)
    return None


def _at(counts: Sequence[Count], step: int, what: str) -> tuple[int, int]:
    """Returns the total after a step, and what that step added."""
    count = next(count for count in reversed(counts) if count.step <= step)
    if what == "forward":
        return count.forwards + (step - count.step) * count.forwards_per_step, count.forwards_per_step
    return count.collectives + (step - count.step) * count.collectives_per_step, count.collectives_per_step
