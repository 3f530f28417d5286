"""Each backward walks through more past steps."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gradwatch.records import Finding, Rule, Site
from gradwatch.wording import agree, carrier, count, detaching, names

RULE = Rule(
    "graph_growth",
    family="leak",
    summary="Each backward walks through more past steps",
    meaning=(
        "A tensor is carried from step to step with its history, so each step's graph contains all the earlier ones. "
        "Usually `retain_graph=True` was added to silence the error that this first caused."
    ),
    harm="Every step is slower than the last, memory grows, and gradients include terms from old batches.",
    before="output, state = model(batch, state)\nloss(output).backward(retain_graph=True)",
    after="output, state = model(batch, state.detach())\nloss(output).backward()",
    false_alarms=(
        "Stepping the optimizer inside a window of 24 or more steps of backpropagation through time, on purpose. "
        "Graphs that only get larger, as with longer sequences, are not reported."
    ),
)

# Fewer than make a `graph_leak`, which this would otherwise be taken for.
_STEPS = 24
_RISES = 3
_WALKS_TO_RESOLVE = 8


class Reach:
    """Whether backwards keep reaching the same old step, through ever more steps."""

    def __init__(self) -> None:
        self.growing = False
        self.rises = 0
        self.oldest: int | None = None
        self._steps = 0
        self._calm = 0

    @property
    def suspicious(self) -> bool:
        return self._calm <= 2

    def add(self, earlier_steps: Collection[int], complete: bool) -> None:
        """What the walks of one step reached."""
        if not complete and (self.growing or len(earlier_steps) > 1):
            self.growing |= self.rises >= _RISES
            return
        oldest = min(earlier_steps, default=None)
        rose = oldest == self.oldest and len(earlier_steps) > self._steps
        # With two optimizers, every other step may be innocent.
        if earlier_steps or self._calm:
            self.rises = self.rises + 1 if rose else 0
            self.oldest, self._steps = oldest, len(earlier_steps)
        self._calm = 0 if rose else self._calm + 1
        if rose and self.rises >= _RISES and self._steps >= _STEPS:
            self.growing = True
        elif self._calm >= _WALKS_TO_RESOLVE:
            self.growing = False


def check(carriers: Sequence[str], steps: int, nodes: int, in_place: bool, site: Site | None) -> Finding:
    walks = f"each backward walks through all {count(steps, 'earlier step')}"
    if not carriers:
        subject, message = "unknown carrier", walks
        fix = "detach the tensor that is carried from step to step"
    else:
        first, carriers = carriers[0], list(dict.fromkeys(map(carrier, carriers)))
        subject = carriers[0]
        message = f"{names(carriers)} {agree(carriers, 'carries its', 'carry their')} history along, so {walks}"
        fix = f"cut the history between steps: {detaching(first)}"
        if in_place:
            fix = f"write into a fresh tensor each step, or call {subject}.detach_() between steps"
    return RULE.finding(
        "warning",
        subject,
        message,
        fix=f"{fix}; retain_graph=True is then not needed",
        site=site,
        notes=[f"the graph has {count(nodes, 'node')} now, and each step is slower than the last"],
    )
