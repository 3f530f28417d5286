"""A stepping optimizer holds tensors that the model no longer uses."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from gradwatch.heap import model_copies
from gradwatch.model.edits import Provenance
from gradwatch.model.optimizers import FEW_OPTIMIZERS, TrackedOptimizer
from gradwatch.read import frames
from gradwatch.read.tensors import shape_of, storage_keys
from gradwatch.records import ROUND, Finding, Kind, Site
from gradwatch.rules.base import Rule, Step, Update
from gradwatch.support.wording import agree, count, names

KIND = Kind(
    "stale_parameter",
    family="desync",
    check="updates",
    summary="The optimizer holds tensors that the model no longer uses",
    meaning=(
        "Parameters were replaced after the optimizer was built, as by pruning or a new head. Or the optimizer has "
        "one model while the forward runs another, as after a resume."
    ),
    harm="Nothing raises. The new parameters never learn, and `zero_grad()` no longer clears their gradients.",
    before="model.head = nn.Linear(512, classes)",
    after="model.head = nn.Linear(512, classes)\ngradwatch.resync()",
    false_alarms="None known. Master copies, which are given the model's gradients, are recognised.",
)


class StaleParameter(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        # Each finding, with the parameters that it says are left out.
        self._stale: dict[TrackedOptimizer, tuple[list[str], Finding]] = {}
        self._rounds: dict[TrackedOptimizer, int] = {}

    def gradients_ready(self, step: Step, update: Update) -> None:
        tracked = update.tracked
        dead = self.run.coverage.dead(tracked, update.optimizer)
        if dead is None or not (dead or self._stale or self.run.coverage.uncovered):
            return
        if tracked in self._stale or not self._has_said_enough():
            self._check_optimizer(step, update, dead)
        for other, (left_out, _) in list(self._stale.items()):
            taken_over = tracked.number > other.number and all(name in update.parameters for name in left_out)
            if taken_over or other.reference() is None:
                del self._stale[other]
        if len(self._stale) < FEW_OPTIMIZERS or tracked in self._stale:
            self._publish()

    def _has_said_enough(self) -> bool:
        # With one optimizer for each parameter, the first few findings name every parameter that is left out.
        if len(self._stale) < FEW_OPTIMIZERS:
            return False
        return self.run.explained.has_any(KIND.name) or not self.run.coverage.uncovered

    def _check_optimizer(self, step: Step, update: Update, dead: list[Tensor]) -> None:
        models, tracked = self.run.models, update.tracked
        dropped = [tracked.dropped[id(tensor)].names[0] for tensor in dead if id(tensor) in tracked.dropped]
        left_out = self._left_out(tracked, dead, has_dropped=bool(dropped)) if dead else []
        if not left_out:
            if tracked in self._stale and self.run.coverage.uncovered and not self.run.walks.totals(step):
                return  # only a walk shows which tensors lie idle
            left_out, twins = self._twins(step, update)
            dead = twins or dead
        reported = [name for name in left_out if not self.ignores(name)]
        if not reported and (left_out or not dropped):
            self._stale.pop(tracked, None)
            return
        subjects = reported or dropped
        pruning_round = models.round_of(subjects)
        if tracked in self._stale and self._stale[tracked][0] == reported and self._rounds[tracked] == pruning_round:
            return
        how = models.provenance(subjects, frames.site_at(tracked.position))
        self._rounds[tracked] = pruning_round
        finding = None if dropped else self._name_both_models(tracked, dead, reported, how.site)
        self._stale[tracked] = reported, finding or _finding(tracked.title, dropped, len(dead), reported, how)

    def _left_out(self, tracked: TrackedOptimizer, dead: list[Tensor], has_dropped: bool) -> list[str]:
        """Returns the parameters that seem to have replaced the optimizer's dead tensors, and are not updated."""
        # A tensor that was dropped before attach() can be matched only by its shape, or by its memory.
        shapes = {shape_of(tensor) for tensor in dead if tensor.requires_grad and id(tensor) not in tracked.dropped}
        storages = storage_keys(dead)
        parameters = self.run.models.parameters()
        unstepped = self.run.coverage.unstepped
        left_out = []
        for name, shape in self.run.coverage.uncovered.items():
            # A slice of a dead tensor moves whenever that tensor is stepped.
            is_slice = name in parameters and not storages.isdisjoint(storage_keys([parameters[name]]))
            was_replaced = has_dropped and name in self.run.models.edits
            matches_by_shape = name in unstepped and shape in shapes
            if is_slice or ((was_replaced or matches_by_shape) and not unstepped.is_updated(name)):
                left_out.append(name)
        return left_out

    def _twins(self, step: Step, update: Update) -> tuple[list[str], list[Tensor]]:
        """Returns the parameters that run in place of all the optimizer's own, which lie idle, and those tensors."""
        coverage = self.run.coverage
        unapplied = coverage.unstepped.confirmed(coverage.uncovered)
        if not unapplied or self.run.optimizers.holding(self.run.models.ids_of(unapplied)):
            return [], []
        idle = coverage.idle(step, update.tracked, update.optimizer)
        has_twins = Counter(map(coverage.uncovered.get, unapplied)) == Counter(map(shape_of, idle))
        return (unapplied, idle) if has_twins else ([], [])

    def _name_both_models(
        self, tracked: TrackedOptimizer, idle: list[Tensor], left_out: list[str], site: Site | None
    ) -> Finding | None:
        """Returns the finding for idle tensors that belong to a live model, which the loop does not run."""
        groups = [set(map(id, idle)), self.run.models.ids_of(left_out)]
        stepped, running = model_copies.paths_of_owners(self.run.search, groups)
        if not (stepped and running) or stepped == running:
            return None
        message = (
            f"{names(left_out)} {agree(left_out, 'is', 'are')} not training: the forward runs `{running}`, but "
            f"{tracked.title} steps `{stepped}`, which gets no gradients"
        )
        fix = (
            f"if `{stepped}` is the model that you mean, as after a resume, use it in place of `{running}`; "
            f"otherwise build the optimizer from the parameters of `{running}`"
        )
        return KIND.finding("critical", left_out[0], message, fix=fix, site=site)

    def repaired(self, step: Step) -> None:
        self._stale = {}
        self._publish()

    def _publish(self) -> None:
        self.run.explained.replace(KIND.name, (name for left_out, _ in self._stale.values() for name in left_out))
        self._rounds = {tracked: self._rounds[tracked] for tracked in self._stale}
        findings = {
            f"{tracked.number} {finding.severity}{ROUND}{self._rounds[tracked]}": finding
            for tracked, (_, finding) in self._stale.items()
        }
        self.report(findings)


def _finding(optimizer: str, dead: Sequence[str], dead_count: int, left_out: Sequence[str], how: Provenance) -> Finding:
    """`dead` are the names that its unused tensors had; `left_out` are the parameters that took their place."""
    tensors = count(dead_count, "tensor")
    if not left_out:
        message = f"{optimizer} still holds {tensors} that the model has dropped: {names(dead)}"
        fix = "call gradwatch.resync() to free them and their state"
        return KIND.finding("info", dead[0], message, fix=fix, site=how.site, notes=how.notes())
    message = (
        f"{names(left_out)} {agree(left_out, 'is', 'are')} not training: {optimizer} steps {tensors} that the "
        "model does not use"
    )
    fix = (
        "call gradwatch.resync() after replacing parameters, or build a new optimizer"
        if dead
        else "build the optimizer from this model's parameters; to copy both, use copy.deepcopy((model, optimizer))"
    )
    return KIND.finding("critical", left_out[0], message, fix=fix, site=how.site, notes=how.notes())
