"""Two saved runs side by side: their memory, nodes and step time, and the modules that changed most."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from gradwatch.module_tree import FIGURES, ModuleProfile, summed
from gradwatch.profiles import STAGE_WORDS, Profile, label
from gradwatch.records import StepRecord
from gradwatch.report.recording import Recording
from gradwatch.support.wording import duration, size, table

_MODULES_SHOWN = 10
# The first release sampled so many of a run's first steps, whatever they cost.
_ALWAYS_SAMPLED = 8
# Each figure has its title, and the function that writes its values.
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "peak_bytes": ("peak", size),
    "train_peak_bytes": ("  in training", size),
    "evaluate_peak_bytes": ("  in evaluation", size),
    "other_peak_bytes": ("  in other work", size),
    "saved_bytes": ("saved for backward", size),
    "parameters": ("parameters", "{:,}".format),
    "nodes": ("graph nodes", "{:,}".format),
    "step_seconds": ("step time", duration),
}
# The figures that `--max-growth` applies to.
GATED = {
    "peak_bytes": "the peak",
    "train_peak_bytes": "the peak in training",
    "evaluate_peak_bytes": "the peak in evaluation",
    "other_peak_bytes": "the peak in other work",
    "saved_bytes": "the saved bytes",
}


@dataclass(frozen=True)
class Pair:
    old: float | None
    new: float | None

    @property
    def change(self) -> float | None:
        return None if self.old is None or self.new is None else self.new - self.old

    def grew_past(self, percent: Fraction) -> bool:
        return self.old is not None and 100 * Fraction(self.change or 0) > percent * Fraction(self.old)


@dataclass(frozen=True)
class Comparison:
    """One model in both runs. Where a run has several ranks, each figure is that of the highest."""

    model: str
    figures: dict[str, Pair]
    # The changes, by module, largest first.
    modules: list[ModuleProfile]
    notes: list[str]

    def lines(self) -> Iterator[str]:
        yield from table(self._figure_rows())
        if self.modules:
            yield ""
            yield from table(self._module_rows())
        for note in self.notes:
            yield f"note: {note}"

    def _figure_rows(self) -> Iterator[list[str]]:
        yield [self.model, "old", "new", "change", ""]
        for name, (title, write) in _FIGURES.items():
            pair = self.figures[name]
            if name.endswith("_peak_bytes") and pair.old is None and pair.new is None:
                continue
            values = ["?" if value is None else write(value) for value in (pair.old, pair.new)]
            change = write(0) if pair.change == 0 else _signed(pair.change, write)
            share = f"{pair.change / pair.old:+.1%}" if pair.change and pair.old else ""
            yield [title, *values, change, share]

    def _module_rows(self) -> Iterator[list[str]]:
        yield ["modules that changed most", "saved", "parameters", "gradients", "optimizer", "nodes"]
        for module in self.modules[:_MODULES_SHOWN]:
            amounts = (module.saved_bytes, module.parameter_bytes, module.gradient_bytes, module.optimizer_bytes)
            yield [label(module), *(_signed(amount, size) for amount in amounts), _signed(module.nodes, str)]


def compare(old: Sequence[Recording], new: Sequence[Recording]) -> tuple[list[Comparison], list[str]]:
    """Returns a comparison for each pair of models, and the names of the models that have no partner.

    Models are paired by name. If that leaves one on each side, those two are paired too.
    """
    old_models = _by_model(old)
    new_models = _by_model(new)
    pairs = [(name, name) for name in new_models if name in old_models]
    only_old = [name for name in old_models if name not in new_models]
    only_new = [name for name in new_models if name not in old_models]
    if len(only_old) == len(only_new) == 1:
        pairs.append((only_old.pop(), only_new.pop()))
    comparisons = [_compare(new_name, old_models[old_name], new_models[new_name]) for old_name, new_name in pairs]
    return comparisons, [*only_old, *only_new]


def _by_model(recordings: Sequence[Recording]) -> dict[str, list[Recording]]:
    by_model: dict[str, list[Recording]] = {}
    for recording in recordings:
        if recording.steps:
            by_model.setdefault(recording.status.identity.model, []).append(recording)
    return by_model


def _compare(model: str, old: list[Recording], new: list[Recording]) -> Comparison:
    notes: list[str] = []
    figures = {
        "peak_bytes": _peaks(old, new, notes),
        **{f"{stage}_peak_bytes": Pair(_stage_peak(old, stage), _stage_peak(new, stage)) for stage in STAGE_WORDS},
        "saved_bytes": _highest_sampled("saved_bytes", old, new),
        "parameters": Pair(_parameters(old), _parameters(new)),
        "nodes": _highest_sampled("graph_nodes", old, new),
        "step_seconds": Pair(max(map(_step_seconds, old)), max(map(_step_seconds, new))),
    }
    return Comparison(model, figures, _module_changes(old, new, notes), notes)


def _parameters(recordings: list[Recording]) -> int | None:
    return _highest(recording.status.parameters for recording in recordings)


def _highest_sampled(field: str, old: list[Recording], new: list[Recording]) -> Pair:
    """Returns a field's highest values over the steps that both runs sampled, or over all if they share none.

    Time decides which steps are sampled, and batches may differ in size.
    """
    old_steps = _steps_with(field, old)
    new_steps = _steps_with(field, new)
    common = set(map(_sampled_at, old_steps)) & set(map(_sampled_at, new_steps))
    common.discard(None)

    def highest(steps: list[StepRecord]) -> int | None:
        return _highest(getattr(step, field) for step in steps if not common or _sampled_at(step) in common)

    return Pair(highest(old_steps), highest(new_steps))


def _steps_with(field: str, recordings: list[Recording]) -> list[StepRecord]:
    return [step for recording in recordings for step in recording.steps if getattr(step, field) is not None]


def _sampled_at(record: StepRecord) -> int | None:
    """Returns the step at which a record's sample was taken. A log of the first release does not say."""
    return record.sampled_step or (record.step if record.step <= _ALWAYS_SAMPLED else None)


def _peaks(old: list[Recording], new: list[Recording], notes: list[str]) -> Pair:
    """Returns the profiles' peaks, or else those of the device's own counter, but never one of each."""
    old_profiles = _peak_profiles(old)
    new_profiles = _peak_profiles(new)
    measured = Pair(
        _highest(profile.peak_bytes for profile in old_profiles),
        _highest(profile.peak_bytes for profile in new_profiles),
    )
    if measured.change is not None:
        profiles = [*old_profiles, *new_profiles]
        device_types = {(profile.device or "").partition(":")[0] for profile in profiles}
        if len(device_types) > 1:
            notes.append("the peaks were measured on different kinds of device")
        if any(profile.peak_is_bound for profile in profiles):
            notes.append("a peak is only a bound, from the device's peak counter")
        evaluated = [any(profile.has_evaluation for profile in side) for side in (old_profiles, new_profiles)]
        if not all(evaluated):
            which = "only one run has an" if any(evaluated) else "neither run has an"
            notes.append(f"{which} evaluation, so that is not compared; `gradwatch profile --steps 0` includes it")
        return measured
    counted = Pair(_device_peak(old), _device_peak(new))
    if counted.change is not None:
        notes.append("the peaks are the device's own counter, over the whole run")
        return counted
    lacking = _run_that_lacks(measured.old, measured.new)
    notes.append(f"{lacking} has no peak; `gradwatch profile --log-dir DIR` measures one")
    return measured


def _stage_peak(recordings: list[Recording], stage: str) -> int | None:
    peaks = (peak for profile in _peak_profiles(recordings) for peak in profile.stages)
    return _highest(peak.bytes for peak in peaks if peak.stage == stage)


def _peak_profiles(recordings: list[Recording]) -> list[Profile]:
    return [recording.status.peak_profile for recording in recordings if recording.status.peak_profile]


def _device_peak(recordings: list[Recording]) -> int | None:
    steps = (step for recording in recordings for step in recording.steps)
    return _highest(device.peak_bytes for step in steps for device in step.devices)


def _module_changes(old: list[Recording], new: list[Recording], notes: list[str]) -> list[ModuleProfile]:
    """Returns the change of each module that has changed, largest first."""
    before = _largest_profile(old)
    after = _largest_profile(new)
    if before is None or after is None:
        notes.append(f"the modules cannot be compared, as {_run_that_lacks(before, after)} has no profile")
        return []
    if before.step != after.step:
        notes.append(f"the modules are those of step {before.step:,} in the old run, and {after.step:,} in the new")
    old_modules = {module.name: module for module in before.modules}
    new_modules = {module.name: module for module in after.modules}
    changes = [_change(name, old_modules.get(name), new_modules.get(name)) for name in old_modules | new_modules]
    return sorted(filter(_size_of, changes), key=_size_of, reverse=True)


def _largest_profile(recordings: list[Recording]) -> Profile | None:
    profiles = (recording.status.peak_profile or recording.status.profile for recording in recordings)
    return max(filter(None, profiles), key=lambda profile: summed("", profile.modules).bytes, default=None)


def _change(name: str, old: ModuleProfile | None, new: ModuleProfile | None) -> ModuleProfile:
    """Returns the new figures less the old. A module that one run lacks counts as 0 there."""
    changes: dict[str, Any] = {}
    for figure in FIGURES:
        before = getattr(old, figure) if old else 0
        after = getattr(new, figure) if new else 0
        if before is not None and after is not None:
            changes[figure] = after - before
    module = new or old
    return ModuleProfile(name, kind=module.kind if module else "", **changes)


def _size_of(change: ModuleProfile) -> int:
    return sum(abs(getattr(change, figure) or 0) for figure in FIGURES if figure != "cast_bytes")


def _step_seconds(recording: Recording) -> float:
    """Returns the median step's time, without the first step, which warms up."""
    steps = recording.steps[1:] or recording.steps
    # The phases leave out the time that profiling took.
    return statistics.median(sum(filter(None, step.phase_seconds)) or step.seconds for step in steps)


def _highest(values: Iterator[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _run_that_lacks(old: object, new: object) -> str:
    if old is None and new is None:
        return "each run"
    return "the old run" if old is None else "the new run"


def _signed(amount: float | None, write: Callable[[float], str]) -> str:
    if amount is None:
        return "?"
    if amount == 0:
        return "-"
    sign = "+" if amount > 0 else "-"
    return sign + write(abs(amount))
