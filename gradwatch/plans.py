"""The changes that would lower a job's peak, and the cheapest set of them that fits a budget."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gradwatch.support.wording import printable, size, wrapped

# A plan aims this far under the budget, since a replay is right only to within a few percent.
_MARGIN = 0.04
# A plan halves a batch so many times at most.
MOST_HALVINGS = 6


@dataclass(frozen=True)
class Lever:
    """One change to the job. `cost` ranks what it takes to make, and what it does to the training."""

    kind: str
    text: str
    cost: float
    # The blocks to checkpoint, or the layer whose loss to take in chunks.
    modules: tuple[str, ...] = ()
    batch_size: int | None = None


@dataclass(frozen=True)
class Outcome:
    """One stage's peak after the levers of these kinds, together."""

    stage: str
    kinds: tuple[str, ...]
    peak_bytes: int


@dataclass(frozen=True)
class Move:
    lever: Lever
    # The job's peak after this move and those before it.
    peak_bytes: int


@dataclass(frozen=True)
class Plan:
    budget_bytes: int
    peak_bytes: int
    # Where nothing fits, those that come closest.
    moves: tuple[Move, ...]

    @property
    def fits(self) -> bool:
        if not self.moves:
            return self.peak_bytes <= self.budget_bytes
        return self.moves[-1].peak_bytes <= (1 - _MARGIN) * self.budget_bytes

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        # Someone who typed 60MB would not recognise 57.2 MiB.
        as_typed = "" if self.budget_bytes % 10**6 else f" ({self.budget_bytes // 10**6:,} MB)"
        budget = f"budget {size(self.budget_bytes)}{as_typed}: "
        if self.fits and not self.moves:
            spare = size(self.budget_bytes - self.peak_bytes)
            yield f"{budget}the peak of {size(self.peak_bytes)} fits, with {spare} to spare"
            return
        over = f"{budget}the peak of {size(self.peak_bytes)} is {size(self.peak_bytes - self.budget_bytes)} over"
        if self.fits:
            yield f"{over}. To fit:"
        else:
            yield f"{over}, and no change with a known saving makes it fit.{' The closest:' if self.moves else ''}"
        for number, move in enumerate(self.moves, 1):
            text = f"{move.lever.text}; the peak is then {size(move.peak_bytes)}"
            yield from wrapped(f"  {number}. ", text)


def make_plan(budget: int, peaks: Mapping[str, int], levers: Sequence[Lever], outcomes: Sequence[Outcome]) -> Plan:
    """`peaks` are by stage. Every stage must fit, and the highest is dealt with first."""
    peak = max(peaks.values())
    if peak <= budget:
        return Plan(budget, peak, ())
    by_kind = {lever.kind: lever for lever in levers}
    target = (1 - _MARGIN) * budget
    now = dict(peaks)
    moves = []
    for stage in sorted((stage for stage in now if now[stage] > target), key=lambda stage: -now[stage]):
        after = {frozenset(outcome.kinds): outcome.peak_bytes for outcome in outcomes if outcome.stage == stage}
        lowest = min(after.values(), default=0)
        enough = [kinds for kinds in after if after[kinds] <= max(target, lowest * (1 + _MARGIN * (lowest > target)))]
        chosen = min(enough, key=lambda kinds: (sum(by_kind[kind].cost for kind in kinds), after[kinds]), default=())
        made: frozenset[str] = frozenset()
        while remaining := sorted(set(chosen) - made):
            kind = min(remaining, key=lambda kind: after[made | {kind}])
            made |= {kind}
            now[stage] = after[made]
            moves.append(Move(by_kind[kind], max(now.values())))
    return Plan(budget, peak, tuple(moves))
