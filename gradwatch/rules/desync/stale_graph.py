"""An old graph pins a parameter's former shape."""

from __future__ import annotations

from collections.abc import Sequence

from gradwatch.records import Finding, Rule
from gradwatch.tracking.edits import Misfit, Provenance, names_of
from gradwatch.wording import agree, names

RULE = Rule(
    "stale_graph",
    family="desync",
    summary="An old graph pins a parameter's former shape",
    meaning=(
        "A parameter was resized through `.data` while a graph that uses it was alive, often the last step's loss. "
        "Autograd keeps one node for each parameter while any graph needs it, and that node remembers the old shape."
    ),
    harm='The next backward fails with "returned an invalid gradient at index 1", which names no parameter.',
    before="layer.weight.data = layer.weight.data[keep]  # `loss` is still alive",
    after="layer.weight.data = layer.weight.data[keep]\nwatch.resync()",
    false_alarms="None known.",
)


def check(misfits: Sequence[Misfit], holders: Sequence[str], replicated: bool, provenance: Provenance) -> Finding:
    first, parameters = misfits[0], names_of(misfits)
    notes = [f"autograd expects {first.other_shape} for `{first.name}`, which is now {first.shape}"]
    fix = "call watch.resync() after resizing, or drop every old loss and output before the next forward"
    if replicated:
        notes.append("DistributedDataParallel keeps the old shapes")
        fix = "delete the DistributedDataParallel wrapper, call watch.resync(), and wrap the model again"
    elif holders:
        notes.append(f"the old graph was kept alive by {names(holders)}")
        fix = f"call watch.resync() after resizing, or `del {', '.join(holders[:6])}` before the next forward"
    return RULE.finding(
        "critical",
        first.name,
        f"an old graph pins the former {agree(parameters, 'shape', 'shapes')} of {names(parameters)}",
        fix=fix,
        site=provenance.site,
        notes=notes + provenance.notes(),
    )
