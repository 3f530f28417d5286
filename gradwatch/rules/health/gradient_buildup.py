"""Gradients are never cleared."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from gradwatch.gradients.movement import Movement
from gradwatch.model.optimizers import FEW_OPTIMIZERS, TrackedOptimizer
from gradwatch.read.gradients import gradient_of
from gradwatch.read.values import is_readable, may_read, some_of
from gradwatch.records import Finding, Kind
from gradwatch.rules.base import Applied, Rule, Step
from gradwatch.support.pacing import Backoff
from gradwatch.support.wording import names

KIND = Kind(
    "gradient_buildup",
    family="health",
    check="gradients",
    summary="Gradients are never cleared",
    meaning=(
        "Each backward adds to gradients that the last update has already applied. Often `zero_grad` lacks its "
        "parentheses, stands outside the loop, or is called on another optimizer."
    ),
    harm="Each update applies the sum of all gradients so far. Training wanders or diverges, and clipping hides it.",
    before="loss.backward()\noptimizer.step()",
    after="optimizer.zero_grad()\nloss.backward()\noptimizer.step()",
    false_alarms="None known. Accumulation between updates, and clearing or scaling by other means, are recognised.",
)

# After this many updates on a gradient that seems carried over, its values are compared too: a correct loop may clear
# or scale it by other means.
_UPDATES_BEFORE_VALUES = 3
_UPDATES_TO_CONFIRM = 16
_MAX_PARAMETERS_COMPARED = 6
# An optimizer that has not stepped for so long is no longer waited for.
_MAX_IDLE_STEPS = 32


@dataclass
class _CarriedGradients:
    """Counts, for each parameter of one optimizer, how often its gradient was carried over from the last update."""

    last_step: int
    # By id, the updates that have found the gradient carried over, less those that have found it cleared.
    updates: dict[int, int] = field(default_factory=dict)
    # By id, the parameters whose values are compared.
    compared: dict[int, Movement] = field(default_factory=dict)
    was_cleared: bool = False

    def add(self, step: int, fed: Iterable[int], carried: Collection[int]) -> None:
        """Counts an update. A parameter that it has not fed, such as an idle expert's, keeps its count."""
        self.last_step = step
        for key in fed:
            self.updates[key] = self.updates.get(key, 0) + (1 if key in carried else -1)
        self.updates = {key: count for key, count in self.updates.items() if count > 0}
        if not carried:
            self.was_cleared = True


class GradientBuildup(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        self.needs = [self.run.gradient_log]
        # All three are by optimizer. None stands for updates by hand.
        self._counts: dict[TrackedOptimizer | None, _CarriedGradients] = {}
        self._backoffs: dict[TrackedOptimizer | None, Backoff] = {}
        self._findings: dict[TrackedOptimizer | None, Finding] = {}
        self.run.routine.on_change.connect(self._routine_changed)

    def _routine_changed(self, step: Step) -> None:
        self._backoffs = {}

    def step_closed(self, step: Step) -> None:
        for owner, counts in list(self._counts.items()):
            if step.number - counts.last_step > _MAX_IDLE_STEPS:
                self._stop_counting(step, owner)
        if self._counts:
            self.listen()
        dead = [owner for owner in (*self._backoffs, *self._findings) if owner and owner.reference() is None]
        for owner in dead:
            self._backoffs.pop(owner, None)
            self._findings.pop(owner, None)
        if dead:
            self._publish()

    def after_update(self, step: Step, applied: Applied) -> None:
        log = self.run.gradient_log.facts
        owner = applied.tracked
        fed = {id(tensor): name for name, tensor in applied.parameters.items() if id(tensor) in log.fed}
        carried = {key: name for key, name in fed.items() if key not in log.cleared and not self.ignores(name)}
        if fed and not carried and owner in self._findings and owner not in self._counts:
            # They may be cleared only now and then, so it takes a few such updates.
            self._counts[owner] = _CarriedGradients(step.number, dict.fromkeys(fed, _UPDATES_BEFORE_VALUES))
        if owner in self._counts or (carried and len(self._counts) < FEW_OPTIMIZERS and self._is_due(step, owner)):
            self._count_update(step, applied, fed, carried)

    def _is_due(self, step: Step, owner: TrackedOptimizer | None) -> bool:
        return owner not in self._backoffs or self._backoffs[owner].is_due(step.number)

    def _count_update(self, step: Step, applied: Applied, fed: dict[int, str], carried: dict[int, str]) -> None:
        """Moves the suspicion on by one update. `fed` and `carried` are the names of parameters, by id."""
        if not fed:
            return
        owner = applied.tracked
        counts = self._counts.setdefault(owner, _CarriedGradients(step.number))
        counts.add(step.number, fed, carried)
        self.listen()
        tensors = {key: applied.parameters[name] for key, name in fed.items()}
        highest = max(counts.updates.get(key, 0) for key in counts.compared or fed)
        if not highest:
            if not counts.compared or may_read(*tensors.values()):
                self._resolve(step, owner)
            else:
                self._stop_counting(step, owner)
        elif not counts.compared:
            self._start_comparing(step, owner, {key: tensors[key] for key in carried})
        elif highest >= _UPDATES_TO_CONFIRM:
            # By hand, a gradient that builds up may belong to something that is not being trained.
            if owner or any(key in tensors and noted.moved([tensors[key]]) for key, noted in counts.compared.items()):
                built_up = [name for key, name in carried.items() if counts.updates[key] >= _UPDATES_TO_CONFIRM // 2]
                if owner not in self._findings:
                    self._findings[owner] = _finding(built_up, applied, counts.was_cleared)
                self._publish()
            self._stop_counting(step, owner)

    def _start_comparing(self, step: Step, owner: TrackedOptimizer | None, carried: Mapping[int, Tensor]) -> None:
        """Has the gradient log compare the values of a few gradients, once some have been carried long enough."""
        counts = self._counts[owner]
        long_carried = [key for key in carried if counts.updates[key] >= _UPDATES_BEFORE_VALUES]
        if not long_carried:
            return
        readable = [key for key in long_carried if is_readable(gradient_of(carried[key]))]
        chosen = some_of(readable, _MAX_PARAMETERS_COMPARED)
        counts.compared = {key: Movement([carried[key]]) for key in chosen}
        self.run.gradient_log.facts.compare_values(chosen)
        if not chosen:
            self._stop_counting(step, owner)

    def _resolve(self, step: Step, owner: TrackedOptimizer | None) -> None:
        if owner in self._counts:
            self._stop_counting(step, owner)
        if self._findings.pop(owner, None):
            self._publish()

    def _stop_counting(self, step: Step, owner: TrackedOptimizer | None) -> None:
        self.run.gradient_log.facts.stop_comparing(self._counts.pop(owner).compared)
        self._backoffs.setdefault(owner, Backoff()).pause(step.number)

    def _publish(self) -> None:
        self.report({str(owner.number if owner else 0): finding for owner, finding in self._findings.items()})


def _finding(parameters: Sequence[str], applied: Applied, was_cleared: bool) -> Finding:
    who = f"step of {applied.tracked.title}" if applied.tracked else "update"
    when = "cleared only now and then" if was_cleared else "never cleared"
    since = "since then" if was_cleared else "so far"
    message = f"the gradients of {names(parameters)} are {when}, so each {who} applies the sum of all {since}"
    fix = "set each .grad to None after the update, or call model.zero_grad()"
    if applied.tracked:
        fix = f"call zero_grad() on {applied.tracked.title} before each backward that it steps on"
    return KIND.finding("critical", parameters[0], message, fix=fix, site=applied.site)
