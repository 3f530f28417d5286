"""Tied weights came apart."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from gradwatch.model.replacements import OldParameter
from gradwatch.read import frames
from gradwatch.read.tensors import shape_of
from gradwatch.records import Finding, Kind, Severity, ShapeChange
from gradwatch.rules.base import Backward, Rule, Step
from gradwatch.support.wording import names

KIND = Kind(
    "untied_parameter",
    family="desync",
    summary="Tied weights came apart",
    meaning=(
        "Several names shared one parameter, and now each has its own. That happens when tied layers are pruned one "
        "by one, and in `to_empty()` or `load_state_dict(assign=True)`."
    ),
    harm="The halves drift apart, the model is larger than you think, and a loader that ties them again drops one.",
    before="embedding.weight = nn.Parameter(embedding.weight[keep])\nhead.weight = nn.Parameter(head.weight[keep])",
    after="head.weight = embedding.weight = nn.Parameter(embedding.weight[keep])",
    false_alarms="Untying on purpose. That is only info if one name keeps the original parameter and no shape changes.",
)

_MAX_TIES_KEPT = 256


class UntiedParameter(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        # Each parameter that had several names, with the step at which they came apart.
        self._ties: list[tuple[OldParameter, int]] = []
        self._generation = -1
        self._checked_generation = -1

    def model_changed(self, step: Step, changes: Sequence[ShapeChange]) -> None:
        if self._generation != self.run.models.generation:
            self._generation = self.run.models.generation
            self._ties += [(tie, step.number) for tie in self.run.models.replacements.untied]
            del self._ties[:-_MAX_TIES_KEPT]

    def graph_walked(self, step: Step, backward: Backward) -> None:
        """Reports the ties that are still apart. Until the backward there was time to tie them again."""
        if self._checked_generation == self._generation:
            return
        self._checked_generation = self._generation
        ties = self._ties
        self._ties = []
        groups: dict[str, list[tuple[OldParameter, Mapping[str, Tensor]]]] = {}
        for tie, number in ties:
            replacements = self.run.models.replacements.of(tie)
            if len(set(map(id, replacements.values()))) > 1 and not any(map(self.ignores, replacements)):
                self._ties.append((tie, number))
                groups.setdefault(f"{number} {_looks_meant(tie, replacements)}", []).append((tie, replacements))
        self.report({cause: self._finding(group) for cause, group in groups.items()})

    def _finding(self, group: Sequence[tuple[OldParameter, Mapping[str, Tensor]]]) -> Finding:
        (tie, replacements), *others = group
        first, *rest = replacements
        message = f"{names(list(replacements))} were one parameter, and have come apart"
        if others:
            message += f"; likewise {names([next(iter(parted)) for _, parted in others])}"
        how = self.run.models.provenance(list(replacements), frames.user_site())
        fix = f"assign `{first}` to {names(rest)} again, and then build the optimizer or call gradwatch.resync()"
        severity: Severity = "info" if _looks_meant(tie, replacements) else "warning"
        return KIND.finding(severity, first, message, fix=fix, site=how.site, notes=how.notes())


def _looks_meant(tie: OldParameter, replacements: Mapping[str, Tensor]) -> bool:
    """Says whether the untying looks deliberate: a name kept the original and all kept the shape, or none trains."""
    tensors = replacements.values()
    kept_original = tie.identity in map(id, tensors) and all(shape_of(tensor) == tie.shape for tensor in tensors)
    return kept_original or not any(tensor.requires_grad for tensor in tensors)
