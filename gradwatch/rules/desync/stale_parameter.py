"""A stepping optimizer holds tensors that the model no longer uses."""

from __future__ import annotations

from collections.abc import Sequence

from gradwatch.records import Finding, Rule
from gradwatch.tracking.edits import Provenance
from gradwatch.wording import agree, count, names

RULE = Rule(
    "stale_parameter",
    family="desync",
    summary="The optimizer holds tensors that the model no longer uses",
    meaning=(
        "Parameters were replaced after the optimizer was built: by pruning, by a new head, or by copying the model "
        "and the optimizer apart. It is info if nothing that should train is left out."
    ),
    harm="Nothing raises. The new parameters never move, and `zero_grad()` no longer clears their gradients.",
    before="model.head = nn.Linear(512, classes)",
    after="model.head = nn.Linear(512, classes)\nwatch.resync()",
    false_alarms="None known. Master copies, which keep getting fresh gradients, are recognised.",
)

# Steps of that optimizer. The second shows whether its tensors get fresh gradients.
STRIKES = 2


def check(optimizer: str, dead: Sequence[str], dead_count: int, frozen_out: Sequence[str], how: Provenance) -> Finding:
    """`dead` are the names that its unused tensors had; `frozen_out` are the parameters that took their place."""
    tensors = count(dead_count, "tensor")
    if not frozen_out:
        return RULE.finding(
            "info",
            dead[0],
            f"{optimizer} still holds {tensors} that the model has dropped: {names(dead)}",
            fix="call watch.resync() to free them and their state",
            site=how.site,
            notes=how.notes(),
        )
    return RULE.finding(
        "critical",
        frozen_out[0],
        f"{names(frozen_out)} {agree(frozen_out, 'is', 'are')} not training: {optimizer} steps {tensors} that the "
        "model does not use",
        fix=(
            "call watch.resync() after replacing parameters, or build a new optimizer"
            if dead
            else "build the optimizer from this model's parameters; to copy both, use copy.deepcopy((model, optimizer))"
        ),
        site=how.site,
        notes=how.notes(),
    )
