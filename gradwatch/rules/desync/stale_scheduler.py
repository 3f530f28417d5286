"""The schedule drives an optimizer or a group that no longer steps."""

from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from gradwatch.heap import schedulers
from gradwatch.model.optimizers import FEW_OPTIMIZERS, TrackedOptimizer
from gradwatch.read import frames
from gradwatch.read.values import rate_of
from gradwatch.records import Finding, Kind
from gradwatch.rules.base import Rule, Step, Update

KIND = Kind(
    "stale_scheduler",
    family="desync",
    summary="The schedule drives an optimizer or a group that no longer steps",
    meaning=(
        "The optimizer was rebuilt and its scheduler was not, or new parameters went into a group that the scheduler "
        "leaves alone."
    ),
    harm="Training stays at one rate to the end, while the log shows the schedule that you meant.",
    before="optimizer = AdamW(model.parameters())  # after pruning",
    after="gradwatch.resync()  # it keeps the optimizer, and so the schedule",
    false_alarms="Two optimizers that take long turns on the same parameters, one with a schedule. It resolves.",
)

# At this step the heap is searched, once, for an optimizer that has never stepped.
_STEP_OF_SEARCH = 8
# Two optimizers may take turns. A group must have trained nothing for this many steps.
_STEPS_TO_CONFIRM = 32
_MAX_STEPS_BETWEEN_CHECKS = 256
# An optimizer, and the index of one of its parameter groups.
_Group = tuple[TrackedOptimizer, int]


@dataclass
class _IdleGroup:
    """A parameter group that trains nothing, and the group that trains in its place."""

    successor: _Group
    since: int
    # The learning rates of this group and of its successor.
    rates: tuple[float, float]
    rate_changes: int = 0
    # The value of `has_waited` at the last search for schedulers; None before the first.
    had_waited_at_search: bool | None = None
    # The successor has a schedule of its own.
    is_harmless: bool = False
    finding: Finding | None = None


class StaleScheduler(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        self._idle: dict[_Group, _IdleGroup] = {}
        self._has_searched = False

    def before_update(self, step: Step, update: Update) -> None:
        optimizers = self.run.optimizers
        tracked = update.tracked
        if not self._has_searched and step.number >= _STEP_OF_SEARCH:
            self._has_searched = True
            # An optimizer that was rebuilt before its first step has never shown itself.
            if "initial_lr" not in update.optimizer.param_groups[0] and self._mentions_a_scheduler():
                self.run.search.find_optimizers(step.number)
        if len(optimizers.by_id) <= FEW_OPTIMIZERS and (len(optimizers.by_id) > 1 or tracked.dropped or self._idle):
            self._find_idle(step, update)
        tracked.note_schedule(runs_on=False)

    def step_closed(self, step: Step) -> None:
        for key, idle in list(self._idle.items()):
            old = _group(key)
            new = _group(idle.successor)
            takes_turns = key[0] is not idle.successor[0] and not _has_given_way(key[0], idle.successor[0])
            if old is None or new is None or takes_turns:
                del self._idle[key]
            elif not idle.is_harmless:
                self._compare(step, key, idle, (rate_of(old), rate_of(new)))
        self._publish()
        suspected_since = [idle.since for idle in self._idle.values() if not idle.is_harmless]
        if suspected_since:
            age = step.number - max(suspected_since)
            self.listen(after=min(1 + age // 16, _MAX_STEPS_BETWEEN_CHECKS))

    def repaired(self, step: Step) -> None:
        self.step_closed(step)

    def _mentions_a_scheduler(self) -> bool:
        return any("sched" in line.lower() for file in self.run.search.files() for line in frames.source_lines(file))

    def _find_idle(self, step: Step, update: Update) -> None:
        models = self.run.models
        stepping = update.tracked
        trained = [set(map(id, group["params"])) & models.parameter_ids for group in update.optimizer.param_groups]
        for tracked, optimizer in self.run.optimizers.live():
            if not tracked.owned:
                continue
            for index, group in enumerate(optimizer.param_groups):
                is_idle = not trained[index] if tracked is stepping else _has_given_way(tracked, stepping)
                if not is_idle or (tracked, index) in self._idle:
                    continue
                meant = schedulers.parameters_meant(models, tracked, group)
                successor = next((number for number, ids in enumerate(trained) if not meant.isdisjoint(ids)), None)
                if successor is not None:
                    rates = rate_of(group), rate_of(update.optimizer.param_groups[successor])
                    self._idle[tracked, index] = _IdleGroup((stepping, successor), step.number, rates)
                    self.listen()

    def _compare(self, step: Step, key: _Group, idle: _IdleGroup, rates: tuple[float, float]) -> None:
        old_rate, successor_rate = idle.rates
        idle.rates = rates
        if rates[0] != old_rate:
            idle.rate_changes += 1
        idle.is_harmless = rates[1] != successor_rate
        has_waited = idle.rate_changes > 1 and step.number - idle.since >= _STEPS_TO_CONFIRM
        if idle.is_harmless:
            idle.finding = None
        elif idle.rate_changes and not idle.finding and idle.had_waited_at_search != has_waited:
            idle.finding = self._explain(step, key, idle, has_waited)
            idle.had_waited_at_search = has_waited

    def _explain(self, step: Step, key: _Group, idle: _IdleGroup, has_waited: bool) -> Finding | None:
        old, index = key
        new = idle.successor[0]
        run = self.run
        is_sure = has_waited and old.last_step is not None
        with schedulers.search(run.search, run.optimizers, step.number) as schedules:
            own = [schedule for schedule in schedules if schedule.optimizer is old.reference()]
            idle.is_harmless = old is not new and any(schedule.optimizer is new.reference() for schedule in schedules)
            if idle.is_harmless:
                return None
            if not is_sure and own and old is not new:
                is_sure = schedulers.is_abandoned(run.search, own, has_waited)
            if not is_sure:
                return None
            subject = own[0].path if own else "the schedule"
            who = f"`{subject}` ({type(own[0].scheduler).__name__})" if own else subject
            site = (own[0].site if own else None) or frames.site_at(new.position)
        if old is new:
            message = f"{who} drives group {index} of {old.title}, whose parameters the model has dropped"
            fix = "put the new parameters in the old ones' group, as gradwatch.resync() does, and not in a new one"
        else:
            old.note_schedule(runs_on=True)
            message = f"{who} drives an optimizer that no longer steps"
            fix = "give the schedule the new optimizer, or keep the old one and mend it with gradwatch.resync()"
        message += f", so {new.title} stays at a rate of {idle.rates[1]:.3g}"
        notes = [f"the rate has not changed since step {idle.since:,}"]
        return KIND.finding("warning", subject, message, fix=fix, site=site, notes=notes)

    def _publish(self) -> None:
        # The groups of one optimizer are one cause.
        findings = {
            f"{old.number} {idle.since}": idle.finding
            for (old, _), idle in reversed(self._idle.items())
            if idle.finding
        }
        self.report(findings)


def _has_given_way(old: TrackedOptimizer, new: TrackedOptimizer) -> bool:
    """Says whether `old` has not stepped since `new` first did."""
    return (old.last_step or 0) < (new.first_step or 0)


def _group(key: _Group) -> dict[str, Any] | None:
    tracked, index = key
    optimizer: Optimizer | None = tracked.reference()
    if optimizer is None or index >= len(optimizer.param_groups):
        return None
    return optimizer.param_groups[index]
