"""Optimizer state is dropped, orphaned or on the wrong parameter."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from gradwatch.model.edits import Provenance
from gradwatch.model.optimizers import FEW_OPTIMIZERS, TrackedOptimizer
from gradwatch.read import frames, shapes, source
from gradwatch.read.tensors import is_tensor
from gradwatch.records import ROUND, Finding, Kind, Site
from gradwatch.rules.base import Applied, Rule, Step, Streak, Update
from gradwatch.rules.desync.swapped_state import SwappedState
from gradwatch.support.pacing import Backoff
from gradwatch.support.wording import agree, names

KIND = Kind(
    "state_lost",
    family="desync",
    summary="Optimizer state is dropped, orphaned or on the wrong parameter",
    meaning=(
        "The optimizer begins every step with no state, as when it is built inside the loop. Or a parameter was "
        "swapped and its state stayed behind. Or a checkpoint's state, which is loaded by position, went to the wrong "
        "parameters."
    ),
    harm=(
        "Adam without its moments moves each weight by the full learning rate. With the wrong ones, its first steps "
        "are wrong."
    ),
    before="for batch in loader:\n    optimizer = Adam(model.parameters())\n    ...",
    after="optimizer = Adam(model.parameters())\nfor batch in loader:\n    ...",
    false_alarms="A fresh optimizer for each single step on purpose. Plain SGD has no state to lose.",
)

# A correct loop may reset its optimizer now and then, but not on this many steps in a row.
_STEPS_TO_CONFIRM = 32
# After this many steps, Adam's second moment has been renewed too.
_STEPS_TO_RESOLVE_SWAP = 1000


@dataclass
class _StatelessUpdates:
    """The updates in a row that began with no state for the parameters in `names`."""

    streak: Streak
    names: list[str]
    # Only `after_update` shows whether an update leaves any state. Plain SGD leaves none.
    awaits_update: bool = False
    finding: Finding | None = None


class StateLost(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        # By the name of an optimizer's first parameter, since the optimizer itself may be new each time.
        self._stateless: dict[str, _StatelessUpdates] = {}
        self._backoff = Backoff()
        self._state_ids: dict[TrackedOptimizer, int] = {}
        # Each optimizer's finding about state under a tensor that it no longer steps, by cause.
        self._orphaned: dict[TrackedOptimizer, dict[str, Finding]] = {}
        self._swap_open_until = 0
        self._swapped_state = SwappedState(self.run.models)

    def before_update(self, step: Step, update: Update) -> None:
        tracked = update.tracked
        optimizer = update.optimizer
        if len(step.stepped) >= FEW_OPTIMIZERS or not update.parameters:
            return
        self._look_for_missing_state(step, update)
        self._look_for_orphans(update)
        if self._state_ids.get(tracked) != id(optimizer.state):
            self._state_ids = {
                known: state_id for known, state_id in self._state_ids.items() if known.reference() is not None
            }
            self._state_ids[tracked] = id(optimizer.state)
            if optimizer.state:
                self._look_for_swaps(step, update)

    def after_update(self, step: Step, applied: Applied) -> None:
        optimizer = applied.tracked.reference() if applied.tracked else None
        key = next(iter(applied.parameters), "")
        updates = self._stateless.get(key)
        if updates is None or not updates.awaits_update or optimizer is None:
            return
        updates.awaits_update = False
        held = applied.parameters
        updates.names = [name for name in updates.names if _has_moments(shapes.state_of(optimizer, held[name]))]
        if updates.names:
            updates.streak.add(step.number)
            if updates.streak.confirmed and not updates.finding:
                updates.finding = self._stateless_finding(applied, optimizer, updates.names)
        else:
            del self._stateless[key]
            self._backoff.pause(step.number)
        self._publish_stateless()

    def step_closed(self, step: Step) -> None:
        for key, updates in list(self._stateless.items()):
            if updates.finding:
                continue
            if step.number - updates.streak.last_step > _STEPS_TO_CONFIRM:
                del self._stateless[key]
            elif updates.streak.count > 1:
                self.listen()
        if self._swap_open_until and step.number >= self._swap_open_until:
            self._swap_open_until = 0
            self.report({}, "mixed")

    def state_saved(self, step: Step, tracked: TrackedOptimizer, optimizer: Optimizer) -> None:
        self._swapped_state.note_save(step.number, tracked.number, optimizer)

    def repaired(self, step: Step) -> None:
        self._orphaned = {}
        self.report({}, "orphans")

    def _look_for_missing_state(self, step: Step, update: Update) -> None:
        key = next(iter(update.parameters))
        updates = self._stateless.get(key)
        is_new = update.tracked not in self._state_ids
        may_begin = self._backoff.is_due(step.number) and (self.hears(step) or is_new)
        if updates is None and not may_begin:
            return
        stateless = self._without_state(update, updates.names if updates else update.parameters, is_new)
        if not stateless:
            if self._stateless.pop(key, None):
                self._publish_stateless()
            return
        if updates is None:
            updates = _StatelessUpdates(Streak(self, _STEPS_TO_CONFIRM), stateless)
            self._stateless[key] = updates
        updates.names = stateless
        updates.awaits_update = self.hears(step)
        if not updates.awaits_update and not updates.streak.confirmed:
            # No `after_update` comes for this step. It is counted here, and the next one is heard in full.
            updates.streak.add(step.number)
            self.listen()

    def _without_state(self, update: Update, candidates: Iterable[str], is_new: bool) -> list[str]:
        held = update.parameters
        trainable = [
            name for name in candidates if name in held and held[name].requires_grad and not self.ignores(name)
        ]
        # Adagrad makes its state when it is built.
        if is_new and isinstance(update.optimizer, torch.optim.Adagrad):
            return trainable
        return [name for name in trainable if not shapes.state_of(update.optimizer, held[name])]

    def _publish_stateless(self) -> None:
        self.report({name: updates.finding for name, updates in self._stateless.items() if updates.finding}, "streaks")

    def _stateless_finding(self, applied: Applied, optimizer: Optimizer, parameters: Sequence[str]) -> Finding:
        assert applied.tracked
        title = applied.tracked.title
        kind = type(optimizer).__name__
        message = f"{title} begins every step with no state for {names(parameters)}, so no moments build up"
        fix = "build the optimizer once, before the loop; to change its rate, set `lr` in its param_groups"
        site = self._call_of(kind, applied.site, repeats=True)
        if applied.tracked.joined_step <= self.run.graphs.round - _STEPS_TO_CONFIRM // 2:
            fix = "stop clearing or reloading its state in the loop"
            site = applied.site
            if self.run.models.round_of(parameters):
                fix = "change the values in place, under no_grad, and do not make a new Parameter in each step"
                site = self.run.models.provenance(parameters, site).site
        return KIND.finding("warning", parameters[0], message, fix=fix, site=site)

    def _look_for_orphans(self, update: Update) -> None:
        tracked = update.tracked
        models = self.run.models
        orphans = [former for key, former in tracked.dropped.items() if key not in tracked.held]
        if not (orphans or self._orphaned):
            return
        left = [name for name in dict.fromkeys(former.names[0] for former in orphans) if not self.ignores(name)]
        # While it stays wrong, further rounds are the same cause.
        known = self._orphaned.pop(tracked, None)
        self._orphaned = {other: kept for other, kept in self._orphaned.items() if other.reference() is not None}
        if left and known:
            self._orphaned[tracked] = known
        elif left:
            how = models.provenance(left, frames.site_at(tracked.position))
            self._orphaned[tracked] = {
                f"{tracked.number}{ROUND}{models.round_of(left)}": _orphan_finding(tracked.title, left, how)
            }
        findings = {cause: finding for by_cause in self._orphaned.values() for cause, finding in by_cause.items()}
        self.report(findings, "orphans")

    def _look_for_swaps(self, step: Step, update: Update) -> None:
        """Reports parameters that have another's state. It runs once for each state that is loaded."""
        swaps = self._swapped_state.find(update.optimizer, update.parameters)
        swaps = [(name, other) for name, other in swaps if not self.ignores(name)]
        if not swaps:
            return
        site = self._call_of("load_state_dict", frames.site_at(update.tracked.position))
        self.report({str(step.number): _swap_finding(update.tracked.title, swaps, site)}, "mixed")
        self._swap_open_until = step.number + _STEPS_TO_RESOLVE_SWAP
        self.listen(after=_STEPS_TO_RESOLVE_SWAP)

    def _call_of(self, word: str, fallback: Site | None, repeats: bool = False) -> Site | None:
        """Returns the likeliest line that calls `word`: on an optimizer, in a function that is running, and late."""

        def is_on_optimizer(call: source.Statement) -> bool:
            return any("opt" in part.lower() for part in call.target)

        def precedes_fallback(call: source.Statement) -> bool:
            return fallback is not None and call.function == fallback.function and call.line <= fallback.line

        def is_in_same_loop(call: source.Statement) -> int:
            return call.loops if repeats and fallback and call.function == fallback.function else 0

        best = source.best_line(
            self.run.search.files(),
            accept=lambda line: line.ends_in(word),
            prefer=[is_on_optimizer, is_in_same_loop, precedes_fallback, source.in_running_function(), source.latest],
            mentioning=[word],
        )
        return best.site() if best else fallback


def _has_moments(state: object) -> bool:
    """Says whether a parameter's state has any tensor but the count of steps, which is nothing to lose."""
    return isinstance(state, dict) and any(is_tensor(value) and key != "step" for key, value in state.items())


def _orphan_finding(optimizer: str, parameters: Sequence[str], how: Provenance) -> Finding:
    under = agree(parameters, "a tensor", "tensors")
    message = f"{optimizer} keeps the state of {names(parameters)} under {under} that it no longer steps"
    notes = ["whatever took its place starts with no state, and state_dict() will raise KeyError", *how.notes()]
    fix = "move the entry, as in state[new] = state.pop(old), or delete it; or call gradwatch.resync() instead"
    return KIND.finding("warning", parameters[0], message, fix=fix, site=how.site, notes=notes)


def _swap_finding(optimizer: str, swaps: Sequence[tuple[str, str]], site: Site | None) -> Finding:
    (first, other), *rest = swaps
    message = f"{optimizer} has given `{first}` the state of `{other}`"
    if rest:
        message += f"; likewise {names([name for name, _ in rest])}"
    notes = ["state is loaded by position, and the saved optimizer had its parameters in another order"]
    fix = "build the optimizer at the same point as the saving run did, either before or after masks and new layers"
    return KIND.finding("warning", first, message, fix=fix, site=site, notes=notes)
