"""Notices that a parameter's rows were reordered in place, as by `copy_()`, which no hook reports.

Training moves each value a little, and a reorder puts unrelated values in its place. So a few values of each parameter
are noted now and then, with how far they had moved since the time before.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.read.host_copies import HostCopy
from gradwatch.read.shapes import state_tensors
from gradwatch.read.tensors import storage_of, storage_ref
from gradwatch.read.values import may_read, spread, to_host
from gradwatch.support.weak_map import WeakMap

_VALUES_NOTED = 256
# This many are compared where the old tensor and the new are both at hand.
_VALUES_COMPARED = 2**18
# Fewer values can be uncorrelated by chance.
_MIN_VALUES_TO_CORRELATE = 4
# Scaling, clamping and noise leave the values more correlated than this with what they were.
_MAX_CORRELATION_IF_REORDERED = 0.75
# A bias that starts from zero changes altogether in a few steps. It may move this many times as far as it last did.
_MAX_DRIFT_RATIO = 2.0
# A value that changes sign has jumped if it moved this many times the root mean square of the values.
# Scaling, clamping and masks change no sign, and noise only that of small values.
_MIN_JUMP = 1.0
_MAX_STEPS_BETWEEN_NOTES = 1024


@dataclass(frozen=True)
class _Note:
    """A sample of one parameter's values after a step."""

    step: int
    # The shape and the strides, on which it depends which values are sampled.
    layout: object
    # The samples of all parameters that were noted together, and this one's place among them.
    samples: HostCopy
    place: slice
    # The note before it, without its own predecessor.
    earlier: _Note | None = None
    # The storages of the parameter's optimizer state, which stay the same unless the script replaces them.
    state: tuple[object, ...] = ()
    # The writes in place to that state, of which each update makes the same number.
    writes: int = 0

    @property
    def values(self) -> Tensor:
        return self.samples.values()[self.place].float()


class _Schedule(NamedTuple):
    """When to take notes for one optimizer."""

    # The models' generation, which changes when they do, and the step at which it began.
    generation: int
    since: int
    due: int


class RowOrder:
    def __init__(self) -> None:
        self._notes: dict[int, _Note] = {}
        self._schedules = WeakMap[object, _Schedule]()

    def after_update(
        self, key: object, optimizer: Optimizer, tensors: Iterable[Tensor], step: int, generation: int
    ) -> None:
        """Takes notes whenever the run since the last change has grown by half. `key` stands for the optimizer."""
        schedule = self._schedules.get(key)
        if schedule is None or schedule.generation != generation:
            schedule = _Schedule(generation, since=step, due=step)
        if step < schedule.due:
            return
        interval = min(max((step - schedule.since) // 2, 1), _MAX_STEPS_BETWEEN_NOTES)
        self._schedules[key] = schedule._replace(due=step + interval)
        by_device: dict[torch.device, list[tuple[Tensor, list[Tensor]]]] = {}
        for tensor in tensors:
            if (state := state_tensors(optimizer, tensor)) and _is_plain(tensor):
                by_device.setdefault(tensor.device, []).append((tensor, state))
        for parameters in by_device.values():
            self._take_notes(parameters, step)

    def restart(self, tensor: Tensor, step: int) -> None:
        """Takes the tensor's present order as accounted for. `step` is the last that has closed."""
        self._notes.pop(id(tensor), None)
        if (values := _sample(tensor)) is not None:
            self._notes[id(tensor)] = _Note(step, _layout(tensor), HostCopy(values), slice(None))

    def is_lost(self, key: int, tensor: Tensor, step: int) -> bool:
        """Returns whether the parameter with this id, whose values these are, has changed more than training could."""
        note = self._notes.get(key)
        if note is None or note.layout != _layout(tensor) or (values := _sample(tensor)) is None:
            return False
        allowed_drift = torch.zeros(1, device="cpu")
        if step > note.step:
            if note.earlier is None or note.earlier.layout != note.layout:
                return False
            intervals_since = max((step - note.step) / (note.step - note.earlier.step), 1)
            allowed_drift = _MAX_DRIFT_RATIO * intervals_since * (note.values - note.earlier.values).abs()
        if _has_jumped(note.values, values, 2 * float(allowed_drift.max())):
            return True
        return bool((values - note.values).norm() > allowed_drift.norm()) and _is_uncorrelated(note.values, values)

    def is_state_edited(self, key: int, state: Sequence[Tensor], step: int) -> bool:
        """Returns whether the script may have reordered the state itself. `step` is the last that has closed."""
        note = self._notes.get(key)
        if note is None or not note.state or not state:
            return False
        is_replaced = set(map(id, note.state)).isdisjoint(id(storage_ref(tensor)) for tensor in state)
        if is_replaced:
            return True
        new_writes = _writes(state) - note.writes
        if step == note.step:
            return new_writes > 0
        earlier = note.earlier
        if earlier is None or not earlier.state:
            return False
        # There were more writes a step than between the last two notes.
        return new_writes * (note.step - earlier.step) > (note.writes - earlier.writes) * (step - note.step)

    def start_again(self) -> None:
        """Has the next updates noted. Call it when a repair or a checkpoint has replaced the state."""
        self._schedules.clear()

    def keep(self, ids: Collection[int]) -> None:
        self._notes = {key: note for key, note in self._notes.items() if key in ids}

    def forget(self, key: int) -> None:
        self._notes.pop(key, None)

    def _take_notes(self, parameters: list[tuple[Tensor, list[Tensor]]], step: int) -> None:
        """Notes some parameters of one device, each of which comes with its state."""
        first, _ = parameters[0]
        if not may_read(first):
            return
        samples = [spread(tensor.detach(), _VALUES_NOTED) for tensor, _ in parameters]
        copy = HostCopy(torch.cat(samples))
        bounds = pairwise(accumulate(map(len, samples), initial=0))
        for (tensor, state), (start, stop) in zip(parameters, bounds, strict=True):
            last = self._notes.get(id(tensor))
            earlier = replace(last, earlier=None) if last and last.step < step else None
            storages = tuple(map(storage_ref, state))
            place = slice(start, stop)
            self._notes[id(tensor)] = _Note(step, _layout(tensor), copy, place, earlier, storages, _writes(state))


def are_unrelated(old: Tensor, new: Tensor) -> bool:
    """Returns whether two tensors of one shape have unrelated values at the same positions."""
    # A sample is taken in the order of memory, so both need the same layout.
    if old.stride() != new.stride():
        old = torch.empty_like(new).copy_(old)
    before = _sample(old, _VALUES_COMPARED)
    after = _sample(new, _VALUES_COMPARED)
    if before is None or after is None or before.shape != after.shape:
        return False
    return _has_jumped(before, after, 0.0) or _is_uncorrelated(before, after)


def _has_jumped(before: Tensor, after: Tensor, min_distance: float) -> bool:
    """Returns whether a value has gone far across zero, as half of those in a row do when another takes its place."""
    min_distance = max(min_distance, _MIN_JUMP * float(before.square().mean().sqrt()))
    changed_sign = before * after < 0
    went_far = (after - before).abs() > min_distance
    return bool((changed_sign & went_far).any())


def _is_uncorrelated(before: Tensor, after: Tensor) -> bool:
    # Masks put zeros in, and move nothing.
    counted = (after != 0) & (before != 0)
    if int(counted.sum()) < _MIN_VALUES_TO_CORRELATE:
        return False
    return float(torch.stack([before[counted], after[counted]]).corrcoef()[0, 1]) < _MAX_CORRELATION_IF_REORDERED


def _sample(tensor: Tensor, most: int = _VALUES_NOTED) -> Tensor | None:
    if not _is_plain(tensor) or not may_read(tensor):
        return None
    return to_host(spread(tensor.detach(), most)).to(torch.float32, copy=True)


def _is_plain(tensor: Tensor) -> bool:
    return (
        tensor.is_floating_point()
        and tensor.element_size() > 1
        and not tensor.is_nested
        and storage_of(tensor) is not None
    )


def _writes(state: Sequence[Tensor]) -> int:
    """Returns the number of writes in place to these tensors. An inference tensor has no version to count them."""
    return sum(tensor._version for tensor in state if not tensor.is_inference())


def _layout(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride()
