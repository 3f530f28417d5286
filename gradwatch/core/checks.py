"""Notes how far each check has been measured. `report/checks.py` adds the findings that break one, and the exit."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from gradwatch.core.replays import Replays
from gradwatch.events.details import Applied, Backward
from gradwatch.events.listener import Listener
from gradwatch.events.step import Step
from gradwatch.gradients import nonfinite
from gradwatch.graphs.counter import HEALTHY_GRAPHS
from gradwatch.memory.forecast import MemoryHistory
from gradwatch.memory.growth import WARNING_BYTES
from gradwatch.records import Check, CheckName
from gradwatch.rules.base import Rule
from gradwatch.run import Run
from gradwatch.support.wording import count, listed, size

# The steps that a fault needs to show. An optimizer may wait 32 for its turn, and a trend of memory spans 24.
_FEWEST_STEPS: dict[CheckName, int] = {"updates": 40, "gradients": 8, "graphs": 8, "memory": 40, "speed": 0}
# The probes that each check needs, beside its rules.
_PROBES: dict[CheckName, tuple[str, ...]] = {
    "updates": ("parameters", "values", "backward", "step", "walk", "gradients", "audit", "coverage"),
    "gradients": ("parameters", "values", "backward", "gradients", "NaN check"),
    "graphs": ("backward", "walk"),
    "memory": ("host", "samples", "memory", "holders", "unexplained"),
    "speed": ("speed",),
    "replicas": ("ranks", "replicas"),
}
_WHY_OFF = {"parameters": "sharding hides the parameters", "values": "values may not be read"}
# Correct loops raise doubts too, as when gradients are zeroed in place. Those are settled within this many steps.
_STEPS_OF_PASSING_DOUBT = 6
# A floor of memory is the lowest of this many readings.
_READINGS_PER_FLOOR = 4
_FLOORS_COMPARED = 3


class Checks(Listener):
    """It hears the sampled steps, and those on which a rule follows a suspicion up."""

    name = "checks"
    hears_last = True

    def __init__(self, run: Run, rules: Sequence[Rule], replays: Replays) -> None:
        super().__init__(run.subscriptions)
        self._run = run
        self._replays = replays
        self._rules = {name: [rule for rule in rules if rule.kind.check == name] for name in _PROBES}
        # For each check, the steps in a row after which one of its rules was undecided.
        self._doubts = Counter[CheckName]()
        # The last sampled update: its step, and the parameters that it applied gradients to.
        self._update_step = 0
        self._updated_ids: set[int] = set()
        self._is_by_hand = False
        self._has_readable_weights = False
        self._saw_backward = False
        self._backwards_write_gradients = False
        # The backwards that the watch ended on, if they were more than its optimizers had led one to expect.
        self._unapplied_backwards = 0
        # The most retained graphs so far, and the step at which there were first so many.
        self._most_graphs = 0
        self._most_graphs_step = 0
        # Replaced whole, so that other threads need no lock.
        self._measured: tuple[tuple[str, Check], ...] = ()
        self._measure(0)
        replays.on_change.connect(self._measure_again)

    def before_backward(self, step: Step, backward: Backward) -> None:
        self._backwards_write_gradients |= backward.inputs is None

    def after_update(self, step: Step, applied: Applied) -> None:
        if not step.sampled or self._run.models.sharded:
            return
        # A reentrant checkpoint hides its parameters from the walk, and an update inside backward from the log.
        fed_ids = self._run.gradient_log.facts.fed | self._run.walks.leaf_ids(step)
        updated = [tensor for tensor in applied.parameters.values() if id(tensor) in fed_ids]
        self._update_step = applied.step
        self._updated_ids.update(map(id, updated))
        self._updated_ids &= self._run.models.parameter_ids
        self._is_by_hand = applied.optimizer is None
        self._has_readable_weights |= any(nonfinite.plain(tensor) is not None for tensor in updated)

    def step_closed(self, step: Step) -> None:
        if not step.is_counted:
            return
        self._saw_backward |= self._run.walks.totals(step) is not None
        is_news = step.sampled
        for name, rules in self._rules.items():
            if any(rule.undecided_until > step.number for rule in rules):
                self._doubts[name] += 1
                is_news |= self._doubts[name] == _STEPS_OF_PASSING_DOUBT + 1
                self.listen()
            elif self._doubts.pop(name, 0):
                is_news = True
        if is_news:
            self._measure(step.number)

    def closed(self, step: Step, error: BaseException | None) -> None:
        if step.is_open and 0 < step.expected_backwards < step.backwards:
            self._unapplied_backwards = step.backwards
        self._measure(step.number - 1)

    def now(self) -> tuple[tuple[str, Check], ...]:
        """Returns all that has been measured. Any thread may call it. The replicas are compared between steps too."""
        obstacle = self._obstacle("replicas", steps=0) if self._run.identity.world_size > 1 else None
        return (*self._measured, ("replicas", Check("unchecked", obstacle) if obstacle else self._run.peers.check()))

    def _measure_again(self, step: Step) -> None:
        self._measure(step.number - 1)

    def _measure(self, steps: int) -> None:
        if self._run.graphs.retained > self._most_graphs:
            self._most_graphs = self._run.graphs.retained
            self._most_graphs_step = steps
        earlier = dict(self._measured)
        measures = {
            "updates": self._updates,
            "gradients": self._gradients,
            "graphs": self._graphs,
            "memory": self._memory,
            "speed": self._speed,
        }
        checks = {}
        for name in _FEWEST_STEPS:
            if reason := self._obstacle(name, steps):
                checks[name] = Check("unchecked", reason)
            elif self._doubts[name] > _STEPS_OF_PASSING_DOUBT:
                suspected = listed([rule.name for rule in self._rules[name] if rule.undecided_until > steps])
                checks[name] = Check("unchecked", f"too early to tell: more steps must rule out {suspected}")
            else:
                checks[name] = earlier[name] if self._doubts[name] else measures[name](steps)
        self._measured = tuple(checks.items())

    def _obstacle(self, name: CheckName, steps: int) -> str | None:
        """Returns what keeps a check from being measured at all."""
        if self._replays.unseen:
            return "a CUDA graph was replayed: that runs no hooks"
        run = self._run
        kinds = [rule.name for rule in self._rules[name]]
        probes = [*_PROBES[name], *kinds]
        if name == "memory" and run.memory.allocator:
            probes.append(run.memory.allocator.accelerator.kind)
        for probe in probes:
            if not run.guard.probes.get(probe, True):
                return _WHY_OFF.get(probe, f"the {probe} probe is off")
        ignored = {pattern.partition(":")[0] for pattern in run.settings.ignore}
        if silenced := [kind for kind in kinds if kind in ignored]:
            return f"`ignore` covers {listed(silenced)}"
        fewest = _FEWEST_STEPS.get(name, 0)
        return f"too few steps: it takes {fewest}" if steps < fewest else None

    def _updates(self, steps: int) -> Check:
        if not self._saw_backward:
            return Check("unchecked", "no backward was seen")
        if self._unapplied_backwards:
            return Check("unchecked", f"too early to tell: no update followed {self._unapplied_backwards:,} backwards")
        if not self._is_by_hand and self._run.coverage.share is None:
            return Check("unchecked", "no optimizer was seen to hold the parameters")
        parameters = count(len(self._updated_ids), "parameter") if self._updated_ids else "the parameters"
        how = "by hand" if self._is_by_hand else "by an optimizer"
        return Check("held", f"backwards reach {parameters}, updated {how}, as of step {self._update_step:,}")

    def _gradients(self, steps: int) -> Check:
        if not self._saw_backward:
            return Check("unchecked", "no backward was seen")
        if not self._backwards_write_gradients:
            return Check("unchecked", "no backward writes `.grad`, so it is not seen whether that is cleared")
        if not self._updated_ids:
            return Check("unchecked", "no update was seen to apply the parameters' own gradients")
        if not self._has_readable_weights:
            return Check("unchecked", "values may not be read: the weights are not plain floating-point tensors")
        as_of = f"as of step {self._update_step:,}"
        return Check("held", f"gradients are cleared between updates, and the weights are finite, {as_of}")

    def _graphs(self, steps: int) -> Check:
        if not self._saw_backward:
            return Check("unchecked", "no backward was seen")
        retained = self._run.graphs.retained
        graphs = count(retained, "retained graph")
        # A window of recent losses fills up too, and then stays as it is.
        may_be_rising = retained == self._most_graphs and steps < 2 * self._most_graphs_step
        if retained > HEALTHY_GRAPHS and may_be_rising:
            return Check("unchecked", f"too early to tell: {graphs}, the most so far")
        return Check("held", f"{graphs}, and backwards walk no growing history, as of step {steps:,}")

    def _memory(self, steps: int) -> Check:
        histories = self._run.memory.histories()
        if any(len(history.recent) < 2 * _READINGS_PER_FLOOR for history in histories):
            return Check("unchecked", "too few steps: memory has not been read often enough")
        levels = []
        for history in histories:
            place = "the host" if history.device == "cpu" else history.device
            growth = _growth(history)
            if growth and not self._has_cap(history):
                return Check("unchecked", f"too early to tell: memory on {place} has risen by {size(growth)}")
            trend = "rises under a known cap" if growth else "shows no steady rise"
            levels.append(f"{size(history.recent[-1][1])} on {place} {trend}")
        return Check("held", f"{listed(levels)}, as of step {histories[-1].recent[-1][0]:,}")

    def _has_cap(self, history: MemoryHistory) -> bool:
        if remainder := self._run.unexplained.remainders.get(history.device):
            return remainder.fills_old_pages
        holders = self._run.holders
        return not holders.uncapped_bytes and holders.bytes_on(history.device) > _growth(history) / 2

    def _speed(self, steps: int) -> Check:
        speed = self._run.speed
        if speed.compared_steps is None:
            return Check("unchecked", "too few steps: their times have not been compared yet")
        if speed.rise:
            return Check("unchecked", "step times have risen: no line has been found to be at fault")
        return Check("held", f"the CPU time of a step has not outgrown its work, as of step {speed.compared_steps:,}")


def _growth(history: MemoryHistory) -> float:
    """Returns the bytes by which the floor has been rising. Growth too uneven for a trend counts once it is large."""
    if history.trend.rise:
        return history.trend.rise.growth
    readings = [used for _, used in history.recent][-_FLOORS_COMPARED * _READINGS_PER_FLOOR :]
    starts = range(0, len(readings), _READINGS_PER_FLOOR)
    floors = [min(readings[start : start + _READINGS_PER_FLOOR]) for start in starts]
    keeps_rising = all(later - earlier > WARNING_BYTES / 4 for earlier, later in pairwise(floors))
    return floors[-1] - floors[0] if keeps_rising else 0
