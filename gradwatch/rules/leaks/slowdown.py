"""The same work takes ever longer."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from math import ceil

from gradwatch.read import frames
from gradwatch.read.frames import Position, Stack, stack_of
from gradwatch.records import Finding, Kind, Severity
from gradwatch.rules.base import Rule, Step
from gradwatch.speed import containers
from gradwatch.speed.containers import Growing
from gradwatch.speed.rise import STEEP_DOUBLINGS, Rise
from gradwatch.speed.slow_line import SlowLine, find_slow_line
from gradwatch.speed.stacks import StackSampler
from gradwatch.support.pacing import Backoff
from gradwatch.support.weak_map import WeakMap
from gradwatch.support.wording import count, duration, size

KIND = Kind(
    "slowdown",
    family="leak",
    check="speed",
    summary="The same work takes ever longer",
    meaning=(
        "A step takes over twice as long as it did, and is still getting slower, though the inputs and the model have "
        "not grown to match. The finding gives the line where the time goes, and any growing variable that it uses."
    ),
    harm="The run's time grows as the square of its steps, while its memory may look level.",
    before="history.append(loss.item())\nprint(statistics.median(history))",
    after="history.append(loss.item())\nprint(statistics.median(history[-100:]))",
    false_alarms=(
        "Work that grows on purpose and never reaches the model, such as a search that gets a larger budget in each "
        "epoch. The finding resolves when the time levels off."
    ),
)

# The CPU seconds for which the stack is sampled. A young run may end soon, and gets the fewest.
_MAX_SECONDS_SAMPLED = 1.0
_MIN_SECONDS_SAMPLED = 0.25
_MIN_STEPS_SAMPLED = 2
_SAMPLES_WANTED = 128
# A forward or a backward takes much of any step. So with no variable that grows, more evidence is needed.
_MIN_SHARE = 0.4
_MIN_SHARE_IF_UNNAMED = 0.7
# A busy machine can hide a rise from a few comparisons.
_COMPARISONS_TO_RESOLVE = 4

# The time belongs to the thread, so all of its watches see the same rise. The first to find a line reports it.
_reported_lines: WeakMap[Slowdown, Position] = WeakMap()


@dataclass(frozen=True)
class _Sampling:
    rise: Rise
    sampler: StackSampler
    last_step: int
    # The stack, and the sizes of the variables, when it began.
    training: Stack
    sizes: dict[object, int]


class Slowdown(Rule):
    kind = KIND
    hears_samples = False

    def start(self) -> None:
        self._sampling: _Sampling | None = None
        self._tries = Backoff()
        self._doublings_tried = 0
        self._comparisons_without_rise = 0
        self.run.speed.on_compared.connect(self._times_compared)

    def step_closed(self, step: Step) -> None:
        if self._sampling and step.number < self._sampling.last_step:
            self.listen(after=self._sampling.last_step - step.number - 1)
        elif self._sampling:
            self._conclude(self._sampling, step)

    def closed(self, step: Step, error: BaseException | None) -> None:
        if self._sampling:
            self._conclude(self._sampling, step)
        _reported_lines.discard(self)

    def _times_compared(self, step: Step) -> None:
        rise = self.run.speed.rise
        self._comparisons_without_rise = 0 if rise else self._comparisons_without_rise + 1
        has_reported = _reported_lines.get(self) is not None
        if has_reported and self._comparisons_without_rise >= _COMPARISONS_TO_RESOLVE:
            _reported_lines.discard(self)
            self.report({})
        if rise is None or has_reported or self._sampling or self._steps_slow_down_anyway():
            return
        is_due = self._tries.is_due(step.number) or rise.doublings > self._doublings_tried
        if is_due and self.run.search.affordable():
            self._begin_sampling(rise, step)

    def _begin_sampling(self, rise: Rise, step: Step) -> None:
        self._doublings_tried = max(self._doublings_tried, rise.doublings)
        a_sixteenth_of_the_run = rise.seconds_now * step.number / 16
        seconds = min(max(a_sixteenth_of_the_run, _MIN_SECONDS_SAMPLED), _MAX_SECONDS_SAMPLED)
        steps = max(ceil(seconds / rise.seconds_now), _MIN_STEPS_SAMPLED)
        sizes = containers.measure(self.run.search)
        sampler = StackSampler(steps * rise.seconds_now / _SAMPLES_WANTED, is_own_work=lambda: step.busy)
        self._sampling = _Sampling(rise, sampler, step.number + steps, stack_of(threading.get_ident()), sizes)
        self.listen(after=steps - 1)

    def _conclude(self, sampling: _Sampling, step: Step) -> None:
        self._sampling = None
        samples = sampling.sampler.stop()
        self._tries.pause(step.number)
        line = find_slow_line(samples, sampling.training, _MIN_SHARE)
        if line is None or line.position in _reported_lines.values() or self._steps_slow_down_anyway():
            return
        rise = self.run.speed.rise or sampling.rise
        growing = containers.find_growing(self.run.search, sampling.sizes, line.words())
        if growing and (growing.is_rebuilt or self._is_reported_as_leak(growing.path)):
            return
        # A model holds many things that its forward never reads, such as a list of losses.
        if growing and line.runs_model and not growing.is_named_by_line:
            return
        if growing is None:
            line = find_slow_line(samples, sampling.training, _MIN_SHARE_IF_UNNAMED)
            if line is None or not self._stands_without_variable(rise, line):
                return
        _reported_lines[self] = line.position
        finding = _finding(rise, line, growing)
        self.report({finding.subject: finding})

    def _stands_without_variable(self, rise: Rise, line: SlowLine) -> bool:
        """A model that is not watched may have been given larger inputs, and a wait for a device uses CPU time too."""
        may_be_larger_work = line.runs_model or self.run.memory.allocator is not None
        min_doublings = STEEP_DOUBLINGS if rise.is_smooth else STEEP_DOUBLINGS + 1
        return rise.doublings >= min_doublings and not may_be_larger_work

    def _steps_slow_down_anyway(self) -> bool:
        """Returns whether `graph_growth` or `hook_leak` has given the cause."""
        return self.run.retained.is_growing or self.run.explained.has_any("hook_leak")

    def _is_reported_as_leak(self, path: str) -> bool:
        holders_of_graphs = [holding.path for holding in self.run.retained.holdings()]
        holds_graphs = any(holder == path or holder.startswith(f"{path}[") for holder in holders_of_graphs)
        return holds_graphs or any(self.run.explained.has(kind, path) for kind in ("tensor_leak", "host_leak"))


def _finding(rise: Rise, line: SlowLine, growing: Growing | None) -> Finding:
    site = frames.site_at(line.position)
    message = f"the same work takes {rise.factor:.1f} times as long as at step {rise.since:,}"
    notes = [
        f"a step took {duration(rise.seconds_before)} of CPU time then, and takes {duration(rise.seconds_now)} now",
        f"samples of the stack put {line.share:.0%} of that on this line",
    ]
    innermost, _ = line.path[-1]
    if package := frames.package_of(innermost.co_filename):
        notes.append(f"the time is spent inside {package}, in {innermost.co_name}()")
    if growing is None:
        notes.append("no variable that it uses was seen to grow; not searched: files, and what C and C++ code keep")
        fix = "have this line work on a fixed amount in each step, and not on all that came before"
        return KIND.finding("warning", "step time", message, fix=fix, site=site, notes=notes)
    amount = count(growing.size, "item") if growing.is_container else size(growing.size)
    message += f"; the time goes into `{growing.path}`, which has {amount} and keeps growing"
    if growing.added_at and growing.added_at != site:
        notes.append(f"it is added to at {growing.added_at}")
    severity: Severity = "warning"
    if growing.max_items is not None:
        severity = "info"
        notes.append(f"it stops at {count(growing.max_items, 'item')}")
    fix = f"empty `{growing.path}` once its contents are used, or use only its latest part, or keep a running result"
    return KIND.finding(severity, growing.path, message, fix=fix, site=site, notes=notes)
