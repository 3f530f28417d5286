"""Optimizer state is dropped, orphaned or on the wrong parameter."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.probes import frames, shapes, zeros
from gradwatch.probes.holders import source
from gradwatch.probes.tensors import is_tensor
from gradwatch.probes.values import checksum
from gradwatch.records import Finding, Kind, Site
from gradwatch.rules.base import Applied, Rule, Step, Update
from gradwatch.tracking.back_off import BackOff
from gradwatch.tracking.optimizers import FEW_OPTIMIZERS, TrackedOptimizer
from gradwatch.wording import agree, names

KIND = Kind(
    "state_lost",
    family="desync",
    summary="Optimizer state is dropped, orphaned or on the wrong parameter",
    meaning=(
        "For 32 steps the optimizer began each one with no state, as when it is built inside the loop. Or a parameter "
        "was swapped in its group and its state stayed under the old tensor. Or a checkpoint's state, which is loaded "
        "by position, went to other parameters of the same shape: a mask's pattern or the saved names show that."
    ),
    harm="Adam without its moments moves each weight by the full rate. With another's, its first steps are wrong.",
    before="for batch in loader:\n    optimizer = Adam(model.parameters())\n    ...",
    after="optimizer = Adam(model.parameters())\nfor batch in loader:\n    ...",
    false_alarms="A fresh optimizer for each single step on purpose. Plain SGD has no state to lose.",
)

_STEPS = 32
_MOST_SIBLINGS = 8
# Of a moment where a mask is 0, against the rest of it.
_DIED, _LIVES = 1e-3, 0.3


@dataclass
class _Streak:
    """Of updates that began with no state."""

    step: int
    count: int = 0
    is_open: bool = True
    finding: Finding | None = None


class StateLost(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        # By the name of an optimizer's first parameter, since the optimizer itself may be new each time.
        self._streaks: dict[str, _Streak] = {}
        self._pause = BackOff()
        self._states: dict[TrackedOptimizer, int] = {}
        # What is wrong with each optimizer, and the step until which a mix-up counts as open.
        self._orphaned: dict[TrackedOptimizer, dict[str, Finding]] = {}
        self._mixed_until = 0

    def before_update(self, step: Step, update: Update) -> None:
        tracked, optimizer = update.tracked, update.optimizer
        if len(step.stepped) >= FEW_OPTIMIZERS or not update.parameters:
            return
        self._follow_streak(step, update)
        self._look_for_orphans(update)
        if self._states.get(tracked) != id(optimizer.state):
            self._states = {each: key for each, key in self._states.items() if each.reference() is not None}
            self._states[tracked] = id(optimizer.state)
            if optimizer.state:
                self._look_for_mix_ups(step, update)

    def updated(self, step: Step, applied: Applied) -> None:
        optimizer, name = applied.tracked.reference() if applied.tracked else None, next(iter(applied.parameters), "")
        if not (streak := self._streaks.get(name)) or not streak.is_open or optimizer is None:
            return
        streak.is_open = False
        if not any(map(_remembers, optimizer.state.values())):
            del self._streaks[name]
            self._pause.acquit(step.number)
        elif streak.count >= _STEPS and not streak.finding:
            streak.finding = self._forgetful(applied, optimizer)
        self._publish_streaks()

    def step_closed(self, step: Step) -> None:
        for name, streak in list(self._streaks.items()):
            if step.number - streak.step > _STEPS and not streak.finding:
                del self._streaks[name]
            elif not streak.finding and streak.count > 1:
                self.run.sampler.insist()
        if self._mixed_until and step.number >= self._mixed_until:
            self._mixed_until = 0
            self.report({}, "mixed")

    def repaired(self, step: Step) -> None:
        self._orphaned = {}
        self.report({}, "orphans")

    def _follow_streak(self, step: Step, update: Update) -> None:
        name, optimizer = next(iter(update.parameters)), update.optimizer
        # Adagrad makes its state when it is built.
        is_new = isinstance(optimizer, torch.optim.Adagrad) and update.tracked not in self._states
        if any(optimizer.state.values()) and not is_new:
            if self._streaks.pop(name, None):
                self._publish_streaks()
        elif name in self._streaks or (self._pause.is_due(step.number) and not self.ignores(name)):
            streak = self._streaks.setdefault(name, _Streak(step.number))
            streak.step, streak.count, streak.is_open = step.number, streak.count + 1, step.sampled
            if streak.count <= _STEPS:
                self.run.sampler.insist()

    def _publish_streaks(self) -> None:
        self.report({name: each.finding for name, each in self._streaks.items() if each.finding}, "streaks")

    def _forgetful(self, applied: Applied, optimizer: Optimizer) -> Finding:
        assert applied.tracked
        title, parameters, kind = applied.tracked.title, list(applied.parameters), type(optimizer).__name__
        message = f"{title} begins every step with no state, so the moments of {names(parameters)} never build up"
        fix = "build the optimizer once, before the loop; to change its rate, set `lr` in its param_groups"
        site = self._call_of(kind, applied.site)
        if applied.tracked.joined_step <= self.run.graphs.round - _STEPS // 2:
            fix, site = "stop clearing or reloading its state in the loop", applied.site
        return KIND.finding("warning", parameters[0], message, fix=fix, site=site)

    def _look_for_orphans(self, update: Update) -> None:
        tracked, models = update.tracked, self.run.models
        orphans = [former for key, former in tracked.dropped.items() if key not in tracked.held]
        if not (orphans or self._orphaned):
            return
        left = [name for name in dict.fromkeys(former.names[0] for former in orphans) if not self.ignores(name)]
        # While it stays wrong, further rounds are the same cause.
        known = self._orphaned.pop(tracked, None)
        self._orphaned = {each: found for each, found in self._orphaned.items() if each.reference() is not None}
        if left and known:
            self._orphaned[tracked] = known
        elif left:
            how = models.provenance(left, frames.site_at(tracked.position))
            under = agree(left, "a tensor", "tensors")
            message = f"{tracked.title} keeps the state of {names(left)} under {under} that it no longer steps"
            notes = ["whatever took its place starts with no state, and state_dict() will raise KeyError", *how.notes()]
            fix = "move the entry, as in state[new] = state.pop(old), or delete it; or call gradwatch.resync() instead"
            finding = KIND.finding("warning", left[0], message, fix=fix, site=how.site, notes=notes)
            self._orphaned[tracked] = {f"{tracked.number} {models.round_of(left)}": finding}
        self.report({cause: each for found in self._orphaned.values() for cause, each in found.items()}, "orphans")

    def _look_for_mix_ups(self, step: Step, update: Update) -> None:
        """Once for each state that is loaded."""
        pairs = [*self._by_saved_names(update), *_by_masks(update, self.run.models.buffers())]
        if pairs := [pair for pair in dict.fromkeys(pairs) if not self.ignores(pair[0])]:
            (name, other), title = pairs[0], update.tracked.title
            message = f"{title} has given `{name}` the state of `{other}`"
            message += f"; likewise {names([each for each, _ in pairs[1:]])}" if len(pairs) > 1 else ""
            notes = ["state is loaded by position, and the saved optimizer had its parameters in another order"]
            fix = "build the optimizer where the run that saved it did: before or after the masks and new layers"
            site = self._call_of("load_state_dict", frames.site_at(update.tracked.position))
            self.report(
                {str(step.number): KIND.finding("warning", name, message, fix=fix, site=site, notes=notes)}, "mixed"
            )
            # By then a second moment has been renewed too.
            self._mixed_until = step.number + 1000
            self.wake(after=1000)

    def _by_saved_names(self, update: Update) -> Iterator[tuple[str, str]]:
        groups, held = update.optimizer.param_groups, update.parameters
        saved = [pair for group in groups for pair in zip(group.get("param_names", ()), group["params"], strict=False)]
        actual = {id(tensor): name for name, tensor in held.items()}
        # Layers that have moved since keep their old names there.
        if {name for name, _ in saved} == held.keys() and not any(name in self.run.models.edits for name in held):
            alike = ((name, each) for name, each in saved if held[name].shape == each.shape and id(each) in actual)
            yield from ((actual[id(each)], name) for name, each in alike if held[name] is not each)

    def _call_of(self, word: str, fallback: Site | None) -> Site | None:
        """The likeliest call of it: on an optimizer, in a function that is running, and late."""
        running = {frame.f_code.co_name for frame in frames.stack()}
        calls = (each for each in source.statements(self.run.search.files(), [word]) if each.target[-1:] == (word,))

        def rate(call: source.Statement) -> tuple[bool, bool, bool, int]:
            is_here = fallback is not None and call.function == fallback.function and call.line <= fallback.line
            return any("opt" in part.lower() for part in call.target), is_here, call.function in running, call.line

        best = max(calls, key=rate, default=None)
        return best.site() if best else fallback


def _remembers(state: object) -> bool:
    """A count of steps is nothing to lose."""
    return isinstance(state, dict) and any(is_tensor(each) and key != "step" for key, each in state.items())


def _by_masks(update: Update, buffers: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
    """No gradient reaches a masked weight, so its moment dies there. Here a sibling's has, and its own has not."""
    held, optimizer = update.parameters, update.optimizer
    masks = zeros.masks(held, buffers)
    for name, mask in masks.items():
        if (_share_under(mask, optimizer, held[name]) or 0) > _LIVES:
            layer = name.rpartition(".")[0]
            siblings = [key for key, each in held.items() if each.shape == mask.shape and key != name]
            for other in sorted(siblings, key=lambda key: not key.startswith(layer))[:_MOST_SIBLINGS]:
                is_masked_alike = other in masks and torch.equal(masks[other], mask)
                share = None if is_masked_alike else _share_under(mask, optimizer, held[other])
                if share is not None and share < _DIED:
                    yield name, other
                    break


def _share_under(mask: Tensor, optimizer: Optimizer, tensor: Tensor) -> float | None:
    state = shapes.state_of(optimizer, tensor)
    moment = state.get("exp_avg", state.get("momentum_buffer"))
    if not is_tensor(moment) or moment.shape != mask.shape or not (checksum(moment) and checksum(mask)):
        return None
    sizes, is_masked = moment.flatten()[:4096].abs().cpu().double(), mask.flatten()[:4096].cpu() == 0
    if min(int(is_masked.sum()), int((~is_masked).sum())) < 4 or not sizes[~is_masked].median():
        return None
    return float(sizes[is_masked].median() / sizes[~is_masked].median())
