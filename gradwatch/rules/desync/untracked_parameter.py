"""A parameter gets gradients and nothing updates it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from gradwatch.gradients.movement import Unmoved
from gradwatch.heap import model_copies
from gradwatch.model.edits import Provenance
from gradwatch.model.optimizers import FEW_OPTIMIZERS, TrackedOptimizer
from gradwatch.model.snapshot import ModelView
from gradwatch.read import frames, source
from gradwatch.records import ROUND, Finding, Kind, Site
from gradwatch.rules.base import Backward, Rule, Step, Update
from gradwatch.support.wording import agree, names

KIND = Kind(
    "untracked_parameter",
    family="desync",
    check="updates",
    summary="A parameter gets gradients and nothing updates it",
    meaning=(
        "The parameter is in no optimizer that steps, and nothing else applies its gradients. Often it was unfrozen "
        "or added after the optimizer was built. It is only info for a target network, or for a model in eval mode "
        "that is wholly outside the optimizers."
    ),
    harm="If it should train, it does not. If it should not, its gradients cost time and memory.",
    before="encoder.requires_grad_(True)",
    after='encoder.requires_grad_(True)\noptimizer.add_param_group({"params": encoder.parameters()})',
    false_alarms=(
        "An optimizer that waits long for its first turn: the finding is withdrawn when it steps. Master weights and "
        "updates by hand are recognised."
    ),
)


# An optimizer that a trainer or a container holds may get its turn after some epochs. Its wait is info for so long.
_STEPS_TO_WAIT_FOR_TURN = 4096


@dataclass
class _Untracked:
    """One model's parameters that nothing updates."""

    names: list[str]
    finding: Finding
    since: int
    # An optimizer that holds them, and has not been stepped.
    holder: TrackedOptimizer | None
    # The finding is shown as info before this step.
    warns_from: int

    def finding_at(self, step: float) -> Finding:
        return self.finding if step >= self.warns_from else replace(self.finding, severity="info")


class UntrackedParameter(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        self.needs = [self.run.gradient_log]
        self._untracked: dict[ModelView, _Untracked] = {}
        self._unmoved = Unmoved()
        # The models that were seen to be a copy of one that trains. The two drift apart until the next refresh.
        self._copies: set[ModelView] = set()

    def gradients_ready(self, step: Step, update: Update) -> None:
        coverage = self.run.coverage
        if coverage.is_fresh and (coverage.uncovered or self._untracked):
            unstepped = coverage.unstepped.confirmed(coverage.uncovered)
            idle = [name for name in unstepped if not self.run.explained.has("stale_parameter", name)]
            self._judge(step, coverage.uncovered, idle, frames.site_at(update.tracked.position), by_hand=False)

    def after_backward(self, step: Step, backward: Backward) -> None:
        if not self.run.manual_updates.is_stepping:
            return
        models = self.run.models
        # A tensor that was only found in the graph may be an input.
        inputs = models.loose.slots if models.loose and not models.loose.declared else ()
        trainable = {name: tensor for name, tensor in models.parameters().items() if tensor.requires_grad}
        fed_ids = self.run.gradient_log.facts.fed
        fed = {name: tensor for name, tensor in trainable.items() if id(tensor) in fed_ids and name not in inputs}
        replaced = {name: tensor for name, tensor in fed.items() if name in models.edits}
        needs_next_step = self._unmoved.look(step.number, fed, set(trainable))
        if self._unmoved.look_at_moves(step.number, replaced, step.has_one_loss) or needs_next_step:
            self.listen()
        idle = self._unmoved.confirmed()
        self._judge(step, idle, idle, frames.site_at(step.backward_position), by_hand=True)

    def closed(self, step: Step, error: BaseException | None) -> None:
        """No turn will come now, and parameters that were unfrozen in the last steps have not been looked at."""
        if error:
            return
        for view, untracked in self._untracked.items():
            self._publish(view, untracked, math.inf)
        # Gradients that no update has followed may be for a saliency map.
        if step.is_open and step.backwards:
            return
        unfrozen = self.run.coverage.unfrozen_and_unheld()
        for view in self.run.models.own_views():
            idle = [name for name in view.slots if name in unfrozen and not self.ignores(name)]
            if idle and view not in self._untracked:
                site = frames.site_at(step.backward_position)
                self._publish(view, self._describe(step, view, idle, unfrozen, site, by_hand=False), math.inf)

    def _judge(
        self, step: Step, outside: Collection[str], confirmed: Collection[str], site: Site | None, by_hand: bool
    ) -> None:
        models = self.run.models
        outside = set(outside)
        confirmed = set(confirmed)
        self._copies.intersection_update(models.views)
        for view in self._untracked.keys() - models.views:
            self._resolve(view)
        for view in models.own_views():
            idle = [name for name in view.slots if name in confirmed and not self.ignores(name)]
            untracked = self._untracked.get(view)
            if not idle or (view is models.loose and not models.loose.declared):
                if untracked:
                    self._resolve(view)
                continue
            if untracked is None or untracked.names != idle:
                untracked = self._untracked[view] = self._describe(step, view, idle, outside, site, by_hand)
            self._publish(view, untracked, step.number)

    def _describe(
        self, step: Step, view: ModelView, idle: list[str], outside: Collection[str], site: Site | None, by_hand: bool
    ) -> _Untracked:
        holder = next(iter(self.run.optimizers.holding([view.slots[idle[0]].identity])), None)
        is_fixed = self._seems_fixed(view, idle, outside)
        how = self.run.models.provenance(idle, site)
        if not how.edits and view.slots[idle[0]].identity in self.run.coverage.once_frozen:
            how = replace(how, edit_site=self._unfreezing_line(idle))
        responses = self._unmoved.responses if by_hand else self.run.coverage.unstepped.responses
        finding = _finding(idle, holder.title if holder else None, is_fixed, by_hand, how, self._duplicate_optimizers())
        if responses.is_unrelated(idle[0]):
            finding = replace(
                finding, notes=(f"`{idle[0]}` changes, but not in line with its gradients", *finding.notes)
            )
        waits = holder is not None and self._may_get_a_turn(holder)
        return _Untracked(idle, finding, step.number, holder, step.number + _STEPS_TO_WAIT_FOR_TURN if waits else 0)

    def _unfreezing_line(self, idle: Sequence[str]) -> Site | None:
        def unfreezes(line: source.Statement) -> bool:
            return line.ends_in("requires_grad", "requires_grad_") and "False" not in line.site().source

        prefer = [source.sharing_words_with(idle), source.latest]
        best = source.best_line(self.run.search.files(), unfreezes, prefer, mentioning=["requires_grad"])
        return best.site() if best else None

    def _publish(self, view: ModelView, untracked: _Untracked, step: float) -> None:
        cause = f"untracked{ROUND}{self.run.models.round_of(untracked.names)}"
        self.report({cause: untracked.finding_at(step)}, str(id(view)))

    def _resolve(self, view: ModelView) -> None:
        untracked = self._untracked.pop(view)
        holder = untracked.holder
        if holder and (holder.last_step or 0) > untracked.since:
            self.withdraw(f"{holder.title} was waiting for its turn, and steps now", str(id(view)))
        elif all(map(self.run.coverage.unstepped.is_updated, untracked.names)):
            self.withdraw("something other than an optimizer applies those gradients", str(id(view)))
        self.report({}, str(id(view)))

    def _may_get_a_turn(self, holder: TrackedOptimizer) -> bool:
        """Says whether the line that steps now may step this optimizer later: it is a library's, or has no name."""
        callers = (frames.origin(frame.f_code.co_filename) for frame in frames.stack())
        if next((caller for caller in callers if caller != "plumbing"), None) == "library":
            return True
        optimizer = holder.reference()
        if frames.variable_name(optimizer):
            return False
        name = frames.member_name(optimizer)
        return not (name and source.best_line(self.run.search.files(), lambda line: line.writes_to(name), (), [name]))

    def _seems_fixed(self, view: ModelView, idle: Sequence[str], outside: Collection[str]) -> bool:
        """Says whether a model is a copy of one that trains, or is in eval mode and wholly outside the optimizers."""
        is_wholly_outside = all(name in outside for name, tensor in view.parameters() if tensor.requires_grad)
        idle_ids = {view.slots[name].identity for name in idle}
        if view in self._copies or model_copies.are_copies(self.run.models, idle_ids):
            if is_wholly_outside:
                self._copies.add(view)
            return True
        roots = view.roots()
        return is_wholly_outside and bool(roots) and not any(root.training for _, root in roots)

    def _duplicate_optimizers(self) -> list[str]:
        """Returns the titles of two optimizers over the same tensors. One was likely meant for those left out."""
        live = [tracked for tracked, _ in self.run.optimizers.live() if tracked.owned][:FEW_OPTIMIZERS]
        for one, other in combinations(live, 2):
            if one.held == other.held:
                return [one.title, other.title]
        return []


def _finding(
    parameters: Sequence[str],
    holder: str | None,
    is_fixed: bool,
    by_hand: bool,
    how: Provenance,
    duplicates: Sequence[str],
) -> Finding:
    them = agree(parameters, "it", "them")
    train = f'to train {them}, call optimizer.add_param_group({{"params": ...}})'
    notes = how.notes()
    if by_hand:
        train = f"to train {them}, give the model's present parameters to whatever updates the weights"
    elif holder:
        notes.append(f"{holder} holds {them}, but is not being stepped")
        train = f"to train {them}, call step() on {holder}"
    elif duplicates:
        which = f": {' and '.join(duplicates)}" if duplicates[0] != duplicates[1] else ""
        notes.append(f"two optimizers hold the same parameters{which}")
        train = f"to train {them}, build one of those two optimizers over {them} instead"
    freeze = f"to keep {them} fixed, call requires_grad_(False), which also saves the work"
    message = f"{names(parameters)} {agree(parameters, 'gets', 'get')} gradients, but nothing updates {them}"
    if is_fixed:
        return KIND.finding("info", parameters[0], message, fix=freeze, site=how.site, notes=notes)
    return KIND.finding("warning", parameters[0], message, fix=f"{train}; {freeze}", site=how.site, notes=notes)
