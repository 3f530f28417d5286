"""Optimizer state does not fit its parameter."""

from __future__ import annotations

from collections.abc import Sequence

from gradwatch.records import Finding, Rule
from gradwatch.tracking.edits import Misfit, Provenance, names_of
from gradwatch.wording import names

RULE = Rule(
    "state_mismatch",
    family="desync",
    summary="Optimizer state does not fit its parameter",
    meaning=(
        "A parameter was resized, or a checkpoint of another size was loaded, and the optimizer's momentum or moments "
        "have the old shape."
    ),
    harm='The step fails with "The size of tensor a must match the size of tensor b"; a fused one may corrupt memory.',
    before="layer.weight.data = layer.weight.data[keep]",
    after='layer.weight.data = layer.weight.data[keep]\nwatch.resync(kept={"layer.weight": {0: keep}})',
    false_alarms=(
        "None known. Factored state, such as Adafactor's, is understood; for optimizers from outside torch.optim, "
        "only state that has one of the parameter's former shapes is reported."
    ),
)


def check(misfits: Sequence[Misfit], optimizer: str, provenance: Provenance) -> Finding:
    first, others = misfits[0], names_of(misfits)[1:]
    message = (
        f"`{first.name}` has shape {first.shape} but its {first.part} in {optimizer} has shape {first.other_shape}"
    )
    return RULE.finding(
        "critical",
        first.name,
        message + (f"; likewise {names(others)}" if others else ""),
        fix=(
            "call watch.resync() after resizing, with kept={name: {dim: indices}} to keep the state of what survives; "
            "or build a new optimizer"
        ),
        site=provenance.site,
        notes=provenance.notes(),
    )
