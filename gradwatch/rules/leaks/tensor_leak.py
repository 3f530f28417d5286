"""Graph-free tensors pile up."""

from collections.abc import Mapping

from gradwatch.memory.growth import Pile
from gradwatch.read import frames
from gradwatch.records import Finding, Kind
from gradwatch.rules.base import Rule, Step
from gradwatch.rules.leaks.piles import growth_notes, growth_phrase, limit_advice, severity, warned_of, without_holder
from gradwatch.support.wording import count, size

KIND = Kind(
    "tensor_leak",
    family="leak",
    check="memory",
    summary="Tensors without a graph pile up",
    meaning=(
        "A list, cache or metric gains tensors step after step, and is never emptied. A slice counts with the whole "
        "storage that it keeps alive. It is only info below 100 MiB, or under a known cap that fits in memory."
    ),
    harm="The device or the host fills, and the job dies hours or days in.",
    before="features.append(hidden[:, 0].detach())  # keeps all of hidden",
    after="features.append(hidden[:, 0].detach().clone())  # and clear the list each epoch",
    false_alarms=(
        "A replay buffer or cache that is still filling, or the first epoch of a list that is emptied at its end. "
        "The finding resolves when the growth stops."
    ),
)


class TensorLeak(Rule):
    kind = KIND

    def holders_measured(self, step: Step, piles: Mapping[str, Pile]) -> None:
        findings = {cause: _finding(pile) for cause, pile in piles.items() if pile.is_tensors}
        self.run.explained.replace(KIND.name, warned_of(findings.values()))
        self.report(findings)

    def memory_changed(self, step: Step) -> None:
        here = frames.site_at(step.backward_position)
        remainders = self.run.unexplained.remainders.values()
        self.report(
            {
                remainder.device: without_holder(KIND, remainder, here)
                for remainder in remainders
                if remainder.is_tensors
            },
            "rest",
        )


def _holds_small_views(pile: Pile) -> bool:
    """Says whether the tensors show under a quarter of their storages, and those average over 4 KiB."""
    holding = pile.holding
    return pile.shown_bytes * 4 < holding.bytes and holding.bytes > 4096 * holding.tensors


def _finding(pile: Pile) -> Finding:
    holding = pile.holding
    where = ", ".join(f"{size(amount)} on {device}" for device, amount in holding.bytes_by_device)
    notes = growth_notes(pile)
    fix = limit_advice(pile)
    if "._pruning_methods" in holding.path:
        fix = "torch keeps the mask of every round: call prune.remove() before each, and prune to the total amount"
    elif pile.form != "cache" and _holds_small_views(pile):
        notes.append(f"the tensors are views that show {size(pile.shown_bytes)} but keep their whole storages alive")
        fix = "store a .clone() of the slice, so that the rest can be freed"
    elif pile.per_batch:
        fix = "reduce each batch to the numbers that you need, or move it to the host with .cpu() before you keep it"
    message = f"`{holding.path}` holds {count(holding.tensors, 'tensor')} ({where}) {growth_phrase(pile)}"
    return KIND.finding(severity(pile), holding.path, message, fix=fix, site=holding.site, notes=notes)
