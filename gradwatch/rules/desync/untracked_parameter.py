"""A parameter gets gradients and nothing updates it."""

from collections.abc import Sequence

from gradwatch.probes import frames
from gradwatch.probes.models import ModelView
from gradwatch.records import Finding, Kind
from gradwatch.rules.base import Rule, Step, Update
from gradwatch.tracking.edits import Provenance
from gradwatch.wording import agree, names

KIND = Kind(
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


class UntrackedParameter(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        self._untracked: dict[ModelView, tuple[list[str], Finding]] = {}

    def gradients_ready(self, step: Step, update: Update) -> None:
        models, coverage = self.run.models, self.run.coverage
        if not coverage.is_fresh or not (coverage.uncovered or self._untracked):
            return
        self._untracked = {view: verdict for view, verdict in self._untracked.items() if view in models.views}
        for view in models.own_views():
            outside = [name for name in view.slots if name in coverage.uncovered]
            convicted = coverage.unstepped.convicted(outside)
            idle = [name for name in convicted if name not in coverage.explained and not self.ignores(name)]
            if not idle:
                self._untracked.pop(view, None)
            elif view not in self._untracked or self._untracked[view][0] != idle:
                whole = len(outside) == sum(each.requires_grad for _, each in view.parameters())
                fixed_model = whole and not any(root.training for _, root in view.roots())
                holders = self.run.optimizers.holding([view.slots[idle[0]].identity])
                how = models.provenance(idle, frames.site_at(update.tracked.position))
                self._untracked[view] = idle, _finding(idle, holders[0].title if holders else None, fixed_model, how)
        self.report({view.prefix: found for view, (_, found) in self._untracked.items()})


def _finding(parameters: Sequence[str], idle_optimizer: str | None, fixed_model: bool, how: Provenance) -> Finding:
    them = agree(parameters, "it", "them")
    train = f'to train {them}, call optimizer.add_param_group({{"params": ...}})'
    notes = how.notes()
    if idle_optimizer:
        notes.append(f"{idle_optimizer} holds {them}, but is not being stepped")
        train = f"to train {them}, call step() on {idle_optimizer}"
    freeze = f"to keep {them} fixed, call requires_grad_(False), which also saves the work"
    message = f"{names(parameters)} {agree(parameters, 'gets', 'get')} gradients, but nothing updates {them}"
    if fixed_model:
        return KIND.finding("info", parameters[0], message, fix=freeze, site=how.site, notes=notes)
    return KIND.finding("warning", parameters[0], message, fix=f"{train}; {freeze}", site=how.site, notes=notes)
