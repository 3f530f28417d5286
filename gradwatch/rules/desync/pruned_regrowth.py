"""Weights that were zeroed come back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradwatch.records import Finding, Rule, Site
from gradwatch.wording import names

RULE = Rule(
    "pruned_regrowth",
    family="desync",
    summary="Weights that were zeroed come back",
    meaning=(
        "A weight had a share of exact zeros, and lost most of them. Masking the gradient is not enough: momentum "
        "moves the weights too. Values are read on some steps only, so zeros that last for a single step can be "
        "missed unless `sample_every=1`. After `prune.remove` it is info."
    ),
    harm="The model that you believe to be sparse is dense again.",
    before="weight.grad.mul_(mask)\noptimizer.step()",
    after="optimizer.step()\nweight.data.mul_(mask)",
    false_alarms='Soft pruning lets weights return on purpose: pass `ignore="pruned_regrowth"`.',
)

# Fewer new zeros than this share can be chance; more than the second is a reset or a zero initialisation.
_LEAST_PRUNED = 0.04
_RESET = 0.995
_LEFT_WHEN_REGROWN = 1 / 3
# Under an L1 proximal step single zeros come and go, which in a small weight is a large share.
_STANDARD_ERRORS = 3.0


@dataclass
class Zeros:
    """The share of zeros in one weight, over time."""

    share: float
    # Its share before and after pruning, and the step at which that was seen.
    natural: float = 0.0
    pruned: float | None = None
    pruned_step: int = 0
    # The user took torch's mask off, and may mean the weights to be free.
    released: bool = False

    def add(self, share: float, elements: int, step: int) -> bool:
        """True if it has just been pruned."""
        mean = (share + self.share) / 2
        chance = _STANDARD_ERRORS * math.sqrt(2 * mean * (1 - mean) / elements)
        pruned = share - self.share >= max(_LEAST_PRUNED, chance) and share < _RESET
        if pruned:
            self.natural = self.share if self.pruned is None else self.natural
            self.pruned, self.pruned_step = share, step
        self.share = share
        return pruned

    @property
    def regrown(self) -> bool:
        return (
            self.pruned is not None and self.share - self.natural <= (self.pruned - self.natural) * _LEFT_WHEN_REGROWN
        )


def may_be_pruned(share: float) -> bool:
    return _LEAST_PRUNED <= share < _RESET


def check(weights: Sequence[tuple[str, Zeros]], site: Site | None) -> Finding:
    name, zeros = weights[0]
    return RULE.finding(
        "info" if all(each.released for _, each in weights) else "warning",
        name,
        f"the zeroed weights of {names([name for name, _ in weights])} have come back",
        fix=(
            "apply the mask again after every optimizer step, or use torch.nn.utils.prune; "
            'if they should return, as in soft pruning, pass ignore="pruned_regrowth"'
        ),
        site=site,
        notes=[f"`{name}` was {zeros.pruned:.0%} zeros at step {zeros.pruned_step}, and is {zeros.share:.0%} now"],
    )
