"""A buffer, mask, bias or neighbouring layer was left at the old size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gradwatch.records import Finding, Rule, Shape
from gradwatch.tracking.edits import Edit, Provenance
from gradwatch.wording import agree, names

RULE = Rule(
    "layer_mismatch",
    family="desync",
    summary="A buffer, mask, bias or neighbouring layer was left at the old size",
    meaning=(
        "Some tensors were pruned or grown, and others that share that dimension were not. It is critical when a "
        "forward fails on it, and a warning when forward passes but a per-unit buffer of the same layer was left."
    ),
    harm="The forward, or your own bookkeeping, fails with a size error that names no layer.",
    before="norm.weight.data = norm.weight.data[keep]\nnorm.bias.data = norm.bias.data[keep]",
    after=(
        "for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):\n"
        "    tensor.data = tensor.data[keep]"
    ),
    false_alarms=(
        "A buffer that keeps the original size on purpose, such as a record of which units remain. "
        "The warning resolves after a few steps."
    ),
)


@dataclass(frozen=True)
class Leftover:
    """A tensor, or a setting such as `groups`, with the size that it should have lost."""

    name: str
    shape: Shape
    old_size: int
    new_size: int


def resizings(edits: Iterable[Edit]) -> dict[int, int]:
    """The new size for each size that some tensor has given up."""
    return {
        old: new
        for edit in edits
        if edit.old_shape and edit.new_shape
        for old, new in zip(edit.old_shape, edit.new_shape, strict=False)
        if old != new
    }


def check(leftovers: Sequence[Leftover], failed_layer: str | None, provenance: Provenance) -> Finding:
    """`failed_layer` is None if forward has not failed."""
    first, left = leftovers[0], [leftover.name for leftover in leftovers]
    notes = [f"`{first.name}` has shape {first.shape}"] if first.shape else []
    if failed_layer is not None:
        notes.append(f"forward fails in `{failed_layer}`")
    return RULE.finding(
        "warning" if failed_layer is None else "critical",
        first.name,
        f"{names(left)} {agree(left, 'was', 'were')} left at size {first.old_size} when the rest went to "
        f"{first.new_size}",
        fix=f"resize {agree(left, 'it', 'them')} too, with the same indices; then call watch.resync()",
        site=provenance.site,
        notes=notes + provenance.notes(),
    )


def check_unplaced(failed_layer: str, provenance: Provenance) -> Finding:
    """Forward fails on a size that has just changed, but no tensor still has the old one, as after a flatten."""
    return RULE.finding(
        "critical",
        failed_layer,
        f"`{failed_layer}` no longer fits the layers around it",
        fix="resize it to match, and any size that its forward spells out; then call watch.resync()",
        site=provenance.site,
        notes=provenance.notes(),
    )
