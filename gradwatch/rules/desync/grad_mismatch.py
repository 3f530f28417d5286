"""A gradient does not fit its parameter."""

from __future__ import annotations

from collections.abc import Sequence

from gradwatch.records import Finding, Rule
from gradwatch.tracking.edits import Misfit, Provenance, names_of
from gradwatch.wording import names

RULE = Rule(
    "grad_mismatch",
    family="desync",
    summary="A gradient does not fit its parameter",
    meaning="A parameter was resized through `.data`, and its `.grad` still has the old shape.",
    harm=(
        'Backward or the step fails with "The size of tensor a must match the size of tensor b". If the two shapes '
        "broadcast, backward raises nothing and the gradient is wrong."
    ),
    before="layer.weight.data = layer.weight.data[keep]",
    after="layer.weight.data = layer.weight.data[keep]\nlayer.weight.grad = None",
    false_alarms="None known. A gradient that is dropped before the next backward is not reported.",
)


def check(misfits: Sequence[Misfit], provenance: Provenance) -> Finding:
    first, others = misfits[0], names_of(misfits)[1:]
    message = f"`{first.name}` has shape {first.shape} but its gradient has shape {first.other_shape}"
    return RULE.finding(
        "critical",
        first.name,
        message + (f"; likewise {names(others)}" if others else ""),
        fix="call watch.resync() after resizing, or set `.grad = None` on each resized parameter",
        site=provenance.site,
        notes=provenance.notes(),
    )
