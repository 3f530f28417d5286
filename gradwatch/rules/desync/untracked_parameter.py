"""A parameter gets gradients and nothing updates it."""

from __future__ import annotations

from collections.abc import Sequence

from gradwatch.records import Finding, Rule
from gradwatch.tracking.edits import Provenance
from gradwatch.wording import agree, names

RULE = Rule(
    "untracked_parameter",
    family="desync",
    summary="A parameter gets gradients and nothing updates it",
    meaning=(
        "The parameter is in no optimizer, or in one that never steps, and its values do not move. Often it was "
        "unfrozen or added after the optimizer was built. A model in eval mode that is wholly outside the optimizers "
        "is info."
    ),
    harm="If it should train, it does not. If it should not, its gradients cost time and memory.",
    before="encoder.requires_grad_(True)",
    after='encoder.requires_grad_(True)\noptimizer.add_param_group({"params": encoder.parameters()})',
    false_alarms=(
        "An optimizer that waits more than 32 steps for its first step while its parameters get gradients; the finding "
        "resolves when it steps. Master weights and updates by hand are recognised."
    ),
)

STRIKES = 3
PATIENCE_STEPS = 32


def check(parameters: Sequence[str], idle_optimizer: str | None, fixed_model: bool, how: Provenance) -> Finding:
    them = agree(parameters, "it", "them")
    train = f'to train {them}, call optimizer.add_param_group({{"params": ...}})'
    notes = how.notes()
    if idle_optimizer:
        notes.append(f"{idle_optimizer} holds {them}, but is not being stepped")
        train = f"to train {them}, call step() on {idle_optimizer}"
    freeze = f"to keep {them} fixed, call requires_grad_(False), which also saves the work"
    return RULE.finding(
        "info" if fixed_model else "warning",
        parameters[0],
        f"{names(parameters)} {agree(parameters, 'gets', 'get')} gradients, but nothing updates {them}",
        fix=freeze if fixed_model else f"{train}; {freeze}",
        site=how.site,
        notes=notes,
    )
